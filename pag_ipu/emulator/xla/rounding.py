"""How a float32 result becomes float16 in the IPU's own modes, where XLA knows only IEEE's."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..popxl import _settings
from ..popxl.ir import Ir
from .kernels.native.code import Code, Pointer, Value
from .kernels.native.launch import launch

_TASK = 1 << 15
_LARGEST = np.float32(65504)
# From float16 inputs, only these can overflow float32 too. Any other infinity was there before, or is a pole.
_UNBOUNDED = ("exp", "pow", "prod")
# From float16 inputs, these give one of them, or a small whole number, so there is nothing to round.
_EXACT = ("abs", "ceil", "floor", "identity", "max", "max_pool", "maximum", "min", "negate", "relu", "sign")


def _hash(position: Any, first: Any, second: Any, word: Callable[[int], Any]) -> Any:
    """24 bits, for arrays and registers alike: MurmurHash3's finaliser on a Weyl sequence, keyed before and within."""
    x = position * word(0x9E3779B9) + first
    x = (x ^ (x >> 16)) * word(0x85EBCA6B) ^ second
    return (x ^ (x >> 13)) * word(0xC2B2AE35) >> 8


def _noise(key: Array, shape: tuple[int, ...]) -> Array:
    """Multiples of 2**-24 in [0, 1)."""
    position = lax.iota(np.uint32, math.prod(shape)).reshape(shape)
    bits = _hash(position, key[0], key[1], np.uint32)
    return bits.astype(np.int32).astype(np.float32) * 2.0**-24


def _stochastically(x: Array, noise: Array) -> Array:
    """One of the two float16 neighbours of `x`, each with the probability that makes the mean `x`."""
    exponent = lax.max(lax.bitcast_convert_type(x, np.int32) >> 23 & 0xFF, np.int32(127 - 14))
    spacing = lax.bitcast_convert_type((exponent - 10) << 23, np.float32)
    steps = x / spacing
    below = lax.floor(steps)
    return jnp.where(noise < steps - below, below + 1, below) * spacing


def _round(code: Code, task: Value, given: Pointer, key: Pointer, rounded: Pointer, sizes: Any) -> None:
    """The two functions above, with the same results, as one kernel for every shape and site.

    XLA would copy them into each fusion that reads a result, and take many times as long to compile a program.
    """
    size, *site = sizes
    first, second = ((key + k).broadcast().viewed_as(code.integers) + code.splat(site[k]) for k in range(2))
    for at, count in code.pieces(size, code.lanes, task * _TASK, task * _TASK + _TASK):
        position = code.splat(at) + code.vector("i32", range(code.lanes))
        bits = _hash(position, first, second, int)
        x, noise = (given + at).load(count), code.emit(code.floats, f"sitofp {bits} to {code.floats}") * 2.0**-24
        exponent = x.viewed_as(code.integers) & 0xFF << 23
        spacing = code.select(exponent > 127 - 14 << 23, exponent, 127 - 14 << 23) - (10 << 23)
        steps = x * ((254 << 23) - spacing).viewed_as(code.floats)
        below = code.intrinsic("floor", steps)
        (rounded + at).store(
            code.select(noise < steps - below, below + 1, below) * spacing.viewed_as(code.floats), count
        )


class Rounding:
    """The modes of one program."""

    def __init__(self, ir: Ir, is_tuned: bool) -> None:
        self._is_tuned = is_tuned
        self.stochastic = ir._stochastic_rounding
        self.saturates = _settings.clips_overflow()
        self._gives_nan = ir._nan_on_overflow
        self.is_ieee = not (self.stochastic or self.saturates)
        self._sites = itertools.count()

    def to_half(self, x: Array, kind: str, key: Array | None) -> Array:
        """The result of an op of `kind`. Each call draws its own noise from `key`."""
        if key is not None and x.size and kind not in _EXACT:
            site = np.random.SeedSequence(next(self._sites)).generate_state(2) >> 1
            if self._is_tuned:
                sizes, tasks = (x.size, *map(int, site)), math.ceil(x.size / _TASK)
                (x,) = launch(_round, [x, key], [x.shape], sizes=sizes, tasks=tasks)
            else:
                x = _stochastically(x, _noise(key + site, x.shape))
        half = lax.convert_element_type(x, np.float16)
        if not self.saturates:
            return half
        overflowed = jnp.isinf(half) if kind in _UNBOUNDED else jnp.isinf(half) & lax.is_finite(x)
        instead = np.float16(np.nan) if self._gives_nan else (lax.sign(x) * _LARGEST).astype(np.float16)
        return jnp.where(overflowed, instead, half)
