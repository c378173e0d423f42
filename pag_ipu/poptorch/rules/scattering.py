"""Combining the values that share an index: `scatter` and its relatives, segments and bags."""

from __future__ import annotations

import math
from typing import Any, Sequence

import numpy as np

from pag_ipu import ops
from pag_ipu.core.tensor import Tensor
from pag_ipu.ops.lookup import index_add
from pag_ipu.ops.operands import as_tensor, known_data, widen
from pag_ipu.ops.reductions import full_width
from pag_ipu.ops.scatter import take_checked
from pag_ipu.ops.segments import index_extreme
from pag_ipu.ops.shape import resized
from pag_ipu.poptorch.rules.checks import refuse_if, strict_indices
from pag_ipu.poptorch.rules.indexing import Rows, embedding, region
from pag_ipu.poptorch.rules.reductions import running
from pag_ipu.poptorch.rules.shapes import written
from pag_ipu.poptorch.rules.sorting import search
from pag_ipu.poptorch.rules.table import add

_SPELLINGS = {"add": "sum", "multiply": "prod", "amax": "max", "amin": "min"}


def _neutral(how: str, x: Tensor) -> Any:
    least, most = (-np.inf, np.inf) if x.dtype.is_floating_point else (-(2**31), 2**31 - 1)
    return {"sum": 0, "mean": 0, "prod": 1, "max": least, "min": most}[how]


def _counts(length: int, rows: Tensor) -> Tensor:
    return index_add(ops.zeros(length, np.int32), rows, ops.ones(rows.size, np.int32))[:, None]


def _products(table: Tensor, rows: Tensor, values: Tensor) -> Tensor:
    """PopXL scatters no products. These run along the sorted rows, so no derivative divides by an element."""

    def combine(earlier: Tensor, earlier_row: Tensor, later: Tensor, row: Tensor) -> list[Tensor]:
        return [ops.where(earlier_row == row, earlier, 1) * later, row]

    rows, order = ops.topk(rows, rows.size)
    products, _ = running(combine, [take_checked(values, order), rows[:, None]], 0)
    return table * written(ops.ones_like(table), rows, products)


def _combined(table: Tensor, rows: Tensor, values: Tensor, how: str | None, include_self: bool = True) -> Tensor:
    """The matrix `table` with `values` combined into its `rows`, which are checked. With no `how`, the last wins."""
    if how is None:
        return written(table, rows, values)
    how, dtype = _SPELLINGS.get(how, how), table.dtype
    table, values = widen(full_width(table)), widen(full_width(values))
    counts = _counts(len(table), rows) if how == "mean" or not include_self else None
    if not include_self:
        table = ops.where(counts, _neutral(how, table), table)
    if how in ("max", "min"):
        return ops.cast(index_extreme(table, rows, values, reduction=how), dtype)
    total = (_products if how == "prod" else index_add)(table, rows, values)
    if counts is not None and how == "mean":
        divisor = ops.cast(counts + 1 if include_self else ops.maximum(counts, 1), total.dtype)
        total = total / divisor if dtype.is_floating_point else total // divisor
    return ops.cast(total, dtype)


def _scatter(
    x: Tensor, dim: int, index: Tensor, source: Any, reduce: str | None = None, include_self: bool = True
) -> Tensor:
    if not index.size:
        return x
    dim %= x.ndim
    part = x[region(index, dim)]
    rows = Rows.of(part, dim, index)
    values = source[region(index)] if isinstance(source, Tensor) else ops.full(index.shape, source, x.dtype)
    table = _combined(rows.matrix(part), rows.indices, rows.matrix(ops.cast(values, x.dtype)), reduce, include_self)
    if part.shape == x.shape:
        return rows.restored(table, x.shape)
    return written(x, region(index, dim), rows.restored(table, part.shape))


def _index_reduce(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str | None = None, include_self: bool = True
) -> Tensor:
    if not index.size:
        return x
    dim %= x.ndim
    rows = Rows(strict_indices(x, dim, index), [dim, *[axis for axis in range(x.ndim) if axis != dim]], 1)
    values = rows.matrix(ops.cast(source, x.dtype).reshape(resized(x.shape, dim, index.size)))
    return rows.restored(_combined(rows.matrix(x), rows.indices, values, reduce, include_self), x.shape)


def _max_unpool(x: Tensor, indices: Tensor, size: Sequence[int], *geometry: Any) -> Tensor:
    """Where windows overlap, torch gives each of them the gradient of the place that they share."""
    x, indices = (each.reshape(math.prod(x.shape[: -len(size)]), -1) for each in (x, indices))
    placed = _scatter(ops.zeros((len(x), math.prod(size)), x.dtype), 1, indices, x.detach())
    return _scatter(placed, 1, indices, ops.where(ops.isfinite(x), x - x.detach(), 0), "sum")


def _segments(ends: Tensor, count: int) -> Tensor:
    """The number of the segment that each of `count` places lies in, from the places where segments end."""
    known = known_data(ends)
    if known is not None and known.ndim == 1:
        return as_tensor(np.searchsorted(known, np.arange(count), "right"))
    return search(ends, ops.broadcast_to(np.arange(count), (*ends.shape[:-1], count)), right=True)


def _segment_reduce(
    data: Tensor,
    reduce: str,
    lengths: Any = None,
    indices: Any = None,
    offsets: Any = None,
    axis: int = 0,
    unsafe: bool = False,
    initial: Any = None,
) -> Tensor:
    axis, how = axis % data.ndim, _SPELLINGS.get(reduce, reduce)
    if offsets is None:
        offsets = ops.pad(ops.cumsum(lengths, -1), [(0, 0)] * axis + [(1, 0)])
        if not unsafe:
            refuse_if(offsets[..., -1] != data.shape[axis], f"the lengths must add up to {data.shape[axis]}")
    sizes = offsets[..., 1:] - offsets[..., :-1]
    refuse_if(sizes < 0, "a segment cannot have a negative length")
    # What lies before the first segment or after the last goes to one more at that end.
    trailing = (1,) * (data.ndim - axis - 1)
    index = _segments(offsets, data.shape[axis])
    index = ops.broadcast_to(index.reshape(index.shape + trailing), data.shape)
    start = _neutral(how, data) if initial is None else initial
    totals = ops.full(resized(data.shape, axis, sizes.shape[-1] + 2), start, data.dtype)
    totals = ops.slice(_scatter(totals, axis, index, data, "sum" if how == "mean" else how), 1, -1, axis=axis)
    if how != "mean":
        return totals
    sizes = ops.cast(sizes.reshape(sizes.shape + trailing), data.dtype)
    return totals / (sizes if initial is None else ops.maximum(sizes, 1))


def _embedding_bag(
    table: Tensor,
    indices: Tensor,
    offsets: Tensor,
    by_count: bool = False,
    mode: int = 0,
    sparse: bool = False,
    weights: Any = None,
    include_last_offset: bool = False,
    padding_index: int = -1,
) -> Any:
    count = offsets.size - include_last_offset
    if not indices.size:
        return 0
    ends = ops.pad(offsets[1:], (0, 1 - include_last_offset), constant_values=indices.size)
    refuse_if(ops.any(ends < offsets[:count]) | (offsets[0] != 0), "the offsets must rise from 0 to the input's length")
    known = known_data(offsets)
    bags = _segments(ends if known is None else as_tensor(np.append(known[1:], indices.size)[:count]), indices.size)
    # Padding goes to a bag of its own.
    bags = bags if padding_index < 0 else ops.where(indices == padding_index, count, bags)
    rows = embedding(table, indices, -1, by_count)
    rows = rows if weights is None else rows * ops.cast(weights, rows.dtype)[:, None]
    empty = ops.zeros((count + 1, table.shape[1]), table.dtype)
    return _combined(empty, bags, rows, ("sum", "mean", "max")[mode], include_self=mode == 0)[:count]


def _index_add(x: Tensor, dim: int, index: Tensor, source: Tensor, alpha: float = 1) -> Tensor:
    return _index_reduce(x, dim, index, source if alpha == 1 else source * alpha, "sum")


add(
    {
        "scatter scatter_reduce": _scatter,
        "scatter_add": lambda x, dim, index, source: _scatter(x, dim, index, source, "sum"),
        "index_reduce index_copy": _index_reduce,
        "index_add": _index_add,
    },
    lifts_scalars=True,
)
add(
    {
        "max_unpool2d max_unpool3d": _max_unpool,
        "segment_reduce": _segment_reduce,
        "_embedding_bag _embedding_bag_forward_only": _embedding_bag,
    }
)
