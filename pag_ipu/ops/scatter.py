"""Reading and adding at places that tensors of indices name."""

from __future__ import annotations

import math
import operator
from typing import Any, Sequence

import numpy as np

from pag_ipu.backend import popxl
from pag_ipu.core.origin import op
from pag_ipu.core.tensor import Tensor
from pag_ipu.ops.creation import broadcast_to, zeros
from pag_ipu.ops.logic import where
from pag_ipu.ops.lookup import checked_indices, index_add, take
from pag_ipu.ops.operands import as_axes, as_axis, as_shape, as_tensor, convert, known_data, same_dtype, widen
from pag_ipu.ops.rearrange import ravel
from pag_ipu.ops.reductions import full_width
from pag_ipu.ops.shape import moveaxis, reshape, resized


def indices_into(x: Tensor, axis: int, indices: Any, wraps: bool = True) -> Tensor:
    """`checked_indices` for one axis of `x`."""
    checked = checked_indices(indices, x.shape[axis], wraps=wraps)
    if checked.size and not x.shape[axis]:
        raise IndexError(f"axis {axis} of {x._value} is empty, so no index fits it")
    return checked


def take_checked(table: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    """`gather` for indices that are known to be in range."""
    if indices.size and table.size:
        return take(table, indices, axis=axis)
    return zeros((*table.shape[:axis], *indices.shape, *table.shape[axis + 1 :]), table.dtype)


def flat_places(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    """Where in `ravel(x)` the elements lie that `take_along_axis` picks."""
    if indices.ndim != x.ndim or any(
        size != have and 1 not in (size, have) for size, have in zip(resized(x.shape, axis, 1), indices.shape)
    ):
        raise ValueError(
            f"indices {indices._value} must have the rank of {x._value}, and broadcast but for axis {axis}"
        )
    outer, inner = math.prod(x.shape[:axis]), math.prod(x.shape[axis + 1 :])
    starts = np.add.outer(np.arange(outer) * x.shape[axis] * inner, np.arange(inner))
    return (indices if inner == 1 else indices * inner) + starts.reshape(resized(x.shape, axis, 1))


@op
def take_along_axis(x: Any, indices: Any, axis: int | None = -1) -> Tensor:
    """`np.take_along_axis`. Repeated indices add up in the gradient."""
    x = ravel(x) if axis is None else as_tensor(x)
    axis = as_axis(axis or 0, x.ndim)
    return take_checked(ravel(x), flat_places(x, indices_into(x, axis, indices), axis))


def _add_rows(table: Tensor, rows: Tensor, values: Tensor) -> Tensor:
    table, values = full_width(table), full_width(values)
    return convert(index_add(widen(table), rows, widen(values)), table.dtype) if values.size else table


@op
def scatter_add(x: Any, indices: Any, values: Any, axis: int = 0) -> Tensor:
    """A copy of `x` with `values` added at `indices` along `axis`. Repeated indices add up.

    Indices of the rank of `x` name elements, as in `take_along_axis`. A vector names whole slices, as in `gather`.
    `values` broadcasts to what that op would return.
    """
    x, values = same_dtype(x, values)
    axis = as_axis(axis, x.ndim)
    indices = indices_into(x, axis, indices)
    if indices.ndim == 1:
        slices = broadcast_to(widen(values), resized(x.shape, axis, indices.size))
        total = moveaxis(_add_rows(moveaxis(x, axis, 0), indices, moveaxis(slices, axis, 0)), 0, axis)
    else:
        places = flat_places(x, indices, axis)
        total = reshape(_add_rows(ravel(x), ravel(places), ravel(broadcast_to(widen(values), places.shape))), x.shape)
    return convert(total, x.dtype)


@op
def segment_sum(data: Any, segment_ids: Any, num_segments: int) -> Tensor:
    """Row `k` is the sum of the rows of `data` whose id is `k`. Ids come in any order; a negative one drops its row."""
    data, ids = as_tensor(data), as_tensor(segment_ids)
    if data.shape[: ids.ndim] != ids.shape or not ids.ndim:
        raise ValueError(f"needs one id for each row of {data._value}, but got {ids._value}")
    if ids.size and (ids.dtype.is_floating_point or ids.dtype == popxl.bool):
        raise TypeError(f"segment_ids must be integers, but got {ids._value}")
    totals = zeros((operator.index(num_segments), *data.shape[ids.ndim :]), data.dtype)
    ids = convert(ids, popxl.int32)
    known = known_data(ids)
    kept = where(reshape(ids < 0, ids.shape + (1,) * (data.ndim - ids.ndim)), False, data)
    rows = indices_into(totals, 0, where(ids < 0, 0, ids) if known is None else np.maximum(known, 0))
    return _add_rows(totals, ravel(rows), reshape(kept, (ids.size, *totals.shape[1:])))


def combined_index(indices: Sequence[Tensor], sizes: Sequence[int]) -> Tensor:
    """`np.ravel_multi_index` for checked indices."""
    combined = indices[0]
    for index, size in zip(indices[1:], sizes[1:]):
        combined = combined * size + index
    return combined


def merged_axes(x: Tensor, axes: Sequence[int], at: int) -> Tensor:
    """`x` with `axes` made into one, which stands at position `at`."""
    others = [size for axis, size in enumerate(x.shape) if axis not in axes]
    moved = moveaxis(x, axes, range(at, at + len(axes)))
    return reshape(moved, (*others[:at], math.prod(x.shape[axis] for axis in axes), *others[at:]))


@op
def multi_slice(t: Any, offsets: Any, dims: Sequence[int], sizes: Sequence[int]) -> Tensor:
    """Poplar's multiSlice: `n` windows of `t` on a new leading axis, for `offsets` of shape `(n, len(dims))`.

    Window `i` starts at `offsets[i, k]` on axis `dims[k]` and is `sizes[k]` long there. With `dims=[0]`, the gradient
    stays rows until it is needed whole.
    """
    t, offsets, lengths = as_tensor(t), as_tensor(offsets), as_shape(sizes)
    axes = as_axes(dims, t.ndim)
    if not axes or len(lengths) != len(axes) or offsets.shape[1:] != (len(axes),):
        raise ValueError(
            f"needs a size and a column of offsets for each of the dims {list(axes)}, "
            f"but got sizes {list(lengths)} and offsets {offsets._value}"
        )
    known = known_data(offsets)
    windows = []
    for k, (axis, length) in enumerate(zip(axes, lengths)):
        if not 0 < length <= t.shape[axis]:
            raise ValueError(f"a window of {length} does not fit on axis {axis} of {t._value}")
        start = indices_into(t, axis, offsets[:, k : k + 1] if known is None else known[:, k : k + 1])
        if length > 1:
            first = known_data(start)
            start = indices_into(t, axis, (start if first is None else first) + np.arange(length))
        windows.append(reshape(start, (len(offsets), *resized((1,) * len(axes), k, length))))
    slices = take_checked(merged_axes(t, axes, 0), combined_index(windows, [t.shape[axis] for axis in axes]))
    return moveaxis(slices, range(1, len(axes) + 1), [axis + 1 for axis in axes])
