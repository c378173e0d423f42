"""Elementwise ops."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .registry import rule


def _broadcasting(function: Callable[..., Array]) -> Callable[..., Array]:
    """`lax` broadcasts only scalars and axes of length 1, but traces much faster than `jax.numpy`."""

    def apply(*operands: Array) -> Array:
        rank = max(x.ndim for x in operands)
        aligned = [x if x.ndim in (0, rank) else lax.broadcast_to_rank(x, rank) for x in operands]
        return functools.reduce(function, aligned)

    return apply


def larger(a: Array, b: Array) -> Array:
    """Not `lax.max`, which skips NaN when XLA fuses it into a large sum on the CPU."""
    return jnp.where((a > b) | (a != a), a, b)


_UNARY: dict[str, Callable[..., Array]] = {
    "negate": lax.neg,
    "sign": lax.sign,
    "ceil": lax.ceil,
    "floor": lax.floor,
    "sqrt": lax.sqrt,
    "exp": lax.exp,
    "log": lax.log,
    "sin": lax.sin,
    "cos": lax.cos,
    "tanh": lax.tanh,
    "abs": jnp.abs,
    "isnan": jnp.isnan,
    "isinf": jnp.isinf,
    "isfinite": lax.is_finite,
    "logical_not": lax.bitwise_not,
}
_BINARY: dict[str, Callable[..., Array]] = {
    "add": lax.add,
    "sub": lax.sub,
    "mul": lax.mul,
    "div": lax.div,
    "fmod": lax.rem,
    "pow": lax.pow,
    "maximum": larger,
    "equal": lax.eq,
    "greater": lax.gt,
    "logical_and": lax.bitwise_and,
    "logical_or": lax.bitwise_or,
}
for _kind, _function in _UNARY.items():
    rule(_kind)(_function)
for _kind, _function in _BINARY.items():
    rule(_kind)(_broadcasting(_function))


@rule(widens=False)
def where(condition: Array, lhs: Array, rhs: Array) -> Array:
    return jnp.where(condition, lhs, rhs)


@rule(widens=False)
def cast(x: Array, dtype: np.dtype) -> Array:
    if x.dtype == bool and dtype.kind == "f":
        # XLA turns a product with a converted bool into a select, which would hide 0 * NaN.
        return lax.select(x, lax.full(x.shape, 1, dtype), lax.full(x.shape, 0, dtype))
    # The caller rounds to float16, in the program's mode.
    return lax.convert_element_type(x, np.float32 if dtype == np.float16 else dtype)


@rule()
def relu(x: Array) -> Array:
    return larger(x, lax.full((), 0, x.dtype))


@rule()
def gelu(x: Array) -> Array:
    return 0.5 * x * (1 + lax.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))


@rule()
def geluerf(x: Array) -> Array:
    return 0.5 * x * (1 + lax.erf(x * math.sqrt(0.5)))


@rule()
def swish(x: Array) -> Array:
    return x * lax.logistic(x)


@rule()
def gelu_grad(g: Array, x: Array) -> Array:
    # 0.5 * (1 + tanh(u)) is sigmoid(2 * u).
    scale = 2 * math.sqrt(2 / math.pi)
    gate = lax.logistic(x * (scale + x * x * (scale * 0.044715)))
    return g * (gate + gate * (1 - gate) * x * (scale + x * x * (scale * 3 * 0.044715)))


@rule()
def geluerf_grad(g: Array, x: Array) -> Array:
    return g * (0.5 * lax.erfc(x * -math.sqrt(0.5)) + x * lax.exp(x * x * -0.5) * (1 / math.sqrt(2 * math.pi)))


@rule()
def swish_grad(g: Array, x: Array) -> Array:
    gate = lax.logistic(x)
    return g * (gate * (1 + x * (1 - gate)))


@rule()
def clip(x: Array, low: Any, high: Any) -> Array:
    if jnp.issubdtype(x.dtype, jnp.integer):
        limits = np.iinfo(x.dtype)
        low, high = np.clip([low, high], limits.min, limits.max)
    low, high = np.asarray(low).astype(x.dtype), np.asarray(high).astype(x.dtype)
    raised = jnp.where(x < low, low, x)  # Unlike a maximum, it keeps the sign of -0.0.
    return jnp.where(raised > high, high, raised)


@rule()
def increment_mod(x: Array, increment: float, modulus: float) -> Array:
    return lax.rem(x + np.asarray(increment).astype(x.dtype), np.asarray(modulus).astype(x.dtype))
