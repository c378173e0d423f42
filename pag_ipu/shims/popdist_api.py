"""`popdist`: each process of `pag-ipu run --processes` is an instance. One process is as if there were no `poprun`."""

from __future__ import annotations

import os
from typing import Any, Callable, Collection

from pag_ipu import backend
from pag_ipu.emulator.popxl import _settings
from pag_ipu.shims import alias

__all__ = [
    "execute_on_instances",
    "getInstanceIndex",
    "getLocalInstanceIndex",
    "getNumInstances",
    "getNumIpusPerReplica",
    "getNumLocalReplicas",
    "getNumTotalReplicas",
    "getReplicaIndexOffset",
    "init",
    "isBackendInitialized",
    "isPopdistEnvSet",
    "synchronize",
]

getInstanceIndex, getNumInstances = backend.process_index, backend.count_processes
getNumTotalReplicas, synchronize = _settings.count_replicas, backend.wait_for_writer


def init() -> None:
    """The processes have already met."""


def isPopdistEnvSet() -> bool:
    return getNumInstances() > 1 or _settings.REPLICAS in os.environ


isBackendInitialized = isPopdistEnvSet


def getNumLocalReplicas() -> int:
    return getNumTotalReplicas() // getNumInstances()


def getReplicaIndexOffset() -> int:
    return getInstanceIndex() * getNumLocalReplicas()


def getNumIpusPerReplica() -> int:
    return int(os.environ.get(_settings.IPUS_PER_REPLICA, 1))


def getLocalInstanceIndex() -> int:
    """Among the instances of this host. On a cluster each has a host to itself."""
    return getInstanceIndex() if _settings.shares_host else 0


def execute_on_instances(instances: Collection[int], function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Only these instances call it, and what they run in it involves no other."""
    if getInstanceIndex() not in instances:
        return None
    with backend.spreading("alone"):
        return function(*args, **kwargs)


def install(package: dict[str, Any]) -> None:
    """Fill the namespace of the package `popdist`."""

    def missing(name: str) -> Any:
        raise alias.lacking(f"popdist.{name}")

    _settings.knows_instances = True
    package.update({name: globals()[name] for name in __all__}, __getattr__=missing)
