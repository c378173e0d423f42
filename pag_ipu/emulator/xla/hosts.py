"""Replicas spread over the processes of `pag-ipu run --processes`.

Every process runs the whole program and sees whole results, so all must make the same calls here in the same order.
The runtime is that of `jax.distributed`, but it is started directly: JAX's own set-up would listen on every interface,
and would take over the user's JAX.
"""

from __future__ import annotations

import os
import socket
import sys
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxlib import _jax, xla_client

from ..popxl import _settings

_DEVICES_PER_PROCESS = 64
_HEARTBEAT_TIMEOUT_S = 20
_JOIN_TIMEOUT_S = 300
_ACTIONS = ("exit", "compile a program", "run a program", "write a variable", "read a variable", "meet the others")

_service: Any = None
_client: Any = None
_devices: list[list[jax.Device]] = []
_all_gather: Any = None


def join(coordinator: str, processes: int, rank: int) -> None:
    """Connect this process to the others. Rank 0 listens at `coordinator`, and nowhere else."""
    global _service, _client, _all_gather
    if rank == 0:
        _service = _jax.get_distributed_runtime_service(coordinator, processes, heartbeat_timeout=_HEARTBEAT_TIMEOUT_S)
    _client = _jax.get_distributed_runtime_client(
        coordinator, rank, init_timeout=_JOIN_TIMEOUT_S, heartbeat_timeout=_HEARTBEAT_TIMEOUT_S
    )
    _client.connect()
    cpu = xla_client.make_cpu_client(
        distributed_client=_client,
        node_id=rank,
        num_nodes=processes,
        collectives=_jax.make_gloo_tcp_collectives(_client, hostname=_address_facing(coordinator)),
        num_devices=_DEVICES_PER_PROCESS,
    )
    devices = cpu.devices()  # type: ignore[attr-defined]
    _devices.extend([d for d in devices if d.process_index == process] for process in range(processes))
    _all_gather = jax.jit(lambda rows: rows, out_shardings=_one_per_process(PartitionSpec()))
    _settings.rank, _settings.processes = rank, processes
    # The first exchange has a short time limit, so it happens now, while the processes are in step.
    with connecting():
        _meet("meet the others")


@contextmanager
def connecting() -> Iterator[None]:
    """Keep from standard output the line that gloo prints for each connection, in a program's first run."""
    sys.stdout.flush()
    stdout = os.dup(1)
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), 1)
    try:
        yield
    finally:
        os.dup2(stdout, 1)
        os.close(stdout)


def _address_facing(coordinator: str) -> str:
    """This machine's address on the route to the coordinator. Connecting a datagram socket sends nothing."""
    host, _, port = coordinator.rpartition(":")
    family, kind, _, _, address = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(address)
        return probe.getsockname()[0]


def leave() -> None:
    """Disconnect, once the other processes have finished too."""
    _meet("exit")
    _client.shutdown()
    if _service is not None:
        _service.shutdown()


def spread(replicas: int) -> tuple[jax.Device, ...]:
    """A device for each replica, with consecutive replicas in one process."""
    share, remainder = divmod(replicas, len(_devices))
    if remainder or share > _DEVICES_PER_PROCESS:
        raise ValueError(
            f"{replicas} replicas cannot be spread over {len(_devices)} processes: "
            f"each needs an equal share, of at most {_DEVICES_PER_PROCESS}."
        )
    return tuple(device for devices in _devices for device in devices[:share])


def _one_per_process(spec: PartitionSpec) -> NamedSharding:
    return NamedSharding(Mesh(np.array([devices[0] for devices in _devices]), ("processes",)), spec)


def _gather(arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Each array's value in every process, on a new first axis, in one exchange."""
    # The spare byte keeps the message from being empty.
    message = np.frombuffer(b"".join([*(array.tobytes() for array in arrays), b"\0"]), np.uint8)
    shape = (len(_devices), message.size)
    rows = jax.make_array_from_callback(shape, _one_per_process(PartitionSpec("processes")), lambda _: message[None])
    gathered = np.asarray(_all_gather(rows).addressable_data(0))
    parts = np.split(gathered, np.cumsum([array.nbytes for array in arrays], dtype=int), axis=1)
    return [part.copy().view(x.dtype).reshape(len(_devices), *x.shape) for part, x in zip(parts, arrays)]


def _meet(action: str, subject: int = 0, checksum: int = 0) -> bool:
    """Wait until every process is about to do the same thing, and say whether all have the same `checksum`."""
    (rows,) = _gather([np.array([_ACTIONS.index(action), subject, checksum], np.uint32)])
    for rank, (their_action, their_subject, _) in enumerate(rows):
        if _ACTIONS[their_action] != action or their_subject != subject:
            theirs = "do so with another" if _ACTIONS[their_action] == action else _ACTIONS[their_action]
            raise RuntimeError(
                f"The processes have diverged: rank {_settings.rank} is about to {action}, "
                f"and rank {rank} to {theirs}. "
                "All must build the same graphs and make the same calls, so seed random numbers and ignore the clock."
            )
    return bool((rows[:, 2] == checksum).all())


def from_each(array: np.ndarray) -> np.ndarray:
    _meet("meet the others", zlib.crc32(repr((array.shape, array.dtype)).encode()))
    return _gather([array])[0]


def require_same(action: str, subject: int) -> None:
    _meet(action, subject)


def from_first(action: str, subject: int, arrays: Sequence[np.ndarray], must_agree: bool = False) -> list[np.ndarray]:
    """Rank 0's arrays. They travel only if another process's differ, as with unseeded weights or shuffling."""
    checksum = 0
    for array in arrays:
        checksum = zlib.crc32(array.tobytes(), checksum)
    if _meet(action, subject, checksum):
        return list(arrays)
    if must_agree:
        raise RuntimeError(
            "The processes gave different inputs to a program that divides one batch among all the replicas. Give each "
            "the whole batch. A share for each is taken by popdist.poptorch.Options() and by popxl.Ir('popdist')."
        )
    return [rows[0, ...] for rows in _gather(arrays)]


def whole(arrays: Sequence[jax.Array], axes: Sequence[int]) -> list[np.ndarray]:
    """Arrays that are divided among the replicas on `axes`, in one piece each."""
    local = [np.concatenate([shard.data for shard in x.addressable_shards], axis) for x, axis in zip(arrays, axes)]
    return [np.concatenate(rows, axis) for rows, axis in zip(_gather(local), axes)]
