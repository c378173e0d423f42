"""Random ops, from a hash of the seed and each element's position.

JAX's own generators are many times slower on a CPU, and depend on settings that belong to the user.
"""

from __future__ import annotations

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .registry import rule

Ints = tuple[int, ...]

_GOLDEN_RATIO = np.uint32(0x9E3779B9)


def _mix(x: Array) -> Array:
    """MurmurHash3's finaliser: a bijection of uint32 in which each input bit flips half the output."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def _derive(seed: Array, modifier: Array | np.uint32) -> tuple[Array, Array]:
    """Two words, in a Feistel network so that distinct seeds stay distinct.

    A loop, so that XLA cannot fuse it into the draws: below a concatenation, that takes minutes to compile.
    """

    def two_rounds(number: Array, words: tuple[Array, Array]) -> tuple[Array, Array]:
        left = words[0] ^ _mix(words[1] + _GOLDEN_RATIO)
        return left, words[1] ^ _mix(jnp.where(number == 0, left + modifier, left ^ modifier))

    return lax.fori_loop(0, 2, two_rounds, (seed[0], seed[1]))


def unit_interval(seed: Array, shape: Ints, purpose: int = 0) -> Array:
    """Multiples of 2**-24 in [0, 1)."""
    # Counting down keeps these keys apart from the seeds that `split_random_seed` derives.
    first, second = _derive(seed, np.uint32(2**32 - 1 - purpose))
    position = lax.iota(np.uint32, math.prod(shape)).reshape(shape)
    bits = _mix(_mix(position * _GOLDEN_RATIO + first) ^ second)
    return (bits >> 8).astype(np.int32).astype(np.float32) * 2.0**-24


@rule()
def create_random_seed(seed: Array, modifier: Array) -> Array:
    return jnp.stack(_derive(seed, modifier.reshape(()).astype(np.uint32)))


@rule()
def random_uniform(seed: Array, shape: Ints, low: float, high: float) -> Array:
    return low + (high - low) * unit_interval(seed, shape)


@rule()
def random_normal(seed: Array, shape: Ints, mean: float, std: float) -> Array:
    centred = (2 * unit_interval(seed, shape, purpose=1) - 1) + 2.0**-24
    return mean + std * math.sqrt(2) * lax.erf_inv(jnp.clip(centred, -1 + 2.0**-24, 1 - 2.0**-24))


@rule()
def dropout(x: Array, seed: Array, shape: Ints, ratio: float, layout: int | None) -> Array:
    kept = unit_interval(seed, shape, purpose=0 if layout is None else 2 + layout) >= ratio
    return x * jnp.where(kept, np.float32(1 / (1 - ratio)), np.float32(0))
