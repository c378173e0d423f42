"""`memory_budget=`, `offload=` and frozen float16 weights: what they save. See also test_same_results.py."""

import re

import numpy as np
import pytest

import pag_ipu as pag
from pag_ipu import backend, ops
from tests.train import models
from tests.train.models import assert_close, trained


def specs(*shape, count=None):
    spec = pag.ArraySpec(shape, "float32")
    return spec if count is None else [spec] * count


def chain(weights, x):
    for w in weights:
        x = ops.tanh(x @ w)
    return x.mean()


def residual(weights, x):
    for w in weights:
        x = x + ops.dropout(ops.gelu(ops.layer_norm(x) @ w) @ w.T, 0.1)
    return x.mean()


def scanned(weights, x):
    return pag.scan(lambda x, w: (ops.gelu(ops.gelu(x @ w) @ w) @ w, None), x, ops.stack(weights))[0].mean()


def in_subgraphs(weights, x):
    for w in weights:
        x = pag.subgraph(lambda x, w: ops.gelu(ops.gelu(x @ w) @ w))(x, w)
    return x.mean()


def cost(loss, params, x, optimizer=None, **options):
    report = pag.Trainer(loss, params, optimizer or pag.optim.SGD(), **options).report(x)
    return max(report.peak_bytes.values()), sum(report.flops.values())


@pytest.mark.parametrize(
    "loss, layers, options",
    [(chain, 64, {}), (residual, 24, {"accumulate": 2, "dtype": "float16"}), (scanned, 32, {}), (in_subgraphs, 16, {})],
    ids=["chain", "residual", "scanned", "subgraphs"],
)
def test_a_budget_is_met_for_one_more_forward_pass_at_most(loss, layers, options):
    model = loss, specs(16, 16, count=layers), specs(1024, 16)
    peak, flops = cost(*model, **options)
    lower, more = cost(*model, memory_budget=0.45 * peak, **options)
    assert lower <= 0.45 * peak and flops <= more < 1.4 * flops


def test_a_budget_recomputes_only_what_it_must_and_says_the_least_that_it_can_reach():
    model = chain, specs(16, 16, count=32), specs(1024, 16)
    peak, flops = cost(*model)
    assert cost(*model, memory_budget=peak) == (peak, flops)
    assert flops < cost(*model, memory_budget=0.9 * peak)[1] < 1.06 * flops
    with pytest.raises(ValueError, match="the least that recomputation can reach") as caught:
        cost(*model, memory_budget=1000)
    least = int(re.search(r"reach is (\d+)", str(caught.value))[1])
    assert cost(*model, memory_budget=least)[0] <= least < 0.45 * peak


def test_elementwise_ops_are_recomputed_before_any_product():
    model = residual, specs(16, 16, count=8), specs(1024, 16)
    peak, flops = cost(*model)
    assert cost(*model, memory_budget=0.85 * peak)[1] == flops


@pytest.mark.slow
@pytest.mark.parametrize("loss", [residual, scanned, in_subgraphs])
def test_what_is_recomputed_is_the_same_random_numbers_included(loss):
    rng = np.random.default_rng(0)
    weights, x = list(rng.normal(size=(4, 4, 4)) / 2), rng.normal(size=(256, 4))
    budget = 0.8 * cost(loss, weights, x)[0]
    plain, lean = (pag.Trainer(loss, weights, pag.optim.SGD(1), memory_budget=limit) for limit in (None, budget))
    assert_close([lean.step(x), lean.params], [plain.step(x), plain.params], 1e-6)


@pytest.mark.parametrize(
    "options",
    [
        {"optimizer": pag.optim.SGD()},
        {"optimizer": pag.optim.Adam(max_grad_norm=1), "accumulate": 2, "dtype": "float16"},
        {"optimizer": pag.optim.LAMB(), "replicas": 4, "shard_optimizer": True},
    ],
    ids=["plain", "float16", "shard_optimizer"],
)
def test_with_offload_the_peak_is_that_of_a_layer(options):
    def peak(layers, **more):
        return cost(chain, specs(256, 256, count=layers), specs(8, 256), **options, **more)[0]

    assert peak(16, offload="*") < min(0.25 * peak(16), 1.2 * peak(4, offload="*"))


def test_offload_optimizer_leaves_the_weights_and_their_gradients():
    model, layer = (chain, specs(256, 256, count=16), specs(1, 256), pag.optim.Adam()), 4 * 256 * 256
    assert cost(*model, offload_optimizer=True)[0] < 38 * layer < 64 * layer < cost(*model)[0]


@pytest.mark.parametrize("shares", [backend.SHARES_ARRAYS, pytest.param(False, marks=pytest.mark.slow)])
def test_offloaded_arrays_take_turns_resume_and_survive_a_bad_batch(shares, monkeypatch, tmp_path):
    optimizer = pag.optim.Adam(0.05, max_grad_norm=0.5, ema=0.9)
    plain = models.trainer(optimizer)
    monkeypatch.setattr(backend, "SHARES_ARRAYS", shares)
    trainer = models.trainer(optimizer, replicas=2, accumulate=2, sharded="table", offload="*", shard_optimizer=True)
    assert_close(trained(trainer, range(2)), trained(plain, range(2)))
    assert_close(trainer.evaluate(*models.batch(9)), plain.evaluate(*models.batch(9)))
    with pytest.raises(IndexError):
        trainer.step(np.arange(8), np.ones((8, 2)))
    plain.save(tmp_path / "run")
    assert_close(trained(trainer, [2]), trained(plain, [2]))
    trainer.load(tmp_path / "run")
    assert_close([trained(trainer, [2])[1], trainer.ema_params], [plain.params, plain.ema_params])


@pytest.mark.parametrize("options", [{}, {"offload": "base"}], ids=str)
def test_a_frozen_float16_weight_takes_two_bytes_and_keeps_its_precision(options):
    def make(size, **more):
        params = {"base": np.full((size, size), 1 / 3, np.float32), "gain": np.ones(size)}
        loss = lambda p, x: (x @ p["base"] * p["gain"]).mean()  # noqa: E731
        return pag.Trainer(loss, params, pag.optim.SGD(), frozen="base", dtype="float16", **options)

    assert make(1000).report(np.ones((1, 1000))).peak_bytes[0] < 2.1e6 * (1 + len(options))
    trainer = make(2)
    assert trainer.step(np.ones((1, 2))) == 2 * np.float16(1 / 3)
    assert (trainer.params["base"] == np.float32(1 / 3)).all()
    trainer.params = {"base": np.ones((2, 2)), "gain": np.ones(2)}
    assert trainer.step(np.ones((1, 2))) == 2


@pytest.mark.parametrize(
    "options, error, words",
    [
        ({"offload": "table", "sparse": "table"}, ValueError, "remote="),
        ({"offload": "tabel"}, ValueError, "matches no parameter"),
        ({"memory_budget": "1 GB"}, TypeError, "number of bytes"),
        ({"memory_budget": 0}, ValueError, "above 0"),
    ],
)
def test_bad_options_are_named(options, error, words):
    with pytest.raises(error, match=words):
        models.trainer(**options)
