"""How a float32 result becomes float16 in the IPU's own modes, where XLA knows only IEEE's."""

from __future__ import annotations

import itertools
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..popxl import _settings
from ..popxl.ir import Ir
from .kernels.native.code import Code, Pointer, Value
from .kernels.native.launch import launch
from .rules.random import _GOLDEN_RATIO, _mix

_TASK = 1 << 15
_LARGEST = np.float32(65504)
# From float16 inputs, only these can overflow float32 too. Any other infinity was there before, or is a pole.
_UNBOUNDED = ("exp", "pow", "prod")


def _noise(key: Array, shape: tuple[int, ...]) -> Array:
    """Multiples of 2**-24 in [0, 1)."""
    position = lax.iota(np.uint32, math.prod(shape)).reshape(shape)
    bits = _mix(_mix(position * _GOLDEN_RATIO + key[0]) ^ key[1])
    return (bits >> 8).astype(np.int32).astype(np.float32) * 2.0**-24


def _stochastically(x: Array, noise: Array) -> Array:
    """One of the two float16 neighbours of `x`, each with the probability that makes the mean `x`."""
    exponent = lax.max(lax.bitcast_convert_type(x, np.int32) >> 23 & 0xFF, np.int32(127 - 14))
    spacing = lax.bitcast_convert_type((exponent - 10) << 23, np.float32)
    steps = x / spacing
    below = lax.floor(steps)
    return jnp.where(noise < steps - below, below + 1, below) * spacing


def _kernel(code: Code, task: Value, given: Pointer, key: Pointer, rounded: Pointer, sizes: Any) -> None:
    """The two functions above, with the same results, as one kernel for every shape and site.

    XLA would copy them into each fusion that reads a result, and take many times as long to compile a program.
    """

    def mix(x: Value) -> Value:
        for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
            x = (x ^ (x >> shift)) * factor
        return x ^ (x >> 16)

    size, *site = sizes
    first, second = ((key + k).broadcast().viewed_as(code.integers) + code.splat(site[k]) for k in range(2))
    for at, count in code.pieces(size, code.lanes, task * _TASK, task * _TASK + _TASK):
        position = code.splat(at) + code.vector("i32", range(code.lanes))
        bits = mix(mix(position * int(_GOLDEN_RATIO) + first) ^ second) >> 8
        x, noise = (given + at).load(count), code.emit(code.floats, f"sitofp {bits} to {code.floats}") * 2.0**-24
        exponent = x.viewed_as(code.integers) >> 23 & 0xFF
        spacing = (code.select(exponent > 127 - 14, exponent, 127 - 14) - 10 << 23).viewed_as(code.floats)
        steps = x / spacing
        below = code.intrinsic("floor", steps)
        (rounded + at).store(code.select(noise < steps - below, below + 1, below) * spacing, count)


class Rounding:
    """The modes of one program."""

    def __init__(self, ir: Ir, is_tuned: bool) -> None:
        self._is_tuned = is_tuned
        self.stochastic = ir._stochastic_rounding
        self._saturates = _settings.clips_overflow()
        self._gives_nan = ir._nan_on_overflow
        self.is_ieee = not (self.stochastic or self._saturates)
        self._sites = itertools.count()

    def to_half(self, x: Array, kind: str, key: Array | None) -> Array:
        """The result of an op of `kind`. Each call draws its own noise from `key`."""
        if key is not None and x.size:
            site = np.random.SeedSequence(next(self._sites)).generate_state(2) >> 1
            if self._is_tuned:
                sizes, tasks = (x.size, *map(int, site)), math.ceil(x.size / _TASK)
                (x,) = launch(_kernel, [x, key], [x.shape], sizes=sizes, tasks=tasks)
            else:
                x = _stochastically(x, _noise(key + site, x.shape))
        half = lax.convert_element_type(x, np.float16)
        if not self._saturates:
            return half
        overflowed = jnp.isinf(half) if kind in _UNBOUNDED else jnp.isinf(half) & lax.is_finite(x)
        instead = np.float16(np.nan) if self._gives_nan else (lax.sign(x) * _LARGEST).astype(np.float16)
        return jnp.where(overflowed, instead, half)
