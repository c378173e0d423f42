"""A program on the Poplar SDK that `poprun` has started as several instances, each with some of the replicas."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import sys
import zlib
from typing import Any, Mapping, Sequence

import numpy as np


@functools.lru_cache(maxsize=None)
def popdist() -> Any:
    """The SDK's module of that name, if there are several instances."""
    if "popdist" not in sys.modules and importlib.util.find_spec("popdist") is None:
        return None
    module = importlib.import_module("popdist")
    return module if module.isPopdistEnvSet() and module.getNumInstances() > 1 else None


@functools.lru_cache(maxsize=None)
def world() -> Any:
    """MPI's communicator. PopXL moves no stream's data between hosts, so results need one."""
    if importlib.util.find_spec("mpi4py") is None:
        raise ModuleNotFoundError("several instances exchange their results through MPI; pip install mpi4py")
    communicator = importlib.import_module("mpi4py.MPI").COMM_WORLD
    popdist().init()
    return communicator


def _from_first(arrays: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
    """The first instance's arrays. They travel only if another's differ, as with unseeded weights or shuffling."""
    checksum = functools.reduce(lambda total, array: zlib.crc32(array.tobytes(), total), arrays, 0)
    return arrays if len(set(world().allgather(checksum))) == 1 else [world().bcast(array) for array in arrays]


class Session:
    """A PopXL session of `Ir("popdist")`, whose streams carry all the replicas' data, as in a single instance.

    With `is_alike`, all instances are meant to have the same arrays. Otherwise each feeds its replicas from its own.
    """

    def __init__(self, session: Any, is_alike: bool) -> None:
        self._session, self._is_alike, ir = session, is_alike, session.ir
        self._axis, self._local = int(ir.num_host_transfers > 1), ir.instance_replication_factor

    def __getattr__(self, name: str) -> Any:
        return getattr(self._session, name)

    def __enter__(self) -> Session:
        self._session.__enter__()
        return self

    def __exit__(self, *exception: Any) -> None:
        self._session.__exit__(*exception)

    def _agreed(self, arrays: Mapping[Any, np.ndarray]) -> dict[Any, np.ndarray]:
        values = list(map(np.asarray, arrays.values()))
        return dict(zip(arrays, _from_first(values) if self._is_alike else values))

    def _joined(self, parts: Sequence[np.ndarray]) -> np.ndarray:
        return np.stack(parts, self._axis) if self._local == 1 else np.concatenate(parts, self._axis)

    def create_host_outputs(self) -> dict[Any, np.ndarray]:
        own, count = self._session.create_host_outputs(), popdist().getNumInstances()
        return {stream: self._joined([array] * count) for stream, array in own.items()}

    def run(self, inputs: Mapping[Any, np.ndarray]) -> dict[Any, np.ndarray]:
        outputs = self.create_host_outputs()
        self.run_with_outputs(inputs, outputs)
        return outputs

    def run_with_outputs(self, inputs: Mapping[Any, np.ndarray], outputs: Mapping[Any, np.ndarray]) -> None:
        first = popdist().getInstanceIndex() * self._local
        # PopXL leaves out the replicas' axis where an instance has only one.
        own = first if self._local == 1 else np.arange(first, first + self._local)
        feed = {stream: np.asarray(x.take(own, self._axis)) for stream, x in self._agreed(inputs).items()}
        results = self._session.create_host_outputs()
        self._session.run_with_outputs(feed, results)
        # PopXL keeps the streams in a set, whose order differs between processes.
        streams = sorted(outputs, key=lambda stream: stream.tensor_id)
        for stream, *parts in zip(streams, *world().allgather([results[stream] for stream in streams])):
            outputs[stream][...] = self._joined(parts)

    def write_variables_data(self, arrays: Mapping[Any, np.ndarray]) -> None:
        self._session.write_variables_data(self._agreed(arrays))

    def get_tensor_data(self, variable: Any) -> np.ndarray:
        """Each group's value comes from the instance of its first replica.

        PopXL's guide says that it exchanges them itself, but its source shows that only for remote variables.
        """
        data, grouping = self._session.get_tensor_data(variable), variable.replica_grouping
        if grouping.num_groups == 1:
            return data
        homes = [grouping.assignment.index(group) // self._local for group in range(grouping.num_groups)]
        return np.stack([world().bcast(block, home) for block, home in zip(data, homes)])
