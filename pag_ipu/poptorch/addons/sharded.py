"""Products of matrices that are divided over the replicas. A name gives the axes of X, of Y and of the result."""

from __future__ import annotations

from typing import Any

import torch

from pag_ipu.poptorch.addons.collectives import all_gather_cross_replica, all_reduce_cross_replica_sum


def rowcolrow_sharded_matmul(X: torch.Tensor, Y: torch.Tensor, replication_factor: int, num_chunks: int = 1) -> Any:
    """Y is gathered `num_chunks` times, a band of its rows at a time."""
    bands = (torch.cat(all_gather_cross_replica(band, replication_factor).unbind(), 1) for band in Y.chunk(num_chunks))
    return sum(part @ band for part, band in zip(X.chunk(num_chunks, 1), bands))


def repcolcol_sharded_matmul(X: torch.Tensor, Y: torch.Tensor, replication_factor: int) -> Any:
    return all_reduce_cross_replica_sum(X, replication_factor, insert_in_grad_graph=True) @ Y


def colrowrep_sharded_matmul(X: torch.Tensor, Y: torch.Tensor, replication_factor: int) -> Any:
    return all_reduce_cross_replica_sum(X @ Y, replication_factor)
