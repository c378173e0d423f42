"""Reductions and running totals. float16 is worked in float32 and rounded once."""

from __future__ import annotations

import math
from functools import partial
from typing import Any, Callable, Sequence

from pag_ipu.backend import popxl
from pag_ipu.core.definition import Writer
from pag_ipu.core.origin import op
from pag_ipu.core.primitive import Call, Primitive, Tangent, linear
from pag_ipu.core.record import Node
from pag_ipu.core.tensor import Tensor
from pag_ipu.ops.arithmetic import add, mul
from pag_ipu.ops.batching import along
from pag_ipu.ops.creation import broadcast_to, cast, ones, stop_gradient, zeros
from pag_ipu.ops.elementwise import chain
from pag_ipu.ops.float32_sums import keeps_totals
from pag_ipu.ops.logic import where
from pag_ipu.ops.operands import Axes, as_axes, as_axis, as_float, as_tensor, convert, widen
from pag_ipu.ops.piecewise import abs, isfinite, isnan
from pag_ipu.ops.powers import pow, sqrt, square
from pag_ipu.ops.rearrange import diagonal, pad_axis, ravel
from pag_ipu.ops.shape import kept_shape, moveaxis, reshape, slice, split, sum


def _result_shape(x: Tensor, axis: Axes, keepdims: bool) -> Sequence[int]:
    axes = as_axes(axis, x.ndim)
    return kept_shape(x.shape, axes) if keepdims else [size for i, size in enumerate(x.shape) if i not in axes]


def _count(x: Tensor, axis: Axes) -> int:
    return math.prod(x.shape[i] for i in as_axes(axis, x.ndim))


def full_width(x: Tensor) -> Tensor:
    """bool and small integers as int32, since Poplar reduces and sorts no narrower integer."""
    return x if x.dtype.is_floating_point or x.dtype == popxl.uint32 else convert(x, popxl.int32)


def _attained(call: Call) -> tuple[Tensor, Tensor]:
    """Which elements are the extreme, and how many of them share it."""
    hits = (call.inputs[0] == call.outputs[0]) | isnan(call.inputs[0])
    return hits, sum(cast(hits, popxl.float32), call.params["axes"], keepdims=True)


def _extreme_vjp(call: Call, gradients: Sequence[Tensor], needed: Sequence[bool]) -> list[Tangent]:
    hits, count = _attained(call)
    return [where(hits, convert(widen(gradients[0]) / count, gradients[0].dtype), 0)]


def _extreme_jvp(call: Call, tangents: Sequence[Any]) -> list[Tangent]:
    hits, count = _attained(call)
    return [sum(where(hits, widen(tangents[0]), 0), call.params["axes"], keepdims=True) / count]


def _write_extreme(op: str, g: Writer, node: Node, x: str, axes: tuple[int, ...]) -> str:
    extreme = g.node(op, [x, axes], 1)[0]
    # ONNX Runtime's reductions and pools may skip a NaN, but its sums do not.
    return g.Sub(extreme, g.ReduceSum(only_nans(g, x), axes)) if node.inputs[0].dtype.is_floating_point else extreme


def only_nans(g: Writer, x: str) -> str:
    return g.Where(g.IsNaN(x), x, 0.0)


def _write_position(op: str, g: Writer, node: Node, x: str, dim: int) -> str:
    place = g.node(op, [x], 1, axis=dim, keepdims=0)[0]
    if node.inputs[0].dtype.is_floating_point:
        nans = g.cast(g.IsNaN(x), popxl.int32)
        found = g.cast(g.ReduceMax(nans, [dim], keepdims=0), popxl.bool)
        place = g.Where(found, g.ArgMax(nans, axis=dim, keepdims=0), place)
    return g.cast(place, popxl.int32)


_max = Primitive(
    "max",
    lambda x, axes: popxl.ops.max(x, list(axes), keepdims=True),
    _extreme_vjp,
    _extreme_jvp,
    onnx=partial(_write_extreme, "ReduceMax"),
    batch=along("axes"),
)
_min = Primitive(
    "min",
    lambda x, axes: popxl.ops.min(x, list(axes), keepdims=True),
    _extreme_vjp,
    _extreme_jvp,
    onnx=partial(_write_extreme, "ReduceMin"),
    batch=along("axes"),
)
_argmax = Primitive("argmax", popxl.ops.argmax, onnx=partial(_write_position, "ArgMax"), batch=along("dim"))
_argmin = Primitive("argmin", popxl.ops.argmin, onnx=partial(_write_position, "ArgMin"), batch=along("dim"))


def _require_elements(x: Tensor, axis: Axes) -> None:
    if not _count(x, axis):
        raise ValueError(f"needs at least one element to choose from, but {x._value} has none along axis {axis}")


def _extreme(primitive: Primitive, x: Any, axis: Axes, keepdims: bool) -> Tensor:
    x = as_tensor(x)
    _require_elements(x, axis)
    shape = _result_shape(x, axis, keepdims)
    if not x.size:
        return zeros(shape, x.dtype)
    axes = tuple(sorted(i for i in as_axes(axis, x.ndim) if x.shape[i] > 1))
    return reshape(convert(primitive(full_width(x), axes=axes), x.dtype) if axes else x, shape)


@op
def max(x: Any, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Tied maxima share the gradient equally."""
    return _extreme(_max, x, axis, keepdims)


@op
def min(x: Any, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Tied minima share the gradient equally."""
    return _extreme(_min, x, axis, keepdims)


def _position(primitive: Primitive, x: Any, axis: int | None, keepdims: bool) -> Tensor:
    x = full_width(as_tensor(x))
    _require_elements(x, axis)
    shape = _result_shape(x, axis, keepdims)
    if not x.size:
        return zeros(shape, popxl.int32)
    return reshape(primitive(ravel(x), dim=0) if axis is None else primitive(x, dim=as_axis(axis, x.ndim)), shape)


@op
def argmax(x: Any, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """The int32 place of the largest element along `axis`, or in `ravel(x)`. An IPU may pick any of a tie."""
    return _position(_argmax, x, axis, keepdims)


@op
def argmin(x: Any, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """The int32 place of the smallest element along `axis`, or in `ravel(x)`. An IPU may pick any of a tie."""
    return _position(_argmin, x, axis, keepdims)


@op
def any(x: Any, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Whether some element along `axis` is nonzero. NaN counts as nonzero."""
    return sum(cast(x, bool), axis, keepdims) > 0


@op
def all(x: Any, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Whether every element along `axis` is nonzero. It is true of none."""
    return sum(~cast(x, bool), axis, keepdims) == 0


@op
@keeps_totals
def mean(x: Any, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """float16 is summed in float32 and rounded once. An integer tensor raises. Of no elements it is NaN."""
    x = as_float(x)
    return convert(sum(widen(x), axis, keepdims) / _count(x, axis), x.dtype)


def _over(reduce: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, axes: reduce(x, list(axes), keepdims=True)


# One fused PopXL op each, for float32 that is not empty. They keep the axes.
plain_mean = linear(
    "mean",
    _over(popxl.ops.mean),
    lambda g, x, axes: broadcast_to(g * (g.size / x.size), x.shape),
    onnx=lambda g, node, x, axes: g.ReduceMean(x, axes),
    batch=along("axes"),
)
sum_of_squares = Primitive(
    "sum_of_squares",
    _over(popxl.ops.sumsquare),
    lambda call, gradients, needed: [chain(gradients[0] * 2, call.inputs[0])],
    lambda call, tangents: [sum(chain(tangents[0], call.inputs[0]), call.params["axes"], keepdims=True) * 2],
    onnx=lambda g, node, x, axes: g.ReduceSumSquare(x, axes),
    batch=along("axes"),
)


def corrected_mean(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    """`plain_mean`, less its own rounding, as in the corrected two-pass algorithm. That of equal elements is exact."""
    rough = stop_gradient(plain_mean(x, axes=axes))
    return rough + plain_mean(x - rough, axes=axes)


@op
def var(x: Any, axis: Axes = None, keepdims: bool = False, *, ddof: float = 0) -> Tensor:
    """The mean is taken off first, so a large offset costs no accuracy. The divisor is the count less `ddof`."""
    x = as_float(x)
    wide, axes, divisor = widen(x), as_axes(axis, x.ndim), _count(x, axis) - ddof
    squares = sum_of_squares(wide - corrected_mean(wide, axes), axes=axes) if x.size and axes else wide - wide
    squares = sum(squares, axes, keepdims)
    return convert(squares / (divisor if divisor > 0 else 0), x.dtype)


@op
def std(x: Any, axis: Axes = None, keepdims: bool = False, *, ddof: float = 0) -> Tensor:
    """Where all the elements are equal, the gradient is 0."""
    x = as_float(x)
    variance = var(widen(x), axis, keepdims, ddof=ddof)
    return convert(where(variance == 0, 0, sqrt(variance)), x.dtype)


@op
def norm(x: Any, ord: float | None = None, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The vector norm of the elements along `axis`, however many axes that is. The gradient at 0 is 0.

    `ord` is 2 by default, and may be any number from 0 up, or plus or minus infinity.
    """
    x, ord = as_float(x), 2 if ord is None else ord
    if isinstance(ord, str) or not (ord >= 0 or ord == -math.inf):
        raise ValueError(f"ord must be a number from 0 up, or plus or minus infinity, but got {ord!r}")
    if ord == -math.inf:
        return min(abs(x), axis, keepdims)
    if ord in (0, 1) or not x.size:
        return cast(sum(x != 0 if ord == 0 else abs(x), axis, keepdims), x.dtype)
    if ord == math.inf:
        return max(abs(x), axis, keepdims)
    # Scaled so that no power overflows. A norm is homogeneous, so a constant scale changes no derivative.
    peak = widen(max(abs(stop_gradient(x)), axis, keepdims=True))
    scale = where(isfinite(peak) & (peak > 0), peak, 1)
    unit = where(peak == 0, 0, widen(x) / scale)
    total = sum(square(unit) if ord == 2 else pow(where(unit == 0, 0, abs(unit)), ord), axis, keepdims=True)
    root = where(peak == 0, 0, sqrt(total) if ord == 2 else pow(total, 1 / ord))
    return reshape(convert(root * scale, x.dtype), _result_shape(x, axis, keepdims))


@op
def prod(x: Any, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Multiplied pairwise, so that no derivative divides by an element, and zeros are right at every order."""
    x = full_width(as_tensor(x))
    axes, shape = as_axes(axis, x.ndim), _result_shape(x, axis, keepdims)
    if not x.size:
        return ones(shape, x.dtype)
    factors = reshape(moveaxis(widen(x), axes, range(len(axes))), (_count(x, axis), -1))
    while len(factors) > 1:
        factors = mul(*split(pad_axis(factors, 0, len(factors) % 2, 0, (1, 1)), 2))
    return reshape(convert(factors, x.dtype), shape)


def _running(combine: Callable[..., Tensor], neutral: int, x: Any, axis: int | None) -> Tensor:
    # PopXL's cumsum multiplies by an n x n triangle, which lets a later NaN into earlier sums. This takes log n steps.
    x = full_width(ravel(x) if axis is None else as_tensor(x))
    axis = as_axis(axis or 0, x.ndim)
    total, reach = widen(x), 1
    while reach < x.shape[axis]:
        total = combine(total, pad_axis(slice(total, 0, -reach, axis=axis), reach, 0, axis, (neutral, neutral)))
        reach *= 2
    return convert(total, x.dtype)


@op
def cumsum(x: Any, axis: int | None = None) -> Tensor:
    """Running sums along `axis`, or of `ravel(x)`, in log2(n) steps. A NaN reaches only the sums from its place on."""
    return _running(add, 0, x, axis)


@op
def cumprod(x: Any, axis: int | None = None) -> Tensor:
    """No derivative divides by an element, so zeros are right at every order."""
    return _running(mul, 1, x, axis)


@op
def trace(x: Any, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    """The sum of `diagonal(x, offset, axis1, axis2)`. As in NumPy, the axes default to the first two."""
    return sum(diagonal(x, offset, axis1, axis2), -1)
