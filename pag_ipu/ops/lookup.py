"""Looking up slices by index, its transpose, and gradients that stay rows."""

from __future__ import annotations

import math
from typing import Any, Sequence

import numpy as np

from pag_ipu.backend import popxl
from pag_ipu.core.definition import Writer
from pag_ipu.core.origin import op
from pag_ipu.core.primitive import jointly_linear, linear
from pag_ipu.core.record import Node
from pag_ipu.core.state import has_state
from pag_ipu.core.tensor import Rows, Tensor
from pag_ipu.ops.batching import Batch, merged
from pag_ipu.ops.creation import zeros
from pag_ipu.ops.faults import FAULT, flag_fault
from pag_ipu.ops.logic import where
from pag_ipu.ops.narrow_ints import SHORTS, in_int32
from pag_ipu.ops.operands import as_axis, as_tensor, convert, host_array, is_tensor, known_data, widen
from pag_ipu.ops.shape import concat, moveaxis, reshape

# The index in `Rows` that names no row.
NO_ROW = 2**31 - 1


def _take_transpose(g: Tensor, table: Tensor, indices: Tensor, axis: int) -> Tensor | Rows:
    flat = reshape(indices, -1)
    values = reshape(g, (*table.shape[:axis], indices.size, *table.shape[axis + 1 :]))
    if axis == 0:
        return Rows(flat, values)
    values = widen(moveaxis(values, axis, 0))
    return moveaxis(index_add(zeros((table.shape[axis], *values.shape[1:])), flat, values), 0, axis)


def emit_into_rows(table: Any, indices: Any, values: Any, reduction: str = "sum") -> Any:
    count, width = indices.shape[0], math.prod(table.shape[1:])
    flat_table = popxl.ops.reshape_(table, (table.shape[0], width))
    indices = popxl.ops.reshape_(indices, (count, 1))
    if count == 1:  # PopXL takes a single index against wider data for a partial broadcast, which it refuses.
        indices = popxl.ops.add(indices, popxl.ops.init((1, width), indices.dtype))
    flat_values = popxl.ops.reshape_(values, (count, width))
    return popxl.ops.reshape_(
        popxl.ops.scatter_reduce(flat_values, indices, reduction, flat_table, axis=0), table.shape
    )


def write_into_rows(g: Writer, node: Node, table: str, indices: str, values: str, reduction: str = "add") -> str:
    # Not ScatterND, whose threads in ONNX Runtime race on a repeated index.
    shape = node.inputs[2].shape
    places = g.Expand(g.Reshape(indices, [-1] + [1] * (len(shape) - 1)), shape)
    return g.ScatterElements(table, places, values, reduction=reduction)


def real_rows(indices: Any) -> Any:
    """PopXL indices with row 0 in place of `NO_ROW`."""
    gaps = popxl.ops.equal(indices, popxl.constant(NO_ROW, popxl.int32))
    return popxl.ops.where(gaps, popxl.constant(0, popxl.int32), indices)


def end_to_end(batch: Batch, position: int, length: int) -> Tensor:
    """That input's indices, for the elements' tables of `length` rows laid end to end."""
    indices = batch.whole(position)
    return indices + (np.arange(batch.size) * length).reshape(-1, *[1] * (indices.ndim - 1))


def _batch_take(batch: Batch, table: Tensor, indices: Tensor, axis: int) -> Tensor:
    if not batch.mapped[1]:
        return batch.apply(table, indices, axis=axis + 1)
    if batch.mapped[0]:
        table, indices = merged(table, axis), end_to_end(batch, 1, table.shape[axis + 1])
    return moveaxis(batch.apply(table, indices), axis, 0)


def _batch_with_gaps(batch: Batch, table: Tensor, indices: Tensor, axis: int) -> Tensor:
    if not all(batch.mapped):
        return _batch_take(batch, table, indices, axis)
    return batch.apply(merged(table), where(indices == NO_ROW, NO_ROW, end_to_end(batch, 1, table.shape[1])))


def batch_by_table(batch: Batch, table: Tensor, indices: Tensor, values: Tensor, **params: Any) -> Tensor:
    table, values = batch.whole(0), batch.whole(2)
    return batch.unmerged(batch.apply(merged(table), merged(end_to_end(batch, 1, table.shape[1])), merged(values)))


_take = linear(
    "take",
    in_int32(popxl.ops.gather, SHORTS),
    _take_transpose,
    onnx=lambda g, node, table, indices, axis: g.Gather(table, indices, axis=axis),
    batch=_batch_take,
)
_take_with_gaps = linear(
    "take",
    in_int32(lambda table, indices, axis: popxl.ops.gather(table, real_rows(indices), axis), SHORTS),
    _take_transpose,
    composite=lambda table, indices, axis: _take(table, where(indices == NO_ROW, 0, indices), axis=axis),
    batch=_batch_with_gaps,
)


def is_lookup(node: Node) -> bool:
    return node.primitive is _take


def has_own_look_up(x: Any) -> bool:
    """Such a table is not an input of a body. The body uses it from outside, so that it is never made whole."""
    return isinstance(x, Tensor) and x._value.variable is not None and x._value.variable.look_up is not None


def take(table: Tensor, indices: Tensor, axis: int, gaps: bool = False) -> Tensor:
    """With `gaps`, an index on axis 0 may be `NO_ROW`. That reads row 0, which the caller must replace by zeros."""
    variable = table._value.variable
    if variable is not None and variable.look_up is not None and axis == 0:
        return variable.look_up(indices, gaps)
    return (_take_with_gaps if gaps else _take)(table, indices, axis=axis)


# Like `take`, it does not check its int32 indices: pass them through `checked_indices`. They are a vector.
index_add = jointly_linear(
    "index_add",
    emit_into_rows,
    lambda g, position, table, indices, values: g if position == 0 else take(g, indices, axis=0),
    onnx=write_into_rows,
    batch=batch_by_table,
)


def checked_indices(indices: Any, size: int, what: str = "an index", wraps: bool = True) -> Tensor:
    """int32 indices from 0 up, for an axis of length `size`. With `wraps`, negative ones count from the end.

    Constants are checked now. Under `compile` or a `Trainer`, a bad one is replaced by 0 and makes the run raise.
    """
    data = known_data(as_tensor(indices)) if is_tensor(indices) else host_array(indices)
    if data is not None:
        if data.size and data.dtype.kind not in "iu":
            raise TypeError(f"indices must be integers, but got {data.dtype}")
        outside = data[(data < -size * wraps) | (data >= size)]
        if outside.size:
            raise IndexError(f"index {outside[0]} is out of range for an axis of length {size}")
        return as_tensor(data.astype(np.int64) % max(size, 1))
    tensor = as_tensor(indices)
    if not tensor.dtype.is_int or tensor.dtype == popxl.bool:
        raise TypeError(f"indices must be integers, but got {tensor._value}")
    wrapped = convert(tensor, popxl.int32)
    if tensor.dtype.is_signed and wraps:
        wrapped = where(wrapped < 0, wrapped + size, wrapped)
    if not has_state(FAULT) or not wrapped.size:
        return wrapped
    bad = (wrapped < 0) | (wrapped > size - 1)
    flag_fault(bad, IndexError, f"{what} is out of range for an axis of length {size}")
    return where(bad, 0, wrapped)


@op
def gather(t: Any, indices: Any, axis: int = 0) -> Tensor:
    """`np.take`. Repeated indices add up in the gradient, which on axis 0 stays rows until it is needed whole."""
    t = as_tensor(t)
    axis = as_axis(axis, t.ndim)
    indices = checked_indices(indices, t.shape[axis])
    if indices.size and not t.shape[axis]:
        raise IndexError(f"axis {axis} of {t._value} is empty, so nothing can be taken from it")
    if not indices.size or not t.size:
        return zeros((*t.shape[:axis], *indices.shape, *t.shape[axis + 1 :]), t.dtype)
    return take(t, indices, axis=axis)


def join_rows(parts: Sequence[Rows]) -> Rows:
    return Rows(concat([part.indices for part in parts]), concat([part.values for part in parts]))


def add_rows(dense: Tensor | None, rows: Rows, shape: tuple[int, ...]) -> Tensor:
    """`dense`, or zeros of `shape`, plus `rows`, in float32."""
    indices = where(rows.indices == NO_ROW, 0, rows.indices)
    return index_add(zeros(shape) if dense is None else widen(dense), indices, widen(rows.values))
