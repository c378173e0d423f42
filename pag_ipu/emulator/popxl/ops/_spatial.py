"""Convolution and pooling of `(batch, channels, *space)` tensors. Padding lists all leading pads, then all trailing."""

from __future__ import annotations

import math
from typing import Literal, Sequence

from .._program import Op, Shape
from ..errors import left_out, refuse
from ..tensor import Tensor
from .utils import _dtype_problem, _float_problem, _ints, _operands

PadType = Literal["not_set", "same_upper", "same_lower", "valid"]


def _per_axis(name: str, role: str, values: Sequence[int] | None, count: int, default: int) -> Shape:
    given = _ints(values or [default] * count)
    if len(given) != count or min(given) < default:
        refuse(name, f"`{role}` needs {count} values of at least {default}, not {given}.")
    return given


def _resized(values: Sequence[int], count: int, default: int) -> Shape:
    return (*_ints(values), *[default] * count)[:count]


def _spatial_rank(name: str, t: Tensor, kernel: Sequence[int], pad_type: str) -> int:
    if pad_type not in ("not_set", "same_upper", "same_lower", "valid"):
        raise ValueError(f"The pad type is not_set, same_upper, same_lower or valid, not {pad_type!r}.")
    if t.rank < 3 or len(kernel) != t.rank - 2:
        refuse(name, f"a kernel of {tuple(kernel)} does not suit the shape {t.shape}.")
    return t.rank - 2


def _halves(total: int, extra_first: bool) -> tuple[int, int]:
    small = total // 2
    return (total - small, small) if extra_first else (small, total - small)


def _pads(
    name: str, space: Shape, window: Sequence[int], strides: Shape, padding: Sequence[int] | None, pad_type: str
) -> list[tuple[int, int]]:
    rank = len(space)
    if pad_type == "not_set":
        flat = _per_axis(name, "padding", padding, 2 * rank, 0)
        return list(zip(flat[:rank], flat[rank:]))
    if pad_type == "valid":
        return [(0, 0)] * rank
    totals = [(math.ceil(n / stride) - 1) * stride + k - n for n, k, stride in zip(space, window, strides)]
    return [_halves(max(total, 0), pad_type == "same_lower") for total in totals]


def _positions(name: str, space: Shape, window: Sequence[int], strides: Shape, pads: list[tuple[int, int]]) -> Shape:
    counts = tuple((n + sum(pad) - k) // stride + 1 for n, k, stride, pad in zip(space, window, strides, pads))
    if min(counts) < 1:
        refuse(name, f"a window of {tuple(window)} does not fit in {space} with the padding {pads}.")
    return counts


def conv(
    t: Tensor,
    weight: Tensor,
    stride: Sequence[int] = (1, 1),
    padding: Sequence[int] = (0, 0, 0, 0),
    dilation: Sequence[int] = (1, 1),
    groups: int = 1,
    pad_type: PadType = "not_set",
    available_memory_proportions: list[float] | None = None,
    partials_types: list[str] | None = None,
    enable_conv_dithering: list[int] | None = None,
) -> Tensor:
    """Correlate with a weight of `(out channels, in channels / groups, *kernel)`."""
    _operands(t=t, weight=weight)
    rank = _spatial_rank("conv", t, weight.shape[2:], pad_type)
    if groups < 1 or t.shape[1] != weight.shape[1] * groups or weight.shape[0] % groups:
        refuse("conv", f"the channels of {t.shape} and the weight {weight.shape} do not match in {groups} groups.")
    strides = _per_axis("conv", "stride", stride, rank, 1)
    dilations = _per_axis("conv", "dilation", dilation, rank, 1)
    window = [(k - 1) * spread + 1 for k, spread in zip(weight.shape[2:], dilations)]
    pads = _pads("conv", t.shape[2:], window, strides, padding, pad_type)
    shape = (t.shape[0], weight.shape[0], *_positions("conv", t.shape[2:], window, strides, pads))
    attrs = {"strides": strides, "pads": pads, "dilations": dilations, "groups": groups}
    return Op("conv", [t, weight], attrs, problem=_dtype_problem(t, weight) or _float_problem(t)).output(shape, t.dtype)


def conv_transpose(
    t: Tensor,
    weight: Tensor,
    stride: Sequence[int] = (1, 1),
    padding: Sequence[int] = (0, 0, 0, 0),
    dilation: Sequence[int] = (1, 1),
    groups: int = 1,
    pad_type: PadType = "not_set",
    output_padding: Sequence[int] = (),
    output_shape: Sequence[int] = (),
    available_memory_proportions: list[float] | None = None,
    partials_types: list[str] | None = None,
    enable_conv_dithering: list[int] | None = None,
) -> Tensor:
    """The transpose of `conv`, with a weight of `(in channels, out channels / groups, *kernel)` and no dilation."""
    name = "conv_transpose"
    _operands(t=t, weight=weight)
    kernel = weight.shape[2:]
    rank = _spatial_rank(name, t, kernel, pad_type)
    if groups < 1 or t.shape[1] != weight.shape[0] or t.shape[1] % groups:
        refuse(name, f"the channels of {t.shape} and the weight {weight.shape} do not match in {groups} groups.")
    if set(_resized(dilation, rank, 1)) != {1}:
        refuse(name, f"only a dilation of 1 is supported, not {tuple(dilation)}.")
    strides = _resized(stride, rank, 1)
    extras = _resized(output_padding, rank, 0)
    uncropped = [step * (n - 1) + k + extra for step, n, k, extra in zip(strides, t.shape[2:], kernel, extras)]
    flat = _resized(padding, 2 * rank, 0)
    crops = list(zip(flat[:rank], flat[rank:]))
    problem = _dtype_problem(t, weight) or _float_problem(t)
    if len(output_shape) == rank:
        if pad_type == "valid":
            refuse(name, "the pad type `valid` cannot be combined with `output_shape`.")
        crops = [_halves(n - wanted, pad_type == "same_upper") for n, wanted in zip(uncropped, output_shape)]
    elif pad_type.startswith("same"):
        problem = f"the SDK ignores the pad type {pad_type} unless `output_shape` gives the spatial sizes."
    shape = (t.shape[0], weight.shape[1] * groups, *(n - sum(crop) for n, crop in zip(uncropped, crops)))
    declared = shape if len(output_shape) in (0, rank) else _ints(output_shape)
    if min(shape) < 1 or declared != shape:
        problem = f"the strides and padding give the shape {shape}, which is empty or not `output_shape`."
    pads = [(k - 1 - low, k - 1 - high + extra) for k, (low, high), extra in zip(kernel, crops, extras)]
    attrs = {"strides": strides, "pads": pads, "groups": groups}
    return Op(name, [t, weight], attrs, problem=problem).output(declared, t.dtype)


def _pool(
    name: str,
    t: Tensor,
    kernel_size: Sequence[int],
    stride: Sequence[int] | None,
    padding: Sequence[int] | None,
    out_pads: Sequence[int] | None,
    dilations: Sequence[int],
    auto_pad: PadType | None,
    ceil_mode: bool,
) -> Tensor:
    _operands(t=t)
    window = _ints(kernel_size)
    rank = _spatial_rank(name, t, window, auto_pad or "not_set")
    if any(out_pads or ()) or set(dilations) - {1}:
        refuse(name, "the SDK's pooling kernels take no dilation and no output padding.")
    strides = _per_axis(name, "stride", stride, rank, 1)
    pads = _pads(name, t.shape[2:], window, strides, padding, auto_pad or "not_set")
    if ceil_mode:
        pads = [
            (low, high + (k - n - low - high) % step)
            for n, k, step, (low, high) in zip(t.shape[2:], window, strides, pads)
        ]
    shape = (*t.shape[:2], *_positions(name, t.shape[2:], window, strides, pads))
    attrs = {"window": window, "strides": strides, "pads": pads}
    return Op(name, [t], attrs, problem=_float_problem(t)).output(shape, t.dtype)


def average_pool(
    t: Tensor,
    kernel_size: Sequence[int],
    stride: Sequence[int] | None = None,
    padding: Sequence[int] | None = None,
    out_pads: Sequence[int] | None = None,
    dilation: Sequence[int] | None = None,
    in_dilations: Sequence[int] | None = None,
    auto_pad: PadType | None = "not_set",
    ceil_mode: bool = False,
) -> Tensor:
    """The mean of each window, padding not counted. The stride defaults to 1."""
    dilations = (*(dilation or ()), *(in_dilations or ()))
    return _pool("average_pool", t, kernel_size, stride, padding, out_pads, dilations, auto_pad, ceil_mode)


def max_pool(
    t: Tensor,
    kernel_size: Sequence[int],
    stride: Sequence[int] | None = None,
    padding: Sequence[int] | None = None,
    out_pads: Sequence[int] | None = None,
    dilation: Sequence[int] | None = None,
    in_dilations: Sequence[int] | None = None,
    auto_pad: PadType | None = "not_set",
    ceil_mode: bool = False,
    storage_order: Literal["row", "column"] = "row",
) -> Tensor:
    """The largest element of each window. The stride defaults to 1."""
    dilations = (*(dilation or ()), *(in_dilations or ()))
    return _pool("max_pool", t, kernel_size, stride, padding, out_pads, dilations, auto_pad, ceil_mode)


def conv_pow2scaled(
    t: Tensor,
    weight: Tensor,
    log2_scale: Tensor,
    stride: Sequence[int] = (1, 1),
    padding: Sequence[int] = (0, 0, 0, 0),
    dilation: Sequence[int] = (1, 1),
    groups: int = 1,
    pad_type: PadType = "not_set",
    available_memory_proportions: list[float] | None = None,
    enable_conv_dithering: list[int] | None = None,
) -> Tensor:
    left_out("float8 (conv_pow2scaled)")


def conv_transpose_pow2scaled(
    t: Tensor,
    weight: Tensor,
    log2_scale: Tensor,
    stride: Sequence[int] = (1, 1),
    padding: Sequence[int] = (0, 0, 0, 0),
    dilation: Sequence[int] = (1, 1),
    groups: int = 1,
    pad_type: PadType = "not_set",
    output_padding: Sequence[int] = (),
    output_shape: Sequence[int] = (),
    available_memory_proportions: list[float] | None = None,
    enable_conv_dithering: list[int] | None = None,
) -> Tensor:
    left_out("float8 (conv_transpose_pow2scaled)")
