"""Emits a schedule: a graph for each stage, calls that fill and drain the pipeline, and one loop in between."""

from __future__ import annotations

import contextlib
import functools
from typing import Any, Callable, Sequence

import numpy as np

from pag_ipu.control.pipeline.buffers import Buffers, Task, accumulate, advance, get_row, replace, set_row
from pag_ipu.control.pipeline.schedule import Schedule, Stage
from pag_ipu.control.scan.lowering import Loop
from pag_ipu.control.tracing import Spec
from pag_ipu.core.origin import attributed, placed, restoring
from pag_ipu.core.primitive import size
from pag_ipu.core.program import Program
from pag_ipu.core.record import Node, Value, current_record
from pag_ipu.core.tensor import Tensor
from pag_ipu.ops.creation import identity
from pag_ipu.ops.narrow_ints import sliceable_dtype
from pag_ipu.ops.operands import convert
from pag_ipu.ops.placement import settled
from pag_ipu.ops.shape import reshape


class Pipeline:
    """A loop's buffers, and its stages as graphs that work on them. `totals` numbers the sum that each term goes to."""

    def __init__(self, loop: Loop, totals: Sequence[int], inputs: Sequence[Tensor]) -> None:
        schedule = Schedule(loop)
        self.loop, self.schedule = loop, schedule
        given, inner = loop.split_inputs(inputs), loop.split_inputs(loop.body.inputs)
        self.constants = dict(zip(inner.constants, _shared(given.constants)))
        sliceable = [_on(value, convert, x, sliceable_dtype(x.dtype)) for value, x in zip(inner.xs, given.xs)]
        self.rows = dict(zip(inner.xs, _shared(sliceable)))
        self.rings = {value: _zeros(value, None if depth == 1 else depth) for value, depth in schedule.depths.items()}
        _, terms, ys = loop.split_outputs(loop.body.outputs)
        sums = {total: _zeros(term, None) for total, term in dict(zip(totals, terms)).items()}
        self.results = [
            *[_on(value, identity, x)._value for value, x in zip(inner.carries, given.carries)],
            *[sums[total] for total in totals],
            *[_zeros(y, loop.length) for y in ys],
        ]
        self._stages = [Task(functools.partial(self._work, stage)) for stage in schedule.stages]
        self._arrivals = [
            Task(functools.partial(self._receive, stage), [Spec.of(node.outputs[0]) for node in self._copies(stage)])
            for stage in schedule.stages
        ]

    def emit(self) -> list[Tensor]:
        """The loop's results."""
        buffers = Buffers()
        for numbers, times in self.schedule.cycles():
            if times == 1:
                self._cycle(numbers, buffers, [])
            else:
                self._repeated(numbers, buffers, times)
        carries, sums, stacks = self.loop.split_outputs(self.results)
        results = [buffers[result] for result in dict.fromkeys([*carries, *sums])]
        for stack, y in zip(stacks, self.loop.split_outputs(self.loop.body.outputs).ys):
            results.append(_on(y, convert, _on(y, reshape, buffers[stack], (self.loop.length, *y.shape)), y.dtype))
        return results

    def _repeated(self, numbers: Sequence[int], buffers: Buffers, times: int) -> None:
        Task(functools.partial(self._cycle, numbers)).run(buffers, times=times)

    def _cycle(self, numbers: Sequence[int], buffers: Buffers, _: list[Tensor]) -> list[Tensor]:
        # From the last stage, so that a row of a ring is read just before it is filled again, and none is spare.
        sent = {number: self._stages[number].run(buffers, stage=number) for number in reversed(numbers)}
        # A copy makes two IPUs wait for each other, so all come after the stages, and together.
        arrived = {
            number: [_replayed(node, [x])[0] for node, x in zip(self._copies(self.schedule.stages[number]), tensors)]
            for number, tensors in sent.items()
        }
        for number, tensors in arrived.items():
            self._arrivals[number].run(buffers, tensors, receive=number)
        return []

    def _copies(self, stage: Stage) -> list[Node]:
        return [node for node in stage.copies if node.outputs[0] in self.rings]

    def _work(self, stage: Stage, buffers: Buffers, _: list[Tensor]) -> list[Tensor]:
        frame = _Frame(self, buffers)
        outputs: dict[Value, list[int]] = {}
        for place in stage.outputs:
            if size(self.loop.body.outputs[place]):
                outputs.setdefault(self.loop.body.outputs[place], []).append(place)
        for place in stage.carries:
            old = self.loop.body.inputs[place]
            # A copy, since another carry's next value may be this one's present one.
            frame.define(old, _on(old, identity, Tensor(self.results[place])), old in stage.keeps)
        for node in stage.nodes:
            for value, x in zip(node.outputs, _replayed(node, list(map(frame.read, node.inputs)))):
                frame.define(value, x, value in stage.keeps)
                # At once, so that a stage never holds all its gradients beside their sums.
                for place in outputs.pop(value, ()):
                    frame.give(place, x)
        for value, places in outputs.items():
            for place in places:
                frame.give(place, frame.read(value))
        sent = [frame.read(node.inputs[0]) for node in self._copies(stage)]
        frame.finish()
        return sent

    def _receive(self, stage: Stage, buffers: Buffers, arrived: list[Tensor]) -> list[Tensor]:
        frame = _Frame(self, buffers)
        for node, x in zip(self._copies(stage), arrived):
            frame.define(node.outputs[0], x, True)
        frame.finish()
        return []


class _Frame:
    """One task while it is traced: the values of the step that it works on, and its places in the rings."""

    def __init__(self, pipeline: Pipeline, buffers: Buffers) -> None:
        self._pipeline, self._buffers = pipeline, buffers
        self._values = dict(pipeline.constants)
        self._counters: dict[tuple[int | None, int], Value] = {}

    def read(self, value: Value) -> Tensor:
        if value not in self._values:
            pipeline = self._pipeline
            if not size(value):
                self._values[value] = Spec.of(value).zeros()
            elif pipeline.schedule.depths.get(value) == 1:
                self._values[value] = Tensor(pipeline.rings[value])
            else:
                stack = pipeline.rows[value] if value in pipeline.rows else Tensor(pipeline.rings[value])
                index = self._index(stack._value)
                self._values[value] = _on(value, get_row, stack, index, shape=value.shape, dtype=value.dtype)
        return self._values[value]

    def define(self, value: Value, x: Tensor, keep: bool) -> None:
        self._values.setdefault(value, x)
        if keep:
            ring = self._pipeline.rings[value]
            with attributed(value.node.origin) if value.node else contextlib.nullcontext():
                if self._pipeline.schedule.depths[value] == 1:
                    self._buffers.change(replace, ring, x)
                else:
                    self._buffers.change(set_row, ring, self._index(ring), x)

    def give(self, place: int, x: Tensor) -> None:
        """Deal with one of the body's outputs."""
        loop, result = self._pipeline.loop, self._pipeline.results[place]
        if place < loop.carries + loop.sums:
            self._buffers.change(replace if place < loop.carries else accumulate, result, x)
        else:
            self._buffers.change(set_row, result, self._index(result), x)

    def finish(self) -> None:
        for (_, modulus), counter in self._counters.items():
            self._buffers.change(advance, counter, modulus=modulus)

    def _index(self, stack: Value) -> Tensor:
        """This step's row. Each IPU counts for itself, so that no index has to be copied."""
        key = stack.ipu, stack.shape[0]
        if key not in self._counters:
            outer: Any = current_record().parent
            with restoring(outer.graph):
                self._counters[key] = Spec((1,), np.int32, stack.ipu).zeros()._value
        return Tensor(self._counters[key])


def _on(value: Value, function: Callable[..., Tensor], x: Tensor, *args: Any, **params: Any) -> Tensor:
    """`function(x, ...)` on the IPU of one of the body's values."""
    with placed(value.ipu):
        return function(settled(value.ipu, x), *args, **params)


def _zeros(value: Value, rows: int | None) -> Value:
    """A buffer for `value`, or for that many of them. A report puts it down to the op that makes those."""
    shape = value.shape if rows is None else (rows, 1, *value.shape)
    spec = Spec(shape, value.dtype if rows is None else sliceable_dtype(value.dtype), value.ipu or 0)
    with attributed(value.node.origin) if value.node else contextlib.nullcontext():
        return spec.zeros()._value


def _shared(tensors: Sequence[Tensor]) -> list[Tensor]:
    """One handle for each PopXL tensor, which a loop cannot take twice."""
    first: dict[int, Tensor] = {}
    return [first.setdefault(id(x._value.raw), x) for x in tensors]


def _replayed(node: Node, inputs: Sequence[Tensor]) -> list[Tensor]:
    return Program(node.inputs, [node], node.outputs).run(inputs)
