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
from pag_ipu.ops.logic import where
from pag_ipu.ops.operands import as_axis, as_tensor, convert, widen
from pag_ipu.ops.piecewise import isnan, minimum, nan_to_num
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


def search(ordered: Tensor, values: Tensor, right: bool) -> Tensor:
    """How many of each row of `ordered` come before each of `values`, by bisection."""
    if ordered.dtype != values.dtype:
        dtype = popxl.float32 if ordered.dtype.is_floating_point or values.dtype.is_floating_point else popxl.int32
        ordered, values = convert(ordered, dtype), convert(values, dtype)
    rows, length = (values.ravel() if ordered.ndim == 1 else values).detach(), ordered.shape[-1]
    count, flat = zeros(rows.shape, np.int32), ravel(ordered.detach())
    for bit in reversed(range(length.bit_length())):
        tried = minimum(count + 2**bit, length)
        found = take_checked(flat, flat_places(ordered, tried - 1, ordered.ndim - 1))
        is_after = found > rows if right else found >= rows
        if found.dtype.is_floating_point:
            is_after |= isnan(found) & ~isnan(rows) if right else isnan(found)
        count = where(is_after, count, tried)
    return count.reshape(values.shape)


@op
def searchsorted(a: Any, v: Any, side: str = "left") -> Tensor:
    """The int32 places for `v` in the sorted vector `a`, in log2(len(a)) lookups. NaN is the largest."""
    a = as_tensor(a)
    if side not in ("left", "right"):
        raise ValueError(f"side is 'left' or 'right', not {side!r}")
    if a.ndim != 1:
        raise ValueError(f"needs a sorted vector, but got {a._value}; for a stack of them, use pag.vmap")
    return search(a, as_tensor(v), side == "right")
