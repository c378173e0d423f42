"""`poptorch.DataLoader`, whose batch is what one call of a wrapped model takes, and loading ahead of the device."""

from __future__ import annotations

import itertools
import queue
import threading
import weakref
from typing import Any, Iterable, Iterator

import torch

from pag_ipu.poptorch.enums import DataLoaderMode, SharingStrategy
from pag_ipu.poptorch.errors import Error
from pag_ipu.poptorch.instances import Share
from pag_ipu.poptorch.options import Options
from pag_ipu.poptorch.structures import joined, rebuilt, tensors_of

_END = object()


def pieces_per_call(options: Any) -> int:
    inputs = options.replication_factor // options.input_group_size
    return options.device_iterations * options.Training.gradient_accumulation * inputs


def _combined(batches: Iterator[Any], count: int, drop_last: bool) -> Iterator[Any]:
    for group in iter(lambda: list(itertools.islice(batches, count)), []):
        if len(group) == count or not drop_last:
            yield rebuilt(group[-1], joined(map(tensors_of, group)))


def _rebatched(batches: Iterable[Any], size: int, drop_last: bool) -> Iterator[Any]:
    held: list[torch.Tensor] = []
    for batch in batches:
        held = list(joined([held, tensors_of(batch)])) if held else tensors_of(batch)
        while len(held[0]) >= size:
            yield rebuilt(batch, [t[:size] for t in held])
            held = [t[size:] for t in held]
    if held and len(held[0]) and not drop_last:
        yield rebuilt(batch, held)


class _Prefetcher:
    """One pass over the batches, by a thread that stays `depth` of them ahead. It stops when this is dropped."""

    def __init__(self, batches: Iterator[Any], depth: int) -> None:
        self._ready: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._room, stopped = threading.Semaphore(depth - 1), threading.Event()
        # A sampler draws its seed for the first batch. In this thread, that keeps a seeded program repeatable.
        self._ready.put((next(batches, _END), None))
        thread = threading.Thread(target=_fill, args=(batches, self._ready, self._room, stopped), daemon=True)
        thread.start()
        self.stop = weakref.finalize(self, _stop, thread, self._room, stopped)

    def __iter__(self) -> _Prefetcher:
        return self

    def __next__(self) -> Any:
        batch, error = self._ready.get() if self.stop.alive else (_END, None)
        self._room.release()
        if batch is _END:
            self.stop()
            raise error or StopIteration
        return batch


def _fill(batches: Iterator[Any], ready: Any, room: threading.Semaphore, stopped: threading.Event) -> None:
    try:
        while room.acquire() and not stopped.is_set():
            ready.put((next(batches), None))
    except BaseException as error:
        ready.put((_END, error))


def _stop(thread: threading.Thread, room: threading.Semaphore, stopped: threading.Event) -> None:
    stopped.set()
    room.release()
    if thread is not threading.current_thread():
        thread.join()


class AsynchronousDataAccessor:
    """Iterates over `dataset`, which a thread reads up to `buffer_size` batches ahead of the caller.

    With `early_preload` the first pass starts at once. The options that tune PopTorch's own process have no effect.
    """

    def __init__(
        self,
        dataset: Any,
        buffer_size: int = 3,
        miss_sleep_time_in_ms: float = 0.1,
        load_indefinitely: bool = True,
        early_preload: bool = False,
        sharing_strategy: SharingStrategy = SharingStrategy.ForkServer,
        rebatched_size: int | None = None,
    ) -> None:
        if buffer_size < 1:
            raise Error(f"buffer_size must be at least 1, not {buffer_size}")
        self._dataset, self._depth, self.rebatched_size = dataset, buffer_size, rebatched_size
        self._pass: _Prefetcher | None = None
        self._is_unread = False
        if early_preload:
            iter(self)
            self._is_unread = True

    def __len__(self) -> int:
        size = self.rebatched_size
        return len(self._dataset) * self._dataset.batch_size // size if size else len(self._dataset)

    def __iter__(self) -> AsynchronousDataAccessor:
        if not self._is_unread:
            self.terminate()
            batches = iter(self._dataset)
            if self.rebatched_size:
                batches = _rebatched(batches, self.rebatched_size, getattr(self._dataset, "drop_last", True))
            self._pass, self._is_unread = _Prefetcher(batches, self._depth), True
        return self

    def __next__(self) -> Any:
        if self._pass is None:
            iter(self)
        assert self._pass is not None
        self._is_unread = False
        return next(self._pass)

    def terminate(self) -> None:
        """Stop loading."""
        if self._pass is not None:
            self._pass.stop()
        self._pass, self._is_unread = None, False


class _InOrder:
    """A loader's batches, made when they are asked for. It does not keep the loader alive."""

    def __init__(self, loader: DataLoader) -> None:
        self._loader = weakref.proxy(loader)

    def __iter__(self) -> Iterator[Any]:
        return self._loader._batches()


class DataLoader(torch.utils.data.DataLoader):
    """`batch_size` is that of one micro-batch. `async_options` are those of an `AsynchronousDataAccessor`."""

    _accessor: AsynchronousDataAccessor | None = None

    def __init__(
        self,
        options: Options,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        num_workers: int = 0,
        drop_last: bool = True,
        persistent_workers: bool | None = None,
        auto_distributed_partitioning: bool = True,
        mode: DataLoaderMode = DataLoaderMode.Sync,
        async_options: Any = None,
        rebatched_worker_size: int | None = None,
        batch_sampler: Any = None,
        **kwargs: Any,
    ) -> None:
        options._freeze()
        self.options, self._drops_last, pieces = options, drop_last, pieces_per_call(options)
        size = batch_size if batch_sampler is None else getattr(batch_sampler, "batch_size", None)
        self.combinedBatchSize = None if size is None else size * pieces
        # A batch sampler's batches are collated one by one, and then joined.
        self._joins = 1 if batch_sampler is None else pieces
        self._rebatches = mode == DataLoaderMode.AsyncRebatched and batch_sampler is None and size is not None
        if auto_distributed_partitioning and options.Distributed.numProcesses > 1:
            if batch_sampler is not None or kwargs.get("sampler") is not None:
                raise Error("a sampler of your own needs auto_distributed_partitioning=False")
            kwargs["sampler"], shuffle = Share(dataset, options, self.combinedBatchSize, bool(shuffle), drop_last), None
        if batch_sampler is not None:
            kwargs["batch_sampler"] = batch_sampler
        elif self._rebatches:
            kwargs["batch_size"] = rebatched_worker_size or self.combinedBatchSize
        else:
            kwargs.update(batch_size=self.combinedBatchSize, drop_last=drop_last and batch_size is not None)
        persistent = num_workers > 0 if persistent_workers is None else persistent_workers
        super().__init__(dataset, shuffle=shuffle, num_workers=num_workers, persistent_workers=persistent, **kwargs)
        if mode != DataLoaderMode.Sync:
            self._accessor = AsynchronousDataAccessor(_InOrder(self), **async_options or {})

    def _batches(self) -> Iterator[Any]:
        batches = super().__iter__()
        if self._rebatches:
            return _rebatched(batches, self.combinedBatchSize or 1, self._drops_last)
        return batches if self._joins == 1 else _combined(batches, self._joins, self._drops_last)

    def __iter__(self) -> Any:
        return self._batches() if self._accessor is None else iter(self._accessor)

    def __len__(self) -> int:
        count, size = super().__len__(), self._joins
        if self._rebatches:
            own: Any = self.sampler if isinstance(self.sampler, Share) else self.dataset
            count, size = len(own), self.combinedBatchSize or 1
        return count // size if self._drops_last else -(-count // size)

    def terminate(self) -> None:
        """Stop loading, and the workers."""
        if self._accessor is not None:
            self._accessor.terminate()
        self._iterator = None
