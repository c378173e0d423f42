"""The all-to-all as XLA's own collective, in place of rounds of all-gathers."""

from __future__ import annotations

import jax
from jax import lax

from ..devices import REPLICAS
from ..rules.collectives import index_groups
from . import KernelSite, register


@register("all_to_all")
def all_to_all(
    site: KernelSite, rows: jax.Array, replica: jax.Array, *, stride: int, rounds: object
) -> list[jax.Array]:
    group = site.graph.ir.replica_grouping(stride=stride, group_size=len(rows))
    return [lax.all_to_all(rows, REPLICAS, 0, 0, axis_index_groups=index_groups(group), tiled=True)]
