"""Ops that move, repeat or blank out elements."""

from __future__ import annotations

import operator
from typing import Any, Sequence

import numpy as np

from pag_ipu.backend import popxl
from pag_ipu.core.definition import Writer
from pag_ipu.core.origin import op
from pag_ipu.core.primitive import linear
from pag_ipu.core.record import Node
from pag_ipu.core.tensor import Tensor
from pag_ipu.ops.batching import along
from pag_ipu.ops.creation import arange, broadcast_to, cast
from pag_ipu.ops.logic import where
from pag_ipu.ops.lookup import gather
from pag_ipu.ops.narrow_ints import in_int32
from pag_ipu.ops.operands import Axes, as_axes, as_axis, as_choices, as_shape, as_tensor, same_dtype, widen
from pag_ipu.ops.shape import concat, moveaxis, reshape, resized, slice


def _emit_flip(x: Any, axes: tuple[int, ...]) -> Any:
    # PopXL slices constants on the host, and ignores a negative step there. This copy is never a constant.
    x = popxl.ops.where(popxl.ops.init((), popxl.bool), x, x)
    return popxl.ops.slice(x, step=[-1] * len(axes), axis=list(axes))


def write_flip(g: Writer, node: Node, x: str, axes: tuple[int, ...]) -> str:
    return g.Slice(x, [-1] * len(axes), [-(2**62)] * len(axes), axes, [-1] * len(axes))


_flip = linear("flip", in_int32(_emit_flip), lambda g, x, axes: flip(g, axes), onnx=write_flip, batch=along("axes"))
_subsample = linear(
    "subsample",
    lambda x, step, axis: popxl.ops.subsample(x, list(resized((1,) * x.rank, axis, step))),
    lambda g, x, step, axis: slice(spread(g, step, axis), 0, x.shape[axis], axis=axis),
    onnx=lambda g, node, x, step, axis: g.Slice(x, [0], [2**62], [axis], [step]),
    batch=along("axis"),
)


def subsample(x: Tensor, step: int, axis: int) -> Tensor:
    """`x[::step]` along a non-negative axis, for a positive step."""
    if step == 1 or step >= x.shape[axis] or not x.size:
        return slice(x, 0, -(-x.shape[axis] // step), axis=axis)
    return _subsample(x, step=step, axis=axis)


def spread(x: Tensor, step: int, axis: int) -> Tensor:
    """`x` with `step - 1` zeros after each element along a non-negative axis."""
    spaced = pad_axis(expand_dims(x, axis + 1), 0, step - 1, axis + 1)
    return reshape(spaced, resized(x.shape, axis, x.shape[axis] * step))


def pad_axis(x: Tensor, before: int, after: int, axis: int, values: Sequence[Any] = (0, 0)) -> Tensor:
    """`x` between two runs of constant values along a non-negative axis."""
    leading, trailing = (
        [broadcast_to(cast(as_choices(x, value)[1], x.dtype), resized(x.shape, axis, size))] if size else []
        for size, value in zip((before, after), values)
    )
    return concat([*leading, x, *trailing], axis)


@op
def ravel(x: Any) -> Tensor:
    """The elements of `x` as a vector, with the last axis changing fastest."""
    x = as_tensor(x)
    return reshape(x, x.size)


@op
def squeeze(x: Any, axis: Axes = None) -> Tensor:
    """`x` without the axes `axis`, which must have length 1; by default, without all of that length."""
    x = as_tensor(x)
    dropped = [i for i, size in enumerate(x.shape) if size == 1] if axis is None else as_axes(axis, x.ndim)
    if any(x.shape[i] != 1 for i in dropped):
        raise ValueError(f"only an axis of length 1 can be removed, unlike axis {axis} of {x._value}")
    return reshape(x, [size for i, size in enumerate(x.shape) if i not in dropped])


@op
def expand_dims(x: Any, axis: int | Sequence[int]) -> Tensor:
    """`x` with new axes of length 1, whose places `axis` counts in the result."""
    x = as_tensor(x)
    ndim = x.ndim + len(as_shape(axis))
    added, sizes = as_axes(axis, ndim), iter(x.shape)
    return reshape(x, [1 if i in added else next(sizes) for i in range(ndim)])


@op
def stack(xs: Sequence[Any], axis: int = 0) -> Tensor:
    """Join tensors of one shape and dtype along a new axis, whose place `axis` counts in the result."""
    parts = same_dtype(*xs)
    for part in parts:
        if part.shape != parts[0].shape:
            raise ValueError(f"the tensors must have one shape, but got {parts[0]._value} and {part._value}")
    return concat([expand_dims(part, axis) for part in parts], axis)


@op
def flip(x: Any, axis: Axes = None) -> Tensor:
    """`x` in reverse order along `axis`, by default along all."""
    x = as_tensor(x)
    axes = tuple(sorted(i for i in as_axes(axis, x.ndim) if x.shape[i] > 1))
    return _flip(x, axes=axes) if axes and x.size else x


@op
def roll(x: Any, shift: int | Sequence[int], axis: Axes = None) -> Tensor:
    """`x` shifted cyclically towards higher indices, along `axis` or else as `ravel(x)`. Shifts are ints."""
    x = as_tensor(x)
    if axis is None:
        return reshape(roll(ravel(x), shift, 0), x.shape)
    shifts, axes = as_shape(shift), as_shape(axis)
    if len(shifts) != len(axes) and 1 not in (len(shifts), len(axes)):
        raise ValueError(f"needs one shift for each of the axes {axes}, but got {shifts}")
    for steps, rolled in zip(*np.broadcast_arrays(shifts, axes)):
        cut = -steps % max(x.shape[as_axis(rolled, x.ndim)], 1)
        x = concat([slice(x, cut, None, axis=rolled), slice(x, 0, cut, axis=rolled)], rolled)
    return x


def _repeated(x: Tensor, count: int, axis: int, together: bool) -> Tensor:
    """`count` copies along `axis`: of each element, side by side, if `together`, and otherwise of the whole axis."""
    if count < 0:
        raise ValueError(f"the number of copies cannot be negative, but got {count}")
    single = expand_dims(x, axis + together) if count != 1 else x
    copies = broadcast_to(single, resized(single.shape, axis + together, count)) if count != 1 else x
    return reshape(copies, resized(x.shape, axis, x.shape[axis] * count))


@op
def tile(x: Any, reps: int | Sequence[int]) -> Tensor:
    """`np.tile`: the whole of `x`, `reps` times along each of the last axes. The copies' gradients add up."""
    x, counts = as_tensor(x), as_shape(reps)
    x = reshape(x, (1,) * (len(counts) - x.ndim) + x.shape)
    for axis, count in enumerate(counts, x.ndim - len(counts)):
        x = _repeated(x, count, axis, together=False)
    return x


@op
def repeat(x: Any, repeats: int | Sequence[int], axis: int | None = None) -> Tensor:
    """`np.repeat`. The counts must be known while the graph is built."""
    x = ravel(x) if axis is None else as_tensor(x)
    axis = as_axis(axis or 0, x.ndim)
    counts = as_shape(repeats)
    if len(counts) == 1:
        return _repeated(x, counts[0], axis, together=True)
    if len(counts) != x.shape[axis] or min(counts, default=0) < 0:
        raise ValueError(f"needs one count from 0 up for each element on axis {axis} of {x._value}, but got {counts}")
    return gather(x, np.repeat(np.arange(len(counts)), counts), axis)


def _pairs(what: str, given: Any, ndim: int) -> list[list[Any]]:
    try:
        return np.broadcast_to(given, (ndim, 2)).tolist()
    except ValueError:
        raise ValueError(f"{what} must be a number, a pair, or one pair for each of {ndim} axes, not {given}") from None


@op
def pad(x: Any, pad_width: Any, mode: str = "constant", constant_values: Any = 0) -> Tensor:
    """`np.pad`, in the modes "constant", "edge", "reflect", "symmetric" and "wrap"."""
    x = as_tensor(x)
    modes = ("constant", "edge", "reflect", "symmetric", "wrap")
    if mode not in modes:
        raise ValueError(f"mode must be one of {modes}, but got {mode!r}")
    widths = [as_shape(pair) for pair in _pairs("pad_width", pad_width, x.ndim)]
    if any(min(pair) < 0 for pair in widths):
        raise ValueError(f"pad_width cannot be negative, but got {pad_width}; slice to crop")
    dtype = x.dtype
    if mode != "constant" and sum(map(any, widths)) > 1:
        x = widen(x)  # A corner's gradient is summed along one axis after another.
    for axis, ((before, after), values) in enumerate(zip(widths, _pairs("constant_values", constant_values, x.ndim))):
        if mode == "constant":
            x = pad_axis(x, before, after, axis, values)
        elif before or after:
            sources = np.pad(np.arange(x.shape[axis]), (before, after), mode)  # type: ignore[call-overload]
            x = concat([gather(x, sources[:before], axis), x, gather(x, sources[len(sources) - after :], axis)], axis)
    return cast(x, dtype)


def _diagonal_numbers(rows: int, columns: int) -> Tensor:
    """Column minus row, from two vectors, so that no constant is as large as the matrix."""
    return arange(columns) - reshape(arange(rows), (rows, 1))


def _matrices(x: Any) -> Tensor:
    x = as_tensor(x)
    if x.ndim < 2:
        raise ValueError(f"needs a tensor of rank 2 or more, but got {x._value}")
    return x


@op
def tril(x: Any, k: int = 0) -> Tensor:
    """`x` with zeros above diagonal `k` of its last two axes. A NaN there is dropped too."""
    x = _matrices(x)
    return where(_diagonal_numbers(*x.shape[-2:]) > operator.index(k), False, x)


@op
def triu(x: Any, k: int = 0) -> Tensor:
    """`x` with zeros below diagonal `k` of its last two axes. A NaN there is dropped too."""
    x = _matrices(x)
    return where(_diagonal_numbers(*x.shape[-2:]) < operator.index(k), False, x)


@op
def eye(n: int, m: int | None = None, k: int = 0, dtype: Any = np.float32) -> Tensor:
    """An `(n, m)` matrix with ones on diagonal `k`, which counts up from the main one. `m` defaults to `n`."""
    return cast(_diagonal_numbers(n, n if m is None else m) == operator.index(k), dtype)


@op
def diagonal(x: Any, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    """`np.diagonal`: the two axes go, and the diagonal becomes the last."""
    x = moveaxis(_matrices(x), (axis1, axis2), (-2, -1))
    x = slice(slice(x, max(-offset, 0), None, axis=-2), max(offset, 0), None, axis=-1)
    *batch, rows, columns = x.shape
    flat = reshape(x, (*batch, rows * columns))
    return slice(subsample(flat, columns + 1, len(batch)), 0, min(rows, columns), axis=-1)


@op
def one_hot(indices: Any, num_classes: int, dtype: Any = np.float32, axis: int = -1) -> Tensor:
    """A new axis that holds 1 at each index. An index outside `range(num_classes)`, such as -1, gives only zeros."""
    indices = as_tensor(indices)
    if indices.dtype.is_floating_point:
        raise TypeError(f"indices must be integers, but got {indices._value}")
    if operator.index(num_classes) < 0:
        raise ValueError(f"num_classes cannot be negative, but got {num_classes}")
    axis = as_axis(axis, indices.ndim + 1)
    classes = np.arange(num_classes).reshape(resized((1,) * (indices.ndim + 1), axis, num_classes))
    return cast(expand_dims(cast(indices, np.int32), axis) == classes, dtype)
