"""The add-ons' collectives, with their gradient conventions."""

from __future__ import annotations

from typing import Any, Callable

import torch

from pag_ipu import ops
from pag_ipu.backend import popxl
from pag_ipu.control.custom import custom_vjp
from pag_ipu.core.tensor import Tensor
from pag_ipu.poptorch.errors import Error
from pag_ipu.poptorch.stand_ins import blank
from pag_ipu.poptorch.tracer import running


def _collective(
    ours: Callable[[Tensor], Tensor], x: torch.Tensor, replication_factor: int, gathers: bool = False
) -> torch.Tensor:
    tracer = running()
    if tracer is None:
        raise Error("a collective runs only inside poptorch.trainingModel or poptorch.inferenceModel")

    def emit(x: Tensor) -> Tensor:
        replicas = popxl.gir().replication_factor
        if replication_factor != replicas:
            raise Error(f"replication_factor is {replication_factor}, but there are {replicas} replicas")
        return ours(x)

    return tracer.substitute("collective", emit, blank([replication_factor] * gathers + [*x.shape], x.dtype), x)


def all_gather_cross_replica(x: torch.Tensor, replication_factor: int) -> torch.Tensor:
    """Every replica's `x`, on a new first axis. The gradient is summed over the replicas."""
    return _collective(ops.all_gather, x, replication_factor, gathers=True)


def all_gather_cross_replica_identical_grads_in(x: torch.Tensor, replication_factor: int) -> torch.Tensor:
    """The same value. The gradient is this replica's own slice, with no sum."""
    gather = custom_vjp(lambda x: ops.all_gather(x), {0: lambda g, out, x: g[ops.replica_index()]})
    return _collective(gather, x, replication_factor, gathers=True)


def all_reduce_cross_replica_sum(x: torch.Tensor, replication_factor: int, insert_in_grad_graph: bool = False) -> Any:
    """The sum over the replicas, whose gradient passes unchanged; with `insert_in_grad_graph`, the other way round."""
    forward, backward = (ops.identity, ops.all_reduce) if insert_in_grad_graph else (ops.all_reduce, ops.identity)
    return _collective(custom_vjp(lambda x: forward(x), {0: lambda g, out, x: backward(g)}), x, replication_factor)


def all_to_all_single_cross_replica(x: torch.Tensor, replication_factor: int) -> torch.Tensor:
    """Exchange equal blocks of axis 0."""
    return _collective(ops.all_to_all, x, replication_factor)
