"""The primitives that rearrange elements, and the sum, which is the transpose of repeating them."""

from __future__ import annotations

import builtins
import itertools
import math
import operator
from typing import Any, Iterator, Mapping, Sequence

import numpy as np

from pag_ipu.backend import popxl
from pag_ipu.core.definition import Role
from pag_ipu.core.origin import op
from pag_ipu.core.primitive import Call, Primitive, Tangent, linear, or_zeros
from pag_ipu.core.record import Node
from pag_ipu.core.tensor import Tensor, Window
from pag_ipu.ops.batching import along
from pag_ipu.ops.creation import broadcast_to, cast, zeros
from pag_ipu.ops.float32_sums import as_total, is_total, keeps_totals, moves_totals, unrounded
from pag_ipu.ops.narrow_ints import in_int32
from pag_ipu.ops.operands import Axes, as_axes, as_axis, as_shape, as_tensor, same_dtype, widen


def resized(shape: Sequence[int], axis: int, size: int) -> tuple[int, ...]:
    return (*shape[:axis], size, *shape[axis + 1 :])


def join_windows(windows: Mapping[tuple[int, int], Tensor], axis: int, shape: tuple[int, ...]) -> Iterator[Tensor]:
    """Few tensors of `shape` whose sum is that of the windows, which are given by their starts and lengths."""
    remaining = sorted(windows)
    while remaining:
        # A number stands for so many zeros.
        layer: list[Any] = []
        overlapping, end = [], 0
        for start, length in [*remaining, (shape[axis], 0)]:
            if start < end:
                overlapping.append((start, length))
                continue
            layer += [start - end] * (start > end) + ([windows[start, length]] if length else [])
            end = start + length
        dtypes = {part.dtype for part in layer if isinstance(part, Tensor)}
        dtype = dtypes.pop() if len(dtypes) == 1 else popxl.float32
        yield concat(
            [cast(x, dtype) if isinstance(x, Tensor) else zeros(resized(shape, axis, x), dtype) for x in layer], axis
        )
        remaining = overlapping


def _concat_vjp(call: Call, gradients: Sequence[Tensor], needed: Sequence[bool]) -> list[Tangent]:
    axis = call.params["axis"]
    stops = itertools.accumulate(part.shape[axis] for part in call.inputs)
    return [
        slice(gradients[0], stop - part.shape[axis], stop, axis=axis) if need else None
        for part, stop, need in zip(call.inputs, stops, needed)
    ]


def _split_vjp(call: Call, gradients: Sequence[Tangent], needed: Sequence[bool]) -> list[Tangent]:
    return [concat([or_zeros(g, part) for g, part in zip(gradients, call.outputs)], call.params["axis"])]


def _sum_transpose(g: Tensor, x: Tensor, axes: tuple[int, ...]) -> Tensor:
    return broadcast_to(reshape(g, kept_shape(x.shape, axes)), x.shape)


_reshape = linear(
    "reshape",
    popxl.ops.reshape,
    lambda g, x, shape: reshape(g, x.shape),
    onnx=lambda g, node, x, shape: g.Reshape(x, shape),
    role=Role.RESHAPE,
    on_host=lambda x, shape: np.reshape(x, shape),
    emit_view=popxl.ops.reshape_,
    view=True,
    batch=lambda batch, x, shape: reshape(x, (batch.size, *shape)),
)
_transpose = linear(
    "transpose",
    popxl.ops.transpose,
    lambda g, x, permutation: transpose(g, np.argsort(permutation)),
    onnx=lambda g, node, x, permutation: g.Transpose(x, perm=permutation),
    role=Role.TRANSPOSE,
    on_host=lambda x, permutation: np.transpose(x, permutation),
    emit_view=popxl.ops.transpose_,
    view=True,
    batch=lambda batch, x, permutation: transpose(x, [0, *[axis + 1 for axis in permutation]]),
)
_slice = linear(
    "slice",
    popxl.ops.slice,
    lambda g, x, start, stop, axis: Window(g, axis, start),
    onnx=lambda g, node, x, start, stop, axis: g.Slice(x, [start], [stop], [axis]),
    on_host=lambda x, start, stop, axis: x.take(range(start, stop), axis),
    emit_view=popxl.ops.slice_,
    batch=along("axis"),
)
_concat = Primitive(
    "concat",
    lambda *parts, axis: popxl.ops.concat(list(parts), axis),
    _concat_vjp,
    lambda call, tangents: [_concat(*map(or_zeros, tangents, call.inputs), **call.params)],
    onnx=lambda g, node, *parts, axis: g.Concat(*parts, axis=axis),
    role=Role.JOIN,
    on_host=lambda *parts, axis: np.concatenate(parts, axis),
    emit_view=lambda *parts, axis: popxl.ops.concat_(list(parts), axis),
    batch=along("axis"),
)
# Not composed from slices, whose gradients would each be padded to the whole and then summed.
_split = Primitive(
    "split",
    lambda x, sizes, axis: popxl.ops.split(x, list(sizes), axis),
    _split_vjp,
    lambda call, tangents: _split(tangents[0], **call.params),
    onnx=lambda g, node, x, sizes, axis: g.node("Split", [x, sizes], len(sizes), axis=axis),
    emit_view=lambda x, sizes, axis: [
        popxl.ops.slice_(x, stop - size, stop, axis=axis) for size, stop in zip(sizes, itertools.accumulate(sizes))
    ],
    batch=along("axis"),
)
_sum = linear(
    "sum",
    in_int32(lambda x, axes: popxl.ops.sum(x, list(axes)), [popxl.uint32]),  # PopLibs sums no unsigned type.
    _sum_transpose,
    onnx=lambda g, node, x, axes: g.ReduceSum(x, axes, keepdims=0),
    batch=along("axes"),
    rounds_once=True,
    role=Role.TOTAL,
)


def windows_of(node: Node) -> list[tuple[int, int, int]]:
    """The axis, start and stop of each result of a slice or a split. Other nodes have none."""
    if node.primitive is _split:
        sizes = node.params["sizes"]
        return [(node.params["axis"], stop - size, stop) for size, stop in zip(sizes, itertools.accumulate(sizes))]
    return [(node.params["axis"], node.params["start"], node.params["stop"])] if node.primitive is _slice else []


@op
@moves_totals
def reshape(x: Any, shape: int | Sequence[int]) -> Tensor:
    """The elements of `x`, with the last axis changing fastest, in `shape`. One size may be -1, for what is left."""
    x, asked = as_tensor(x), as_shape(shape)
    known = math.prod(size for size in asked if size != -1)
    shape = tuple(x.size // known if size == -1 and known else size for size in asked)
    if asked.count(-1) > 1 or math.prod(shape) != x.size or any(size < 0 for size in shape):
        raise ValueError(f"{x._value} has {x.size} elements, which do not make shape {asked}")
    if shape == x.shape:
        return x
    # PopXL refuses to reshape an empty tensor.
    return _reshape(x, shape=shape) if x.size else zeros(shape, x.dtype)


@op
@moves_totals
def transpose(x: Any, axes: Sequence[int] | None = None) -> Tensor:
    """`x` with axis `axes[i]` in place `i`. By default the axes are reversed."""
    x = as_tensor(x)
    permutation = tuple(reversed(range(x.ndim))) if axes is None else as_axes(axes, x.ndim)
    if len(permutation) != x.ndim:
        raise ValueError(f"axes {permutation} must list each axis of {x._value} once")
    return x if permutation == tuple(range(x.ndim)) else _transpose(x, permutation=permutation)


@op
def swapaxes(x: Any, axis1: int, axis2: int) -> Tensor:
    """`x` with two axes exchanged."""
    x = as_tensor(x)
    axis1, axis2 = as_axis(axis1, x.ndim), as_axis(axis2, x.ndim)
    return transpose(x, [{axis1: axis2, axis2: axis1}.get(axis, axis) for axis in range(x.ndim)])


@op
def moveaxis(x: Any, source: Axes, destination: Axes) -> Tensor:
    """`x` with the axes `source` moved to the places `destination`. The others keep their order."""
    x = as_tensor(x)
    sources, destinations = as_axes(source, x.ndim), as_axes(destination, x.ndim)
    if len(sources) != len(destinations):
        raise ValueError(f"source {source} and destination {destination} must name equally many axes")
    moved = dict(zip(destinations, sources))
    others = (axis for axis in range(x.ndim) if axis not in sources)
    return transpose(x, [moved[axis] if axis in moved else next(others) for axis in range(x.ndim)])


@op
@moves_totals
def slice(x: Any, start: int | None, stop: int | None, *, axis: int = 0) -> Tensor:
    """`x[start:stop]` along `axis`, with Python's rules for the bounds."""
    x = as_tensor(x)
    axis = as_axis(axis, x.ndim)
    start, stop, _ = builtins.slice(start, stop).indices(x.shape[axis])
    if stop <= start or not x.size:
        return zeros(resized(x.shape, axis, max(stop - start, 0)), x.dtype)
    return x if stop - start == x.shape[axis] else _slice(x, start=start, stop=stop, axis=axis)


@op
def concat(xs: Sequence[Any], axis: int = 0) -> Tensor:
    """Join tensors of one dtype along an axis that they have. Their other axes must be equal."""
    parts = same_dtype(*xs)
    if not parts:
        raise ValueError("needs at least one tensor")
    axis = as_axis(axis, parts[0].ndim)
    for part in parts:
        if part.ndim != parts[0].ndim or resized(part.shape, axis, 0) != resized(parts[0].shape, axis, 0):
            raise ValueError(f"{parts[0]._value} and {part._value} must have the same shape but for axis {axis}")
    filled = [part for part in parts if part.size]
    if not filled:
        return zeros(resized(parts[0].shape, axis, builtins.sum(part.shape[axis] for part in parts)), parts[0].dtype)
    if len(filled) > 1 and all(is_total(part) or part.size == 1 for part in filled) and any(map(is_total, filled)):
        return as_total(_concat(*map(unrounded, filled), axis=axis), popxl.float16)
    return filled[0] if len(filled) == 1 else _concat(*filled, axis=axis)


@op
def split(x: Any, sizes: int | Sequence[int], axis: int = 0) -> list[Tensor]:
    """The parts of `x` whose lengths along `axis` are `sizes`. An int asks for that many equal parts."""
    x = as_tensor(x)
    axis = as_axis(axis, x.ndim)
    length = x.shape[axis]
    if isinstance(sizes, (int, np.integer)):
        if sizes <= 0 or length % sizes:
            raise ValueError(f"axis {axis} of {x._value} does not divide into {sizes} equal parts")
        sizes = [length // sizes] * sizes
    sizes = tuple(map(operator.index, sizes))
    if builtins.sum(sizes) != length or any(size < 0 for size in sizes):
        raise ValueError(f"sizes {list(sizes)} must add up to {length}, the length of axis {axis} of {x._value}")
    if len(sizes) > 1 and all(sizes) and x.size:
        return list(_split(x, sizes=sizes, axis=axis))
    return [slice(x, stop - size, stop, axis=axis) for size, stop in zip(sizes, itertools.accumulate(sizes))]


def kept_shape(shape: Sequence[int], axes: Sequence[int]) -> tuple[int, ...]:
    """The shape of a reduction with `keepdims`."""
    return tuple(1 if axis in axes else size for axis, size in enumerate(shape))


@op
@keeps_totals
def sum(x: Any, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """float16 is summed in float32 and rounded once. bool and small integers are summed as int32."""
    x = as_tensor(x)
    if not x.dtype.is_floating_point and x.dtype != popxl.uint32:
        x = cast(x, popxl.int32)
    axes = tuple(sorted(as_axes(axis, x.ndim)))
    shape = kept_shape(x.shape, axes) if keepdims else [size for i, size in enumerate(x.shape) if i not in axes]
    if not x.size:
        return zeros(shape, x.dtype)
    long_axes = tuple(axis for axis in axes if x.shape[axis] > 1)
    return as_total(reshape(_sum(widen(x), axes=long_axes), shape), x.dtype) if long_axes else reshape(x, shape)


def sum_to(x: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Undo broadcasting: sum `x` over the axes along which `shape` would have been repeated."""
    if x.shape == shape:
        return x
    aligned = (1,) * (x.ndim - len(shape)) + shape
    if len(aligned) != x.ndim or any(want not in (1, have) for want, have in zip(aligned, x.shape)):
        raise ValueError(f"a gradient of {x._value} does not fit a tensor of shape {shape}, even by broadcasting")
    return reshape(sum(x, [axis for axis, size in enumerate(aligned) if size == 1]), shape)


@op
def broadcast_grad(g: Any, x: Any) -> Tensor:
    """The gradient of `x`, given the gradient `g` of `x` broadcast to a larger shape."""
    x = as_tensor(x)
    return sum_to(as_tensor(g, x.dtype), x.shape)
