"""Optimiser steps. A factor is a Python number or a one-element tensor."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from .registry import rule


def _scalar(factor: Any) -> Any:
    return factor.reshape(()) if isinstance(factor, Array) else factor


def _scaled(factor: Any, x: Array) -> Array:
    unit = factor is None or (not isinstance(factor, Array) and factor == 1)
    return x if unit else _scalar(factor) * x


@rule()
def scaled_add(x: Array, y: Array, a: Any, b: Any) -> Array:
    return _scaled(a, x) + _scaled(b, y)


@rule(widens=False)
def copy_var_update(t: Array, x: Array) -> Array:
    return x


@rule()
def accumulate(t: Array, x: Array, f: Any) -> Array:
    return t + _scaled(f, x)


@rule()
def accumulate_square(t: Array, x: Array, f: Any) -> Array:
    return t + _scaled(f, x * x)


@rule()
def accumulate_mean(t: Array, x: Array, step: Any) -> Array:
    count = _scalar(step) + 1
    return t * ((count - 1) / count) + x / count


@rule()
def accumulate_moving_average(t: Array, x: Array, f: Any) -> Array:
    return _scalar(f) * t + (1 - _scalar(f)) * x


@rule()
def accumulate_moving_average_square(t: Array, x: Array, f: Any) -> Array:
    return accumulate_moving_average(t, x * x, f)


@rule()
def accumulator_scale(t: Array, f: Any) -> Array:
    return jnp.zeros_like(t) if not isinstance(f, Array) and f == 0 else _scaled(f, t)


@rule()
def adam_updater(
    first: Array,
    second: Array,
    step: Array | None = None,
    *,
    weight: Array | None,
    root: bool,
    weight_decay: Any,
    beta1: Any,
    beta2: Any,
    epsilon: Any,
) -> Array | tuple[Array, Array]:
    if step is not None:
        step += 1
        exponent = _scalar(step).astype(jnp.float32)
        first /= 1 - _scalar(beta1) ** exponent
        if root:
            second /= 1 - _scalar(beta2) ** exponent
    direction = first / ((lax.sqrt(second) if root else second) + _scalar(epsilon))
    if weight is not None:
        direction += _scalar(weight_decay) * weight
    return direction if step is None else (direction, step)


@rule()
def adam_var_update(t: Array, x: Array, r1: Array, r2: Array, rate: Any, max_norm: Any) -> Array:
    r1, r2, max_norm = _scalar(r1), _scalar(r2), _scalar(max_norm)
    trust = jnp.minimum(lax.sqrt(r1), max_norm) / lax.sqrt(r2)
    return t - _scalar(rate) * jnp.where((r1 == 0) | (r2 == 0) | (max_norm == 0), 1, trust) * x
