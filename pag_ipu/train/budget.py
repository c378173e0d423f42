"""`memory_budget=`: choosing, from the record of one micro-batch, what the backward pass computes again.

There are two means, the cheaper first. A value that elementwise ops make from others that are saved anyway is dropped.
Or the forward pass is cut into segments, and only what crosses a cut is kept. Both are applied from the start of the
pass, whose values wait longest, and only as far as is needed. A rough count of live bytes guides the search, and the
report's own count, of the whole program, judges its result.
"""

from __future__ import annotations

import bisect
import contextlib
import itertools
import math
import numbers
from typing import Any, Callable, FrozenSet, Iterator, NamedTuple, Sequence, Tuple, TypeVar

import numpy as np

from pag_ipu.core.primitive import nbytes
from pag_ipu.core.program import Program as Traced
from pag_ipu.core.program import ancestors, programs_of
from pag_ipu.core.record import Node, Value, current_record
from pag_ipu.core.scope import current_scope
from pag_ipu.core.tensor import Tensor
from pag_ipu.train.recall import Recall, is_repeatable, needed_for, offloaded_values

Program = TypeVar("Program")
# A forward node's number within the micro-batch, and which of its outputs.
Places = FrozenSet[Tuple[int, int]]

_MOST_CORRECTIONS = 4


class Plan(NamedTuple):
    """With `lean_loops`, a loop saves only its carries, and its backward pass computes each step again."""

    dropped: Places = frozenset()
    lean_loops: bool = False

    def values(self, forward: Sequence[Node]) -> list[Value]:
        # The function is traced anew for each plan, and need not do the same again.
        known = [(forward[number], output) for number, output in self.dropped if number < len(forward)]
        return [x for node, output in known if is_repeatable(node) for x in node.outputs[output : output + 1]]


class Passes(NamedTuple):
    """One micro-batch. `again` has what its backward pass has loaded again, by the forward pass's values."""

    forward: Sequence[Node]
    backward: Sequence[Node]
    results: Sequence[Value]
    again: dict[Value, Value]
    # Noted at the time, since the update then overwrites what they read.
    repeatable: set[Node]


class Recomputation:
    """Carries out a plan in one program, and notes the `passes` from which a better one can be made."""

    def __init__(self, plan: Plan | None = None) -> None:
        self.plan, self._is_watched = plan or Plan(), plan is not None

    def begin(self) -> None:
        self._start = len(current_record().nodes)
        current_scope().lean_loops = self.plan.lean_loops

    def backward(self) -> contextlib.AbstractContextManager[None]:
        self._forward = current_record().nodes[self._start :]
        self._recall = Recall([*self.plan.values(self._forward), *offloaded_values(self._forward)])
        return self._recall.in_force(current_record())

    def end(self, results: Sequence[Tensor]) -> None:
        if self._is_watched:
            backward = current_record().nodes[self._start + len(self._forward) :]
            values, repeatable = [x._value for x in results], set(filter(is_repeatable, self._forward))
            self.passes = Passes(self._forward, backward, values, self._recall.again, repeatable)


class _Outcome(NamedTuple):
    peak: int
    cost: tuple[int, int]
    dropped: frozenset[Value]


def _flops(node: Node) -> int:
    inner = sum(_flops(each) for program in programs_of(node) for each in program.nodes)
    return node.primitive.flops(node) + node.primitive.repeats(node) * inner


def _varying(nodes: Sequence[Node]) -> list[Node]:
    """In the loop over micro-batches, the others are done once, before it."""
    record = nodes[0].outputs[0].record
    if record.parent is None:
        return list(nodes)
    fixed, varying = set(record.captured.values()), []
    for node in nodes:
        if fixed.issuperset(node.inputs) and not node.primitive.pinned:
            fixed.update(node.outputs)
        else:
            varying.append(node)
    return varying


class _OneIpu:
    """The search on one IPU, which holds `stashed` more copies of whatever waits for the backward pass."""

    def __init__(self, ipu: int, forward: Sequence[Node], backward: Sequence[Node], passes: Passes, stashed: int):
        self._stashed, self._results = stashed, passes.results
        self._loaded = set(passes.again)
        originals = {new: old for old, new in passes.again.items()}
        self._sizes = {x: nbytes(x) for node in (*forward, *backward) for x in node.outputs if (x.ipu or 0) == ipu}
        self._forward = [node for node in forward if any(x in self._sizes for x in node.inputs + node.outputs)]
        self._backward = [
            ([x for x in (originals.get(x, x) for x in node.inputs) if x in self._sizes], node)
            for node in backward
            if not any(x in originals for x in node.outputs)
            and any(x in self._sizes for x in node.inputs + node.outputs)
        ]
        # Each result that is only an input under another name, with that input.
        self._same = {x: y for node in self._forward for x in node.outputs for y in node.inputs if x.raw is y.raw}
        self._saved = {self._root(x) for reads, _ in self._backward for x in reads}
        self._flops = {node: _flops(node) for node in self._forward}
        self._made = {x: at for at, node in enumerate(self._forward) for x in node.outputs if x in self._sizes}
        self._last_read = {**self._made, **{x: at for at, node in enumerate(self._forward) for x in node.inputs}}
        kept = set(passes.results)
        self._droppable = [
            x for x, at in self._made.items() if x not in kept and self._forward[at] in passes.repeatable
        ]
        self._cheap = self._cheaply_remade()
        self._outcomes: dict[tuple[int, int], _Outcome] = {}
        changes, weights = np.zeros((2, len(self._forward) + 1))
        for x, at in self._made.items():
            changes[at + 1] += self._sizes[x]
            changes[self._last_read[x] + 1] -= self._sizes[x]
            weights[at + 1] += self._sizes[x] * (x in self._saved)
        # Before each node: the bytes that a cut there would keep, and those saved so far.
        self._crossing, self._saved_before = changes.cumsum(), weights.cumsum()

    def _root(self, value: Value) -> Value:
        while value in self._same:
            value = self._same[value]
        return value

    def _cheaply_remade(self) -> list[Value]:
        """What can be made, with no costly op, from values that are saved and stay so."""
        cheap: list[Value] = []
        given_up: set[Value] = set()
        at_hand = self._saved | self._loaded
        for x in self._droppable:
            node, inputs = self._forward[self._made[x]], list(map(self._root, self._forward[self._made[x]].inputs))
            if x in self._same or (
                not (node.primitive.costly or self._flops[node])
                and all(y not in self._made or (y in at_hand and y not in given_up) for y in inputs)
            ):
                cheap.append(x)
                (given_up if x in self._saved else at_hand).add(x)
        return cheap

    def _cuts(self, segments: int) -> list[int]:
        """Places that divide the saved bytes about evenly, and at which little crosses."""
        share, cuts = self._saved_before[-1] / max(segments, 1), []
        for middle in range(1, segments):
            low, high = np.searchsorted(self._saved_before, [(middle - 0.4) * share, (middle + 0.4) * share])
            cuts.append(int(low + self._crossing[low : high + 1].argmin()))
        return cuts

    def outcome(self, segments: int, stop: int) -> _Outcome:
        """With segments up to node `stop`, and cheap drops after it. With no segments, cheap drops up to it."""
        if (segments, stop) not in self._outcomes:
            cuts = [*[cut for cut in self._cuts(segments) if cut < stop], stop]
            dropped = {x for x in self._cheap if (self._made[x] < stop) != bool(segments)}
            for x in self._droppable if segments else ():
                if self._made[x] < stop and self._last_read[x] < cuts[bisect.bisect(cuts, self._made[x])]:
                    dropped.add(x)
            self._outcomes[segments, stop] = self._simulate(frozenset(dropped))
        return self._outcomes[segments, stop]

    def _simulate(self, chosen: frozenset[Value]) -> _Outcome:
        dropped, sizes, turn = chosen | self._loaded, self._sizes, len(self._forward)
        # Each life is bytes, a first turn and a last.
        lives = {x: [sizes[x], at, self._last_read[x]] for x, at in self._made.items()}
        for x in reversed(self._same):
            if x in lives and self._same[x] in lives:
                lives[self._same[x]][2] = max(lives[self._same[x]][2], lives[x][2])
        every = [life for x, life in lives.items() if x not in self._same]
        current = {x: lives.get(self._root(x), [0, 0, 0]) for x in lives}
        remade: set[Value] = set()
        flops = count = 0
        for reads, reader in self._backward:
            steps = []
            for x in reads:
                for node in needed_for(x, dropped, remade) if x in dropped else ():
                    remade.update(node.outputs)
                    steps.append((node.inputs, node))
                    flops, count = flops + self._flops.get(node, 0), count + 1
            for inputs, node in [*steps, (reads, reader)]:
                for x in inputs:
                    if x in current:
                        current[x][2] = turn
                for x in node.outputs:
                    if x in self._same:
                        current[x] = current.get(self._same[x], [0, 0, 0])
                    elif x in sizes:
                        every.append([sizes[x], turn, turn])
                        if node is reader or x in dropped:
                            current[x] = every[-1]
                turn += 1
        for x in self._results:
            if x in current:
                current[x][2] = turn
        size, first, last = np.array(every, np.int64).reshape(-1, 3).T
        changes = np.bincount(first, size, turn + 2) - np.bincount(last + 1, size, turn + 2)
        waiting = size[(first < len(self._forward)) & (last >= len(self._forward))].sum()
        return _Outcome(int(changes.cumsum().max() + self._stashed * waiting), (flops, count), chosen)

    def _families(self) -> Iterator[int]:
        """Numbers of segments. The least memory is had with about the square root of the number of layers."""
        most = 2 * math.sqrt(len(self._saved)) + 1
        yield from itertools.takewhile(lambda count: count <= most, (0, 1, 2, 3, 4, 6, *(2**n for n in range(3, 20))))

    def leanest(self) -> _Outcome:
        outcomes = [self.outcome(segments, len(self._forward)) for segments in self._families()]
        return min([self.outcome(0, 0), *outcomes], key=lambda outcome: (outcome.peak, outcome.cost))

    def within(self, limit: int) -> _Outcome:
        """What recomputes least and peaks within `limit`, or else the leanest."""
        found = [self.outcome(0, 0)] if self.outcome(0, 0).peak <= limit else []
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


def _searches(passes: Passes, ipus: Sequence[int], pipelined: bool) -> dict[int, _OneIpu]:
    running = _varying(ancestors([*passes.forward, *passes.backward], passes.results))
    first = passes.forward[-1].position
    forward, backward = ([node for node in running if (node.position > first) == later] for later in (False, True))
    return {ipu: _OneIpu(ipu, forward, backward, passes, 2 * (max(ipus) - ipu) * pipelined) for ipu in ipus}


def _plan(outcomes: dict[int, _Outcome], passes: Passes, lean_loops: bool) -> Plan:
    dropped = frozenset().union(*[outcome.dropped for outcome in outcomes.values()])
    places = [(at, n) for at, node in enumerate(passes.forward) for n, x in enumerate(node.outputs) if x in dropped]
    return Plan(frozenset(places), lean_loops)


def checked_budget(budget: Any) -> int | None:
    if budget is None:
        return None
    if isinstance(budget, bool) or not isinstance(budget, numbers.Real):
        raise TypeError(f"memory_budget must be a number of bytes, such as 600e6, not {budget!r}")
    if not 0 < float(budget) < math.inf:
        raise ValueError(f"memory_budget must be finite and above 0, but is {budget!r}")
    return int(float(budget))


def fitted(budget: int, build: Callable[[Plan], tuple[Program, Passes, dict[int, int]]], pipelined: bool) -> Program:
    """The program that recomputes least within the budget. `build` gives a plan's, and its peak on each IPU."""
    reached = []
    for lean_loops in (False, True):
        program, passes, peaks = build(Plan(lean_loops=lean_loops))
        reached.append(peaks)
        if max(peaks.values()) <= budget:
            return program
        searches = _searches(passes, list(peaks), pipelined)
        outcomes = {ipu: search.outcome(0, 0) for ipu, search in searches.items()}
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
                program, _, peaks = build(_plan(outcomes, passes, lean_loops))
            if max(peaks.values()) <= budget:
                return program
            if is_last:
                break
        reached.append(peaks)
        if not any(node.primitive.repeats(node) > 1 for node in Traced([], passes.forward, passes.results).all_nodes()):
            break
    ipu, least = min((max(peaks.items(), key=lambda peak: peak[1]) for peaks in reached), key=lambda peak: peak[1])
    raise ValueError(
        f"memory_budget is {budget} bytes, but the least that recomputation can reach is {least} "
        f"({least / 1e6:,.1f} MB, on IPU {ipu}); use smaller micro-batches, offload=, float16 or more stages"
    )
