"""Rules that see whole tensors, however the weights and their state are divided."""

from __future__ import annotations

import dataclasses
import math
from typing import Any, Mapping

from pag_ipu import ops
from pag_ipu.core.tensor import Tensor
from pag_ipu.ops.lookup import take
from pag_ipu.ops.replicas import per_replica
from pag_ipu.runtime.layouts import Layout
from pag_ipu.train.update.dense import EMA, Access, Part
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


def _gathered(access: Access, layout: Any) -> Access:
    return Access(lambda: _joined(access.read(), layout), lambda new: access.write(_own_part(new, layout)))


def gathered_part(part: Part, layout: Layout, slot_layouts: Mapping[str, Any]) -> Part:
    """Every replica gathers the parameter, its gradient and its slots, applies the rule, and keeps its own parts."""
    slots = {slot: x if slot == EMA else _gathered(x, slot_layouts[slot]) for slot, x in part.slots.items()}
    weight = _gathered(part.weight, layout)
    return dataclasses.replace(part, weight=weight, slots=slots, shape=layout.shape, seen=lambda x: _joined(x, layout))
