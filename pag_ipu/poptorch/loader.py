"""`poptorch.DataLoader`, whose batch is what one call of a wrapped model takes."""

from __future__ import annotations

from typing import Any

import torch

from pag_ipu.poptorch.enums import DataLoaderMode
from pag_ipu.poptorch.options import Options


def pieces_per_call(options: Any) -> int:
    inputs = options.replication_factor // options.input_group_size
    return options.device_iterations * options.Training.gradient_accumulation * inputs


class DataLoader(torch.utils.data.DataLoader):
    """`batch_size` is that of one micro-batch. The options for asynchronous loading have no effect here."""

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
        self.options = options
        self.combinedBatchSize = None if batch_size is None or batch_sampler else batch_size * pieces_per_call(options)
        if batch_sampler is not None:
            kwargs["batch_sampler"] = _Joined(batch_sampler, pieces_per_call(options), drop_last)
        else:
            kwargs.update(batch_size=self.combinedBatchSize, drop_last=drop_last and batch_size is not None)
        persistent = num_workers > 0 if persistent_workers is None else persistent_workers
        super().__init__(dataset, shuffle=shuffle, num_workers=num_workers, persistent_workers=persistent, **kwargs)

    def terminate(self) -> None:
        """Stop the workers."""
        self._iterator = None


class _Joined(torch.utils.data.BatchSampler):
    """A batch sampler's batches, several at a time."""

    def __iter__(self) -> Any:
        groups: Any = super().__iter__()
        return ([index for batch in batches for index in batch] for batches in groups)
