"""Run by `test_names.py` under `pag-ipu run --emulate-hardware`."""

import importlib
import importlib.metadata

import numpy as np
import popart
import popart._internal.ir as _ir
import popdist.poptorch
import poptorch
import popxl
import pytest
import torch
from poptorch._impl import unwrapModelIfNecessary
from popxl.transforms import GradGraphInfo

assert (int(popart.RecomputationType.RecomputeAll), int(popart.SubgraphCopyingStrategy.JustInTime)) == (4, 1)
assert (poptorch.ipuHardwareIsAvailable(4), poptorch.ipuHardwareVersion()) == (True, 2)
assert not poptorch.ipuHardwareIsAvailable(8) and not popart.DeviceManager().enumerateDevices(numIpus=8)
assert importlib.metadata.version("poptorch") == poptorch.__version__
assert not popdist.isPopdistEnvSet() and popdist.poptorch.Options().replication_factor == 1
for ask in (lambda: popdist.getDeviceId, lambda: poptorch.poptorch_core, lambda: int(popart.InitType.Zero)):
    with pytest.raises((AttributeError, NotImplementedError), match=r"pop\w+\.\w+.* is not available"):
        ask()

layer = torch.nn.Linear(2, 2)
wrapped = poptorch.inferenceModel(layer)
assert wrapped._user_model is layer and wrapped._executable is None and wrapped._executable_inputs is None
wrapped.compile(input=torch.ones(3, 2))
assert wrapped._executable is not None and wrapped._executable_inputs.args[0].shape == (3, 2)
unwrapModelIfNecessary(layer)


def custom(path, kind, tensors, *arguments, **keywords):
    """As popxl-addons calls its C++."""
    op = getattr(importlib.import_module(f"popxl_addons.ops.{path}_binding"), kind)
    inputs = {place: t.id for place, t in enumerate(tensors)}
    return op.createOpInGraph(popxl.gcg()._pb_graph, inputs, {}, *arguments, **keywords, settings=None).outTensor(0)


def loss(x, scale, labels):
    """Each of two replicas has half of the features, which are also the classes."""
    everyone = popxl.gir().replica_grouping()
    x = custom(
        "layer_norm_distributed.layer_norm_distributed", "LayerNormDistributedOp", [x, scale, scale], 1e-5, everyone
    )
    return custom(
        "cross_entropy_sharded_loss.crossentropysharded", "CrossEntropyShardedOp", [x, labels], group=everyone
    )


whole, labels = torch.randn(3, 4, generator=torch.manual_seed(0), requires_grad=True), torch.tensor([3, 0, 2])
wanted = torch.nn.functional.cross_entropy(torch.layer_norm(whole, [4]) * 2 + 2, labels, reduction="none")
wanted.sum().backward()

ir = popxl.Ir(2)
ir._pb_ir.getSessionOptions().numIOTiles = 32
with ir.main_graph:
    halves = np.stack(np.split(whole.detach().numpy(), 2, 1)), np.int32([labels, labels - 2])
    x, own = (popxl.variable(data, replica_grouping=ir.replica_grouping(group_size=1)) for data in halves)
    scale = popxl.constant([2.0, 2.0])
    graph = ir.create_graph(loss, x, scale, own)
    made = popxl.transforms.autodiff(graph, grads_required=graph.inputs[:2])
    made.graph._pb_graph.removeOutput(1)
    sides = [[each._pb_ec for each in side] for side in (made.expected_inputs, made.expected_outputs)]
    info = GradGraphInfo._from_pb(ir._pb_ir, graph._pb_graph, _ir.BwdGraphInfo(made.graph._pb_graph.id, *sides))
    forward = popxl.ops.call_with_info(graph, x, scale, own)
    (gradient,) = popxl.ops.call(info.graph, popxl.constant(np.ones(3)), inputs_dict=info.inputs_dict(forward))
    streams = [popxl.d2h_stream(t.shape, t.dtype) for t in (forward.outputs[0], gradient)]
    for stream, t in zip(streams, (forward.outputs[0], gradient)):
        popxl.ops.host_store(stream, t)
with popxl.Session(ir, "ipu_hw") as session:
    losses, gradients = map(session.run().get, streams)
np.testing.assert_allclose(losses, [wanted.tolist()] * 2, rtol=1e-5)
np.testing.assert_allclose(np.concatenate(gradients, 1), whole.grad, atol=1e-5)
