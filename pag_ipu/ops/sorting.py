"""Sorting. The gradient follows each element to its place."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from pag_ipu.backend import popxl
from pag_ipu.core.definition import Writer
from pag_ipu.core.origin import op
from pag_ipu.core.primitive import Primitive
from pag_ipu.core.record import Node
from pag_ipu.core.tensor import Tensor
from pag_ipu.ops.batching import along
from pag_ipu.ops.creation import zeros
from pag_ipu.ops.operands import as_axis, as_tensor, widen
from pag_ipu.ops.piecewise import nan_to_num
from pag_ipu.ops.rearrange import ravel
from pag_ipu.ops.reductions import full_width
from pag_ipu.ops.scatter import flat_places, take_checked
from pag_ipu.ops.shape import resized


def _write_top(g: Writer, node: Node, x: str, k: int, axis: int, largest: bool) -> str:
    if node.inputs[0].dtype.is_floating_point:  # -0.0 ranks just below 0.0.
        x = g.Where(g.And(g.Equal(x, 0.0), g.Less(g.Reciprocal(x), 0.0)), -1e-45, x)
    return g.cast(g.node("TopK", [x, [k]], 2, axis=axis, largest=int(largest))[1], np.int32)


_top_indices = Primitive(
    "topk",
    lambda x, k, axis, largest: popxl.ops.topk(x, k, axis, largest, sorted=True)[1],
    costly=True,
    onnx=_write_top,
    batch=along("axis"),
)


def _ranking(x: Tensor, k: int, axis: int, largest: bool) -> Tensor:
    if not k or not x.size:
        return zeros(resized(x.shape, axis, k), popxl.int32)
    # Poplar gives NaN no place in the order. NumPy puts it above everything.
    keys = nan_to_num(widen(full_width(x)), nan=np.inf, neginf=-np.inf)
    return _top_indices(keys, k=k, axis=axis, largest=bool(largest))


@op
def topk(x: Any, k: int, axis: int = -1, largest: bool = True) -> tuple[Tensor, Tensor]:
    """The `k` largest or smallest values along `axis`, the most extreme first, and their int32 indices."""
    x, k = as_tensor(x), operator.index(k)
    axis = as_axis(axis, x.ndim)
    if not 0 <= k <= x.shape[axis]:
        raise ValueError(f"k must be from 0 to {x.shape[axis]}, the length of axis {axis} of {x._value}, but got {k}")
    indices = _ranking(x, k, axis, largest)
    return take_checked(ravel(x), flat_places(x, indices, axis)), indices


@op
def sort(x: Any, axis: int | None = -1, *, descending: bool = False) -> Tensor:
    """The values in order along `axis`, with NaN as the largest. The gradient follows each to its place."""
    x = ravel(x) if axis is None else as_tensor(x)
    axis = as_axis(axis or 0, x.ndim)
    return topk(x, x.shape[axis], axis, largest=descending)[0]


@op
def argsort(x: Any, axis: int | None = -1, *, descending: bool = False) -> Tensor:
    """Equal elements may come in any order on an IPU."""
    x = ravel(x) if axis is None else as_tensor(x)
    axis = as_axis(axis or 0, x.ndim)
    return _ranking(x, x.shape[axis], axis, largest=descending)
