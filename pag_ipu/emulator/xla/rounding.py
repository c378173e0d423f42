"""How a float32 result becomes float16 in the IPU's own modes, where XLA knows only IEEE's."""

from __future__ import annotations

import itertools

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..popxl import _settings
from ..popxl.ir import Ir
from .rules.random import unit_interval

_LARGEST = np.float32(65504)
# From float16 inputs, only these can overflow float32 too. Any other infinity was there before, or is a pole.
_UNBOUNDED = ("exp", "pow", "prod")


def _stochastically(x: Array, noise: Array) -> Array:
    """One of the two float16 neighbours of `x`, each with the probability that makes the mean `x`."""
    exponent = lax.max(lax.bitcast_convert_type(x, np.int32) >> 23 & 0xFF, np.int32(127 - 14))
    spacing = lax.bitcast_convert_type((exponent - 10) << 23, np.float32)
    steps = x / spacing
    below = lax.floor(steps)
    return jnp.where(noise < steps - below, below + 1, below) * spacing


class Rounding:
    """The modes of one program."""

    def __init__(self, ir: Ir) -> None:
        self.stochastic = ir._stochastic_rounding
        self._saturates = _settings.clips_overflow()
        self._gives_nan = ir._nan_on_overflow
        self.is_ieee = not (self.stochastic or self._saturates)
        self._sites = itertools.count()

    def to_half(self, x: Array, kind: str, key: Array | None) -> Array:
        """The result of an op of `kind`. Each call draws its own noise from `key`."""
        if key is not None:
            x = _stochastically(x, unit_interval(key, x.shape, next(self._sites)))
        half = lax.convert_element_type(x, np.float16)
        if not self._saturates:
            return half
        overflowed = jnp.isinf(half) if kind in _UNBOUNDED else jnp.isinf(half) & lax.is_finite(x)
        instead = np.float16(np.nan) if self._gives_nan else (lax.sign(x) * _LARGEST).astype(np.float16)
        return jnp.where(overflowed, instead, half)
