"""The all-to-all in raw PopXL, which has only all-gathers to make it from.

Write ranks and block numbers in the mixed radix `rounds`. Each round swaps one digit of the two, among the replicas
that differ in that digit alone.
"""

from __future__ import annotations

import math
import operator
from typing import Any, Literal, Sequence, Union

import numpy as np

from pag_ipu.backend import popxl
from pag_ipu.ops.kernels import kernel
from pag_ipu.ops.replicas import Grouping

Rounds = Union[Sequence[int], Literal["butterfly"], None]


def _prime_factors(number: int) -> tuple[int, ...]:
    smallest = next((factor for factor in range(2, number + 1) if number % factor == 0), None)
    return () if smallest is None else (smallest, *_prime_factors(number // smallest))


def as_rounds(rounds: Rounds, group: Grouping) -> tuple[int, ...]:
    """How many replicas meet in each round."""
    size = group.size
    if rounds is None:
        # PopXL's guide allows neighbours, or a stride that spans all the replicas: so two rounds at most.
        near = max(factor for factor in range(1, math.isqrt(size) + 1) if size % factor == 0)
        rounds = (size // near, near) if size == group.replicas else (size,)
    elif isinstance(rounds, str):
        if rounds != "butterfly":
            raise ValueError(f"rounds must be None, 'butterfly' or factors of the group's size, but got {rounds!r}")
        rounds = _prime_factors(size)
    factors = tuple(map(operator.index, rounds))
    if math.prod(factors) != size or any(factor < 1 for factor in factors):
        raise ValueError(f"rounds {factors} must multiply to the group's size, {size}")
    return tuple(factor for factor in factors if factor > 1)


def _swap_digit(parts: Any, digit: Any, peers: Any) -> Any:
    """Send row j of `parts` to peer j. Each peer offers all rows but its own, which is half of them in a pair."""
    ops, count = popxl.ops, parts.shape[0]
    offers = np.array([[row for row in range(count) if row != me] for me in range(count)], np.int32)
    # Where row `me` of each peer lies in the offers, laid end to end and followed by the row that was kept.
    places = np.array(
        [
            [offers.size if peer == me else peer * (count - 1) + me - (me > peer) for peer in range(count)]
            for me in range(count)
        ],
        np.int32,
    )

    def mine(table: np.ndarray) -> Any:
        return ops.reshape(ops.gather(popxl.constant(table), digit), table.shape[1:])

    offered = ops.collectives.replicated_all_gather(ops.gather(parts, mine(offers)), group=peers, output_shape="concat")
    return ops.gather(ops.concat([offered, ops.gather(parts, digit)], 0), mine(places))


def _exchange(rows: Any, rank: Any, stride: int, rounds: str) -> Any:
    ops, (size, width) = popxl.ops, rows.shape
    weight = size
    for count in map(int, rounds.split("x")):
        weight //= count
        digit = ops.fmod(ops.div(rank, popxl.constant(weight, rank.dtype)), popxl.constant(count, rank.dtype))
        peers = popxl.gir().replica_grouping(stride=stride * weight, group_size=count)
        parts = _swap_digit(ops.reshape(rows, (count, size // count * width)), ops.reshape(digit, (1,)), peers)
        # The finished digit moves to the back, so after the last round all are in order again.
        rows = ops.transpose(ops.reshape(parts, (count, size // count, width)), (1, 0, 2))
    return ops.reshape(rows, (size, width))


_kernel = kernel("all_to_all", _exchange)


def emit_exchange(rows: Any, rank: Any, group: Grouping, rounds: tuple[int, ...]) -> Any:
    return _kernel(rows, rank, stride=group.stride, rounds="x".join(map(str, rounds)))
