"""Collectives over the mesh axis of replicas."""

from __future__ import annotations

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ...popxl.replica_grouping import ReplicaGrouping
from ..devices import REPLICAS
from .registry import rule

_REDUCERS: dict[str, Any] = {"min": lax.pmin, "and": lax.pmin, "max": lax.pmax, "or": lax.pmax}
_SUMS = ("add", "mean", "square_add")


def index_groups(group: ReplicaGrouping) -> list[list[int]] | None:
    """A grouping as JAX's `axis_index_groups`."""
    return group._members if group.num_groups > 1 else None


def _own_share(x: Array, group: ReplicaGrouping, axis: int) -> Array:
    if group.group_size == 1:
        return x
    share = x.shape[axis] // group.group_size
    rank = lax.axis_index(REPLICAS) // group.stride % group.group_size
    return lax.dynamic_slice_in_dim(x, rank * share, share, axis)


def _summed(x: Array, group: ReplicaGrouping, reduction: str, add: Any, **options: Any) -> Array:
    total = x * x if reduction == "square_add" else x
    if group.group_size > 1:
        total = add(total, REPLICAS, axis_index_groups=index_groups(group), **options)
    return lax.div(total, np.asarray(group.group_size, x.dtype)) if reduction == "mean" else total


@rule()
def replicated_all_reduce(x: Array, group: ReplicaGrouping, reduction: str) -> Array:
    if reduction in _SUMS:
        return _summed(x, group, reduction, lax.psum)
    if group.group_size == 1:
        return x
    numbers = x.astype(np.int32) if x.dtype == bool else x
    return _REDUCERS[reduction](numbers, REPLICAS, axis_index_groups=index_groups(group))


@rule()
def replicated_reduce_scatter(x: Array, group: ReplicaGrouping, reduction: str | None) -> Array:
    flat = jnp.pad(x.reshape(-1), (0, -x.size % group.group_size))
    if reduction in _SUMS:
        return _summed(flat, group, reduction, lax.psum_scatter, tiled=True)
    return _own_share(flat if reduction is None else replicated_all_reduce(flat, group, reduction), group, 0)


@rule(widens=False)
def replicated_all_gather(x: Array, group: ReplicaGrouping, axis: int, shape: tuple[int, ...]) -> Array:
    if group.group_size > 1:
        x = lax.all_gather(x, REPLICAS, axis_index_groups=index_groups(group), axis=axis, tiled=True)
    return x if x.size == math.prod(shape) else x.reshape(-1)[: math.prod(shape)]


@rule(widens=False)
def replicated_slice(x: Array, group: ReplicaGrouping, axis: int) -> Array:
    return _own_share(x, group, axis)


@rule()
def all_reduce(*xs: Array, identical: bool) -> tuple[Array, ...]:
    return xs if identical else (sum(xs[1:], xs[0]),) * len(xs)
