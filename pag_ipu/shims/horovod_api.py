"""`horovod.torch`: collectives of torch's tensors among the processes of `pag-ipu run --processes`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Sequence

import torch

from pag_ipu import backend
from pag_ipu.emulator.popxl import _settings
from pag_ipu.shims import mpi_api, popdist_api

__all__ = [
    *("Average", "Max", "Min", "Sum", "allgather", "allgather_object", "allreduce", "allreduce_", "barrier"),
    *("broadcast", "broadcast_", "broadcast_object", "broadcast_parameters", "grouped_allreduce", "init"),
    *("is_initialized", "local_rank", "local_size", "rank", "shutdown", "size"),
]

Average, Sum, Min, Max = "Average", "Sum", "Min", "Max"
rank, size, local_rank = backend.process_index, backend.count_processes, popdist_api.getLocalInstanceIndex
barrier = backend.wait_for_writer


def init(comm: Any = None) -> None:
    _settings.knows_instances = True


def shutdown() -> None:
    """The processes part when the program ends."""


def is_initialized() -> bool:
    return _settings.knows_instances


def local_size() -> int:
    return size() if _settings.shares_host else 1


def _from_each(tensor: torch.Tensor) -> list[torch.Tensor]:
    return [torch.tensor(array) for array in mpi_api.all_gather(tensor.detach().numpy())]


def allreduce(tensor: torch.Tensor, average: bool | None = None, name: Any = None, *, op: Any = None) -> torch.Tensor:
    stacked, op = torch.stack(_from_each(tensor)), op or (Sum if average is False else Average)
    if op in (Min, Max):
        return stacked.amin(0) if op == Min else stacked.amax(0)
    return (stacked.sum(0) if op == Sum else stacked.sum(0) / size()).to(tensor.dtype)


def allreduce_(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    tensor.detach().copy_(allreduce(tensor, *args, **kwargs))
    return tensor


def grouped_allreduce(tensors: Sequence[torch.Tensor], *args: Any, **kwargs: Any) -> list[torch.Tensor]:
    return [allreduce(tensor, *args, **kwargs) for tensor in tensors]


def allgather(tensor: torch.Tensor, name: Any = None) -> torch.Tensor:
    return torch.cat([torch.atleast_1d(each) for each in _from_each(tensor)])


def allgather_object(obj: Any, name: Any = None) -> list[Any]:
    return mpi_api.all_gather(obj)


def broadcast_object(obj: Any, root_rank: int = 0, name: Any = None) -> Any:
    return mpi_api.broadcast(obj, root_rank)


def broadcast(tensor: torch.Tensor, root_rank: int, name: Any = None) -> torch.Tensor:
    return torch.tensor(mpi_api.broadcast(tensor.detach().numpy(), root_rank))


def broadcast_(tensor: torch.Tensor, root_rank: int, name: Any = None) -> torch.Tensor:
    tensor.detach().copy_(broadcast(tensor, root_rank))
    return tensor


def broadcast_parameters(params: Any, root_rank: int) -> None:
    """Of a `state_dict()` or of `named_parameters()`, in place."""
    for _, tensor in sorted(params.items() if isinstance(params, Mapping) else params, key=lambda pair: pair[0]):
        broadcast_(tensor, root_rank)
