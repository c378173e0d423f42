"""What to change. Each gain is found by altering the lives of buffers, or the schedule, as that change would."""

from __future__ import annotations

import math
from collections import defaultdict
from typing import Callable, Iterable, Iterator, NamedTuple, Sequence, Tuple

from pag_ipu.backend import popxl
from pag_ipu.core.origin import Site
from pag_ipu.core.primitive import size
from pag_ipu.runtime import costs
from pag_ipu.runtime.layouts import dealt
from pag_ipu.runtime.liveness import COPIES, GRADIENTS, OPTIMISER, SAVED, TEMPORARIES, WEIGHTS, Buffer, Step
from pag_ipu.runtime.report import chips
from pag_ipu.runtime.report.estimate import SHOWN, Estimate, in_mb, in_ms, rounded, short

# Bytes, and the first and last step at which they are live.
Life = Tuple[float, int, int]
_LEAST_GAIN, _LINES_TRIED, _LINES_SHOWN = 0.03, 8, 3
# The share of an IPU that hand-tuned programs have filled with tensors.
_WELL_FILLED = 0.7


class Advice(NamedTuple):
    """`bytes` is what it should take off the peak of `ipu`, and `seconds` off a step. One may be negative."""

    change: str
    ipu: int
    bytes: int = 0
    seconds: float = 0

    @property
    def gain(self) -> str:
        memory = [f"{in_mb(abs(self.bytes))} {'less' if self.bytes > 0 else 'more'} on IPU {self.ipu}"] * bool(
            self.bytes
        )
        time = [f"{in_ms(abs(self.seconds))} {'less' if self.seconds > 0 else 'more'}"] * bool(self.seconds)
        return ", ".join(memory + time)

    def __str__(self) -> str:
        return f"{self.change}: {self.gain}"


class Terms(NamedTuple):
    """How the user asks for each change. One that is empty cannot be asked for, and is not advised."""

    accumulate: str = "pass accumulate={count}, on the same batch"
    budget: str = "pass memory_budget={mb}e6"
    divide: str = "divide the model evenly over {ipus} IPUs, with pag.stage or sharded="
    float16: str = "pass dtype=np.float16"
    loop_checkpoint: str = "pass checkpoint_every={every} at {line}"
    offload_optimizer: str = "pass offload_optimizer=True"
    offload_weights: str = 'offload the dense weights, as with offload="*"'
    pipeline: str = "pass pipeline=True"
    shard_optimizer: str = "pass shard_optimizer=True"
    # The axis of a micro-batch's arguments that counts its examples.
    batch_axis: int = 0


def advise(estimate: Estimate, terms: Terms) -> list[Advice]:
    """Memory comes first, unless there is plenty, and more hardware last."""
    adviser, peak, seconds = _Adviser(estimate, terms), estimate.peaks[estimate.fullest], estimate.schedule().seconds
    tight = estimate.verdict()[0] != "likely"

    def shares(advice: Advice) -> tuple[float, float]:
        memory, time = advice.bytes / (peak or 1), advice.seconds / (seconds or 1)
        return (memory, time) if tight else (max(time, 0), memory)

    found = [
        advice
        for advice in [*adviser.on_memory(), *adviser.on_time()]
        if advice.change and max(shares(advice)) > _LEAST_GAIN
    ]
    return [*sorted(found, key=shares, reverse=True), *adviser.more_ipus()]


def _life(buffer: Buffer, scale: float = 1) -> list[Life]:
    return [(buffer.bytes * scale, buffer.first, buffer.last)]


def _within(step: Step, sites: Sequence[Site]) -> bool:
    return step.sites[: len(sites)] == sites


def _is_reading(step: Step) -> bool:
    return step.phase == "forward" and step.is_users


def _task_of(step: Step) -> Step | None:
    """The trainer's loop, or the one run of a pipeline's stage, that a step is in."""
    outer = step.outer
    while outer is not None and outer.is_users:
        outer = outer.outer
    return outer


class _Adviser:
    def __init__(self, estimate: Estimate, terms: Terms) -> None:
        self._terms = terms
        self._estimate, self._outline, self._ipu = estimate, estimate.outline, estimate.fullest
        self._steps = [step for step in self._outline.steps if step.ipu == self._ipu]
        self._buffers = [buffer for buffer in self._outline.buffers if buffer.ipu == self._ipu]
        self._schedule = estimate.schedule()
        self._trains = any(not step.is_users for step in self._outline.main)
        self._accumulates = any(step.phase == "backward" and _task_of(step) for step in self._steps)
        self._last_backward = max([step.index for step in self._steps if step.phase == "backward"], default=0)
        self._of_weights = self._gradients_of_weights()

    def _gradients_of_weights(self) -> set[Buffer]:
        """Those that outlive the backward pass, and what they are made from, back to a product or a reduction."""
        found: set[Buffer] = set()
        for buffer in reversed(self._buffers):
            if buffer.kind == GRADIENTS and buffer.maker is not None:
                lasts = max(buffer.last, (buffer.stash or buffer).last) > self._last_backward
                if lasts or buffer in found:
                    operands = () if costs.flops(buffer.maker.node) else buffer.maker.reads
                    found.update([buffer], [each for each in operands if size(each.value) == size(buffer.value)])
        return found

    def _saving(
        self, change: str, lives: Callable[[Buffer], Iterable[Life]], seconds: float = 0, more: Sequence[Life] = ()
    ) -> Advice:
        changed = [(self._ipu, *life) for each in [more, *map(lives, self._buffers)] for life in each]
        gain = self._estimate.peaks[self._ipu] - self._outline.levels(changed)[self._ipu].max()
        return Advice(change, self._ipu, int(gain), seconds)

    def on_memory(self) -> Iterator[Advice]:
        checkpoints = self._checkpoints()
        yield from checkpoints
        yield from self._loop_checkpoints()
        yield from self._even_memory()
        if self._trains:
            yield from self._smaller_micro_batches()
            yield self._saving(self._terms.shard_optimizer, self._sharded)
            yield from self._float16()
            yield from self._offloading()
            yield from map(self._budget, checkpoints[:1])

    def _checkpoints(self) -> list[Advice]:
        kept: dict[str, int] = defaultdict(int)
        for buffer in self._estimate.at_peak[self._ipu]:
            if buffer.kind == SAVED and buffer.source is not None:
                for line in dict.fromkeys(site.line for site in buffer.source.sites):
                    kept[line] += buffer.bytes
        # Of a call and the one line of its function, which gain the same, the call comes first and is kept.
        by_gain: dict[int, Advice] = {}
        for advice in map(self._checkpoint, sorted(kept, key=lambda line: -kept[line])[:_LINES_TRIED]):
            by_gain.setdefault(advice.bytes, advice)
        return [by_gain[gain] for gain in sorted(by_gain, reverse=True)[:_LINES_SHOWN]]

    def _checkpoint(self, line: str) -> Advice:
        """Each run of the line keeps its inputs, and makes the rest again when the backward pass gets there."""
        runs: dict[tuple[Step | None, tuple[Site, ...]], list[Step]] = defaultdict(list)
        for step in self._steps:
            depth = next((depth for depth, site in enumerate(step.sites, 1) if site.line == line), 0)
            if depth:
                runs[_task_of(step), step.sites[:depth]].append(step)
        changed: dict[Buffer, list[Life]] = {}
        stashed: dict[tuple[Site, ...], list[Life]] = {}
        seconds, remade = 0.0, 0
        for (_, sites), steps in runs.items():
            forward = [step for step in steps if step.phase == "forward"]
            seconds += sum(self._schedule.each.get(step, 0) for step in forward)
            touched = {buffer for step in forward for buffer in step.reads + step.makes}
            inputs = {buffer for buffer in touched if buffer.maker is None or not _within(buffer.maker, sites)}
            own = [x for x in touched - inputs if all(_within(each, sites) for each in filter(_is_reading, x.readers))]
            # A loop may have taken some of the backward ops out, to before its first pass.
            done = max([step.index for step in forward], default=len(self._outline.steps))
            again = min([step.index for step in steps if step.phase == "backward" and step.index > done], default=0)
            for buffer in inputs if again else ():
                changed[buffer] = [(buffer.bytes, buffer.first, max(buffer.last, again))]
            for buffer in own:
                if again and buffer.last >= again:
                    used = max([buffer.first, *[each.end for each in filter(_is_reading, buffer.readers)]])
                    changed[buffer] = [(buffer.bytes, buffer.first, used), (buffer.bytes, again, buffer.last)]
            # In a pipeline, stashes of the inputs take the place of the run's own.
            stashes = [(buffer, buffer.stash) for buffer in own if buffer.stash is not None]
            if stashes:
                changed.update({stash: [] for _, stash in stashes})
                remade = max(remade, sum(buffer.bytes for buffer, _ in stashes))
                (example, stash), new = stashes[0], [x for x in inputs if x.kind == TEMPORARIES and x.stash is None]
                stashed[sites] = [(x.bytes * stash.bytes / example.bytes, stash.first, stash.last) for x in new]
        more = [life for lives in stashed.values() for life in lives] + [(remade, 0, self._last_backward)]
        return self._saving(f"checkpoint {short(line)}", lambda x: changed.get(x, _life(x)), -seconds, more)

    def _loop_checkpoints(self) -> list[Advice]:
        loops: dict[str, list[Step]] = defaultdict(list)
        for loop in self._schedule.loops:
            if loop.is_users and loop.phase == "forward" and any(buffer.kind == SAVED for buffer in loop.makes):
                loops[loop.node.origin.line].append(loop)
        return [self._loop_checkpoint(line, found) for line, found in loops.items()]

    def _loop_checkpoint(self, line: str, loops: Sequence[Step]) -> Advice:
        """Of the stacks that only a loop's own passes read, one stretch is left, and a carry for each stretch."""
        length = loops[0].node.primitive.repeats(loops[0].node)
        every, origins = round(math.sqrt(length)), {loop.sites for loop in loops}

        def lives(buffer: Buffer) -> list[Life]:
            steps = [buffer.maker, *buffer.readers]
            own = all(
                step and any(step.sites[:depth] in origins for depth in range(len(step.sites) + 1)) for step in steps
            )
            stack = own and buffer.maker is not None and buffer.maker.times == loops[0].times
            return _life(buffer, min(1.5 * every / length, 1) if stack else 1)

        seconds = sum(self._schedule.loops[loop].seconds * length * loop.times for loop in loops)
        return self._saving(self._terms.loop_checkpoint.format(every=every, line=short(line)), lives, -seconds)

    def more_ipus(self) -> Iterator[Advice]:
        peak, total = self._estimate.peaks[self._ipu], sum(self._estimate.peaks.values())
        needed = 2 ** math.ceil(math.log2(max(total / (_WELL_FILLED * chips.MEMORY), 1)))
        if needed > len(self._estimate.peaks) and peak > chips.MEMORY:
            yield Advice(self._terms.divide.format(ipus=needed), self._ipu, peak - total // needed)

    def _even_memory(self) -> Iterator[Advice]:
        peaks = self._estimate.peaks
        if peaks[self._ipu] > chips.LIKELY_BELOW:
            change = (
                f"even out the stages' memory, from IPU {self._ipu} towards IPU {min(peaks, key=peaks.__getitem__)}"
            )
            yield Advice(change, self._ipu, peaks[self._ipu] - sum(peaks.values()) // len(peaks))

    def _is_activation(self, buffer: Buffer) -> bool:
        """Or an activation's gradient."""
        if buffer.maker is None or buffer.maker.phase == "update":
            return False
        return buffer.kind in (SAVED, TEMPORARIES) or (buffer.kind == GRADIENTS and buffer not in self._of_weights)

    def _micro_batches(self) -> tuple[int, int]:
        """Their number and size, going by the largest argument. The last holds the optimiser's coefficients."""
        shape = max(self._estimate.argument_shapes[:-1], key=math.prod, default=())
        count, *sizes = (*shape, 1, 1, 1) if self._accumulates else (1, *shape, 1, 1)
        return count, sizes[self._terms.batch_axis]

    def _smaller_micro_batches(self) -> Iterator[Advice]:
        count, examples = self._micro_batches()
        if examples % 2:
            return

        def lives(buffer: Buffer) -> list[Life]:
            if self._is_activation(buffer):
                return _life(buffer, 0.5)
            needs_sum = (
                not self._accumulates and buffer.kind == GRADIENTS and buffer.first <= self._last_backward < buffer.last
            )
            return _life(buffer) + [(buffer.bytes, 0, self._last_backward)] * needs_sum

        yield self._saving(self._terms.accumulate.format(count=2 * count), lives)

    def _sharded(self, buffer: Buffer) -> list[Life]:
        if buffer.kind != OPTIMISER or buffer.maker is not None or buffer.variable is None:
            return _life(buffer)
        replicas = self._estimate.replicas
        return _life(buffer, dealt(self._estimate.declared[buffer.variable], replicas).size / replicas)

    def _budget(self, checkpoint: Advice) -> Advice:
        """Most of what the best checkpoint gains, which the budget's own search should then find."""
        peaks = self._estimate.peaks
        budget = float(f"{peaks[self._ipu] - 0.8 * checkpoint.bytes:.3g}")
        change = self._terms.budget.format(mb=rounded(budget / 1e6).replace(",", ""))
        return checkpoint._replace(change=change, bytes=int(peaks[self._ipu] - budget))

    def _offloading(self) -> Iterator[Advice]:
        """What is off the chip is on it only while it is used. A weight and its gradient move for each micro-batch."""
        held = {
            kind: sum(x.bytes for x in self._buffers if x.kind == kind and not x.maker) for kind in (WEIGHTS, OPTIMISER)
        }

        def without_state(buffer: Buffer) -> list[Life]:
            if buffer.kind != OPTIMISER or buffer.maker is not None or not buffer.readers:
                return _life(buffer)
            return [(buffer.bytes, buffer.readers[0].index, buffer.readers[-1].index)]

        def without_weights(buffer: Buffer) -> list[Life]:
            if buffer.kind not in (WEIGHTS, COPIES) and (buffer.kind != GRADIENTS or self._is_activation(buffer)):
                return without_state(buffer)
            uses = {step.index for step in [buffer.maker, *buffer.readers] if step is not None and not step.body}
            return [(buffer.bytes, index, index) for index in uses]

        state = 2 * held[OPTIMISER] / SHOWN.remote_rate
        yield self._saving(self._terms.offload_optimizer, without_state, -state)
        moves = 4 * self._micro_batches()[0] + 4 if self._accumulates else 6
        if held[WEIGHTS]:
            seconds = state + moves * held[WEIGHTS] / SHOWN.remote_rate
            yield self._saving(self._terms.offload_weights, without_weights, -seconds)

    def _float16(self) -> Iterator[Advice]:
        products = [step.node for step in self._outline.steps if costs.flops(step.node)]
        if not products or any(node.inputs[0].dtype == popxl.float16 for node in products):
            return

        def lives(buffer: Buffer) -> list[Life]:
            if buffer.kind == WEIGHTS:
                return [*_life(buffer), (buffer.bytes / 2, 0, self._last_backward)]
            halved = buffer.value.dtype == popxl.float32 and (buffer.kind == COPIES or self._is_activation(buffer))
            return _life(buffer, 0.5 if halved else 1)

        seconds = self._schedule.seconds - self._estimate.schedule(half=True).seconds
        yield self._saving(self._terms.float16, lives, seconds)

    def on_time(self) -> Iterator[Advice]:
        schedule, busy = self._schedule, self._schedule.busy_by_ipu()
        for loop, once in schedule.loops.items():
            work, count = once.busy_by_ipu().values(), loop.node.primitive.repeats(loop.node)
            if not loop.is_users and loop.outer is None and len(work) > 1:
                cycle = max(work) + once.parts.get(chips.COPIES, 0) / max(len(work) - 1, 1)
                yield Advice(self._terms.pipeline, 0, 0, count * once.seconds - (count + 2 * len(work) - 2) * cycle)
        working = sum(seconds for part, seconds in schedule.parts.items() if part not in (chips.COPIES, chips.STREAMS))
        if sum(busy.values()) > 1.2 * working:
            slowest, idlest = max(busy, key=busy.__getitem__), min(busy, key=busy.__getitem__)
            change = f"even out the stages' work, from IPU {slowest} towards IPU {idlest}"
            yield Advice(change, slowest, 0, busy[slowest] - sum(busy.values()) / len(busy))
