"""Convolutions of `(batch, channels, *space)` tensors.

A convolution and its two transposes are each bilinear, and each one's transposes are the other two, so three
primitives give every order. Each is one convolution of views, which is what PopART's own gradient ops come to.
"""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple, Sequence, Tuple

from pag_ipu.backend import popxl
from pag_ipu.core.definition import Writer
from pag_ipu.core.lowering import beside_sequence
from pag_ipu.core.origin import op
from pag_ipu.core.primitive import Primitive, linear
from pag_ipu.core.record import Node, Value
from pag_ipu.core.tensor import Tensor
from pag_ipu.ops.batching import Batch, by_rows, merged
from pag_ipu.ops.creation import zeros
from pag_ipu.ops.operands import as_float, as_shape, same_dtype
from pag_ipu.ops.rearrange import flip
from pag_ipu.ops.shape import reshape, resized, swapaxes

Ints = Tuple[int, ...]
raw = popxl.ops


class Geometry(NamedTuple):
    """A convolution from a space of `size` to one of `positions`."""

    size: Ints
    positions: Ints
    kernel: Ints
    stride: Ints
    before: Ints
    after: Ints
    dilation: Ints
    groups: int


def per_axis(what: str, value: int | Sequence[int], rank: int, least: int) -> tuple[int, ...]:
    values = as_shape(value)
    if len(values) not in (1, rank) or min(values) < least:
        raise ValueError(f"{what} must be one int or {rank}, each at least {least}, but is {value}")
    return values * (rank // len(values))


def spans(kernel: Ints, dilation: Ints) -> list[int]:
    return [(k - 1) * step + 1 for k, step in zip(kernel, dilation)]


def _window(t: Any, axis: int, start: int, length: int, copies: bool = True) -> Any:
    """`length` elements from `start`, with zeros outside the tensor."""
    if start == 0 and length == t.shape[axis]:
        return t
    cut, join = (raw.slice, raw.concat) if copies else (raw.slice_, raw.concat_)
    low, high = max(start, 0), min(start + length, t.shape[axis])
    if high <= low:
        return raw.init(resized(t.shape, axis, length), t.dtype)
    held = t if high - low == t.shape[axis] else cut(t, low, high, axis=axis)
    before, after = (
        [raw.init(resized(t.shape, axis, gap), t.dtype)] if gap else [] for gap in (low - start, start + length - high)
    )
    return join([*before, held, *after], axis) if before or after else held


_view = functools.partial(_window, copies=False)


def _dilate(t: Any, axis: int, step: int) -> Any:
    if step == 1:
        return t
    length = t.shape[axis]
    spaced = _view(raw.reshape_(t, (*t.shape[: axis + 1], 1, *t.shape[axis + 1 :])), axis + 1, 0, step)
    return _view(raw.reshape_(spaced, resized(t.shape, axis, length * step)), axis, 0, (length - 1) * step + 1)


def _tuned(available_memory_proportion: float | None = None, partials_type: Any = None) -> dict[str, Any]:
    """A product's options, as PopXL's convolutions spell them."""
    return {
        "available_memory_proportions": available_memory_proportion and [available_memory_proportion],
        "partials_types": ["half"] if partials_type == popxl.float16 else None,
    }


def _emit_conv(x: Any, weight: Any, geometry: Geometry, **tuning: Any) -> Any:
    pads = geometry.before + geometry.after
    y = raw.conv(x, weight, geometry.stride, pads, geometry.dilation, geometry.groups, **_tuned(**tuning))
    for axis, length in enumerate(geometry.positions, 2):  # Output padding of a whole stride adds positions.
        y = _window(y, axis, 0, length)
    return y


def _on_axis(geometry: Geometry, place: int, **fields: int) -> Geometry:
    changed: dict[str, Any] = {name: resized(getattr(geometry, name), place, n) for name, n in fields.items()}
    return geometry._replace(**changed)


def _view_polyphase(y: Any, weight: Any, geometry: Geometry, place: int, **tuning: Any) -> Any:
    """A transposed convolution that is dilated on one axis of space, from one that is not.

    PopXL's op takes no dilation, and zeros between the taps would spread a NaN to results that do not read it. Input
    `i` and tap `k` meet at `i * stride + k * dilation`. So every `phases`-th input makes a plain transposed
    convolution, whose results lie `dilation` apart, and the phases are examples of one batch.
    """
    axis, batch, count = place + 2, y.shape[0], y.shape[place + 2]
    common = math.gcd(geometry.stride[place], geometry.dilation[place])
    stride, phases = geometry.stride[place] // common, geometry.dilation[place] // common
    rounds, longer = -(-count // phases), (count - 1) % phases + 1
    folded = raw.reshape_(_view(y, axis, 0, rounds * phases), (*y.shape[:axis], rounds, phases, *y.shape[axis + 1 :]))
    folded = raw.transpose_(folded, (axis + 1, *range(axis + 1), *range(axis + 2, len(y.shape) + 1)))
    # Only the first phases have an input in the last round. A zero in its place would spread a NaN of the weight.
    results = {}
    for first, last, length in [(0, longer, rounds), (longer, phases, rounds - 1)]:
        if last > first and length:
            part = _view(_view(folded, 0, first, last - first), axis + 1, 0, length)
            size = (length - 1) * stride + geometry.kernel[place]
            plain = _on_axis(geometry, place, size=size, positions=length, stride=stride, before=0, dilation=1)
            x = _view_transposed(raw.reshape_(part, ((last - first) * batch, *part.shape[2:])), weight, plain, **tuning)
            x = raw.reshape_(x, (*x.shape[: axis + 1], 1, *x.shape[axis + 1 :]))
            results.update({phase: _view(x, 0, (phase - first) * batch, batch) for phase in range(first, last)})
    length = -(-(geometry.before[place] + geometry.size[place]) // geometry.dilation[place])
    shape = resized(results[0].shape, axis, length)
    columns = {
        phase * stride % phases: _view(results[phase], axis, -(phase * stride // phases), length)
        if phase in results
        else raw.init(shape, y.dtype)
        for phase in range(phases)
    }
    x = raw.concat_([columns[column] for column in range(phases)], axis + 1) if phases > 1 else columns[0]
    x = raw.reshape_(x, (*shape[:axis], length * phases, *shape[axis + 2 :]))
    return _view(_dilate(x, axis, common), axis, geometry.before[place], geometry.size[place])


def _emit_transposed(y: Any, weight: Any, geometry: Geometry, **tuning: Any) -> Any:
    x = _view_transposed(y, weight, geometry, **tuning)
    # What was pieced together from views is copied once, into a tensor of its own.
    return raw.reshape(x, x.shape) if _dilated_axes(geometry) else x


def _dilated_axes(geometry: Geometry) -> list[int]:
    return [place for place, pair in enumerate(zip(geometry.kernel, geometry.dilation)) if min(pair) > 1]


def _view_transposed(y: Any, weight: Any, geometry: Geometry, **tuning: Any) -> Any:
    rank, dilated = len(geometry.size), _dilated_axes(geometry)
    if dilated:
        return _view_polyphase(y, weight, geometry, dilated[0], **tuning)
    # The op crops what it can without a negative padding of its input, and so never computes that.
    lows = [min(pad, k - 1) for pad, k in zip(geometry.before, weight.shape[2:])]
    highs = [min(max(pad, 0), k - 1) for pad, k in zip(pads_after(geometry), weight.shape[2:])]
    extras = [min(max(-pad, 0), step - 1) for pad, step in zip(pads_after(geometry), geometry.stride)]
    options = {"output_padding": tuple(extras), **_tuned(**tuning)}
    with beside_sequence():
        x = raw.conv_transpose(y, weight, geometry.stride, (*lows, *highs), (1,) * rank, geometry.groups, **options)
    # The SDK replaces that op by two that have no order. This view keeps them before a later write to the weight.
    x = raw.reshape_(x, x.shape)
    for axis, (start, low, length) in enumerate(zip(geometry.before, lows, geometry.size), 2):
        x = _window(x, axis, start - low, length)
    return x


def pads_after(geometry: Geometry) -> list[int]:
    """How far the last window reaches past the end of each axis. It is negative if elements are left over."""
    reaches = zip(geometry.positions, geometry.stride, spans(geometry.kernel, geometry.dilation))
    return [(n - 1) * step + k - low - size for (n, step, k), low, size in zip(reaches, geometry.before, geometry.size)]


def _emit_weight_grad(x: Any, y: Any, geometry: Geometry, **tuning: Any) -> Any:
    # A convolution of x with y, in which the batch is what is summed over and stride and dilation change places.
    after = pads_after(geometry)
    for axis, pad in enumerate(after, 2):
        x = _view(x, axis, 0, max(x.shape[axis] + min(pad, 0), 1))
    batch, channels, *size = x.shape
    groups, space = geometry.groups, tuple(range(2, len(x.shape)))
    if groups == 1:
        images = raw.transpose_(x, (1, 0, *space))
    else:
        grouped = raw.reshape_(x, (batch, groups, channels // groups, *size))
        swapped = raw.transpose_(grouped, (2, 1, 0, *[axis + 1 for axis in space]))
        images = raw.reshape_(swapped, (channels // groups, groups * batch, *size))
    filters, pads = raw.transpose_(y, (1, 0, *space)), (*geometry.before, *[max(pad, 0) for pad in after])
    weight = raw.conv(images, filters, geometry.dilation, pads, geometry.stride, groups, **_tuned(**tuning))
    for axis, length in enumerate(geometry.kernel, 2):
        weight = _view(weight, axis, 0, length)
    return raw.transpose_(weight, (1, 0, *space))


def transposed(y: Tensor, weight: Tensor, geometry: Geometry) -> Tensor:
    """The transpose of a convolution in its input."""
    before, after = (
        [k - 1 - pad for k, pad in zip(spans(geometry.kernel, geometry.dilation), pads)]
        for pads in (geometry.before, pads_after(geometry))
    )
    if max(geometry.dilation) == 1 or max(geometry.stride) > 1 or min(before + after) < 0:
        return _transposed(y, weight, geometry=geometry)
    # As a convolution with the mirrored weight, it is one op of PopXL's.
    outputs, inputs, *kernel = weight.shape
    swapped = swapaxes(reshape(weight, (geometry.groups, outputs // geometry.groups, inputs, *kernel)), 1, 2)
    mirrored = flip(reshape(swapped, (geometry.groups * inputs, -1, *kernel)), range(2, weight.ndim))
    sides: dict[str, Any] = {"before": tuple(before), "after": tuple(after)}
    return _conv(y, mirrored, geometry=geometry._replace(size=geometry.positions, positions=geometry.size, **sides))


def onnx_window(geometry: Geometry) -> dict[str, Any]:
    return {"strides": geometry.stride, "pads": geometry.before + geometry.after, "kernel_shape": geometry.kernel}


def _write_window(g: Writer, x: str, start: Ints, lengths: Ints) -> str:
    """A window of the spatial axes, with zeros past their end."""
    rank, stop = len(lengths), [low + length for low, length in zip(start, lengths)]
    return g.Slice(g.Pad(x, [0] * (rank + 4) + stop), start, stop, list(range(2, rank + 2)))


def _write_conv(g: Writer, node: Node, x: str, weight: str, geometry: Geometry) -> str:
    y = g.Conv(x, weight, dilations=geometry.dilation, group=geometry.groups, **onnx_window(geometry))
    return _write_window(g, y, (0,) * len(geometry.size), geometry.positions)


def _write_transposed(g: Writer, node: Node, y: str, weight: str, geometry: Geometry) -> str:
    x = g.ConvTranspose(y, weight, strides=geometry.stride, dilations=geometry.dilation, group=geometry.groups)
    return _write_window(g, x, geometry.before, geometry.size)


def _write_weight_grad(g: Writer, node: Node, x: str, y: str, geometry: Geometry) -> str:
    (batch, channels, *size), groups = node.inputs[0].shape, geometry.groups
    space = list(range(2, len(size) + 2))
    grouped = g.Transpose(g.Reshape(x, [batch, groups, -1, *size]), perm=[2, 1, 0, *[axis + 1 for axis in space]])
    images, filters = g.Reshape(grouped, [channels // groups, -1, *size]), g.Transpose(y, perm=[1, 0, *space])
    pads = geometry.before + geometry.after
    weight = g.Conv(images, filters, strides=geometry.dilation, dilations=geometry.stride, pads=pads, group=groups)
    return g.Transpose(_write_window(g, weight, (0,) * len(size), geometry.kernel), perm=[1, 0, *space])


def _as_groups(batch: Batch, *channels: int) -> Tensor:
    """Each element as groups of its own. `channels` are the axes of the operands and the result that groups divide."""
    geometry = batch.node.params["geometry"]
    operands = map(merged, batch.all_whole(), channels)
    result = batch.apply(*operands, geometry=geometry._replace(groups=geometry.groups * batch.size))
    return batch.unmerged(result, channels[-1])


def _batch(batch: Batch, images: Tensor, weight: Tensor, geometry: Geometry) -> Tensor:
    return _as_groups(batch, 1, 0, 1) if batch.mapped[1] else by_rows(batch, images, weight, rows=1)


def _flops(y: Value, weight: Value) -> int:
    return 2 * math.prod(y.shape + weight.shape[1:])


_conv: Primitive = linear(
    "conv",
    _emit_conv,
    lambda g, x, weight, **params: transposed(g, weight, **params),
    lambda g, x, weight, **params: _weight_grad(x, g, **params),
    costly=True,
    is_tunable=True,
    onnx=_write_conv,
    flops=lambda node: _flops(node.outputs[0], node.inputs[1]),
    batch=_batch,
)
_transposed: Primitive = linear(
    "conv_transpose",
    _emit_transposed,
    lambda g, y, weight, **params: _conv(g, weight, **params),
    lambda g, y, weight, **params: _weight_grad(g, y, **params),
    costly=True,
    is_tunable=True,
    onnx=_write_transposed,
    flops=lambda node: _flops(*node.inputs),
    batch=_batch,
)
_weight_grad: Primitive = linear(
    "conv_weight_grad",
    _emit_weight_grad,
    lambda g, x, y, **params: transposed(y, g, **params),
    lambda g, x, y, **params: _conv(x, g, **params),
    costly=True,
    is_tunable=True,
    onnx=_write_weight_grad,
    flops=lambda node: _flops(node.inputs[1], node.outputs[0]),
    batch=lambda batch, x, y, geometry: _as_groups(batch, 1, 1, 0),
)


def _operands(x: Any, weight: Any, groups: int) -> tuple[Tensor, Tensor, int]:
    x, weight = map(as_float, same_dtype(x, weight))
    if weight.ndim not in (3, 4, 5) or x.ndim not in (weight.ndim, weight.ndim - 1) or not weight.size:
        raise ValueError(
            "needs x of (batch, channels, *space) and a weight of two channel axes and a kernel, with 1 to 3 spatial "
            f"axes in both, but got {x._value} and {weight._value}"
        )
    if groups < 1 or weight.shape[0] % groups:
        raise ValueError(f"{groups} groups do not divide the first axis of the weight, {weight._value}")
    return x, weight, weight.ndim - 2


def _apply(primitive: Any, x: Tensor, weight: Tensor, bias: Any, result: Ints, geometry: Geometry) -> Tensor:
    """`result` is the shape of one example's result."""
    batch = x.shape[: -len(result)]
    if x.size:
        y = reshape(primitive(reshape(x, (-1, *x.shape[len(batch) :])), weight, geometry=geometry), batch + result)
    else:
        y = zeros(batch + result, x.dtype)
    if bias is None:
        return y
    _, bias = same_dtype(y, bias)
    if bias.shape != result[:1]:
        raise ValueError(f"the bias must have one element for each of {result[0]} channels, but is {bias._value}")
    return y + reshape(bias, (-1, *[1] * len(geometry.size)))


def _padding(padding: Any, span: Sequence[int], stride: Ints) -> tuple[Ints, Ints]:
    if not isinstance(padding, str):
        return (per_axis("padding", padding, len(span), 0),) * 2
    if padding not in ("valid", "same"):
        raise ValueError(f"padding must be numbers, 'valid' or 'same', but is {padding!r}")
    if padding == "same" and max(stride) > 1:
        raise ValueError(f"padding='same' needs a stride of 1, but it is {stride}")
    totals = [length - 1 if padding == "same" else 0 for length in span]
    return tuple(total // 2 for total in totals), tuple(total - total // 2 for total in totals)


@op
def conv(
    x: Any, weight: Any, bias: Any = None, stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: int = 1
) -> Tensor:
    """`conv1d`, `conv2d` or `conv3d`, by the rank of `weight`: `(out channels, in channels / groups, *kernel)`."""
    x, weight, rank = _operands(x, weight, groups)
    if x.shape[-rank - 1] != weight.shape[1] * groups:
        raise ValueError(f"the weight {weight._value} needs {weight.shape[1] * groups} channels, but x is {x._value}")
    stride, dilation = per_axis("stride", stride, rank, 1), per_axis("dilation", dilation, rank, 1)
    size, kernel = x.shape[-rank:], weight.shape[2:]
    span = spans(kernel, dilation)
    before, after = _padding(padding, span, stride)
    positions = tuple((n + low + high - k) // s + 1 for n, low, high, k, s in zip(size, before, after, span, stride))
    if min(positions) < 1:
        raise ValueError(f"a kernel that spans {tuple(span)} does not fit in {x._value} with padding {padding!r}")
    geometry = Geometry(size, positions, kernel, stride, before, after, dilation, groups)
    return _apply(_conv, x, weight, bias, (weight.shape[0], *positions), geometry)


@op
def conv_transpose(
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Tensor:
    """The transpose of `conv`, with a `weight` of `(in channels, out channels / groups, *kernel)`."""
    x, weight, rank = _operands(x, weight, groups)
    if x.shape[-rank - 1] != weight.shape[0]:
        raise ValueError(f"the weight {weight._value} needs {weight.shape[0]} channels, but x is {x._value}")
    stride, dilation = per_axis("stride", stride, rank, 1), per_axis("dilation", dilation, rank, 1)
    padding, extra = per_axis("padding", padding, rank, 0), per_axis("output_padding", output_padding, rank, 0)
    if any(more >= max(step, spacing) for more, step, spacing in zip(extra, stride, dilation)):
        raise ValueError(f"output_padding {extra} must be less than the stride {stride} or the dilation {dilation}")
    positions, kernel = x.shape[-rank:], weight.shape[2:]
    whole = [(n - 1) * step + k for n, step, k in zip(positions, stride, spans(kernel, dilation))]
    size = tuple(length - 2 * pad + more for length, pad, more in zip(whole, padding, extra))
    if min(size) < 1:
        raise ValueError(f"padding {padding} leaves nothing of a result of size {tuple(whole)}")
    geometry = Geometry(size, positions, kernel, stride, padding, padding, dilation, groups)
    return _apply(transposed, x, weight, bias, (weight.shape[1] * groups, *size), geometry)
