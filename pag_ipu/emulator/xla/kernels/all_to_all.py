"""The all-to-all as XLA's own collective, in place of rounds of all-gathers."""

from __future__ import annotations

import jax
import numpy as np
from jax import lax

from ..devices import REPLICAS, replica_count
from . import register


@register("all_to_all", on_gpu=True)
def all_to_all(rows: jax.Array, replica: jax.Array, *, stride: int, rounds: object) -> list[jax.Array]:
    groups = np.arange(replica_count()).reshape(-1, len(rows), stride).swapaxes(1, 2).reshape(-1, len(rows))
    return [lax.all_to_all(rows, REPLICAS, 0, 0, axis_index_groups=groups.tolist(), tiled=True)]
