"""Losses, with the arguments and meanings of `torch.nn.functional`. They are worked and reduced in float32."""

from __future__ import annotations

import math
from typing import Any, Sequence

import numpy as np

from pag_ipu.backend import popxl
from pag_ipu.core.origin import op
from pag_ipu.core.primitive import Call, Tangent
from pag_ipu.core.state import has_state
from pag_ipu.core.tensor import Tensor
from pag_ipu.ops.activations import relu, softplus
from pag_ipu.ops.batching import by_rows
from pag_ipu.ops.creation import arange, zeros
from pag_ipu.ops.elementwise import chain, elementwise
from pag_ipu.ops.exponential import exp, log
from pag_ipu.ops.faults import FAULT
from pag_ipu.ops.float32_sums import as_total
from pag_ipu.ops.formulas import either
from pag_ipu.ops.gradient_ops import emitted_as, in_dtype, is_zero, zero_where
from pag_ipu.ops.kernels import fused
from pag_ipu.ops.logic import where
from pag_ipu.ops.lookup import checked_indices, take
from pag_ipu.ops.operands import (
    as_axis,
    as_float,
    as_tensor,
    broadcast_shape,
    convert,
    is_tensor,
    known_data,
    same_dtype,
    widen,
)
from pag_ipu.ops.piecewise import abs
from pag_ipu.ops.powers import square
from pag_ipu.ops.probabilities import log_softmax, shifted
from pag_ipu.ops.shape import moveaxis, reshape, sum

raw = popxl.ops


def _reduce(losses: Tensor, reduction: str, dtype: Any, count: Tensor | None = None) -> Tensor:
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', but is {reduction!r}")
    if reduction == "mean":
        losses = sum(losses) / (losses.size if count is None else count)
    return as_total(sum(losses), dtype) if reduction == "sum" else convert(losses, dtype)


def _is_label(labels: Tensor, classes: int) -> Tensor:
    return reshape(labels, (*labels.shape, 1)) == arange(classes)


def _softmax_loss(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's loss and its softmax, in float32."""
    logits, _ = shifted(widen(logits), 1)
    weights = exp(logits)
    total = sum(weights, 1, keepdims=True)
    # As from PopART's softmax, an infinite logit makes NaN of its whole row.
    total = where(total == math.inf, math.nan, total)
    return reshape(log(total), -1) - sum(where(_is_label(labels, logits.shape[1]), logits, 0), 1), weights * (1 / total)


def _emit_softmax_loss(logits: Any, labels: Any) -> tuple[Any, Any]:
    # PopART's own loss stops at a probability of 1e-7. The largest probability is one over the softmax's divisor.
    wide = in_dtype(logits, popxl.float32)
    weights, starts = raw.softmax(wide, 1), popxl.constant(np.arange(0, logits.nelms, logits.shape[1]), labels.dtype)
    gap = raw.max(wide, [1]) - raw.gather(raw.reshape_(wide, (-1,)), starts + labels)
    return gap - raw.log(raw.max(weights, [1])), weights


def _softmax_loss_grad(g: Tensor, weights: Tensor, labels: Tensor, *, dtype: str) -> Tensor:
    return convert(chain(reshape(g, (-1, 1)), weights - _is_label(labels, weights.shape[1])), getattr(popxl, dtype))


def _emit_softmax_loss_grad(g: Any, weights: Any, labels: Any, *, dtype: str) -> Any:
    _, gradient = raw.nll_loss_with_softmax_grad(weights, labels, g, reduction="none")
    return zero_where(raw.reshape_(is_zero(g), (-1, 1)), in_dtype(gradient, getattr(popxl, dtype)))


def _softmax_loss_backward(call: Call, g: Tensor, needed: Sequence[bool]) -> list[Tangent]:
    logits, labels = call.inputs
    return [_row_gradients(g, call.outputs[1], labels, dtype=logits.dtype.name), None]


_row_gradients = emitted_as(fused("softmax_loss_grad", _softmax_loss_grad, batch=by_rows), _emit_softmax_loss_grad)
row_losses = emitted_as(fused("softmax_loss", _softmax_loss, _softmax_loss_backward, batch=by_rows), _emit_softmax_loss)


def _classes_last(x: Any, axis: int) -> Tensor:
    x = as_float(x)
    if not x.ndim or not x.shape[as_axis(axis, x.ndim)]:
        raise ValueError(f"needs an axis with one class or more, but got {x._value}")
    return moveaxis(x, axis, -1)


def _class_weights(weight: Any, x: Tensor) -> Tensor | None:
    if weight is None:
        return None
    weight = widen(as_float(weight))
    if weight.shape != x.shape[-1:]:
        raise ValueError(f"weight must have one element for each of {x.shape[-1]} classes, but is {weight._value}")
    return weight


def _labels(target: Any, x: Tensor, ignore_index: int) -> tuple[Tensor, Tensor]:
    """Labels that are all in range, and which of them count."""
    classes, target = x.shape[-1], as_tensor(target)
    if not target.dtype.is_int or target.dtype == popxl.bool:
        raise TypeError(f"labels must be integers, but got {target._value}")
    if target.shape != x.shape[:-1]:
        raise ValueError(f"the labels are {target._value}, but without its axis of classes the input is {x.shape[:-1]}")
    data = known_data(target)
    if data is not None:
        data = data.astype(np.int64)
        outside = data[(data != ignore_index) & ((data < 0) | (data >= classes))]
        if outside.size:
            raise IndexError(f"label {outside[0]} is out of range for {classes} classes")
        return as_tensor(np.where(data == ignore_index, 0, data)), as_tensor(data != ignore_index)
    target = convert(target, popxl.int32)
    counted = target != ignore_index
    # Unlike an index, a negative label does not count from the end.
    labels = checked_indices(where(counted, where(target < 0, classes, target), 0), classes, "a label")
    # With no fault code to set, a lookup lets the emulator check them.
    return labels if has_state(FAULT) or not labels.size else take(arange(classes), labels, axis=0), counted


def _reduce_labelled(
    losses: Tensor, smoothing: Tensor | None, labels: tuple[Tensor, Tensor], weight: Any, reduction: str, dtype: Any
) -> Tensor:
    indices, counted = labels
    shares = convert(counted, popxl.float32)
    if weight is not None and indices.size:
        shares = shares * take(weight, indices, axis=0)
        losses = losses * shares
    return _reduce(
        where(counted, losses if smoothing is None else losses + smoothing, 0), reduction, dtype, sum(shares)
    )


@op
def nll_loss(
    input: Any, target: Any, weight: Any = None, ignore_index: int = -100, reduction: str = "mean", *, axis: int = -1
) -> Tensor:
    """Minus the log-probability in `input` of each label in `target`. The classes are on `axis`."""
    x = _classes_last(input, axis)
    labels = _labels(target, x, ignore_index)
    losses = -sum(where(_is_label(labels[0], x.shape[-1]), widen(x), 0), -1)
    return _reduce_labelled(losses, None, labels, _class_weights(weight, x), reduction, x.dtype)


@op
def cross_entropy(
    input: Any,
    target: Any,
    weight: Any = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    *,
    axis: int = -1,
) -> Tensor:
    """The loss of the logits `input`, with classes on `axis`, for integer labels or for probabilities of its shape.

    The mean is over the labels that are not ignored, by their weights, and is NaN if there are none.
    """
    x = _classes_last(input, axis)
    classes, weight = x.shape[-1], _class_weights(weight, x)
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"label_smoothing must be from 0 to 1, but is {label_smoothing}")
    if target.dtype.is_floating_point if is_tensor(target) else np.asarray(target).dtype.kind == "f":
        shares = widen(as_float(target))
        if shares.ndim != x.ndim or moveaxis(shares, axis, -1).shape != x.shape:
            raise ValueError(f"the target is {shares._value}, but must be integer labels or have the input's shape")
        shares = moveaxis(shares, axis, -1)
        if label_smoothing:
            shares = shares * (1 - label_smoothing) + label_smoothing / classes
        # A class of probability 0 costs nothing, even if its logit is masked to -inf.
        losses = -sum(chain(shares if weight is None else shares * weight, log_softmax(widen(x))), -1)
        return _reduce(losses, reduction, x.dtype)

    labels = _labels(target, x, ignore_index)
    if label_smoothing:
        logs = log_softmax(widen(x))
        losses = sum(where(_is_label(labels[0], classes), logs, 0), -1) * (label_smoothing - 1)
        smoothing = sum(logs if weight is None else logs * weight, -1) * (-label_smoothing / classes)
        return _reduce_labelled(losses, smoothing, labels, weight, reduction, x.dtype)
    rows = row_losses(reshape(x, (-1, classes)), reshape(labels[0], -1))[0] if x.size else zeros(0)
    return _reduce_labelled(reshape(rows, x.shape[:-1]), None, labels, weight, reduction, x.dtype)


def _pair(input: Any, target: Any) -> tuple[Tensor, Tensor, Any]:
    """Both in float32, and their own dtype."""
    x, y = map(as_float, same_dtype(input, target))
    # Broadcasting (N, 1) against (N,) would silently compare every pair.
    if broadcast_shape(x, y) != x.shape:
        raise ValueError(f"the target {y._value} must have the shape of the input {x._value}, or broadcast to it")
    return widen(x), widen(y), x.dtype


def _weighted(losses: Tensor, weight: Any, what: str = "weight") -> Tensor:
    if weight is None:
        return losses
    weight = widen(as_float(weight))
    if broadcast_shape(losses, weight) != losses.shape:
        raise ValueError(f"{what} {weight._value} does not broadcast to the input's shape {losses.shape}")
    return losses * weight


@op
def mse_loss(input: Any, target: Any, reduction: str = "mean") -> Tensor:
    """The squared error. `target` may broadcast to `input`, but not the reverse."""
    x, y, dtype = _pair(input, target)
    return _reduce(square(x - y), reduction, dtype)


@op
def l1_loss(input: Any, target: Any, reduction: str = "mean") -> Tensor:
    """The absolute error, whose gradient at 0 is 0. `target` may broadcast to `input`, but not the reverse."""
    x, y, dtype = _pair(input, target)
    return _reduce(abs(x - y), reduction, dtype)


def _huber(error: Tensor, delta: float) -> Tensor:
    return where(abs(error) < delta, square(error) * 0.5, (abs(error) - 0.5 * delta) * delta)


@op
def huber_loss(input: Any, target: Any, reduction: str = "mean", delta: float = 1.0) -> Tensor:
    """Half the squared error within `delta` of the target, and `delta * (abs(error) - delta / 2)` beyond."""
    x, y, dtype = _pair(input, target)
    if delta <= 0:
        raise ValueError(f"delta must be positive, but is {delta}")
    return _reduce(_huber(x - y, delta), reduction, dtype)


@op
def smooth_l1_loss(input: Any, target: Any, reduction: str = "mean", beta: float = 1.0) -> Tensor:
    """`huber_loss` with `delta=beta`, divided by `beta`. With `beta=0` it is `l1_loss`."""
    x, y, dtype = _pair(input, target)
    if beta < 0:
        raise ValueError(f"beta cannot be negative, but is {beta}")
    return _reduce(_huber(x - y, beta) / beta if beta else abs(x - y), reduction, dtype)


def _emit_floored_log(x: Any) -> Any:
    logs = either.log(x)
    return either.where(either.greater(-100, logs), -100, logs)


# As in PyTorch, a probability of 0 gives a finite loss and a finite gradient that still points the right way.
_floored_log = elementwise("floored_log", _emit_floored_log, lambda out, x: 1 / where(x < 1e-12, 1e-12, x))


@op
def binary_cross_entropy(input: Any, target: Any, weight: Any = None, reduction: str = "mean") -> Tensor:
    """The loss of the probabilities `input`. Logarithms stop at -100."""
    x, y, dtype = _pair(input, target)
    return _reduce(_weighted((y - 1) * _floored_log(1 - x) - y * _floored_log(x), weight), reduction, dtype)


@op
def binary_cross_entropy_with_logits(
    input: Any, target: Any, weight: Any = None, reduction: str = "mean", pos_weight: Any = None
) -> Tensor:
    """The loss of the logits `input`, without overflow. `pos_weight` scales the term of the positive class."""
    x, y, dtype = _pair(input, target)
    losses = chain(1 - y, softplus(x)) + _weighted(chain(y, softplus(-x)), pos_weight, "pos_weight")
    return _reduce(_weighted(losses, weight), reduction, dtype)


@op
def kl_div(input: Any, target: Any, reduction: str = "mean", log_target: bool = False) -> Tensor:
    """The divergence of `target` from the log-probabilities `input`. `"batchmean"` divides the sum by axis 0."""
    x, y, dtype = _pair(input, target)
    losses = chain(exp(y), y - x) if log_target else chain(y, log(where(y == 0, 1, y)) - x)
    if reduction == "batchmean":
        return convert(sum(losses) / math.prod(x.shape[:1]), dtype)
    return _reduce(losses, reduction, dtype)


@op
def margin_ranking_loss(input1: Any, input2: Any, target: Any, margin: float = 0.0, reduction: str = "mean") -> Tensor:
    """`relu(margin - target * (input1 - input2))`, where `target` is 1 if `input1` should be the larger, else -1."""
    first, second = map(as_float, same_dtype(input1, input2))
    signs = convert(as_tensor(target), popxl.float32)
    return _reduce(relu(margin - signs * (widen(first) - widen(second))), reduction, first.dtype)
