"""Ops that take indices from tensors."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .registry import Check, rule

Ints = tuple[int, ...]

_SCATTERS = {"sum": lax.scatter_add, "min": lax.scatter_min, "max": lax.scatter_max, "none": lax.scatter}
# XLA itself clamps a gather and skips a scatter that is out of range, so JAX need add no guards.
_UNGUARDED = lax.GatherScatterMode.PROMISE_IN_BOUNDS


def _other_axes(rank: int, axis: int, index_rank: int) -> Ints:
    """Where the axes that are not indexed lie, in an array of gathered slices."""
    return (*range(axis), *range(axis + index_rank, rank - 1 + index_rank))


def _take(x: Array, indices: Array, axis: int) -> Array:
    numbers = lax.GatherDimensionNumbers(_other_axes(x.ndim, axis, indices.ndim), (axis,), (axis,))
    sizes = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
    return lax.gather(x, lax.expand_dims(indices, [indices.ndim]), numbers, sizes, mode=_UNGUARDED)


def _scatter_slices(reduction: str, target: Array, indices: Array, slices: Array, axis: int) -> Array:
    numbers = lax.ScatterDimensionNumbers(_other_axes(target.ndim, axis, indices.ndim), (axis,), (axis,))
    return _SCATTERS[reduction](target, lax.expand_dims(indices, [indices.ndim]), slices, numbers, mode=_UNGUARDED)


def _scatter_elements(reduction: str, target: Array, indices: Array, values: Array, axis: int) -> Array:
    axes = tuple(range(target.ndim))
    places = [indices if i == axis else lax.broadcasted_iota(indices.dtype, indices.shape, i) for i in axes]
    numbers = lax.ScatterDimensionNumbers((), axes, axes)
    return _SCATTERS[reduction](target, jnp.stack(places, axis=-1), values, numbers, mode=_UNGUARDED)


@rule(widens=False, checks=True)
def gather(check: Check, x: Array, indices: Array, axis: int, grouped: bool, zero_out_of_range: bool) -> Array:
    size = x.shape[axis]
    axis -= grouped

    def take(table: Array, rows: Array) -> Array:
        if not zero_out_of_range:
            return _take(table, rows, axis)
        valid = rows.astype(np.uint32) < size
        slices = _take(table, jnp.where(valid, rows, 0), axis)
        scale = jnp.where(valid, np.ones((), x.dtype), np.zeros((), x.dtype))
        return slices * lax.expand_dims(scale, _other_axes(table.ndim, axis, rows.ndim))

    if not zero_out_of_range:
        check(indices, size)
    return jax.vmap(take)(x, indices) if grouped else take(x, indices)


@rule(checks=True)
def scatter_reduce(
    check: Check,
    values: Array,
    indices: Array,
    reduction: str,
    axis: int,
    shape: Ints,
    whole_slices: bool,
    initial: Array | None,
    index_shape: Ints | None = None,
    extent: Ints | None = None,
) -> Array:
    check(indices, shape[axis])
    scatter: Callable[..., Array]
    if whole_slices:
        scatter, indices = _scatter_slices, indices.reshape(-1)
    else:
        scatter, indices = _scatter_elements, indices.reshape(index_shape or indices.shape)
        indices = jnp.broadcast_to(indices, extent or indices.shape)
        values = lax.slice(values, (0,) * values.ndim, indices.shape)
    if reduction == "none":
        # An IPU promises no winner among duplicates. Letting the first win exposes code that counts on the last.
        indices, values = lax.rev(indices, [0 if whole_slices else axis]), lax.rev(values, [axis])
    if initial is None:
        initial = lax.full(shape, 0, values.dtype)
        if reduction in ("min", "max"):
            initial = scatter("none", initial, indices, values, axis)
    return scatter(reduction, initial, indices, values, axis)


@rule(widens=False, checks=True)
def sparse_accumulate(check: Check, t: Array, x: Array, indices: Array, axis: int, f: Any, layout: Any) -> Array:
    check(indices, t.shape[axis])
    if f is not None:
        x = (x.astype(np.float32) * f).astype(t.dtype)
    return _scatter_slices("sum", t, indices, x, axis)


def _window_start(check: Check, x: Array, index: Array, axes: Ints, shape: Ints) -> list[Any]:
    if not jnp.issubdtype(index.dtype, jnp.integer) or index.dtype.itemsize < 4:
        index = index.astype(np.int32)
    starts: list[Any] = [np.zeros((), index.dtype)] * x.ndim
    for i, axis in enumerate(axes):
        starts[axis] = index.reshape(()) if len(axes) == 1 else index.reshape(-1)[i]
        check(starts[axis], x.shape[axis] - shape[axis] + 1)
    return starts


@rule(widens=False, checks=True)
def dynamic_slice(check: Check, x: Array, index: Array, axes: Ints, shape: Ints) -> Array:
    return lax.dynamic_slice(x, _window_start(check, x, index, axes, shape), shape, allow_negative_indices=False)


@rule(widens=False, checks=True)
def dynamic_update(check: Check, x: Array, index: Array, update: Array, axes: Ints, shape: Ints) -> Array:
    starts = _window_start(check, x, index, axes, shape)
    return lax.dynamic_update_slice(x, update.reshape(shape), starts, allow_negative_indices=False)


@rule(widens=False)
def onehot(indices: Array, values: Array, shape: Ints, axis: int) -> Array:
    hit = lax.expand_dims(indices, [axis]) == lax.broadcasted_iota(indices.dtype, shape, axis)
    return jnp.where(hit, values[1], values[0])
