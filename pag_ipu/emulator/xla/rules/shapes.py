"""Ops that rearrange elements."""

from __future__ import annotations

import sys
from typing import Any

import jax
import numpy as np
from jax import Array, lax

from .registry import rule

Ints = tuple[int, ...]


@rule(widens=False)
def init(shape: Ints, dtype: np.dtype, defined: bool) -> Array:
    if defined:
        return lax.full(shape, 0, dtype)
    garbage = np.nan if dtype.kind == "f" else True if dtype.kind == "b" else np.iinfo(dtype).max
    return lax.full(shape, np.asarray(garbage, dtype))


@rule(widens=False)
def identity(x: Array) -> Array:
    return x


@rule(widens=False)
def reshape(x: Array, shape: Ints) -> Array:
    return lax.reshape(x, shape)


@rule(widens=False)
def transpose(x: Array, permutation: Ints) -> Array:
    return lax.transpose(x, permutation)


@rule("slice", widens=False)
def static_slice(x: Array, lower: Ints, upper: Ints, flipped: Ints) -> Array:
    window = lax.slice(x, lower, upper)
    return lax.rev(window, flipped) if flipped else window


@rule(widens=False)
def subsample(x: Array, strides: Ints) -> Array:
    return lax.slice(x, (0,) * x.ndim, x.shape, strides)


@rule(widens=False)
def concat(*parts: Array, axis: int) -> Array:
    return lax.concatenate(parts, axis)


@rule(widens=False)
def split(x: Array, sizes: Ints, axis: int) -> tuple[Array, ...]:
    return tuple(lax.split(x, sizes, axis))


@rule(widens=False)
def print_tensor(x: Array, title: str, layout: dict[str, Any], brackets: str) -> Array:
    def show(value: Any) -> None:
        text = np.array2string(np.asarray(value), **layout).translate(str.maketrans("[]", brackets))
        print(f"{title}: {text}", file=sys.stderr)

    jax.debug.callback(show, x)
    return x
