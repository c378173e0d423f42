"""ZeRO-1, or replicated tensor sharding: the replicas that hold a block each keep one chunk of its optimiser state."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any, Iterable, Mapping

import numpy as np

from pag_ipu import ops
from pag_ipu.core.origin import placed
from pag_ipu.core.tensor import Tensor
from pag_ipu.ops.lookup import take
from pag_ipu.ops.operands import convert, widen
from pag_ipu.ops.placement import ipu_holding
from pag_ipu.ops.replicas import Grouping, per_replica
from pag_ipu.runtime.layouts import Layout
from pag_ipu.train.update.buckets import Holders, bucketed
from pag_ipu.train.update.dense import Access, Part, put, whole_of


@dataclass(frozen=True)
class ChunkLayout:
    """Like a `Layout`, for an array whose blocks are cut again: by rows if `by_rows`, and else by elements."""

    blocks: Layout
    holders: Holders
    by_rows: bool

    @property
    def shape(self) -> tuple[int, ...]:
        return self.blocks.shape

    @property
    def dtype(self) -> np.dtype:
        return self.blocks.dtype

    @property
    def _uncut(self) -> tuple[int, ...]:
        return self.blocks.block_shape if self.by_rows else (math.prod(self.blocks.block_shape),)

    @property
    def _chunks(self) -> Layout:
        count = self.holders.size
        return Layout(self._uncut, self.dtype, 0, Holders(count).stages[0])

    @property
    def block_shape(self) -> tuple[int, ...]:
        return self._chunks.block_shape

    @property
    def grouping(self) -> Grouping:
        return Grouping(self.holders.replicas, 1, self.holders.replicas)

    def resized(self, axis: int, size: int) -> ChunkLayout:
        return replace(self, blocks=self.blocks.resized(axis, size))

    def _places(self) -> list[tuple[int, int]]:
        """Each replica's block and chunk."""
        shards = self.blocks.grouping
        return list(zip([0] * self.holders.replicas if shards is None else shards.ranks, self.holders.ranks))

    def to_blocks(self, whole: np.ndarray) -> list[np.ndarray]:
        chunks = [self._chunks.to_blocks(block.reshape(self._uncut)) for block in self.blocks.to_blocks(whole)]
        return [chunks[block][chunk] for block, chunk in self._places()]

    def from_blocks(self, held: Iterable[np.ndarray]) -> np.ndarray:
        at = dict(zip(self._places(), held))
        return self.blocks.from_blocks(
            self._chunks.from_blocks(at[block, chunk] for chunk in range(self.holders.size)).reshape(
                self.blocks.block_shape
            )
            for block in range(self.blocks.shards)
        )


def as_chunks(x: Tensor, count: int) -> Tensor:
    """The elements of `x` in `count` rows, padded with zeros."""
    with placed(ipu_holding(x)):
        return ops.concat([x.reshape(-1), ops.zeros(-x.size % count, x.dtype)]).reshape(count, -1)


def own_chunk(x: Tensor, holders: Holders) -> Tensor:
    return take(as_chunks(x, holders.size), per_replica(holders.ranks), axis=0)


class Chunks:
    """The chunks of weights that have been updated, until their holders exchange them."""

    def __init__(self) -> None:
        self._updated: dict[str, tuple[Holders, Tensor, Tensor]] = {}

    def part(
        self,
        name: str,
        gradient: Tensor,
        variable: Tensor,
        slots: Mapping[str, Any],
        holders: Holders,
        master: Any = None,
    ) -> Part:
        """This replica's chunk of a block. If it keeps that as its `master`, the block is left alone."""

        def counted(x: Tensor) -> Tensor:
            if x.size * holders.size == variable.size:
                return x
            return ops.where(ops.arange(x.size) + per_replica(holders.ranks) * x.size < variable.size, x, 0)

        def keep(weight: Tensor) -> Tensor:
            self._updated[name] = holders, convert(weight, variable.dtype).reshape(1, -1), variable
            return weight

        weight = Access(lambda: widen(own_chunk(variable, holders)), keep) if master is None else whole_of(master)
        held = {slot: whole_of(x) for slot, x in slots.items()}
        return Part(name, gradient, weight, held, gradient.shape, variable.ndim, False, counted=counted, copies=1)

    def exchange(self) -> None:
        blocks = bucketed(Holders.all_gather, {name: each[:2] for name, each in self._updated.items()})
        for name, (_, chunk, variable) in self._updated.items():
            with placed(ipu_holding(chunk)):
                put(variable, blocks[name].reshape(-1)[: variable.size].reshape(variable.shape))
        self._updated.clear()
