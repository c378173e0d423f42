"""Collectives over the replicas that hold the same block of a parameter, with small tensors sharing one."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Callable, Hashable, Mapping, TypeVar

from pag_ipu import ops
from pag_ipu.core.origin import placed
from pag_ipu.core.tensor import Tensor
from pag_ipu.ops.placement import beside, ipu_holding
from pag_ipu.ops.replicas import Grouping

Key = TypeVar("Key", bound=Hashable)

# In elements. From the first size on, copying a tensor into a bucket costs more than a collective of its own.
_ALONE, _BUCKET = 1 << 19, 1 << 22


@dataclass(frozen=True)
class Holders:
    """The replicas that have the same rank in `shards`. They may have two strides, and then take two stages."""

    replicas: int
    shards: Grouping | None = None

    @property
    def stages(self) -> tuple[Grouping, ...]:
        stride, size = (1, 1) if self.shards is None else (self.shards.stride, self.shards.size)
        stages = [(stride * size, self.replicas // (stride * size)), (1, stride)]
        return tuple(Grouping(self.replicas, *stage) for stage in stages if stage[1] > 1)

    @property
    def size(self) -> int:
        return math.prod(stage.size for stage in self.stages)

    @property
    def ranks(self) -> list[int]:
        """Each replica's place among its fellow holders."""
        ranks = [0] * self.replicas
        for stage in self.stages:
            ranks = [rank * stage.size + inner for rank, inner in zip(ranks, stage.ranks)]
        return ranks

    def all_reduce(self, x: Tensor) -> Tensor:
        for stage in self.stages:
            x = ops.all_reduce(x, group=stage)
        return x

    def broadcast(self, x: Tensor) -> Tensor:
        """The first holder's."""
        for stage in self.stages:
            x = ops.broadcast(x, group=stage)
        return x

    def reduce_scatter(self, x: Tensor) -> Tensor:
        """Divides axis 0."""
        for stage in self.stages:
            x = ops.reduce_scatter(x, group=stage, axis=0)
        return x

    def all_gather(self, x: Tensor) -> Tensor:
        """Joins on axis 0."""
        for stage in reversed(self.stages):
            x = ops.all_gather(x, group=stage, axis=0)
        return x


def bucketed(
    collective: Callable[[Holders, Tensor], Tensor], tensors: Mapping[Key, tuple[Holders, Tensor]]
) -> dict[Key, Tensor]:
    """Apply a collective to matrices, which are joined on axis 1 for it and then split again."""
    results = {}
    full: list[tuple[Holders, dict[Key, Tensor]]] = []
    filling: dict[Hashable, dict[Key, Tensor]] = {}
    for key, (holders, x) in tensors.items():
        kind = (holders.stages, ipu_holding(x), x.dtype.name)
        if holders.size == 1:
            results[key] = x
        elif x.size >= _ALONE:
            full.append((holders, {key: x}))
        else:
            if kind not in filling or sum(member.size for member in filling[kind].values()) + x.size > _BUCKET:
                filling[kind] = {}
                full.append((holders, filling[kind]))
            filling[kind][key] = x
    for holders, bucket in full:
        members = list(bucket.values())
        with placed(ipu_holding(members[0])):
            joined = collective(holders, ops.concat(members, axis=1))
            results.update(zip(bucket, ops.split(joined, [x.shape[1] for x in members], axis=1)))
    return results


def summed(tensors: Mapping[Key, tuple[Holders, Tensor]]) -> dict[Key, Tensor]:
    """Each tensor's sum over its holders."""
    results = {key: x for key, (_, x) in tensors.items()}
    rows = {key: (each, beside(ops.reshape, x, (1, x.size))) for key, (each, x) in tensors.items() if each.size > 1}
    for key, total in bucketed(Holders.all_reduce, rows).items():
        results[key] = beside(ops.reshape, total, results[key].shape)
    return results
