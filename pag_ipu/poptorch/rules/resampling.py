"""Interpolation. Torch's decompositions gather every corner of every cell; these go one axis at a time."""

from __future__ import annotations

import functools
import itertools
import math
from typing import Any, Callable, Sequence

import numpy as np

from pag_ipu import ops
from pag_ipu.core.tensor import Tensor
from pag_ipu.ops.operands import widen
from pag_ipu.ops.scatter import take_checked
from pag_ipu.poptorch.rules.reductions import picked
from pag_ipu.poptorch.rules.table import add

_LINEAR, _NEAREST, _CUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)


def windows(x: Tensor, places: Any, axis: int) -> Tensor:
    """`x` with the two axes of the matrix `places` for `axis`. A tensor has such a matrix for each of `len(x)`."""
    shape = (*x.shape[:axis], *places.shape[-2:], *x.shape[axis + 1 :])
    if isinstance(places, Tensor):
        aligned = places.reshape(len(x), *[1] * (axis - 1), -1, *[1] * (x.ndim - axis - 1))
        return picked(x, aligned, axis).reshape(shape)
    return x.reshape(shape) if np.array_equal(places.ravel(), np.arange(x.shape[axis])) else ops.gather(x, places, axis)


def weighted_taps(x: Tensor, places: np.ndarray, weights: np.ndarray, axis: int) -> Tensor:
    values = windows(x, places, axis)
    if (weights == weights.flat[0]).all():
        return values.sum(axis + 1) * float(weights.flat[0])
    return (values * weights.reshape(weights.shape + (1,) * (x.ndim - axis - 1))).sum(axis + 1)


def _pace(length: int, count: int, scale: float | None, align_corners: bool = False) -> np.float32:
    """The input's distance between outputs. It is float32 as in torch, which decides what falls on an edge."""
    if align_corners:
        return np.float32(length - 1) / np.float32(count - 1) if count > 1 else np.float32(0)
    return np.float32(1 / scale) if scale else np.float32(length) / np.float32(count)


def _nearest(exact: bool, x: Tensor, sizes: Sequence[int], *scales: float | None) -> Tensor:
    for axis, (count, scale) in enumerate(itertools.zip_longest(sizes, scales), 2):
        length, cells = x.shape[axis], np.arange(count, dtype=np.float32)
        places = np.minimum(((cells + np.float32(0.5 * exact)) * _pace(length, count, scale)).astype(int), length - 1)
        repeats = count % length == 0 and (
            np.array_equal(places, np.arange(count) * length // count) or (not exact and count <= 2 * length)
        )
        x = ops.repeat(x, count // length, axis) if repeats else ops.gather(x, places, axis)
    return x


def _cubic(near: Any, a: float, within: bool) -> Any:
    """Keys's kernel, at a distance within 1 or from 1 to 2."""
    return (
        ((a + 2) * near - (a + 3)) * near * near + 1 if within else ((a * near - 5 * a) * near + 8 * a) * near - 4 * a
    )


def _shares(cubic: bool, fraction: Any) -> dict[int, Any]:
    """The weights of the points around one that lies `fraction` past point 0."""
    if not cubic:
        return {0: 1 - fraction, 1: fraction}
    distances = {-1: fraction + 1, 0: fraction, 1: 1 - fraction, 2: 2 - fraction}
    return {step: _cubic(distance, -0.75, step in (0, 1)) for step, distance in distances.items()}


def _interpolating(cubic: bool, length: int, count: int, pace: np.float32, align_corners: bool) -> Any:
    cells, half = np.arange(count, dtype=np.float32), np.float32(0 if align_corners else 0.5)
    sources = (cells + half) * pace - half
    if not cubic:
        sources = cells if count == length else np.maximum(sources, 0)
    below = np.minimum(np.floor(sources), length - 1)
    shares = _shares(cubic, np.minimum(sources - below, 1))
    return below.astype(int)[:, None] + list(shares), np.stack(list(shares.values()), 1)


def _antialiasing(kernel: Any, radius: int, length: int, count: int, pace: np.float32, align_corners: bool) -> Any:
    centres, stretch = (np.arange(count)[:, None] + 0.5) * pace, max(float(pace), 1)
    starts, stops = (np.clip(centres + side * radius * stretch + 0.5, 0, length).astype(int) for side in (-1, 1))
    taps = starts + np.arange((stops - starts).max())
    distances = np.abs(taps + 0.5 - centres) / stretch
    weights = np.where((taps < stops) & (distances < radius), kernel(distances), 0)
    return taps, weights / weights.sum(1, keepdims=True)


def _resize(taps: Callable[..., Any], x: Tensor, sizes: Sequence[int], align_corners: bool, *scales: Any) -> Tensor:
    y = ops.cast(x, np.float32)
    for axis, (count, scale) in enumerate(itertools.zip_longest(sizes, scales), 2):
        length = x.shape[axis]
        places, weights = taps(length, count, _pace(length, count, scale, align_corners), align_corners)
        y = weighted_taps(y, places.clip(0, length - 1), weights, axis)
    return y if x.dtype.is_floating_point else ops.clip(ops.floor(y + 0.5), 0, 255)


def _padded(place: Tensor, length: int, padding: int, align_corners: bool) -> Tensor:
    if padding == _ZEROS:
        return place
    if padding == _REFLECTION:
        low, span = (0, length - 1) if align_corners else (-0.5, length)
        turn = ops.fmod(ops.abs(place - low), 2 * max(span, 1))
        place = ops.where(turn < span, turn, 2 * span - turn) + low
    return ops.hardtanh(place, 0, length - 1)


def _grid_taps(place: Tensor, length: int, mode: int, padding: int, align_corners: bool) -> tuple[Tensor, Tensor]:
    """Indices and weights on a new last axis."""
    place = (place + 1) / 2 * (length - 1) if align_corners else ((place + 1) * length - 1) / 2
    place = place if mode == _CUBIC else _padded(place, length, padding, align_corners)
    below = ops.round(place) if mode == _NEAREST else ops.floor(place)
    shares = {0: ops.ones_like(place)} if mode == _NEAREST else _shares(mode == _CUBIC, place - below)
    taps = below.detach()[..., None] + np.array(list(shares))
    taps = _padded(taps, length, padding, align_corners) if mode == _CUBIC else taps
    inside = (taps >= 0) & (taps < length)
    return ops.cast(ops.where(inside, taps, 0), np.int32), ops.where(inside, ops.stack(list(shares.values()), -1), 0)


def _grid_sample(x: Tensor, grid: Tensor, *options: Any) -> Tensor:
    """Each tap fetches all the channels as one row."""
    batch, channels, *space = x.shape
    points = widen(grid).reshape(batch, -1, len(space))
    rows: Any = np.arange(batch).reshape(-1, 1, 1)
    weights: Any = np.ones((1, 1, 1))
    for axis, length in enumerate(space):
        taps, shares = _grid_taps(points[..., -1 - axis], length, *options)
        rows = (rows[..., None] * length + taps[:, :, None]).reshape(*points.shape[:2], -1)
        weights = (weights[..., None] * shares[:, :, None]).reshape(rows.shape)
    table = ops.moveaxis(x, 1, -1).reshape(batch * math.prod(space), channels)
    return ops.moveaxis((widen(take_checked(table, rows)) * weights[..., None]).sum(2), -1, 1)


_TAPS = {
    "upsample_linear1d upsample_bilinear2d upsample_trilinear3d": functools.partial(_interpolating, False),
    "upsample_bicubic2d": functools.partial(_interpolating, True),
    "_upsample_bilinear2d_aa": functools.partial(_antialiasing, lambda d: 1 - d, 1),
    "_upsample_bicubic2d_aa": functools.partial(
        _antialiasing, lambda d: np.where(d < 1, _cubic(d, -0.5, True), _cubic(d, -0.5, False)), 2
    ),
    "_upsample_lanczos2d_aa": functools.partial(_antialiasing, lambda d: np.sinc(d) * np.sinc(d / 3), 3),
}
add({names: functools.partial(_resize, taps) for names, taps in _TAPS.items()}, overloads=["default"])
add(
    {
        "upsample_nearest1d upsample_nearest2d upsample_nearest3d": functools.partial(_nearest, False),
        "_upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d": functools.partial(
            _nearest, True
        ),
    },
    overloads=["default"],
)
add({"grid_sampler_2d grid_sampler_3d": _grid_sample})
