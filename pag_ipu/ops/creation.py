"""Tensors made from nothing, and the ops that only copy or convert."""

from __future__ import annotations

from typing import Any, Sequence

import numpy as np

from pag_ipu.backend import popxl
from pag_ipu.core.definition import Role
from pag_ipu.core.origin import op, placed
from pag_ipu.core.primitive import Primitive, linear
from pag_ipu.core.record import Spec, Value
from pag_ipu.core.tensor import Tensor
from pag_ipu.ops.float32_sums import as_total, is_total, keeps_totals, unrounded
from pag_ipu.ops.narrow_ints import emit_zeros, in_int32
from pag_ipu.ops.off_chip import is_off_chip, row_by_row
from pag_ipu.ops.operands import as_dtype, as_shape, as_tensor, convert, host_array, is_tensor

_zeros = Primitive(
    "zeros",
    emit_zeros,
    onnx=lambda g, node, shape, dtype: g.zeros(shape, dtype),
    types=lambda shape, dtype: Spec(shape, dtype, None),
    role=Role.ZEROS,
)
_identity = linear(
    "identity", lambda x: popxl.ops.identity(x), lambda g, x: g, passes_rows=True, keeps_variable=True, onnx="Identity"
)
_stop_gradient = Primitive("stop_gradient", lambda x: x, keeps_variable=True, view=True, forwards=True)


def _emit_broadcast(x: Any, shape: tuple[int, ...]) -> Any:
    # PopXL has no broadcast op, but its binary ops broadcast.
    combine = popxl.ops.logical_or if x.dtype == popxl.bool else popxl.ops.add_
    return combine(popxl.ops.init(shape, x.dtype), x)


_broadcast = linear(
    "broadcast_to",
    in_int32(_emit_broadcast),
    lambda g, x, shape: g,
    onnx=lambda g, node, x, shape: g.Expand(x, shape),
    role=Role.BROADCAST,
    view=True,
    batch=lambda batch, x, shape: batch.apply(*batch.aligned(len(shape)), shape=(batch.size, *shape)),
)


@op
def broadcast_to(x: Any, shape: int | Sequence[int]) -> Tensor:
    """`x` repeated to `shape`. On an IPU the result takes its full size in memory."""
    x, shape = as_tensor(x), as_shape(shape)
    if x.ndim > len(shape) or any(have not in (1, want) for have, want in zip(x.shape[::-1], shape[::-1])):
        raise ValueError(f"{x._value} does not broadcast to shape {shape}")
    return x if x.shape == shape else _broadcast(x, shape=shape)


@op
def zeros(shape: int | Sequence[int], dtype: Any = np.float32) -> Tensor:
    """A tensor of zeros, in NumPy's or PopXL's `dtype`. No constant of that size is stored in the program."""
    shape = as_shape(shape)
    if any(size < 0 for size in shape):
        raise ValueError(f"shape {shape} has a negative size")
    return _zeros(shape=shape, dtype=as_dtype(dtype))


def zeros_of(like: Spec | Value) -> Tensor:
    """Zeros of that type, on that IPU."""
    with placed(like.ipu):
        return zeros(like.shape, like.dtype)


@op
def full(shape: int | Sequence[int], fill_value: Any, dtype: Any = None) -> Tensor:
    """`fill_value` broadcast to `shape`, by default in its own dtype. If it is a tensor, it gets a gradient."""
    return broadcast_to(fill_value if dtype is None else cast(fill_value, dtype), shape)


@op
def ones(shape: int | Sequence[int], dtype: Any = np.float32) -> Tensor:
    """A tensor of ones, in NumPy's or PopXL's `dtype`."""
    return full(shape, 1, dtype)


@op
def zeros_like(x: Any, dtype: Any = None) -> Tensor:
    """Zeros with the shape of `x`, and by default its dtype. No gradient reaches `x`."""
    x = as_tensor(x)
    return zeros(x.shape, x.dtype if dtype is None else dtype)


@op
def ones_like(x: Any, dtype: Any = None) -> Tensor:
    """Ones with the shape of `x`, and by default its dtype. No gradient reaches `x`."""
    return full_like(x, 1, dtype)


@op
def full_like(x: Any, fill_value: Any, dtype: Any = None) -> Tensor:
    """`full` with the shape of `x`, and by default its dtype. No gradient reaches `x`."""
    x = as_tensor(x)
    return full(x.shape, fill_value, x.dtype if dtype is None else dtype)


@op
def arange(start: float, stop: float | None = None, step: float = 1, dtype: Any = None) -> Tensor:
    """`np.arange`, as a constant of 32 bits unless `dtype` is given. The bounds are numbers, not tensors."""
    values = np.arange(0, start, step) if stop is None else np.arange(start, stop, step)
    return as_tensor(values, dtype)


@op
def cast(x: Any, dtype: Any) -> Tensor:
    """`x` as NumPy's or PopXL's `dtype`. Floats become integers by dropping the fraction, and carry no gradient."""
    dtype = as_dtype(dtype)
    if not is_tensor(x):
        data = host_array(x)
        if dtype == popxl.bool:
            return as_tensor(data != 0)
        return as_tensor(data.astype(np.int64) if dtype.is_int and data.dtype.kind == "f" else data, dtype)
    x = as_tensor(x)
    if is_off_chip(x):
        return row_by_row(x, dtype, lambda rows: convert(rows, dtype))
    if dtype == popxl.float16 and x.size == 1 and x.dtype in (popxl.int32, popxl.uint32):
        return as_total(convert(x, popxl.float32), dtype)  # It may be a count.
    return convert(unrounded(x) if is_total(x) and dtype != x.dtype else x, dtype)


@op
def identity(x: Any) -> Tensor:
    """A copy of `x`, which outlives an `ops.write_` to it."""
    return _identity(as_tensor(x))


@op
@keeps_totals
def stop_gradient(x: Any) -> Tensor:
    """The value of `x` as a constant, for every tape and in both modes."""
    x = as_tensor(x)
    if is_off_chip(x):
        return row_by_row(x, x.dtype, _stop_gradient)
    return _stop_gradient(x if x._value.storage is None else _identity(x))
