"""The XLA devices that stand for replicas."""

from __future__ import annotations

import functools

import jax
from jaxlib import xla_client

# The name of the mesh axis over the replicas.
REPLICAS = "replicas"


@functools.lru_cache(maxsize=None)
def replica_devices(replicas: int) -> tuple[jax.Device, ...]:
    """One device for each replica.

    They come from a client of our own, because JAX fixes its device count for good when its backend starts.
    """
    return tuple(xla_client.make_cpu_client(num_devices=replicas).devices())
