"""When each IPU works, going by the built program alone.

An IPU runs its own ops in order. Only a copy can make one IPU's op depend on another's, and at a copy, as at each pass
of a loop over several IPUs, all of them wait for the slowest. So stages overlap only if no copy stands between them.
Copies that stand together are one exchange, which PopART's own pipeline also counts on.
"""

from __future__ import annotations

from collections import defaultdict
from typing import Callable, Mapping, NamedTuple, Sequence

from pag_ipu.runtime.liveness import Step
from pag_ipu.runtime.report import chips

_MOST_PASSES_DRAWN = 6


class Span(NamedTuple):
    ipu: int
    start: float
    seconds: float
    phase: str


class Gap(NamedTuple):
    """Passes of a loop that the spans leave out."""

    at: float
    passes: int
    seconds: float


class Timeline:
    """Of some steps, run once.

    Attributes:
        parts: the seconds that the whole waits for, by what takes them.
        busy: the seconds of work for each IPU and phase.
        each: the seconds of each step, over all the times that it runs, without its body's.
        loops: the timeline of one pass of each loop.
        spans, gaps, drawn: a timeline with long loops cut short, and its length.
    """

    def __init__(self, steps: Sequence[Step], cost: Callable[[Step], tuple[str, float]]) -> None:
        self._cost = cost
        self.parts: dict[str, float] = defaultdict(float)
        self.busy: dict[tuple[int, str], float] = defaultdict(float)
        self.each: dict[Step, float] = {}
        self.loops: dict[Step, Timeline] = {}
        self.spans: list[Span] = []
        self.gaps: list[Gap] = []
        self.drawn = 0.0
        self._latest: dict[int, int] = {}
        # Since the IPUs last met: what each has spent its time on.
        self._ahead: dict[int, dict[str, float]] = defaultdict(lambda: defaultdict(float))
        # The copies since the latest op: the seconds for which each IPU sends, and receives.
        self._links: dict[tuple[int, bool], float] = defaultdict(float)
        self._run(steps)
        self._meet()

    @property
    def seconds(self) -> float:
        return sum(self.parts.values())

    @property
    def bounds(self) -> tuple[float, float]:
        parts = [(seconds, chips.DOUBT[part]) for part, seconds in self.parts.items()]
        return sum(s / below for s, (below, _) in parts), sum(s * above for s, (_, above) in parts)

    def busy_by_ipu(self) -> dict[int, float]:
        totals: dict[int, float] = defaultdict(float)
        for (ipu, _), seconds in self.busy.items():
            totals[ipu] += seconds
        return dict(totals)

    def _run(self, steps: Sequence[Step]) -> None:
        for step in steps:
            part, seconds = self._cost(step)
            if step.op.emitted.times > 1:
                self._loop(step, step.op.emitted.times)
            elif step.body:
                self._run(step.body)
            self.each[step] = seconds * step.times
            if part == chips.COPIES:
                self._copy(step, seconds)
            elif seconds:
                self._work(step.ipu, step.phase, {part: seconds})

    def _loop(self, step: Step, repeats: int) -> None:
        once = self.loops[step] = Timeline(step.body, self._cost)
        self.each.update(once.each)
        self.loops.update(once.loops)
        ipus = list(once.busy_by_ipu())
        # A loop on one IPU holds up no other. The trainer's own is drawn pass by pass all the same.
        if len(ipus) == 1 and not step.origin.is_trainers and chips.COPIES not in once.parts:
            self._work(ipus[0], step.phase, {part: seconds * repeats for part, seconds in once.parts.items()})
            return
        self._meet()
        for totals, each_pass in ((self.parts, once.parts), (self.busy, once.busy)):
            for key, seconds in each_pass.items():
                totals[key] += seconds * repeats  # type: ignore[index]
        for _ in range(min(repeats, _MOST_PASSES_DRAWN)):
            self.spans += [span._replace(start=self.drawn + span.start) for span in once.spans]
            self.gaps += [gap._replace(at=self.drawn + gap.at) for gap in once.gaps]
            self.drawn += once.drawn
        if repeats > _MOST_PASSES_DRAWN:
            self.gaps.append(Gap(self.drawn, repeats - _MOST_PASSES_DRAWN, once.seconds))

    def _work(self, ipu: int, phase: str, parts: Mapping[str, float]) -> None:
        ahead, seconds = self._ahead[ipu], sum(parts.values())
        latest = self.spans[self._latest[ipu]] if ipu in self._latest else None
        if latest is not None and latest.phase == phase:
            self.spans[self._latest[ipu]] = latest._replace(seconds=latest.seconds + seconds)
        else:
            self._latest[ipu] = len(self.spans)
            self.spans.append(Span(ipu, self.drawn + sum(ahead.values()), seconds, phase))
        self.busy[ipu, phase] += seconds
        for part, each in parts.items():
            ahead[part] += each

    def _meet(self) -> None:
        slowest: Mapping[str, float] = max(self._ahead.values(), key=lambda parts: sum(parts.values()), default={})
        for part, seconds in slowest.items():
            self.parts[part] += seconds
            self.drawn += seconds
        self._ahead.clear()
        self._latest.clear()
        self._links.clear()

    def _copy(self, step: Step, seconds: float) -> None:
        if self._ahead:
            self._meet()
        before = max(self._links.values(), default=0)
        for link in {(buffer.tensor.ipu, buffer in step.makes) for buffer in step.reads + step.makes}:
            self._links[link] += seconds
        added = max(self._links.values()) - before
        self.parts[chips.COPIES] += added
        self.drawn += added
