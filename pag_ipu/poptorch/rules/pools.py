"""Pooling. As in torch, the first of tied maxima is chosen and gets the whole gradient."""

from __future__ import annotations

import functools
from typing import Any, Callable, Sequence

import numpy as np

from pag_ipu import ops
from pag_ipu.core.tensor import Tensor
from pag_ipu.ops.operands import widen
from pag_ipu.ops.pools import pooled_maxima
from pag_ipu.poptorch.rules.reductions import first_extreme
from pag_ipu.poptorch.rules.resampling import weighted_taps, windows
from pag_ipu.poptorch.rules.table import add


def _first_maxima(x: Tensor, places_by_axis: Sequence[Any], with_indices: bool) -> Tensor:
    """Each of the last axes has a matrix of places, with a row for each window. It gives the values or the indices."""
    indices, stride = None, 1
    for axis, places in zip(range(x.ndim - 1, -1, -1), reversed(places_by_axis)):
        length, values = x.shape[axis], windows(x, places, axis)
        chosen = first_extreme(values, axis + 1) == np.arange(places.shape[-1]).reshape(-1, *[1] * (x.ndim - axis - 1))
        if with_indices:
            own = ops.arange(0, length * stride, stride).reshape(-1, *[1] * (x.ndim - axis - 1))
            every = ops.broadcast_to(own, x.shape) if indices is None else indices + own
            indices = ops.where(chosen, windows(every, places, axis), 0).sum(axis + 1)
        x, stride = ops.where(chosen, values, 0).sum(axis + 1), stride * length
    return x if indices is None else indices


def _maxima(x: Tensor, places: Sequence[Any]) -> tuple[Any, Any]:
    return _first_maxima(x, places, False), lambda: _first_maxima(x, places, True)


def _max_pool(
    rank: int,
    results: Any,
    x: Tensor,
    kernel: Any,
    stride: Any = (),
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
) -> tuple[Any, Any]:
    geometry = [np.broadcast_to(each, rank).tolist() for each in (kernel, stride or kernel, padding, dilation)]
    places = []
    for length, count, k, step, pad, spacing in zip(x.shape[-rank:], results[0].shape[-rank:], *geometry):
        taps = np.arange(count)[:, None] * step - pad + np.arange(k) * spacing
        # In place of padding, a window repeats its first or its last element.
        first, last = taps[:, :1] % spacing, length - 1 - (length - 1 - taps[:, :1]) % spacing
        places.append(np.clip(taps, first, last).clip(0, length - 1))
    if not x.dtype.is_floating_point:
        return _maxima(x, places)

    pooled = pooled_maxima(_as_images(x, rank), *geometry, ceil_mode, first=True)
    return pooled.reshape(results[0].shape), lambda: _first_maxima(x, places, True)


def _as_images(x: Tensor, rank: int) -> Tensor:
    return x.reshape(-1, *x.shape[-rank - 1 :]) if x.size else ops.zeros((0, 1, *x.shape[-rank:]), x.dtype)


def _adaptive_windows(length: int, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The places, with short windows repeating their last, and which are not such repeats."""
    cells = np.arange(count)[:, None]
    starts, stops = cells * length // count, -(-(cells + 1) * length // count)
    taps = starts + np.arange((stops - starts).max())
    return np.minimum(taps, stops - 1), taps < stops


def _adaptive_max(x: Tensor, sizes: Sequence[int]) -> tuple[Any, Any]:
    return _maxima(x, [_adaptive_windows(*each)[0] for each in zip(x.shape[-len(sizes) :], sizes)])


def adaptive_average(x: Tensor, sizes: Sequence[int]) -> Tensor:
    means = widen(x)
    for axis, count in enumerate(sizes, x.ndim - len(sizes)):
        places, counted = _adaptive_windows(x.shape[axis], count)
        means = weighted_taps(means, places, counted / counted.sum(1, keepdims=True), axis)
    return ops.cast(means, x.dtype)


def _fractional_max(x: Tensor, kernel: Sequence[int], sizes: Sequence[int], samples: Tensor) -> tuple[Any, Any]:
    rank, places = len(sizes), []
    planes = x.reshape(-1, *x.shape[-rank:])
    samples = ops.cast(samples.detach(), np.float32).reshape(-1, rank)[: len(planes)]
    # Torch's two-dimensional form alone lists its samples from the last axis back.
    for sample, length, k, count in zip(samples.T[:: -1 if rank == 2 else 1], x.shape[-rank:], kernel, sizes):
        pace, shift = np.float32(length - k) / max(count - 1, 1), sample[:, None]
        starts = ops.cast((shift + np.arange(count)) * pace, np.int32) - ops.cast(shift * pace, np.int32)
        places.append(ops.where(np.arange(count) == count - 1, length - k, starts)[..., None] + np.arange(k))
    return _maxima(planes, places)


def average(rank: int) -> Callable[..., Tensor]:
    def pool(x: Tensor, kernel: Sequence[int], stride: Any = (), *more: Any) -> Tensor:
        images = _as_images(x if x.dtype.is_floating_point else ops.cast(x, np.float32), rank)
        means = ops.avg_pool(images, list(kernel) * (rank // len(kernel)), stride or None, *more)
        return means.reshape(x.shape[:-rank] + means.shape[2:])

    return pool


add({f"max_pool{rank}d_with_indices": functools.partial(_max_pool, rank) for rank in (2, 3)}, sees_result=True)
add(
    {
        "avg_pool2d": average(2),
        "avg_pool3d": average(3),
        "_adaptive_avg_pool2d _adaptive_avg_pool3d": adaptive_average,
        "adaptive_max_pool2d adaptive_max_pool3d": _adaptive_max,
        "fractional_max_pool2d fractional_max_pool3d": _fractional_max,
    }
)
