"""ZeRO's two collectives on a weight of which each replica keeps one chunk. They have no derivatives."""

from __future__ import annotations

import math
from typing import Any, Sequence

from pag_ipu.backend import popxl
from pag_ipu.core.analyses import nbytes, size
from pag_ipu.core.primitive import Primitive
from pag_ipu.core.record import Spec, Value
from pag_ipu.ops.replicas import Grouping

raw = popxl.ops


def _emit_gather(x: Any, stages: Sequence[Grouping], shape: tuple[int, ...]) -> Any:
    for stage in reversed(stages):
        x = raw.collectives.replicated_all_gather(x, group=stage.to_popxl(), output_shape="new_axis")
        x = raw.reshape_(x, (x.nelms,))
    return raw.reshape_(raw.slice_(x, 0, math.prod(shape), axis=0), shape)


def _emit_scatter(x: Any, stages: Sequence[Grouping]) -> Any:
    x, padding = raw.reshape_(x, (x.nelms,)), -x.nelms % math.prod(stage.size for stage in stages)
    x = raw.concat_([x, raw.init((padding,), x.dtype)], 0) if padding else x
    for stage in stages:
        x = raw.collectives.replicated_reduce_scatter(x, "add", stage.to_popxl())
    return x


def _chunk_of(x: Value, stages: Sequence[Grouping]) -> Spec:
    return Spec((-(-size(x) // math.prod(stage.size for stage in stages)),), x.dtype, None)


# The weight, of `shape`. It is gathered where it is first used, and gradients are taken by it and not by the chunk.
gather_chunks = Primitive(
    "all_gather",
    _emit_gather,
    floats=True,
    costly=True,
    collective=True,
    types=lambda x, stages, shape: Spec(shape, x.dtype, None),
    moved=lambda node: nbytes(node.outputs[0]) - nbytes(node.inputs[0]),
)
# This replica's chunk of the sum of all the replicas' gradients.
scatter_chunks = Primitive(
    "reduce_scatter",
    _emit_scatter,
    costly=True,
    collective=True,
    types=_chunk_of,
    moved=lambda node: nbytes(node.inputs[0]) - nbytes(node.outputs[0]),
)
