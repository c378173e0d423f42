"""The ops whose gradient, by the SDK's definition, is another PopXL op. Each takes `op` and its outputs' gradients.

The tape has no equal of these. The SDK takes the replicas of a group to hold copies of one loss, so that gathering
and slicing undo each other with no sum, and a dropout's mask belongs to the op that drew it.
"""

from __future__ import annotations

import math
from typing import Any, Callable, Sequence

from pag_ipu.emulator.popxl import Tensor, ops
from pag_ipu.emulator.popxl._program import Op
from pag_ipu.emulator.popxl.ops import collectives
from pag_ipu.emulator.popxl.transforms._editing import apply_again


def _own_share(op: Op, g: Tensor) -> list[Tensor]:
    x, group, axis = op.inputs[0], op.attrs["group"], op.attrs["axis"]
    if g.nelms != x.nelms * group.group_size or x.meta_shape == g.shape != ():
        return [collectives.replica_sharded_slice(g, group)]
    # One block for each replica, on the leading axis.
    blocks = g.reshape((math.prod(x.shape[:axis]), group.group_size, -1)).transpose((1, 0, 2))
    return [collectives.replicated_slice(blocks, 0, group).reshape(x.shape)]


def _gathered_slices(op: Op, g: Tensor) -> list[Tensor]:
    x = op.inputs[0]
    rows = g.reshape((math.prod(x.shape[: op.attrs["axis"]]), -1))
    return [collectives.replicated_all_gather(rows, 1, op.attrs["group"], "concat").reshape(x.shape)]


def _gathered_shards(op: Op, g: Tensor) -> list[Tensor]:
    x = op.inputs[0]
    return [collectives.replicated_all_gather(g, 0, op.attrs["group"], "concat")[: x.nelms].reshape(x.shape)]


def _across_ipus(reduce: Callable[..., list[Tensor]]) -> Callable[..., list[Tensor]]:
    return lambda op, *gs: reduce(list(gs), [t.ipu for t in op.outputs])


def _printed(op: Op, g: Tensor) -> list[Tensor]:
    options = dict(vars(op.outputs[0])["_made_with"])
    title = options["title"] or f"print_{op.inputs[0].name}"
    options.update(t=g, title=f"{title}_gradient", print_self=options["print_gradient"])
    return [ops.print_tensor(**options)]


def _dropped(op: Op, g: Tensor, seed: Tensor) -> Sequence[Tensor]:
    return apply_again(op, [g, seed])


# After the gradients, each takes the forward inputs that get none.
TRANSPOSES: dict[str, Callable[..., Sequence[Any]]] = {
    "replicated_all_gather": _own_share,
    "replicated_slice": _gathered_slices,
    "replica_sharded_slice": _gathered_shards,
    "all_reduce": _across_ipus(collectives.all_reduce),
    "all_reduce_identical_inputs": _across_ipus(collectives.all_reduce_identical_grad_inputs),
    "all_reduce_identical_grad_inputs": _across_ipus(collectives.all_reduce_identical_inputs),
    "dropout": _dropped,
    "shaped_dropout": _dropped,
    "print_tensor": _printed,
}
