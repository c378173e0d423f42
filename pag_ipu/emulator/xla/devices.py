"""The XLA devices that stand for replicas."""

from __future__ import annotations

import functools
import importlib.util
import warnings

import jax
from jaxlib import xla_client

from ..popxl import _settings
from . import hosts

# The name of the mesh axis over the replicas.
REPLICAS = "replicas"
# Each replica is a thread, and XLA aborts the process if it cannot run them all at once.
MAX_REPLICAS = 256


def replica_devices(replicas: int, alone: bool = False) -> tuple[jax.Device, ...]:
    """One device for each replica: GPUs if JAX has enough of them, and otherwise CPU devices."""
    if replicas > MAX_REPLICAS:
        raise ValueError(f"The emulator runs at most {MAX_REPLICAS} replicas, not {replicas}.")
    if _settings.processes > 1:
        return hosts.spread(replicas) if replicas > 1 and not alone else _cpus(replicas)
    gpus = _gpus()
    if 0 < len(gpus) < replicas:
        warnings.warn(
            f"{replicas} replicas need a GPU each and JAX has {len(gpus)}, so they run on the CPU.", stacklevel=1
        )
    return gpus[:replicas] if len(gpus) >= replicas else _cpus(replicas)


def replica_count() -> int:
    """That of the program which is being traced."""
    return max(jax.sharding.get_abstract_mesh().size, 1)


def _gpus() -> tuple[jax.Device, ...]:
    # Asking for devices starts JAX's backends, which fixes settings that belong to the user. CUDA comes as a plugin.
    if importlib.util.find_spec("jax_plugins") is None or jax.default_backend() != "gpu":
        return ()
    return tuple(jax.local_devices())


@functools.lru_cache(maxsize=None)
def _cpus(count: int) -> tuple[jax.Device, ...]:
    """Devices from a client of our own, because JAX fixes its device count for good when its backend starts."""
    return tuple(xla_client.make_cpu_client(num_devices=count).devices())  # type: ignore[attr-defined]
