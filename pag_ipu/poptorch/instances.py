"""A wrapped model that is one of several instances: each has its share of the replicas, and of the data."""

from __future__ import annotations

import contextlib
from typing import Any, Iterator, Sized

import numpy as np
import optree
import torch

from pag_ipu import backend
from pag_ipu.poptorch.enums import CommGroupType
from pag_ipu.poptorch.errors import Error


class Instance:
    """The program is that of all the instances' replicas, and this one feeds and sees only its own."""

    def __init__(self, options: Any) -> None:
        self.index, self.count = options.Distributed.processId, options.Distributed.numProcesses
        self.local, self._group_size = options.replication_factor, options.input_group_size
        self.replicas = self.count * self.local
        self._is_disabled = options.Distributed.is_disabled
        if self.count > 1 and (self.index, self.count) != (backend.process_index(), backend.count_processes()):
            raise Error(
                f"the options say that this is process {self.index} of {self.count}, but it is "
                f"{backend.process_index()} of {backend.count_processes()}; start it with "
                f"`pag-ipu run --processes {self.count}`, or on the SDK with poprun"
            )
        is_consecutive = options.input_cgt == CommGroupType.Consecutive and self.local % self._group_size == 0
        if self.count > 1 and self._group_size > 1 and not is_consecutive:
            raise Error("the replicas that share an input must be consecutive, and in one instance")

    def running(self) -> contextlib.AbstractContextManager[None]:
        if self.count > 1:
            return backend.spreading("own")
        return backend.spreading("alone") if self._is_disabled else contextlib.nullcontext()

    def from_first(self, array: np.ndarray) -> np.ndarray:
        return backend.from_first(array) if self.count > 1 else array

    def for_all(self, pieces: np.ndarray) -> np.ndarray:
        """Micro-batches for every instance. The copies in the places of the others are never sent."""
        if self.count == 1:
            return pieces
        own = self.local // self._group_size
        steps = pieces.reshape(len(pieces) // own, 1, own, *pieces.shape[1:])
        return steps.repeat(self.count, 1).reshape(len(pieces) * self.count, *pieces.shape[1:])

    def own(self, results: Any) -> Any:
        """Of a tree of arrays on the axes [micro-batch, replica]."""
        own = slice(self.index * self.local, (self.index + 1) * self.local)
        return results if self.count == 1 else optree.tree_map(lambda x: x[:, own], results)


class Share(torch.utils.data.Sampler):
    """One instance's part of a data set: a run of the indices, which all instances shuffle alike for each pass."""

    def __init__(self, dataset: Sized, options: Any, batch: int | None, shuffle: bool, drop_last: bool) -> None:
        if batch is None or isinstance(dataset, torch.utils.data.IterableDataset):
            raise Error(
                "auto_distributed_partitioning needs a batch_size and a data set that can be indexed; "
                "pass False, and give each instance its own part"
            )
        if shuffle and not options.exists("random_seed"):
            raise Error(
                "auto_distributed_partitioning with shuffle needs Options.randomSeed, the same in all instances"
            )
        self._size, index, count = len(dataset), options.Distributed.processId, options.Distributed.numProcesses
        self._generator = torch.Generator().manual_seed(options.random_seed) if shuffle else None
        # With as many batches in each instance, none is left waiting for another.
        used = self._size - self._size % (batch * count) if drop_last else self._size
        self._start, self._stop = (k * (used // count) + min(k, used % count) for k in (index, index + 1))

    def __len__(self) -> int:
        return self._stop - self._start

    def __iter__(self) -> Iterator[int]:
        order = torch.randperm(self._size, generator=self._generator) if self._generator else torch.arange(self._size)
        yield from order[self._start : self._stop].tolist()
