"""Rules that see whole tensors, however the weights and their state are divided."""

from __future__ import annotations

import math
from typing import Any, Mapping

from pag_ipu import ops
from pag_ipu.core.tensor import Tensor
from pag_ipu.ops.lookup import take
from pag_ipu.ops.replicas import per_replica
from pag_ipu.runtime.layouts import Layout
from pag_ipu.train.update.dense import EMA, Piece
from pag_ipu.train.update.sharded_optimizer import ChunkLayout, own_chunk


def _joined(x: Tensor, layout: Any) -> Tensor:
    """The whole array, with no padding, of which each replica has `x`."""
    if isinstance(layout, ChunkLayout):
        shape = layout.blocks.block_shape
        return _joined(layout.holders.all_gather(x)[: math.prod(shape)].reshape(shape), layout.blocks)
    if layout.shards == 1:
        return x
    return ops.all_gather(x, group=layout.grouping, axis=layout.axis)[tuple(map(slice, layout.shape))]


def _own_part(whole: Tensor, layout: Any) -> Tensor:
    if isinstance(layout, ChunkLayout):
        return own_chunk(_own_part(whole, layout.blocks), layout.holders)
    if layout.shards == 1:
        return whole
    axis, length = layout.axis, layout.block_shape[layout.axis]
    before, after = whole.shape[:axis], whole.shape[axis + 1 :]
    padded = ops.concat([whole, ops.zeros((*before, length * layout.shards - whole.shape[axis], *after))], axis)
    return take(padded.reshape(*before, layout.shards, length, *after), per_replica(layout.grouping.ranks), axis=axis)


class WholePiece(Piece):
    """Every replica gathers the parameter, its gradient and its slots, applies the rule, and keeps its own parts."""

    def __init__(
        self,
        name: str,
        gradient: Tensor,
        variable: Tensor,
        slots: Mapping[str, Any],
        layout: Layout,
        slot_layouts: Mapping[str, Any],
    ) -> None:
        super().__init__(name, gradient, variable, slots)
        self.shape, self._layout, self._slot_layouts = layout.shape, layout, slot_layouts

    def read(self) -> tuple[Tensor, Tensor]:
        weight, gradient = super().read()
        return _joined(weight, self._layout), _joined(gradient, self._layout)

    def load(self, slot: str) -> Tensor:
        held = super().load(slot)
        return held if slot == EMA else _joined(held, self._slot_layouts[slot])

    def store(self, slot: str, new: Tensor) -> None:
        super().store(slot, new if slot == EMA else _own_part(new, self._slot_layouts[slot]))

    def commit(self, weight: Tensor) -> Tensor:
        return super().commit(_own_part(weight, self._layout))
