"""Sorting, order statistics, searching and histograms."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from pag_ipu import ops
from pag_ipu.core.tensor import Tensor
from pag_ipu.ops.lookup import index_add
from pag_ipu.ops.operands import as_tensor, widen
from pag_ipu.ops.reductions import full_width
from pag_ipu.ops.sorting import search
from pag_ipu.poptorch.rules.reductions import first_extreme, picked, positions, running
from pag_ipu.poptorch.rules.table import add


def _run_starts(ordered: Tensor) -> Tensor:
    """Where a value differs from the one before it on the last axis. NaNs are alike."""
    before, now = ordered[..., :-1], ordered[..., 1:]
    differs = (before != now) & ~(ops.isnan(before) & ops.isnan(now))
    return ops.concat([ops.ones((*ordered.shape[:-1], 1), bool), differs], -1)


def _stable_order(x: Tensor, descending: bool) -> Tensor:
    """An IPU's sort may swap equal values, so they are sorted again, by keys that also hold their places."""
    order, length = ops.argsort(x, descending=descending), x.shape[-1]
    ranks = ops.cumsum(_run_starts(picked(x, order, -1)), -1) - 1
    digits = 2**31 // length
    if length <= digits:
        return picked(order, ops.argsort(ranks * length + order), -1)
    # The keys would overflow, so the ranks are sorted one digit at a time, from the least.
    ranks, order = picked(ranks, ops.argsort(order), -1), ops.broadcast_to(np.arange(length), x.shape)
    for _ in range(math.ceil(math.log(length, digits))):
        moves = ops.argsort(ranks % digits * length + np.arange(length))
        ranks, order = picked(ranks, moves, -1) // digits, picked(order, moves, -1)
    return order


def _sort(x: Tensor, dim: int = -1, descending: bool = False, stable: bool | None = False) -> tuple[Tensor, Tensor]:
    if not stable:
        return ops.topk(x, x.shape[dim], dim, descending)
    order = ops.moveaxis(_stable_order(ops.moveaxis(x.detach(), dim, -1), descending), -1, dim)
    return picked(x, order, dim), order


def _kth(x: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> list[Tensor]:
    return [ops.slice(part, k - 1, k, axis=dim) for part in ops.topk(x, k, dim, largest=False)]


def _median(skips_nan: bool, x: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    if dim is None:
        if not x.size:
            return np.nan
        # Of the whole, torch shares the gradient among equal elements, as a maximum does.
        middle = _median(skips_nan, x.detach().ravel(), 0)[0]
        return ops.max(
            ops.where((x == middle) | ops.isnan(middle), x, ops.min(x.detach()) if x.dtype.is_int else -np.inf)
        )
    numbers = ops.sum(~ops.isnan(x), dim, keepdims=True)
    place = ops.maximum(numbers - 1, 0) // 2
    place = place if skips_nan else ops.where(numbers < x.shape[dim], numbers, place)
    indices = picked(ops.argsort(x, dim), place, dim)
    return picked(x, indices, dim), indices


def _mode(x: Tensor, dim: int = -1, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    """The least of the commonest values, and its last place."""
    x = ops.moveaxis(x, dim, -1)
    ordered, places = ops.sort(x.detach()), positions(x, -1)
    (starts,) = running(lambda a, b: [ops.maximum(a, b)], [ops.where(_run_starts(ordered), places, 0)], -1)
    value = picked(ordered, first_extreme(places - starts, -1), -1)
    indices = ops.max(ops.where((x == value) | (ops.isnan(x) & ops.isnan(value)), places, 0), -1, keepdims=True)
    return picked(x, indices, -1), indices


def _searchsorted(
    ordered: Tensor, values: Any, out_int32: bool = False, right: bool = False, side: Any = None, sorter: Any = None
) -> Tensor:
    ordered = ordered if sorter is None else ops.take_along_axis(ordered, sorter, -1)
    return search(ordered, as_tensor(values), right or side == "right")


def _isin(elements: Any, tests: Any, assume_unique: bool = False, invert: bool = False) -> Tensor:
    elements, tests = full_width(as_tensor(elements)), full_width(as_tensor(tests)).ravel()
    if elements.dtype != tests.dtype:
        elements, tests = ops.cast(elements, np.float32), ops.cast(tests, np.float32)
    if tests.size > 32:
        ordered = ops.sort(tests)
        nearest = ops.minimum(search(ordered, elements, right=False), tests.size - 1)
        found = picked(ordered, nearest.ravel(), 0) == elements.ravel()
    else:
        found = ops.any(elements[..., None] == tests, -1)
    return ~found if invert else found


def _histc(x: Tensor, bins: int = 100, low: Any = 0, high: Any = 0) -> Any:
    if not x.size:
        return 0
    x = ops.cast(x.detach(), np.float32).ravel()
    if low == high:
        low, high = ops.min(x), ops.max(x)
        low, high = low - (low == high), high + (low == high)
    inside = (x >= low) & (x <= high)
    places = ops.cast(ops.where(inside, ops.minimum((x - low) * bins / (high - low), bins - 1), 0), np.int32)
    return index_add(ops.zeros(bins, np.int32), places, ops.cast(inside, np.int32))


def _nonzero_static(x: Tensor, size: int, fill_value: int = -1) -> Any:
    if not x.size:
        return fill_value
    places = search(ops.cumsum(widen(x).ravel() != 0), ops.arange(size), right=True)[:, None]
    strides = [math.prod(x.shape[axis + 1 :]) for axis in range(x.ndim)]
    return ops.where(places < x.size, places // np.array(strides) % np.array(x.shape), fill_value)


add(
    {
        "sort": _sort,
        "topk": lambda x, k, dim=-1, largest=True, sorted=True: ops.topk(x, k, dim, largest),
        "kthvalue": _kth,
        "median": functools.partial(_median, False),
        "nanmedian": functools.partial(_median, True),
        "mode": _mode,
    },
    lifts_scalars=True,
)
add(
    {
        "searchsorted": _searchsorted,
        "bucketize": lambda values, ordered, **options: _searchsorted(ordered, values, **options),
        "isin": _isin,
        "histc": _histc,
        "nonzero_static": _nonzero_static,
    }
)
