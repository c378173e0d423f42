"""Matrix products, convolutions, normalisations and losses."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .elementwise import larger
from .registry import Check, rule

Ints = tuple[int, ...]
Pads = list[tuple[int, int]]

# A GPU would otherwise round float32 operands to fewer bits.
_EXACT = lax.Precision.HIGHEST
# The SDK's floor under a probability whose logarithm is taken.
_SMALLEST_PROBABILITY = 1e-7


@rule()
def matmul(lhs: Array, rhs: Array) -> Array:
    return jnp.matmul(lhs, rhs, precision=_EXACT)


@rule()
def conv(x: Array, weight: Array, strides: Ints, pads: Pads, dilations: Ints, groups: int) -> Array:
    return lax.conv_general_dilated(
        x, weight, strides, pads, rhs_dilation=dilations, feature_group_count=groups, precision=_EXACT
    )


@rule()
def conv_transpose(x: Array, weight: Array, strides: Ints, pads: Pads, groups: int) -> Array:
    _, outputs_per_group, *kernel = weight.shape
    swapped = weight.reshape(groups, -1, outputs_per_group, *kernel).swapaxes(1, 2)
    mirrored = lax.rev(swapped.reshape(groups * outputs_per_group, -1, *kernel), range(2, weight.ndim))
    return lax.conv_general_dilated(
        x, mirrored, (1,) * len(kernel), pads, lhs_dilation=strides, feature_group_count=groups, precision=_EXACT
    )


def _pool(x: Array, identity: float, combine: Any, window: Ints, strides: Ints, pads: Pads) -> Array:
    return lax.reduce_window(x, identity, combine, (1, 1, *window), (1, 1, *strides), [(0, 0), (0, 0), *pads])


@rule()
def max_pool(x: Array, window: Ints, strides: Ints, pads: Pads) -> Array:
    # On the CPU, a large window maximum skips NaN.
    nans = _pool(jnp.where(jnp.isnan(x), x, 0), 0.0, lax.add, window, strides, pads)
    return _pool(x, -np.inf, lax.max, window, strides, pads) + nans


@rule()
def average_pool(x: Array, window: Ints, strides: Ints, pads: Pads) -> Array:
    totals = _pool(x, 0.0, lax.add, window, strides, pads)
    counts = np.ones((1, 1), np.float32)
    for length, positions, size, stride, (low, _) in zip(x.shape[2:], totals.shape[2:], window, strides, pads):
        starts = np.arange(positions) * stride - low
        covered = np.clip(starts + size, 0, length) - np.clip(starts, 0, length)
        counts = counts[..., np.newaxis] * covered.astype(np.float32)
    return totals / counts


@rule()
def softmax(x: Array, axes: Ints) -> Array:
    weights = lax.exp(x - jnp.max(x, axes, keepdims=True))
    return weights / jnp.sum(weights, axes, keepdims=True)


def _per_channel(parameter: Array, x: Array) -> Array:
    return parameter.reshape(1, -1, *[1] * (x.ndim - 2))


@rule()
def group_norm(x: Array, weight: Array, bias: Array, groups: int, eps: float) -> Array:
    grouped = x.reshape(x.shape[0], groups, -1)
    centred = grouped - grouped.mean(2, keepdims=True)
    normal = centred * lax.rsqrt((centred * centred).mean(2, keepdims=True) + eps)
    return normal.reshape(x.shape) * _per_channel(weight, x) + _per_channel(bias, x)


@rule()
def batch_norm_inference(x: Array, scale: Array, bias: Array, mean: Array, var: Array, eps: float) -> Array:
    return (x - _per_channel(mean, x)) * _per_channel(scale * lax.rsqrt(var + eps), x) + _per_channel(bias, x)


def _targets(
    check: Check, probs: Array, labels: Array, ignore_index: int | None, reduction: str
) -> tuple[Array, Array]:
    """Each example's class as a mask, and its weight in the loss."""
    counted = lax.full(labels.shape, True) if ignore_index is None else labels.astype(np.int32) != ignore_index
    labels = jnp.where(counted, labels, 0)
    check(labels, probs.shape[-1])
    weights = counted.astype(np.float32)
    if reduction == "mean":
        weights /= jnp.maximum(weights.sum(), 1)
    return labels[..., np.newaxis] == lax.broadcasted_iota(labels.dtype, probs.shape, probs.ndim - 1), weights


def _loss(probs: Array, chosen: Array, weights: Array, reduction: str, log_prob: bool) -> Array:
    picked = jnp.where(chosen, probs, 0).sum(-1)
    losses = -weights * (picked if log_prob else lax.log(larger(picked, jnp.float32(_SMALLEST_PROBABILITY))))
    return losses if reduction == "none" else losses.sum()


@rule(checks=True)
def nll_loss(
    check: Check, probs: Array, labels: Array, ignore_index: int | None, reduction: str, log_prob: bool
) -> Array:
    return _loss(probs, *_targets(check, probs, labels, ignore_index, reduction), reduction, log_prob)


@rule(checks=True)
def nll_loss_with_softmax_grad(
    check: Check, probs: Array, labels: Array, ignore_index: int | None, reduction: str, loss_grad: Any
) -> tuple[Array, Array]:
    chosen, weights = _targets(check, probs, labels, ignore_index, reduction)
    scale = weights * jnp.reshape(loss_grad, () if jnp.size(loss_grad) == 1 else labels.shape)
    gradient = (probs - chosen.astype(np.float32)) * scale[..., np.newaxis]
    return _loss(probs, chosen, weights, reduction, log_prob=False), gradient
