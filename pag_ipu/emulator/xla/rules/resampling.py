"""Ops that read an image between its pixels."""

from __future__ import annotations

import jax.numpy as jnp
import numpy as np
from jax import Array

from ...popxl.ops._resampling import Taps
from .registry import Check, rule


@rule(widens=False)
def interpolate(x: Array, taps: tuple[Taps, ...]) -> Array:
    for axis, _, indices, weights in taps:
        read = jnp.take(x, indices, axis, mode="clip")
        if weights is None:
            x = read.squeeze(axis)
        else:
            x = (read * weights.reshape(*weights.shape, *[1] * (x.ndim - axis - 1))).sum(axis)
    return x


def _taps_along(start: Array, stop: Array, length: int, bins: int, samples: int) -> tuple[Array, Array]:
    """For each box and bin, the pixels on both sides of each sample, and their shares of the bin's mean."""
    steps = (np.arange(bins * samples, dtype=np.float32).reshape(bins, samples) + 0.5) / (bins * samples)
    places = jnp.maximum(start[:, None, None] + jnp.maximum(stop - start, 1)[:, None, None] * steps, 0)
    below = jnp.floor(places)
    pixels = jnp.concatenate([below, below + 1], -1)
    shares = jnp.concatenate([1 - (places - below), places - below], -1) / samples
    inside = jnp.tile(places <= length, 2)
    return jnp.where(inside, jnp.minimum(pixels, length - 1), 0).astype(np.int32), jnp.where(inside, shares, 0)


@rule(checks=True)
def roi_taps(
    check: Check,
    rois: Array,
    batch_index: Array,
    images: int,
    size: list[int],
    bins: tuple[int, int],
    scale: float,
    samples: int,
) -> tuple[Array, Array]:
    check(batch_index, images)
    left, top, right, bottom = (rois * np.float32(scale)).T
    rows, row_shares = _taps_along(top, bottom, size[0], bins[0], samples)
    columns, column_shares = _taps_along(left, right, size[1], bins[1], samples)
    starts = (batch_index[:, None, None] * size[0] + rows) * size[1]
    down, across = np.s_[:, :, None, :, None], np.s_[:, None, :, None, :]
    return starts[down] + columns[across], row_shares[down] * column_shares[across]
