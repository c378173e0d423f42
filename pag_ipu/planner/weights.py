"""What the weights of any run of blocks cost, in memory and in time, under one way of keeping them."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from pag_ipu.planner.plan import Plan
from pag_ipu.planner.profile import Profile
from pag_ipu.runtime.parameters import SMALLEST_MASTER_APART
from pag_ipu.runtime.report import chips

# An update's passes over a parameter, and the bytes of each element that it has on the chip besides its state.
_UPDATE_OPS, _UPDATE_BYTES = 9, 12


class Weights(NamedTuple):
    """Matrices, whose entry `[i, j]` is for the blocks from `i` up to `j`.

    Attributes:
        resident: the bytes that are on the chip throughout.
        updating: the further bytes while the largest is updated.
        adding: the seconds to add a micro-batch's gradients to their sums.
        once: the seconds that are spent once in a step, on the update and on the way to it.
        loaded, summed: the bytes of those that are off the chip, and of their gradients' sums.
        largest: the bytes that the largest of those takes with its gradient.
    """

    resident: np.ndarray
    updating: np.ndarray
    adding: np.ndarray
    once: np.ndarray
    loaded: np.ndarray
    summed: np.ndarray
    largest: np.ndarray


def over_runs(values: np.ndarray) -> np.ndarray:
    """The sum of each run of blocks."""
    totals = np.append(0, np.cumsum(values))
    return totals[None] - totals[:, None]


def most_in_runs(values: np.ndarray) -> np.ndarray:
    rows = np.triu(np.broadcast_to(np.append(0, values), (len(values) + 1,) * 2), 1)
    return np.maximum.accumulate(rows, axis=1)


def weights_under(plan: Plan, profile: Profile, order: np.ndarray) -> Weights:
    """`order` has the blocks in the order in which runs are taken."""
    chip, replicas, count, places = chips.chip_named(plan.chip), plan.replicas, len(order), np.argsort(order)
    uses, offloaded = profile.uses, set(plan.offload)
    elements = np.array([use.elements for use in uses], float)
    computed, stored, summed, state = np.array([use.weight[1:5] for use in uses], float).reshape(-1, 4).T
    is_away = np.array([use.owner in offloaded for use in uses], bool)
    shards = replicas if plan.shard_optimizer else 1
    summed = np.where(is_away & (summed > 0), 4, summed)
    is_trained, state_leaves = summed > 0, is_away | plan.offload_optimizer
    has_copy = stored > computed
    is_apart = has_copy & (state > 0) & (state_leaves | (shards > 1)) & (elements >= SMALLEST_MASTER_APART)
    # What is sharded, and off the chip, together.
    held = state + stored * (is_apart | is_away)
    resident = ~is_away * (computed + stored * (has_copy & ~is_apart) + summed) + ~state_leaves * held / shards
    updating = is_trained * np.maximum(
        (_UPDATE_BYTES + state_leaves * held) / shards + computed * (shards > 1), 9 * (computed < 4)
    )

    moved = state_leaves * (held * (1 + is_trained) + is_apart * stored) + is_away * (2 * stored + 3 * summed)
    exchanged = (1 - 1 / replicas) * (summed + (computed if shards > 1 else summed)) * is_trained
    once = chips.remote_seconds(moved * elements / shards, chip) * (moved > 0) + is_trained * (
        chips.collective_seconds(exchanged * elements, chip, replicas)
        - chips.collective_seconds(0, chip, replicas)
        + _UPDATE_OPS * chips.pass_seconds(10 * elements / shards, chip)
    )
    adding = is_trained * chips.pass_seconds((computed + 2 * summed) * elements, chip)

    blocks = places[[use.block for use in uses]] if uses else np.zeros(0, int)
    before = np.array([-1 if use.before < 0 else places[use.before] for use in uses], int)
    # A weight that two blocks read counts once in a run that has both.
    first, second = np.where(before < 0, -1, np.minimum(before, blocks)), np.maximum(before, blocks)

    def in_runs(values: np.ndarray, each: bool = False) -> np.ndarray:
        twice = np.zeros((count + 1, count + 1))
        np.add.at(twice, (first[first >= 0], second[first >= 0] + 1), 0 if each else values[first >= 0])
        return over_runs(np.bincount(blocks, values, count)) - twice[::-1].cumsum(0)[::-1].cumsum(1)

    def most(values: np.ndarray) -> np.ndarray:
        largest = np.zeros(count)
        np.maximum.at(largest, blocks, values)
        return most_in_runs(largest)

    away = is_away * elements
    return Weights(
        in_runs(resident * elements),
        most(updating * elements),
        in_runs(adding, each=True),
        in_runs(once),
        in_runs(away * computed),
        in_runs(away * summed),
        most(away * (computed + summed)),
    )
