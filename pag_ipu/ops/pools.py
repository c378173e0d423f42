"""Max and average pooling of `(batch, channels, *space)` tensors."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from pag_ipu.backend import popxl
from pag_ipu.core.origin import op
from pag_ipu.core.primitive import Primitive, linear
from pag_ipu.core.tensor import Tensor
from pag_ipu.ops.batching import by_rows
from pag_ipu.ops.convolution import Geometry, onnx_window, pads_after, per_axis, spans, transposed
from pag_ipu.ops.creation import full, zeros
from pag_ipu.ops.gradient_ops import Differentiated
from pag_ipu.ops.max_pooling import window_maxima
from pag_ipu.ops.operands import as_float, as_shape, convert, widen
from pag_ipu.ops.rearrange import pad_axis
from pag_ipu.ops.shape import reshape


def _emit_spread(g: Any, geometry: Geometry) -> Any:
    # The gradient op reads only the shapes and layouts of the forward op's input and result.
    x = popxl.ops.init((*g.shape[:2], *geometry.size), g.dtype, init_type="undef")
    pool = Differentiated("average_pool", [x], kernel_size=geometry.kernel, stride=geometry.stride)
    return pool.backward(g, [x], [g])[0]


def _spread_by_convolution(g: Tensor, geometry: Geometry) -> Tensor:
    shares = full((g.shape[1], 1, *geometry.kernel), 1 / math.prod(geometry.kernel))
    return transposed(g, shares, geometry._replace(groups=g.shape[1]))


# Its input is already padded, and in float32.
_avg_pool: Primitive = linear(
    "avg_pool",
    lambda x, geometry: popxl.ops.average_pool(x, geometry.kernel, geometry.stride, geometry.before + geometry.after),
    lambda g, x, geometry: _spread_evenly(g, geometry=geometry),
    onnx=lambda g, node, x, geometry: g.AveragePool(x, **onnx_window(geometry)),
    batch=by_rows,
)
_spread_evenly = linear(
    "avg_pool_grad",
    _emit_spread,
    lambda g, y, geometry: _avg_pool(g, geometry=geometry),
    composite=_spread_by_convolution,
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


def _pool(pool: Any, x: Tensor, geometry: Geometry) -> Tensor:
    rank = len(geometry.size)
    shape = x.shape[:-rank] + geometry.positions
    return reshape(pool(reshape(x, (-1, *x.shape[-rank - 1 :])), geometry), shape) if x.size else zeros(shape, x.dtype)


def _means(x: Tensor, geometry: Geometry) -> Tensor:
    for axis, (before, after) in enumerate(zip(geometry.before, pads_after(geometry)), 2):
        x = pad_axis(x, before, max(after, 0), axis)
    none = (0,) * len(geometry.size)
    return _avg_pool(x, geometry=geometry._replace(size=x.shape[2:], before=none, after=none))


def pooled_maxima(x: Tensor, *windows: Any, first: bool) -> Tensor:
    return _pool(functools.partial(window_maxima, first=first), x, _windows(x, *windows))


@op
def max_pool(
    x: Any, kernel_size: Any, stride: Any = None, padding: Any = 0, dilation: Any = 1, ceil_mode: bool = False
) -> Tensor:
    """`max_pool1d`, `2d` or `3d`. An int `kernel_size` pools every axis after the second. Ties share the gradient."""
    return pooled_maxima(as_float(x), kernel_size, stride, padding, dilation, ceil_mode, first=False)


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
    means = _pool(_means, widen(x), geometry)
    return convert(means if np.all(factor == 1) else means * factor, x.dtype)
