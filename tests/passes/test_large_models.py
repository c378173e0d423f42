"""Programs of real sizes, built from shapes alone, stay as lean as docs/planning.md says."""

from dataclasses import replace
from unittest import mock

import bert
import numpy as np
import pytest
import torch

import pag_ipu as pag
from pag_ipu import ArraySpec, kge, ops, poptorch
from pag_ipu.emulator.popxl._analysis import called_graphs
from tests.counting import Count

pytestmark = [pytest.mark.slow, pytest.mark.emulator_only("it counts the emulator's ops")]


def figures(report, micro_batches):
    """The peak, and for each micro-batch the megabytes written and the ops."""
    counted = Count(report.ir)
    peak, told = max(report.peak_bytes.values()), sum(report.ops.values()) - sum(report.added.values())
    # Only the emulator has the one or two ops that seed its rounding.
    assert counted.peak <= 1.001 * peak < 1.05 * counted.peak and 0 <= counted.ops - told <= 2
    return np.array([counted.peak / 1e6, counted.written / 1e6 / micro_batches, counted.ops / micro_batches])


@pytest.mark.parametrize("half_weights, limits", [(True, [550, 5500, 3100]), (False, [750, 6500, 3100])])
def test_bert_large(half_weights, limits):
    assert all(figures(bert.report_on(replace(bert.BY_HAND, half_weights=half_weights), batch=65_280), 2040) < limits)


def test_bert_base_at_512_tokens():
    plan = replace(bert.BY_HAND, layers=(0, 4, 4, 4))
    report = bert.report_on(plan, bert.Sizes(width=768, heads=12, length=512, masked=76), batch=16_384)
    assert all(figures(report, 512) < [560, 11_000, 2300])
    products = [op for graph in called_graphs(report.ir) for op in graph._ops if op.kind == "matmul"]
    assert {t.dtype.name for op in products for t in op.inputs} == {"float16"}


def test_a_remote_knowledge_graph():
    reports, report = [], pag.Trainer.report
    sizes = {"replicas": 16, "features": 768, "rank": 256, "batch": 8192, "negatives": 16_384, "relation_weight": 0}
    with mock.patch.object(pag.Trainer, "report", lambda *args: reports.append(report(*args)) or reports[-1]):
        plan = kge.plan(91_230_610, 1387, remote=True, model="transe", optimizer="adam", float16=True, **sizes)
    counted = Count(reports[-1].ir)
    assert counted.runs["remote_load"] == counted.runs["remote_store"] == 2048 and counted.peak < 28e6
    assert plan["remote_bytes"] + plan["stream_bytes"] < 16e6


class Loss(torch.nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, x, labels):
        return poptorch.identity_loss(self.net(x, labels=labels).loss, "none")


def wrapped(net, optimizer, micro_batches, replicas=1, **settings):
    model, options = Loss(net).half().train(), poptorch.Options().replicationFactor(replicas)
    options.Precision.enableStochasticRounding()
    options.Training.gradientAccumulation(micro_batches)
    options.TensorLocations.setOptimizerLocation(poptorch.TensorLocationSettings().useReplicatedTensorSharding())
    made = optimizer(model.parameters(), lr=0.1, loss_scaling=128, accum_type=torch.half, **settings)
    return poptorch.trainingModel(model, options, made)


def test_resnet_50():
    transformers = pytest.importorskip("transformers")
    net = transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=1000))
    for name, block in net.named_modules():
        if name.count(".") == 5 and ".layers." in name:
            block.register_forward_hook(lambda block, given, result: poptorch.recomputationCheckpoint(result))
    model = wrapped(net, poptorch.optim.SGD, 57, momentum=0.9, use_combined_accum=True)
    images = torch.zeros((), dtype=torch.half).expand(18 * 57, 3, 224, 224)
    assert all(figures(model.report(images, torch.zeros(18 * 57, dtype=torch.long)), 57) < [500, 6000, 2900])


def test_a_small_llama():
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(
        hidden_size=512, intermediate_size=1376, num_hidden_layers=8, num_attention_heads=8, use_cache=False
    )
    model, tokens = wrapped(transformers.LlamaForCausalLM(config), poptorch.optim.AdamW, 16, 16), torch.zeros(256, 512)
    assert all(figures(model.report(tokens.long(), tokens.long()), 16) < [550, 1500, 2200])


def test_a_token_with_a_kv_cache():
    def decode(caches, at, x):
        for keys, values in caches:
            keys[at] = values[at] = x
            x = ops.attention(x[:, None], keys.swapaxes(0, 1), values.swapaxes(0, 1), ops.arange(2048) <= at)[:, 0]
        return x, caches

    f = pag.compile(decode, state=[[ArraySpec((2048, 16, 64), np.float16)] * 2] * 12)
    assert all(figures(f.report(np.int32(0), ArraySpec((16, 64), np.float16)), 1)[:2] < [102, 6])
