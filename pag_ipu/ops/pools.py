"""Max and average pooling of `(batch, channels, *space)` tensors."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from pag_ipu.backend import popxl
from pag_ipu.core.definition import Writer
from pag_ipu.core.origin import op
from pag_ipu.core.primitive import Primitive, linear
from pag_ipu.core.record import Node
from pag_ipu.core.tensor import Tensor
from pag_ipu.ops.batching import by_rows
from pag_ipu.ops.convolution import Geometry, onnx_window, per_axis, spans, transposed
from pag_ipu.ops.creation import full, zeros
from pag_ipu.ops.kernels import rules_of
from pag_ipu.ops.lookup import gather
from pag_ipu.ops.operands import as_float, as_shape, convert, widen
from pag_ipu.ops.reductions import max, only_nans
from pag_ipu.ops.shape import concat, reshape, resized, slice


def _max_of_windows(x: Tensor, geometry: Geometry) -> Tensor:
    rank = len(geometry.size)
    for i in reversed(range(rank)):
        count, k, step, spacing = geometry.positions[i], geometry.kernel[i], geometry.stride[i], geometry.dilation[i]
        if step == k and spacing == 1:
            x = reshape(x, (*x.shape[: i + 2], count, k, *x.shape[i + 3 :]))
        else:
            x = gather(x, np.arange(count)[:, None] * step + np.arange(k) * spacing, i + 2)
    return max(x, range(3, 2 + 2 * rank, 2))


def _spread_evenly(g: Tensor, x: Tensor, geometry: Geometry) -> Tensor:
    shares = full((1, 1, *geometry.kernel), 1 / math.prod(geometry.kernel))
    return reshape(transposed(reshape(widen(g), (-1, 1, *geometry.positions)), shares, geometry=geometry), x.shape)


def _write_max_pool(g: Writer, node: Node, x: str, geometry: Geometry) -> str:
    window = onnx_window(geometry)
    # Of nothing but -inf, ONNX Runtime gives the lowest finite number.
    some = g.MaxPool(g.cast(g.Greater(x, -np.inf), np.float32), **window)
    largest = g.Where(g.Equal(some, 0.0), -np.inf, g.MaxPool(x, **window))
    return g.Sub(largest, g.AveragePool(only_nans(g, x), **window))


# Both take an input that is already padded, and cropped to the last window.
_max_pool = Primitive(
    "max_pool",
    lambda x, geometry: popxl.ops.max_pool(x, geometry.kernel, geometry.stride, geometry.before + geometry.after),
    *rules_of(_max_of_windows),
    onnx=_write_max_pool,
    batch=by_rows,
)
_avg_pool = linear(
    "avg_pool",
    lambda x, geometry: popxl.ops.average_pool(x, geometry.kernel, geometry.stride, geometry.before + geometry.after),
    _spread_evenly,
    onnx=lambda g, node, x, geometry: g.AveragePool(x, **onnx_window(geometry)),
    batch=by_rows,
)


def _windows(x: Tensor, kernel_size: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool) -> Geometry:
    rank = len(as_shape(kernel_size)) if len(as_shape(kernel_size)) > 1 else x.ndim - 2
    if not 1 <= rank <= 3 or x.ndim - rank not in (1, 2):
        raise ValueError(f"needs (batch, channels, *space) with 1 to 3 axes of space, not {x._value} for {kernel_size}")
    kernel = per_axis("kernel_size", kernel_size, rank, 1)
    stride = kernel if stride is None else per_axis("stride", stride, rank, 1)
    padding, dilation = per_axis("padding", padding, rank, 0), per_axis("dilation", dilation, rank, 1)
    if any(2 * pad > k for pad, k in zip(padding, kernel)):
        raise ValueError(f"padding {padding} must be at most half the kernel size {kernel}")
    positions = []
    for length, span, step, pad in zip(x.shape[-rank:], spans(kernel, dilation), stride, padding):
        count = (length + 2 * pad - span + (step - 1) * bool(ceil_mode)) // step + 1
        # No window starts in the trailing padding.
        positions.append(count - ((count - 1) * step >= length + pad))
    if min(positions) < 1:
        raise ValueError(f"a kernel of {kernel} does not fit in {x._value} with padding {padding}")
    return Geometry(x.shape[-rank:], tuple(positions), kernel, stride, padding, padding, dilation, 1)


def _pool(pool: Any, x: Tensor, geometry: Geometry, fill: float) -> Tensor:
    rank = len(geometry.size)
    shape = x.shape[:-rank] + geometry.positions
    if not x.size:
        return zeros(shape, x.dtype)
    x = reshape(x, (-1, *x.shape[-rank - 1 :]))
    for i, span in enumerate(spans(geometry.kernel, geometry.dilation)):
        axis, covered = i + 2, (geometry.positions[i] - 1) * geometry.stride[i] + span
        pads = [geometry.before[i], covered - geometry.before[i] - geometry.size[i]]
        before, after = ([full(resized(x.shape, axis, pad), fill, x.dtype)] if pad > 0 else [] for pad in pads)
        x = slice(concat([*before, x, *after], axis), 0, covered, axis=axis)
    return reshape(pool(x, geometry=geometry._replace(size=x.shape[2:], before=(0,) * rank, after=(0,) * rank)), shape)


@op
def max_pool(
    x: Any, kernel_size: Any, stride: Any = None, padding: Any = 0, dilation: Any = 1, ceil_mode: bool = False
) -> Tensor:
    """`max_pool1d`, `2d` or `3d`. An int `kernel_size` pools every axis after the second. Ties share the gradient."""
    x = as_float(x)
    geometry = _windows(x, kernel_size, stride, padding, dilation, ceil_mode)
    # PopXL's op takes no dilation.
    return _pool(_max_pool if set(geometry.dilation) == {1} else _max_of_windows, x, geometry, -np.inf)


@op
def avg_pool(
    x: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """`avg_pool1d`, `2d` or `3d`. An int `kernel_size` pools every axis after the second."""
    x = as_float(x)
    if divisor_override == 0:
        raise ValueError("divisor_override cannot be 0")
    geometry = _windows(x, kernel_size, stride, padding, 1, ceil_mode)
    counts = []
    for length, count, k, step, pad in zip(*geometry[:5]):
        starts, margin = np.arange(count) * step - pad, pad if count_include_pad else 0
        counts.append(np.minimum(starts + k, length + margin) - np.maximum(starts, -margin))
    factor = math.prod(geometry.kernel) / (divisor_override or functools.reduce(np.multiply.outer, counts))
    means = _pool(_avg_pool, widen(x), geometry, 0)
    return convert(means if np.all(factor == 1) else means * factor, x.dtype)
