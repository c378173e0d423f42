"""Softmax and its logarithms."""

from __future__ import annotations

from typing import Any, Sequence

import numpy as np

from pag_ipu.backend import popxl
from pag_ipu.core.definition import Writer
from pag_ipu.core.origin import op
from pag_ipu.core.primitive import Call, Primitive, Tangent
from pag_ipu.core.record import Node
from pag_ipu.core.tensor import Tensor
from pag_ipu.ops.batching import along
from pag_ipu.ops.creation import full, stop_gradient
from pag_ipu.ops.elementwise import chain
from pag_ipu.ops.exponential import exp, log
from pag_ipu.ops.gradient_ops import Differentiated, emitted_as, is_zero, zero_where
from pag_ipu.ops.kernels import fused, kernel
from pag_ipu.ops.logic import where
from pag_ipu.ops.operands import Axes, as_axes, as_axis, as_float, convert, widen
from pag_ipu.ops.piecewise import isfinite
from pag_ipu.ops.reductions import max
from pag_ipu.ops.shape import kept_shape, moveaxis, reshape, sum

raw = popxl.ops


def _emit_softmax(x: Any, scale: float, causal: bool, masked: bool) -> Any:
    last = len(x.shape) - 1
    scores = x if x.dtype == popxl.float32 else raw.cast(x, popxl.float32)
    hidden = popxl.constant(-np.inf, popxl.float32)
    if scale != 1:
        scores = scores * scale
    if causal:
        keys = popxl.constant(np.arange(x.shape[-1]), popxl.int32)
        scores = raw.where(
            raw.greater(keys, popxl.constant(np.arange(x.shape[-2])[:, None], popxl.int32)), hidden, scores
        )
    weights = raw.softmax(scores, last)
    if masked:
        nothing = raw.equal(raw.max(scores, [last], keepdims=True), hidden)
        weights = raw.where(nothing, popxl.constant(0, popxl.float32), weights)
    return weights if x.dtype == popxl.float32 else raw.cast(weights, x.dtype)


def _write_softmax(g: Writer, node: Node, x: str, scale: float, causal: bool, masked: bool) -> str:
    x = g.Mul(x, scale)
    if causal:
        queries, keys = node.inputs[0].shape[-2:]
        x = g.Where(g.Greater(np.arange(keys), np.arange(queries)[:, None]), -np.inf, x)
    weights = g.Softmax(x, axis=-1)
    if not masked:
        return weights
    return g.Where(g.Equal(g.ReduceMin(g.cast(g.Equal(x, -np.inf), np.float32), [-1]), 1.0), 0.0, weights)


def _softmax_grad(g: Tensor, y: Tensor, scale: float, guarded: bool) -> Tensor:
    """Unless it is `guarded`, a row of NaN may give NaN though its gradient is zero."""
    weighted = chain(widen(g), widen(y))
    gradient = weighted - chain(sum(weighted, -1, keepdims=True), widen(y))
    return convert(gradient if scale == 1 else gradient * scale, y.dtype)


def _emit_softmax_grad(g: Any, y: Any, scale: float, guarded: bool) -> Any:
    last = len(y.shape) - 1
    (gradient,) = Differentiated("softmax", [y], axis=last).backward(g, outputs=[y])
    gradient = gradient if scale == 1 else gradient * scale
    return zero_where(is_zero(g, last), gradient) if guarded else gradient


def _softmax_rule(call: Call, derivatives: Sequence[Any], needed: Any = None) -> list[Tangent]:
    # The Jacobian is symmetric, so this is both modes.
    return [softmax_backward(derivatives[0], call.outputs[0], scale=call.params["scale"], guarded=True)]


softmax_backward = emitted_as(fused("softmax_grad", _softmax_grad, batch=along()), _emit_softmax_grad)
# The softmax of `scale * x` on the last axis. With `causal`, row i of each matrix sees only the columns up to i.
# With `masked`, a row of nothing but -inf gives zeros.
row_softmax = Primitive(
    "softmax", kernel("softmax", _emit_softmax), _softmax_rule, _softmax_rule, onnx=_write_softmax, batch=along()
)


def shifted(x: Tensor, axes: Axes) -> tuple[Tensor, Tensor]:
    """`x` less a constant with which `exp` cannot overflow, and that constant."""
    peak = max(stop_gradient(x), axes, keepdims=True)
    shift = where(isfinite(peak), peak, 0)
    return x - shift, shift


@op
def softmax(x: Any, axis: int = -1) -> Tensor:
    """`exp(x)` scaled to sum to 1 along `axis`, in float32 and without overflow. A row of only -inf gives NaN."""
    x = as_float(x)
    rows = moveaxis(reshape(x, x.shape or 1), as_axis(axis, x.ndim or 1), -1)
    weights = row_softmax(rows, scale=1.0, causal=False, masked=False) if x.size else rows
    return reshape(moveaxis(weights, -1, axis), x.shape)


@op
def log_softmax(x: Any, axis: int = -1) -> Tensor:
    """`x - logsumexp(x)` along `axis`, worked in float32. A logit of -inf stays -inf."""
    x = as_float(x)
    axis = as_axis(axis, x.ndim or 1)
    if not x.size:
        return x
    logits, _ = shifted(widen(reshape(x, x.shape or 1)), axis)
    return reshape(convert(logits - log(sum(exp(logits), axis, keepdims=True)), x.dtype), x.shape)


@op
def logsumexp(x: Any, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """`log(sum(exp(x)))` along `axis`, in float32 and without overflow. Of no elements it is -inf."""
    x = as_float(x)
    axes = as_axes(axis, x.ndim)
    shape = kept_shape(x.shape, axes) if keepdims else [size for i, size in enumerate(x.shape) if i not in axes]
    if not x.size:
        return full(shape, -np.inf, x.dtype)
    logits, shift = shifted(widen(x), axes)
    return reshape(convert(log(sum(exp(logits), axes, keepdims=True)) + shift, x.dtype), shape)
