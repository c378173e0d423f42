"""`shard_optimizer=True`: the replicas that hold a block each keep the optimiser state of one chunk of it."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, Iterable, Mapping, Sequence

import numpy as np

from pag_ipu import ops
from pag_ipu.core.origin import placed
from pag_ipu.core.tensor import Rows, Tensor
from pag_ipu.ops.lookup import NO_ROW, take
from pag_ipu.ops.placement import ipu_holding
from pag_ipu.ops.replicas import Grouping, per_replica
from pag_ipu.runtime.layouts import Layout
from pag_ipu.train.update.buckets import Holders, bucketed
from pag_ipu.train.update.dense import Piece, put
from pag_ipu.train.update.sparse import RowPiece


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


class ChunkPiece(Piece):
    """This replica's chunk of a block. What it commits reaches the weights in `share_chunks`."""

    def __init__(
        self, name: str, gradient: Tensor, variable: Tensor, slots: Mapping[str, Any], holders: Holders
    ) -> None:
        super().__init__(name, gradient, variable, slots)
        self.holders, self.copies, self.is_whole, self.ndim = holders, 1, False, variable.ndim

    def counted(self, x: Tensor) -> Tensor:
        if x.size * self.holders.size == self.variable.size:
            return x
        return ops.where(ops.arange(x.size) + per_replica(self.holders.ranks) * x.size < self.variable.size, x, 0)

    def read(self) -> tuple[Tensor, Tensor]:
        return own_chunk(self.variable, self.holders), self.gradient

    def commit(self, weight: Tensor) -> Tensor:
        self.committed = weight.reshape(1, -1)
        return weight


def share_chunks(pieces: Sequence[Piece]) -> None:
    chunks = [piece for piece in pieces if isinstance(piece, ChunkPiece)]
    blocks = bucketed(Holders.all_gather, {piece.name: (piece.holders, piece.committed) for piece in chunks})
    for piece in chunks:
        with placed(piece.ipu):
            put(piece.variable, blocks[piece.name].reshape(-1)[: piece.variable.size].reshape(piece.variable.shape))


class ChunkRowPiece(RowPiece):
    """Looked-up rows, whose changes are each worked out by the holder that keeps that row's optimiser state."""

    def __init__(
        self, name: str, gradient: Rows, table: Any, slots: Mapping[str, Any], holders: Holders, length: int
    ) -> None:
        self._holders, self._length = holders, length
        super().__init__(name, gradient, table, slots)
        self.copies = 1

    def _state_rows(self, indices: Tensor) -> Tensor:
        local = indices - per_replica(self._holders.ranks) * self._length
        return ops.where((indices != NO_ROW) & (local >= 0) & (local < self._length), local, NO_ROW)

    def _move(self, change: Tensor) -> None:
        super()._move(self._holders.all_reduce(change))
