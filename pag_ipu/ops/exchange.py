"""The all-to-all in raw PopXL, which has only all-gathers to make it from.

Write ranks and block numbers in a mixed radix. Each round swaps one digit of the two, among the replicas that differ
in that digit alone. PopXL's guide allows two kinds of grouping: neighbours, and a stride that spans all the replicas.
So by default there is a round of each kind, and within it a block travels in the smallest group that it can.
"""

from __future__ import annotations

import itertools
import math
import operator
from typing import Any, Literal, NamedTuple, Sequence, Union

import numpy as np

from pag_ipu.backend import popxl
from pag_ipu.ops.kernels import kernel
from pag_ipu.ops.replicas import Grouping

Rounds = Union[Sequence[int], Literal["butterfly"], None]


class _Round(NamedTuple):
    peers: Grouping
    # Ever larger groups to gather in, each with how many of a replica's peers it holds, that replica included.
    gathers: list[tuple[Grouping, int]]

    @property
    def received(self) -> float:
        reached = [1, *[count for _, count in self.gathers]]
        blocks = sum((group.size - 1) * (count - before) for (group, count), before in zip(self.gathers, reached))
        return blocks / self.peers.size


def _prime_factors(number: int) -> tuple[int, ...]:
    smallest = next((factor for factor in range(2, number + 1) if number % factor == 0), None)
    return () if smallest is None else (smallest, *_prime_factors(number // smallest))


def as_rounds(rounds: Rounds, size: int) -> tuple[int, ...] | None:
    """How many replicas meet in each round, if the user has chosen."""
    if rounds is None:
        return None
    if isinstance(rounds, str):
        if rounds != "butterfly":
            raise ValueError(f"rounds must be None, 'butterfly' or factors of the group's size, but got {rounds!r}")
        return _prime_factors(size)
    factors = tuple(map(operator.index, rounds))
    if math.prod(factors) != size or any(factor < 1 for factor in factors):
        raise ValueError(f"rounds {factors} must multiply to the group's size, {size}")
    return tuple(factor for factor in factors if factor > 1)


def _documented(group: Grouping, near: int) -> list[_Round]:
    """A round among distant replicas, and one among `near` neighbours."""
    replicas, stride, span = group.replicas, group.stride, group.stride * group.size

    def counts(size: int) -> list[int]:
        return list(itertools.accumulate(reversed(_prime_factors(size)), operator.mul))

    far = group.size // near
    spanning = [(Grouping(replicas, span // count, replicas // span * count), count) for count in counts(far)]
    neighbours = [(Grouping(replicas, 1, stride * count), count) for count in counts(near)]
    rounds = (
        _Round(Grouping(replicas, stride * near, far), spanning),
        _Round(Grouping(replicas, stride, near), neighbours),
    )
    return [each for each in rounds if each.gathers]


def _plan(group: Grouping, rounds: Sequence[int] | None) -> list[_Round]:
    """From the highest digit to the lowest."""
    if rounds is None:
        plans = [_documented(group, near) for near in range(1, group.size + 1) if group.size % near == 0]
        return min(plans, key=lambda plan: sum(each.received for each in plan))
    strides = [group.stride * math.prod(rounds[place + 1 :]) for place in range(len(rounds))]
    groups = [Grouping(group.replicas, stride, count) for stride, count in zip(strides, rounds)]
    return [_Round(peers, [(peers, peers.size)]) for peers in groups]


def received_share(group: Grouping, rounds: Sequence[int] | None) -> float:
    """What a replica receives, as a multiple of its own tensor."""
    return sum(each.received for each in _plan(group, rounds))


def _swap_digit(parts: Any, replica: Any, step: _Round) -> Any:
    """Send row j of `parts` to peer j. Each gather carries only the rows that no smaller one could."""
    ops, peers = popxl.ops, step.peers

    def mine(table: np.ndarray) -> Any:
        return ops.gather(popxl.constant(table.astype(np.int32)), replica)

    # Row j of replica r goes to replica destinations[r, j], and lands there in row digits[r].
    digits = np.array(peers.ranks)
    destinations = np.add.outer(peers.leaders, peers.stride * np.arange(peers.size))
    waiting = np.ones(destinations.shape, bool)
    places = np.zeros_like(destinations)
    arrived: list[Any] = []
    for group in [Grouping(peers.replicas, 1, 1), *[group for group, _ in step.gathers]]:
        leaders = np.array(group.leaders)
        offered = waiting & (leaders[destinations] == leaders[:, np.newaxis])
        waiting &= ~offered
        rows = np.nonzero(offered)[1].reshape(peers.replicas, -1)
        starts = sum(x.shape[0] for x in arrived) + np.array(group.ranks) * rows.shape[1]
        receivers = np.take_along_axis(destinations, rows, 1)
        places[receivers, digits[:, np.newaxis]] = np.add.outer(starts, np.arange(rows.shape[1]))
        offer = ops.gather(parts, mine(rows))
        if group.size > 1:
            offer = ops.collectives.replicated_all_gather(offer, group=group.to_popxl(), output_shape="concat")
        arrived.append(offer)
    return ops.gather(ops.concat_(arrived, 0), mine(places))


def _exchange(rows: Any, replica: Any, stride: int, rounds: str) -> Any:
    ops, (size, width) = popxl.ops, rows.shape
    group = Grouping(popxl.gir().replication_factor, stride, size)
    for step in _plan(group, None if rounds == "documented" else list(map(int, rounds.split("x")))):
        count = step.peers.size
        parts = _swap_digit(ops.reshape_(rows, (count, size // count * width)), replica, step)
        # The finished digit moves to the back, so after the last round all are in order again.
        rows = ops.transpose_(ops.reshape_(parts, (count, size // count, width)), (1, 0, 2))
    return ops.reshape(rows, (size, width))


_kernel = kernel("all_to_all", _exchange)


def emit_exchange(rows: Any, replica: Any, group: Grouping, rounds: tuple[int, ...] | None) -> Any:
    return _kernel(rows, replica, stride=group.stride, rounds="x".join(map(str, rounds)) if rounds else "documented")
