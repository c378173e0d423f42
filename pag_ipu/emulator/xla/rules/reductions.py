"""Reductions and scans."""

from __future__ import annotations

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .registry import rule

Axes = tuple[int, ...]

# XLA's CPU backend adds rows longer than this 10 to 90 times more slowly than it multiplies them by a vector of ones.
_LONG_ROW = 1 << 14


def _with_nans(extreme: Array, x: Array, axes: Axes) -> Array:
    """On the CPU, XLA hands a large reduction to a library whose maximum and minimum skip NaN."""
    return jnp.where(jnp.isnan(x).any(axes), np.nan, extreme) if x.dtype.kind == "f" else extreme


@rule("sum")
def _sum(x: Array, axes: Axes) -> Array:
    leading = len(axes)
    if x.dtype == np.float32 and set(axes) == set(range(leading)) and axes and math.prod(x.shape[leading:]) > _LONG_ROW:
        return jnp.tensordot(jnp.ones(x.shape[:leading], x.dtype), x, leading, precision=lax.Precision.HIGHEST)
    return lax.reduce_sum(x, axes)


rule("prod")(lambda x, axes: lax.reduce_prod(x, axes))
rule("max")(lambda x, axes: _with_nans(lax.reduce_max(x, axes), x, axes))
rule("min")(lambda x, axes: _with_nans(lax.reduce_min(x, axes), x, axes))
rule("sumsquare")(lambda x, axes: lax.reduce_sum(x * x, axes))
rule("l1")(lambda x, axes: lax.reduce_sum(jnp.abs(x), axes))
rule("l2")(lambda x, axes: lax.sqrt(lax.reduce_sum(x * x, axes)))
rule("logsum")(lambda x, axes: lax.log(lax.reduce_sum(x, axes)))
rule("argmax")(lambda x, axis: lax.argmax(x, axis, np.int32))
rule("argmin")(lambda x, axis: lax.argmin(x, axis, np.int32))


@rule()
def mean(x: Array, axes: Axes) -> Array:
    count = math.prod(x.shape[axis] for axis in axes)
    return lax.div(_sum(x, axes), np.asarray(count).astype(x.dtype))


@rule()
def logsumexp(x: Array, axes: Axes) -> Array:
    # As on the SDK, the shift is unguarded: an infinite maximum gives NaN.
    peak = lax.reduce_max(x, axes)
    return peak + lax.log(lax.reduce_sum(lax.exp(x - lax.expand_dims(peak, axes)), axes))


@rule()
def median(x: Array, axes: Axes) -> Array:
    """The lower of the two middle values, if their number is even."""
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    rows = x.transpose(*kept, *axes).reshape(*(x.shape[axis] for axis in kept), -1)
    return jnp.sort(rows)[..., (rows.shape[-1] - 1) // 2]


@rule()
def cumsum(x: Array, axis: int) -> Array:
    # The SDK multiplies by a triangle of ones, whose zeros meet every later element.
    position = lax.broadcasted_iota(np.int32, x.shape, axis)
    last_unbounded = jnp.max(jnp.where(lax.is_finite(x), -1, position), axis, keepdims=True)
    return jnp.where(position < last_unbounded, np.nan, lax.cumsum(x, axis))


@rule()
def topk(x: Array, k: int, axis: int, largest: bool) -> tuple[Array, Array]:
    reverse = lax.neg if jnp.issubdtype(x.dtype, jnp.floating) else lax.bitwise_not
    rows = jnp.moveaxis(x if largest else reverse(x), axis, -1)
    values, indices = lax.top_k(rows, k)
    return jnp.moveaxis(values if largest else reverse(values), -1, axis), jnp.moveaxis(indices, -1, axis)


@rule()
def histogram(x: Array, levels: tuple[float, ...], absolute: bool) -> Array:
    values = (jnp.abs(x) if absolute else x).reshape(-1, 1)
    below = jnp.sum(values < np.asarray([levels], np.float32), axis=0)
    return jnp.diff(below, prepend=0, append=x.size)
