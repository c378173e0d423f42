"""Where to cut a model into the segments of phased execution, by dynamic programming over its blocks."""

from __future__ import annotations

import dataclasses

import numpy as np

from pag_ipu.planner.plan import Plan
from pag_ipu.planner.profile import Profile
from pag_ipu.planner.stages import Modelled
from pag_ipu.planner.weights import Weights, most_in_runs, over_runs
from pag_ipu.runtime.report import chips


def cut_into_phases(plan: Plan, profile: Profile, weights: Weights, size: int, budgets: np.ndarray) -> Modelled | None:
    """A longer segment sends fewer activations off the chip. A shorter one need not gather its weights so often."""
    costs, chip, budget = profile.costs(size), chips.chip_named(plan.chip), budgets.min()
    shards, count = plan.replicas if plan.shard_optimizer else 1, len(costs.forward)
    crossing, lasting = np.append(costs.crossing, 0), np.append(costs.lasting, 0)
    resident = weights.resident[0, -1] + costs.fixed.sum()
    busy = resident + over_runs(costs.saved) + most_in_runs(costs.temporary + costs.crossing)
    busy += crossing[:, None] + crossing[None]
    whole = weights.loaded + weights.summed
    # What is not held comes and goes a weight at a time. So does a gradient on its way to being a chunk.
    room = budget - busy - weights.largest * (busy + whole > budget)
    holds = np.minimum(room, whole)
    peak = busy + np.maximum(holds, 0) + weights.largest * (holds < whole)
    spare = np.maximum(holds - whole / shards, 0) / max(1 - 1 / shards, 1e-9)
    gathered, scattered = np.maximum(weights.loaded - spare, 0), np.clip(whole - spare, 0, weights.summed)
    exchanged = (3 * gathered + scattered) * (1 - 1 / shards)
    # An input is stored once and loaded by both passes, and its gradient is stored and loaded.
    moved = (5 * crossing - lasting)[:, None] + 3 * np.maximum(whole / shards - holds, 0)
    each = over_runs(2 * costs.forward + costs.backward) + weights.adding + chips.remote_seconds(moved, chip)
    each += chips.collective_seconds(exchanged, chip, plan.replicas) * (exchanged > 0)
    seconds = np.where((peak <= budget) & np.triu(np.ones_like(each, bool), 1), plan.accumulate * each, np.inf)

    best, firsts = np.zeros(count + 1), np.zeros(count + 1, int)
    for stop in range(1, count + 1):
        # Of cuts that cost the same the earliest is taken, so that like layers are cut alike.
        times = best[:stop] + seconds[:stop, stop]
        firsts[stop] = np.flatnonzero(times <= times.min() * (1 + 1e-9))[0]
        best[stop] = times.min()
    updating = resident + weights.updating[0, -1]
    if best[-1] == np.inf or updating > budget:
        return None
    bounds = [count]
    while bounds[0]:
        bounds.insert(0, firsts[bounds[0]])
    runs = list(zip(bounds, bounds[1:]))
    segments = [
        profile.segment(*run, ipu=profile.ipus[run[0]], is_recomputed=run[1] < count, holds=int(max(room[run], 0)))
        for run in runs
    ]
    peaks = np.full(len(budgets), max(updating, *[peak[run] for run in runs]))
    return Modelled(best[-1] + weights.once[0, -1], dataclasses.replace(plan, segments=tuple(segments)), peaks)
