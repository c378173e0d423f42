"""Moves variables between their host arrays and the per-replica values that a compiled program holds."""

from __future__ import annotations

import math
from typing import Any, Sequence

import numpy as np

from ._device import Executable
from ._verify import count_shards
from .remote_buffer import RemoteBuffer
from .tensor import Variable


def holder(variable: Variable) -> Any:
    """What holds a variable on the device: itself, its on-chip shard or its remote buffer."""
    if variable._shard is not None:
        return variable._shard
    return variable if variable._remote is None else variable._remote.buffer


def _members(variable: Variable) -> list[list[int]]:
    if variable.replica_grouping.num_groups == 1:
        return [list(range(variable.ir.replication_factor))]
    return variable.replica_grouping._members


def _by_group(variable: Variable) -> np.ndarray:
    return variable._data if variable.replica_grouping.num_groups > 1 else variable._data[np.newaxis]


def _to_replicas(variable: Variable) -> list[np.ndarray]:
    values = {}
    for group, members in enumerate(_members(variable)):
        pieces: Any = _by_group(variable)[group : group + 1]
        if variable._remote is not None:
            shape = (count_shards(variable), *variable._remote.buffer.tensor_shape)
            pieces = np.pad(pieces.ravel(), (0, math.prod(shape) - variable.nelms)).reshape(shape)
        for rank, replica in enumerate(members):
            values[replica] = pieces[rank % len(pieces), ...]
    return [values[replica] for replica in sorted(values)]


def _from_replicas(variable: Variable, values: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Each replica's whole value."""
    shards = 1 if variable._remote is None else count_shards(variable)
    whole = {}
    for members in _members(variable):
        for start in range(0, len(members), shards):
            sharers = members[start : start + shards]
            joined = values[sharers[0]] if shards == 1 else np.concatenate([values[i].ravel() for i in sharers])
            whole.update(dict.fromkeys(sharers, joined.ravel()[: variable.nelms].reshape(variable.shape)))
    return [whole[replica] for replica in sorted(whole)]


def upload(executable: Executable, variables: Sequence[Variable], only_missing: bool = False) -> None:
    in_buffers: dict[RemoteBuffer, list[Variable]] = {}
    for variable in variables:
        place = holder(variable)
        if place in executable.buffers:
            in_buffers.setdefault(place, []).append(variable)
        elif place in executable.tensors and not (only_missing and executable.held(place)):
            executable.write(place, _to_replicas(variable))
    for buffer in executable.buffers:
        held = executable.held(buffer)
        if held and (only_missing or buffer not in in_buffers):
            continue
        shape = (executable.replicas, buffer.entries, *buffer.tensor_shape)
        contents = list(map(np.array, held) if held else np.zeros(shape, buffer.tensor_dtype.as_numpy()))
        for variable in in_buffers.get(buffer, ()):
            assert variable._remote is not None
            for entries, value in zip(contents, _to_replicas(variable)):
                entries[variable._remote.offset] = value
        executable.write(buffer, contents)


def download(values: list[np.ndarray], variable: Variable) -> list[np.ndarray]:
    """Given its holder's `values`, copy each group's first replica to the host, and return every replica's value."""
    if variable._remote is not None and variable._shard is None:
        values = [entries[variable._remote.offset, ...] for entries in values]
    whole = _from_replicas(variable, values)
    for group, members in enumerate(_members(variable)):
        _by_group(variable)[group] = whole[members[0]]
    if isinstance(variable._data, np.memmap):
        variable._data.flush()
    return whole


def on_every_replica(variable: Variable) -> list[np.ndarray]:
    """What each replica holds just after an upload."""
    return _from_replicas(variable, _to_replicas(variable))
