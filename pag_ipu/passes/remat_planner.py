"""`memory_budget=`: choosing, from one micro-batch, what the backward pass rematerialises.

There are two means, the cheaper first. A value that elementwise ops make from others that are saved anyway is dropped.
Or the forward pass is cut into segments, and only what crosses a cut is kept. Both are applied from the start of the
pass, whose values wait longest, and only as far as is needed. The liveness of the nodes' results guides the search,
and the cost model judges what it finds.
"""

from __future__ import annotations

import bisect
import functools
import itertools
import math
from typing import Callable, Iterable, Iterator, NamedTuple, Tuple, TypeVar

import numpy as np

from pag_ipu.control.scan.primitive import is_loop
from pag_ipu.core.analyses import lifetimes, live_bytes, nbytes
from pag_ipu.core.origin import BACKWARD, FORWARD
from pag_ipu.core.program import Program, programs_of
from pag_ipu.core.record import Node, Value
from pag_ipu.passes.remat import is_repeatable, remade
from pag_ipu.passes.settings import PassSettings

Built = TypeVar("Built")
# The shares of the saved bytes that the segments of the forward pass have, in order.
Segments = Tuple[int, ...]

_MOST_CORRECTIONS = 4


class _Outcome(NamedTuple):
    peak: int
    cost: tuple[int, int]
    dropped: frozenset[Value]


def _flops(node: Node) -> int:
    inner = sum(_flops(each) for program in programs_of(node) for each in program.nodes)
    return node.primitive.flops(node) + (node.params["length"] if is_loop(node) else 1) * inner


class _OneIpu:
    """The search on one IPU, which holds `stashed` more copies of whatever waits for the backward pass."""

    def __init__(self, ipu: int, program: Program, stashed: int) -> None:
        self._ipu, self._stashed = ipu, stashed
        self._nodes = [node for node in program.nodes if any(x.ipu == ipu for x in node.inputs + node.outputs)]
        self._forward = [node for node in self._nodes if node.origin.phase == FORWARD and node.inputs]
        lives = lifetimes(self._forward, ())
        self._made = {x: first for x, (first, _) in lives.items() if x.ipu == ipu}
        self._last_read = {x: last for x, (_, last) in lives.items()}
        self._saved = {x for node in self._nodes if node.origin.phase == BACKWARD for x in node.inputs}
        self._flops = {id(node.params): _flops(node) for node in self._forward}
        kept, repeatable = set(program.outputs), list(map(is_repeatable, self._forward))
        self._droppable = [x for x, at in self._made.items() if x not in kept and repeatable[at]]
        self._cheap = self._cheaply_remade()
        self._outcomes: dict[tuple[Segments, int], _Outcome] = {}
        # Before each node: the bytes that a cut there would keep, and those saved so far.
        length = len(self._forward) + 1
        self._crossing = live_bytes([(nbytes(x), at + 1, self._last_read[x]) for x, at in self._made.items()], length)
        saved = [(nbytes(x), at + 1, length) for x, at in self._made.items() if x in self._saved]
        self._saved_before = live_bytes(saved, length)

    def _cheaply_remade(self) -> list[Value]:
        """What can be made, with no costly op, from values that are saved and stay so."""
        cheap, at_hand = [], set(self._saved)
        given_up: set[Value] = set()
        for x in self._droppable:
            node = self._forward[self._made[x]]
            is_costly = node.primitive.costly or self._flops[id(node.params)]
            if not is_costly and all(y not in self._made or (y in at_hand and y not in given_up) for y in node.inputs):
                cheap.append(x)
                (given_up if x in self._saved else at_hand).add(x)
        return cheap

    def _cuts(self, segments: Segments) -> list[int]:
        """Places that divide the saved bytes about so, and at which little crosses."""
        unit, cuts = self._saved_before[-1] / max(sum(segments), 1), []
        for end, after in zip(itertools.accumulate(segments), segments[1:]):
            low, high = np.searchsorted(self._saved_before, [(end - 0.4 * after) * unit, (end + 0.4 * after) * unit])
            crossing = self._crossing[low : high + 1]
            least = low + np.flatnonzero(crossing == crossing.min())
            cuts.append(int(least[np.abs(self._saved_before[least] - end * unit).argmin()]))
        return sorted(cuts)

    def outcome(self, segments: Segments, stop: int) -> _Outcome:
        """With segments up to node `stop`, and cheap drops after it. With no segments, cheap drops up to it."""
        if (segments, stop) not in self._outcomes:
            cuts = [*[cut for cut in self._cuts(segments) if cut < stop], stop]
            dropped = {x for x in self._cheap if (self._made[x] < stop) != bool(segments)}
            for x in self._droppable if segments else ():
                if self._made[x] < stop and self._last_read[x] < cuts[bisect.bisect(cuts, self._made[x])]:
                    dropped.add(x)
            self._outcomes[segments, stop] = self._measured(frozenset(dropped))
        return self._outcomes[segments, stop]

    def _measured(self, dropped: frozenset[Value]) -> _Outcome:
        nodes = remade(self._nodes, dropped)
        added = set(nodes).difference(self._nodes)
        again = [node for node in added if id(node.params) in self._flops]
        lives = [(nbytes(x), first, last) for x, (first, last) in lifetimes(nodes, ()).items() if x.ipu == self._ipu]
        turn = max([turn for turn, node in enumerate(nodes) if node.origin.phase == FORWARD], default=0)
        waiting = sum(count for count, first, last in lives if first <= turn < last)
        peak = int(live_bytes(lives, len(nodes) + 1).max()) + self._stashed * waiting
        return _Outcome(peak, (sum(self._flops[id(node.params)] for node in again), len(again)), dropped)

    def _families(self) -> Iterator[Segments]:
        """The least memory is had with about the square root of the number of layers.

        A later segment is made again while more cuts are still kept, so it may be better shorter.
        """
        most = 2 * math.sqrt(len(self._saved)) + 1
        for count in itertools.takewhile(
            lambda count: count <= most, (0, 1, 2, 3, 4, 6, *(2**n for n in range(3, 20)))
        ):
            yield (1,) * count
            yield from [tuple(range(count + 2, 2, -1))] * (count > 2)

    def leanest(self) -> _Outcome:
        outcomes = [self.outcome(segments, len(self._forward)) for segments in self._families()]
        return min([self.outcome((), 0), *outcomes], key=lambda outcome: (outcome.peak, outcome.cost))

    def within(self, limit: int) -> _Outcome:
        """What recomputes least and peaks within `limit`, or else the leanest."""
        found = [self.outcome((), 0)] if self.outcome((), 0).peak <= limit else []
        for segments in self._families():
            low, high = 0, len(self._forward)
            if self.outcome(segments, high).peak > limit:
                continue
            # More segments keep more, so they serve only where fewer cannot.
            if len(found) == 2 or (found and not found[0].cost[0]):
                break
            while high - low > max(len(self._forward) // 200, 1):
                middle = (low + high) // 2
                low, high = (low, middle) if self.outcome(segments, middle).peak <= limit else (middle, high)
            found.append(self.outcome(segments, high))
        return min(found, key=lambda outcome: outcome.cost) if found else self.leanest()


def _results(program: Program) -> list[Value]:
    return [value for node in program.nodes for value in node.outputs]


def _values_at(places: Iterable[int], program: Program) -> set[Value]:
    """By their places, since a function with raw PopXL calls is traced anew for each plan."""
    values = _results(program)
    repeatable = {
        x for node in program.nodes if node.origin.phase == FORWARD and is_repeatable(node) for x in node.outputs
    }
    return repeatable.intersection(values[place] for place in places if place < len(values))


def within_budget(
    budget: int, settings: PassSettings, build: Callable[[PassSettings], tuple[Built, dict[int, int]]], pipelined: bool
) -> Built:
    """The program that recomputes least within the budget. `build` gives one, and its peak on each IPU."""
    reached = []
    for lean_loops in (False, True):
        seen: list[Program] = []
        settings = settings._replace(lean_loops=lean_loops, recompute=lambda x: seen.append(x) or ())  # type: ignore[func-returns-value]  # noqa: B023
        built, peaks = build(settings)
        reached.append(peaks)
        if max(peaks.values()) <= budget:
            return built
        program, places = seen[0], {value: place for place, value in enumerate(_results(seen[0]))}
        searches = {ipu: _OneIpu(ipu, program, 2 * (max(peaks) - ipu) * pipelined) for ipu in peaks}
        outcomes = {ipu: search.outcome((), 0) for ipu, search in searches.items()}
        limits = {ipu: outcome.peak for ipu, outcome in outcomes.items()}
        for attempt in range(_MOST_CORRECTIONS + 1):
            previous = outcomes
            # What the rough count leaves out is learnt from the last build.
            for ipu in [ipu for ipu in searches if peaks[ipu] > budget]:
                limits[ipu] = outcomes[ipu].peak - (peaks[ipu] - budget) * 2 ** max(attempt - 1, 0)
            outcomes = {ipu: search.within(limits[ipu]) for ipu, search in searches.items()}
            is_last = attempt == _MOST_CORRECTIONS or outcomes == previous
            if is_last:
                outcomes = {ipu: search.leanest() for ipu, search in searches.items()}
            if outcomes != previous:
                dropped = [places[value] for outcome in outcomes.values() for value in outcome.dropped]
                built, peaks = build(settings._replace(recompute=functools.partial(_values_at, dropped)))
            if max(peaks.values()) <= budget:
                return built
            if is_last:
                break
        reached.append(peaks)
        if not any(map(is_loop, program.nodes)):
            break
    ipu, least = min((max(peaks.items(), key=lambda peak: peak[1]) for peaks in reached), key=lambda peak: peak[1])
    raise ValueError(
        f"memory_budget is {budget} bytes, but the least that recomputation can reach is {least} "
        f"({least / 1e6:,.1f} MB, on IPU {ipu}); use smaller micro-batches, offload=, float16 or more stages"
    )
