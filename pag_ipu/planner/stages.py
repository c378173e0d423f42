"""Where to cut a model into stages, and how much each recomputes, by dynamic programming over its blocks."""

from __future__ import annotations

import dataclasses
import itertools
from typing import NamedTuple, Sequence

import numpy as np

from pag_ipu.planner.plan import Plan, Segment
from pag_ipu.planner.profile import Costs, Profile
from pag_ipu.planner.weights import Weights, most_in_runs, over_runs
from pag_ipu.runtime.report import chips


class Modelled(NamedTuple):
    """A plan, with the time and the peaks that are expected of it."""

    seconds: float
    plan: Plan
    peaks: np.ndarray


class Order(NamedTuple):
    """The blocks in the order in which stages take them, and for each stage the places at which it may end.

    The first `tail` of them are the model's last, which read a weight of its first and so go back to IPU 0.
    """

    blocks: np.ndarray
    ends: Sequence[range]
    tail: int = 0


def orders(profile: Profile, stages: int) -> list[Order]:
    count = len(profile.ipus)
    if any(profile.ipus):
        ends = np.cumsum(np.bincount(profile.ipus))
        return [Order(np.argsort(profile.ipus, kind="stable"), [range(end, end + 1) for end in ends])]
    free = [*[range(1, count)] * (stages - 1), range(count, count + 1)]
    tied = [use for use in profile.uses if 0 <= use.before < count / 4 and use.block >= 3 * count / 4]
    if stages == 1 or not tied:
        return [Order(np.arange(count), free)]
    tail = count - min(use.block for use in tied)
    least = tail + max(use.before for use in tied) + 1
    return [
        Order(np.arange(count), free),
        Order(np.roll(np.arange(count), tail), [range(least, count), *free[1:]], tail),
    ]


def cut_into_stages(
    plan: Plan, profile: Profile, order: Order, weights: Weights, size: int, budgets: np.ndarray
) -> Modelled | None:
    """The quickest way to keep each stage within its budget. Segments are tried at a few lengths."""
    costs = Costs(*[x[order.blocks] for x in profile.costs(size)])
    is_tail = np.arange(len(order.blocks)) < order.tail
    # Nothing waits between the tail's two passes.
    costs = costs._replace(
        saved=costs.saved * ~is_tail, temporary=costs.temporary + is_tail * costs.saved[is_tail].sum()
    )
    narrow = np.flatnonzero(profile.is_narrow[order.blocks])
    found: list[Modelled] = []
    for length in [length for length in (1, 2, 4, 8) if length == 1 or length * len(order.ends) < len(narrow)]:
        starts = np.isin(np.arange(len(order.blocks)), narrow[::length])
        found += filter(None, [_Stages(plan, profile, order, weights, costs, starts).cut(budgets)])
        if found and not any(segment.is_recomputed for segment in found[-1].plan.segments):
            break
    return min(found, key=lambda each: each.seconds, default=None)


class _Stages:
    """A stage recomputes its first blocks, as many as it must, in segments that begin at `starts`."""

    def __init__(self, plan: Plan, profile: Profile, order: Order, weights: Weights, costs: Costs, starts: np.ndarray):
        self._plan, self._profile, self._order, self._starts = plan, profile, order, starts
        count, chip = len(starts), chips.chip_named(plan.chip)
        self._first, self._stop = np.indices((count + 1, count + 1))
        crossing, fresh = np.append(costs.crossing, 0), np.append(costs.crossing - costs.lasting, 0)
        self._lasting = most_in_runs(costs.lasting)
        self._freed = np.append(0, np.cumsum(costs.saved - starts * fresh[:-1]))
        self._entering = np.append(~starts, False)[:, None] * fresh[:, None]
        self._again = np.append(0, np.cumsum(costs.forward))
        self._saved = over_runs(costs.saved)
        segments = np.cumsum(starts)
        self._remade = most_in_runs(np.bincount(segments, costs.saved)[segments])
        edges = crossing[:, None] + crossing[None]
        resident = weights.resident + over_runs(costs.fixed)
        self._working = resident + most_in_runs(costs.temporary + costs.crossing) + edges + weights.largest
        self._updating = resident + weights.updating
        copies = chips.copy_seconds(edges, chip) * (len(order.ends) > 1)
        loads = (2 * weights.loaded + 2 * weights.summed) / chip.remote_rate
        self._seconds = (
            over_runs(costs.forward + costs.backward) + weights.adding * (plan.accumulate > 1) + copies + loads
        )
        self._once = weights.once

    def _stage(self, stage: int, budget: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each run of blocks: the seconds of a micro-batch, the peak, and the block where recomputing stops."""
        plan, stages = self._plan, len(self._order.ends)
        waiting = max(min(2 * (stages - 1 - stage + bool(self._order.tail)), plan.accumulate) * plan.pipeline, 1)
        peak = self._working + waiting * self._saved + self._lasting * 2 * stages * plan.pipeline
        lacking = (peak + self._remade - budget) / waiting + self._entering
        until = np.searchsorted(np.maximum.accumulate(self._freed), self._freed[:, None] + lacking)
        until = np.where(peak <= budget, self._first, np.clip(until, self._first, self._stop))
        freed = waiting * (self._freed[until] - self._freed[:, None] - self._entering) - self._remade
        peak = np.maximum(peak - freed * (until > self._first), self._updating)
        seconds = self._seconds + self._again[until] - self._again[:, None]
        may_be_empty = any(self._profile.ipus)
        return np.where((peak <= budget) & (self._stop + may_be_empty > self._first), seconds, np.inf), peak, until

    def cut(self, budgets: np.ndarray) -> Modelled | None:
        plan, stages = self._plan, len(self._order.ends)
        cycles = plan.accumulate + 1.5 * (stages - 1) * plan.pipeline
        best, total = (np.where(np.arange(len(self._again)) == 0, 0, np.inf) for _ in range(2))
        trail = []
        for stage, ends in enumerate(self._order.ends):
            seconds, peak, until = self._stage(stage, budgets[stage])
            own = cycles * seconds + self._once
            sums = total[:, None] + own
            times = np.maximum(best[:, None], own) if plan.pipeline else sums
            # Among equals, the least work in all.
            firsts = (times + 1e-4 * sums).argmin(axis=0)
            may_end = np.isin(np.arange(len(firsts)), ends)
            best, total = (np.where(may_end, x[firsts, np.arange(len(firsts))], np.inf) for x in (times, sums))
            trail.append((firsts, peak, until))
            if best.min() == np.inf:
                return None
        stop, peaks = len(best) - 1, np.zeros(stages)
        choices: dict[int, tuple[int, bool]] = {}
        for stage, (firsts, peak, until) in reversed(list(enumerate(trail))):
            first = firsts[stop]
            peaks[stage] = peak[first, stop]
            choices.update({k: (stage, self._order.tail <= k < until[first, stop]) for k in range(first, stop)})
            stop = first
        return Modelled(best[-1], dataclasses.replace(plan, segments=self._segments(choices)), peaks)

    def _segments(self, choices: dict[int, tuple[int, bool]]) -> tuple[Segment, ...]:
        places, numbers = np.argsort(self._order.blocks), np.cumsum(self._starts)
        keys = [(*choices[place], choices[place][1] * numbers[place]) for place in places]
        segments = []
        for (ipu, is_recomputed, _), run in itertools.groupby(range(len(keys)), keys.__getitem__):
            blocks = list(run)
            segments.append(
                self._profile.segment(blocks[0], blocks[-1] + 1, ipu=ipu, is_recomputed=bool(is_recomputed))
            )
        return tuple(segments)
