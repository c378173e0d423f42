"""A mixture of experts: tokens travel to the replicas that hold their experts, and the results travel back."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from pag_ipu import ops
from pag_ipu.core.origin import op
from pag_ipu.core.tensor import Tensor
from pag_ipu.ops.exchange import Rounds
from pag_ipu.ops.lookup import checked_indices, index_add, take
from pag_ipu.ops.operands import as_float, as_tensor, convert, same_dtype, widen
from pag_ipu.ops.replicas import Grouping, as_grouping


class Routing(NamedTuple):
    """Where `dispatch` sent each token, for `combine`."""

    # Whether each choice found room, in the shape of `experts`.
    kept: Tensor
    # How many of this replica's choices found none, as an int32 scalar.
    dropped: Tensor
    # Each choice's place among this replica's `num_experts * capacity`, or the one after them if it was dropped.
    slots: Tensor
    num_experts: int
    capacity: int
    group: Grouping


def _route(experts: Tensor, num_experts: int, capacity: int, group: Grouping) -> Routing:
    # Choice by choice, so that every token's first is served before any second.
    queue = ops.reshape(experts.T, (-1, 1))
    chosen = ops.cast(queue == np.arange(num_experts), np.int32)
    places = ops.reshape(ops.sum(ops.cumsum(chosen, 0) * chosen, 1) - 1, experts.shape[::-1]).T
    kept = places < capacity
    slots = ops.where(kept, experts * capacity + places, num_experts * capacity)
    return Routing(kept, ops.sum(~kept), slots, num_experts, capacity, group)


@op
def dispatch(
    tokens: Any, experts: Any, num_experts: int, capacity: int, *, group: Any = None, rounds: Rounds = None
) -> tuple[Tensor, Routing]:
    """Send `tokens`, `(T, D)`, to their `experts`, `(T,)` or `(T, k)`, by one all-to-all.

    Rank r holds the r-th block of the experts. Each expert takes at most `capacity` tokens from each replica: first
    choices before second ones, and earlier tokens first. The rest are dropped; a capacity of T drops none.
    Returns `(num_experts / G, G * capacity, D)` inputs for this rank's experts, zero where unused, and the routing.
    """
    tokens, group = as_float(tokens), as_grouping(group)
    for label, number in (("num_experts", num_experts), ("capacity", capacity)):
        if not isinstance(number, (int, np.integer)) or number < 1:
            raise ValueError(f"{label} must be a positive integer, but got {number!r}")
    if num_experts % group.size:
        raise ValueError(f"{num_experts} experts do not divide among the group's {group.size} replicas")
    experts = checked_indices(experts, num_experts, "an expert")
    if tokens.ndim != 2 or experts.ndim > 2 or experts.shape[:1] != tokens.shape[:1] or not tokens.size * experts.size:
        raise ValueError(
            f"needs tokens (T, D) and experts (T,) or (T, k), but got {tokens._value} and {experts._value}"
        )
    routing = _route(experts, num_experts, capacity, group)

    (count, width), choices = tokens.shape, experts.size // len(experts)
    copies = ops.reshape(ops.broadcast_to(ops.reshape(tokens, (count, 1, width)), (count, choices, width)), (-1, width))
    slots = index_add(
        ops.zeros((num_experts * capacity + 1, width), tokens.dtype), ops.reshape(routing.slots, -1), copies
    )
    outgoing = ops.reshape(ops.slice(slots, 0, -1), (num_experts, capacity, width))
    return ops.all_to_all(outgoing, group=group, split_axis=0, concat_axis=1, rounds=rounds), routing


@op
def combine(outputs: Any, routing: Routing, gates: Any = None, *, rounds: Rounds = None) -> Tensor:
    """Bring the experts' `outputs` back by one all-to-all, and sum each token's, weighted by `gates`.

    `outputs` is laid out like the result of `dispatch`, with any width. `gates` has the shape of its `experts`.
    A dropped choice adds zero.
    """
    if not isinstance(routing, Routing):
        raise TypeError(f"routing must be the second result of dispatch, not a {type(routing).__name__}")
    outputs, group = as_float(outputs), routing.group
    layout = (routing.num_experts // group.size, group.size * routing.capacity)
    if outputs.shape[:-1] != layout:
        raise ValueError(f"the outputs must have shape ({layout[0]}, {layout[1]}, width), but got {outputs._value}")
    width = outputs.shape[-1]
    returned = ops.all_to_all(outputs, group=group, split_axis=1, concat_axis=0, rounds=rounds).reshape(-1, width)
    results = widen(take(ops.concat([returned, ops.zeros((1, width), outputs.dtype)]), routing.slots, axis=0))
    if gates is not None:
        if np.shape(gates) != routing.slots.shape:
            raise ValueError(
                f"gates must have the experts' shape, {routing.slots.shape}, not {as_tensor(gates)._value}"
            )
        gates = widen(same_dtype(outputs, gates)[1])
        results = results * ops.reshape(gates, (*gates.shape, 1))
    return convert(ops.sum(results, 1) if results.ndim == 3 else results, outputs.dtype)
