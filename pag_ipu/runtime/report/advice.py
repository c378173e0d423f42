"""What to change. Each gain is found by altering the lives of buffers, or the schedule, as that change would."""

from __future__ import annotations

import math
from collections import defaultdict
from typing import Callable, Iterable, Iterator, NamedTuple, Sequence, Tuple

from pag_ipu.backend import popxl
from pag_ipu.core.origin import Site
from pag_ipu.runtime import costs
from pag_ipu.runtime.layouts import dealt
from pag_ipu.runtime.liveness import COPIES, GRADIENTS, OPTIMISER, SAVED, TEMPORARIES, WEIGHTS, Buffer, Step
from pag_ipu.runtime.report import chips
from pag_ipu.runtime.report.estimate import Estimate, in_mb, in_ms, short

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


def advise(estimate: Estimate) -> list[Advice]:
    """Memory comes first, unless there is plenty, and more hardware last."""
    adviser, peak, seconds = _Adviser(estimate), estimate.peaks[estimate.fullest], estimate.schedule().seconds
    tight = estimate.verdict()[0] != "likely"

    def shares(advice: Advice) -> tuple[float, float]:
        memory, time = advice.bytes / (peak or 1), advice.seconds / (seconds or 1)
        return (memory, time) if tight else (max(time, 0), memory)

    found = [advice for advice in [*adviser.on_memory(), *adviser.on_time()] if max(shares(advice)) > _LEAST_GAIN]
    return [*sorted(found, key=shares, reverse=True), *adviser.more_ipus()]


def _life(buffer: Buffer, scale: float = 1) -> list[Life]:
    return [(buffer.bytes * scale, buffer.first, buffer.last)]


def _within(step: Step, sites: Sequence[Site]) -> bool:
    return step.sites[: len(sites)] == sites


class _Adviser:
    def __init__(self, estimate: Estimate) -> None:
        self._estimate, self._outline, self._ipu = estimate, estimate.outline, estimate.fullest
        self._buffers = [buffer for buffer in self._outline.buffers if buffer.ipu == self._ipu]
        self._schedule = estimate.schedule()
        self._trains = any(not step.is_users for step in self._outline.main)
        backward = [step.index for step in self._outline.steps if step.phase == "backward" and step.ipu == self._ipu]
        self._last_backward = max(backward, default=0)
        self._accumulation = next((step for step in self._schedule.loops if not step.is_users and not step.outer), None)

    def _saving(self, change: str, lives: Callable[[Buffer], Iterable[Life]], seconds: float = 0) -> Advice:
        changed = [(self._ipu, *life) for buffer in self._buffers for life in lives(buffer)]
        gain = self._estimate.peaks[self._ipu] - self._outline.levels(changed)[self._ipu].max()
        return Advice(change, self._ipu, int(gain), seconds)

    def on_memory(self) -> Iterator[Advice]:
        yield from self._checkpoints()
        yield from self._loop_checkpoints()
        yield from self._even_memory()
        if self._trains:
            yield from self._smaller_micro_batches()
            yield self._saving("pass shard_optimizer=True", self._sharded)
            yield from self._float16()

    def _checkpoints(self) -> list[Advice]:
        kept: dict[str, int] = defaultdict(int)
        for buffer in self._estimate.at_peak[self._ipu]:
            if buffer.kind == SAVED and buffer.maker is not None:
                for line in dict.fromkeys(site.line for site in buffer.maker.sites):
                    kept[line] += buffer.bytes
        # Of a call and the one line of its function, which gain the same, the call comes first and is kept.
        by_gain: dict[int, Advice] = {}
        for advice in map(self._checkpoint, sorted(kept, key=lambda line: -kept[line])[:_LINES_TRIED]):
            by_gain.setdefault(advice.bytes, advice)
        return [by_gain[gain] for gain in sorted(by_gain, reverse=True)[:_LINES_SHOWN]]

    def _checkpoint(self, line: str) -> Advice:
        """Each run of the line keeps its inputs, and makes the rest again when the backward pass gets there."""
        runs: dict[tuple[Site, ...], list[Step]] = defaultdict(list)
        for step in self._outline.steps:
            depth = next((depth for depth, site in enumerate(step.sites, 1) if site.line == line), 0)
            if depth and step.ipu == self._ipu:
                runs[step.sites[:depth]].append(step)
        changed: dict[Buffer, list[Life]] = {}
        seconds = 0.0
        for sites, steps in runs.items():
            forward = [step for step in steps if step.phase == "forward"]
            # A loop may have taken some of the backward ops out, to before its first pass.
            done = max([step.index for step in forward], default=len(self._outline.steps))
            again = min([step.index for step in steps if step.phase == "backward" and step.index > done], default=0)
            seconds += sum(self._schedule.each.get(step, 0) for step in forward)
            for buffer in {buffer for step in forward for buffer in step.reads + step.makes} if again else ():
                users = [reader for reader in buffer.readers if reader.phase == "forward"]
                if buffer.maker is None or not _within(buffer.maker, sites):
                    changed[buffer] = [(buffer.bytes, buffer.first, max(buffer.last, again))]
                elif buffer.last >= again and all(_within(user, sites) for user in users):
                    used = max([buffer.maker.end, *[user.end for user in users]])
                    changed[buffer] = [(buffer.bytes, buffer.first, used), (buffer.bytes, again, buffer.last)]
        return self._saving(f"checkpoint {short(line)}", lambda buffer: changed.get(buffer) or _life(buffer), -seconds)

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
        return self._saving(f"pass checkpoint_every={every} at {short(line)}", lives, -seconds)

    def more_ipus(self) -> Iterator[Advice]:
        peak, total = self._estimate.peaks[self._ipu], sum(self._estimate.peaks.values())
        needed = 2 ** math.ceil(math.log2(max(total / (_WELL_FILLED * chips.MEMORY), 1)))
        if needed > len(self._estimate.peaks) and peak > chips.MEMORY:
            change = f"divide the model evenly over {needed} IPUs, with pag.stage or sharded="
            yield Advice(change, self._ipu, peak - total // needed)

    def _even_memory(self) -> Iterator[Advice]:
        peaks = self._estimate.peaks
        if peaks[self._ipu] > chips.LIKELY_BELOW:
            change = (
                f"even out the stages' memory, from IPU {self._ipu} towards IPU {min(peaks, key=peaks.__getitem__)}"
            )
            yield Advice(change, self._ipu, peaks[self._ipu] - sum(peaks.values()) // len(peaks))

    def _is_activation(self, buffer: Buffer) -> bool:
        """Or an activation's gradient. That of a weight outlives the backward pass."""
        if buffer.maker is None or buffer.maker.phase == "update":
            return False
        return buffer.kind in (SAVED, TEMPORARIES) or (buffer.kind == GRADIENTS and buffer.last <= self._last_backward)

    def _smaller_micro_batches(self) -> Iterator[Advice]:
        loop, shapes = self._accumulation, self._estimate.argument_shapes
        examples = shapes[0][loop is not None :][:1] if len(shapes) > 1 else ()
        if not examples or examples[0] % 2:
            return

        def lives(buffer: Buffer) -> list[Life]:
            if self._is_activation(buffer):
                return _life(buffer, 0.5)
            needs_sum = loop is None and buffer.kind == GRADIENTS and buffer.first <= self._last_backward
            return _life(buffer) + [(buffer.bytes, 0, self._last_backward)] * needs_sum

        yield self._saving(f"pass accumulate={2 * (1 if loop is None else shapes[0][0])}, on the same batch", lives)

    def _sharded(self, buffer: Buffer) -> list[Life]:
        if buffer.kind != OPTIMISER or buffer.maker is not None or buffer.variable is None:
            return _life(buffer)
        replicas = self._estimate.replicas
        return _life(buffer, dealt(self._estimate.declared[buffer.variable], replicas).size / replicas)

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
        yield self._saving("pass dtype=np.float16", lives, seconds)

    def on_time(self) -> Iterator[Advice]:
        schedule, busy = self._schedule, self._schedule.busy_by_ipu()
        if len(busy) > 1 and sum(busy.values()) > schedule.seconds:
            slowest, idlest = max(busy, key=busy.__getitem__), min(busy, key=busy.__getitem__)
            change = f"even out the stages' work, from IPU {slowest} towards IPU {idlest}"
            yield Advice(change, slowest, 0, busy[slowest] - sum(busy.values()) / len(busy))
