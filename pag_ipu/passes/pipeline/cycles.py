"""Emits a schedule: a graph for each stage, calls that fill and drain the pipeline, and one loop in between."""

from __future__ import annotations

import functools
from typing import Any, Callable, Sequence

from pag_ipu.backend import popxl
from pag_ipu.control.scan.loop import Loop
from pag_ipu.control.scan.lowering import Frame, new_buffer, sliceable
from pag_ipu.control.scan.terms import Terms
from pag_ipu.control.subgraphs import call
from pag_ipu.control.tracing import split
from pag_ipu.core.analyses import producers
from pag_ipu.core.interpreter import fresh, in_place_of, rewriting
from pag_ipu.core.origin import current_origin, placed
from pag_ipu.core.program import Program
from pag_ipu.core.record import Node, Spec, Value, current_record
from pag_ipu.core.tensor import Tensor
from pag_ipu.ops import buffers
from pag_ipu.ops.creation import identity, zeros_of
from pag_ipu.passes.pipeline.schedule import Schedule

# For each of some stages in turn, its tensors.
ByStage = Sequence[Sequence[Tensor]]
# Beyond so many stages, the cycles that fill and drain call blocks of stages, or the program would grow as the square.
_MOST_CALLED_ALONE, _BLOCK = 8, 4


class _Routine:
    """`work(arguments)` as one PopXL graph, which also takes what else it reads, and by reference what it writes."""

    def __init__(self, name: str, work: Callable[[ByStage], ByStage], like: ByStage) -> None:
        arguments = [[Tensor(fresh(x._value)) for x in each] for each in like]
        with rewriting() as nodes:
            results = work(arguments)
        self._name, self._counts = name, list(map(len, results))
        self._body = Program.closed([x._value for x in _flat(arguments)], nodes, [x._value for x in _flat(results)])
        self._others = self._body.inputs[len(_flat(arguments)) :]

    def __call__(self, arguments: ByStage, **params: Any) -> ByStage:
        # A long pipeline has very many of these calls, whose types and places need no working out.
        body, inputs = self._body, (*[x._value for x in _flat(arguments)], *self._others)
        params, outputs = {"body": body, "kind": self._name, **params}, tuple(map(fresh, body.outputs))
        current_record().nodes.append(
            Node(call, inputs, params, current_origin("call"), 0, True, outputs, body.has_effects)
        )
        results = list(map(Tensor, outputs))
        return split(results, *self._counts)[:-1]


def _flat(by_stage: ByStage) -> list[Tensor]:
    return [x for each in by_stage for x in each]


class Pipeline:
    """A loop's buffers, and its stages as graphs that work on them. `totals` numbers the sum that each term goes to."""

    def __init__(self, loop: Loop, totals: Sequence[int], inputs: Sequence[Tensor]) -> None:
        self._loop, self._schedule, self._makers = loop, Schedule(loop), producers(loop.body.nodes)
        given, inner = loop.split_inputs(inputs), loop.split_inputs(loop.body.inputs)
        self._constants = dict(zip(inner.constants, [x._value for x in given.constants]))
        self._stacks = dict(zip(inner.xs, map(sliceable, given.xs)))
        for value, depth in self._schedule.depths.items():
            self._stacks[value] = new_buffer(value, self._makers, None if depth == 1 else depth)
        _, terms, ys = loop.split_outputs(loop.body.outputs)
        sums = {total: new_buffer(term, self._makers) for total, term in dict(zip(totals, terms)).items()}
        stacks = [new_buffer(y, self._makers, loop.length) for y in ys]
        self._results = [*map(_copy, given.carries), *[sums[total] for total in totals], *stacks]
        self._terms, self._outer = Terms(loop), current_record().nodes
        self._routines: dict[tuple[str, int, int], _Routine] = {}

    def emit(self) -> list[Tensor]:
        """The loop's results."""
        arrived: dict[int, Sequence[Tensor]] = {0: []}
        for numbers, times in self._schedule.cycles():
            arguments = [arrived[number] for number in numbers]
            if times > 1:
                cycle = _Routine("pipeline", functools.partial(self._cycle, numbers, False), arguments)
                results = cycle(arguments, times=times)
            else:
                results = self._cycle(
                    numbers, len(numbers) < min(len(self._schedule.stages), self._loop.length), arguments
                )
            arrived.update(zip(range(numbers.start + 1, numbers.stop + 1), results))
        carries, sums, stacks = self._loop.split_outputs(self._results)
        ys = [Spec.of(y).stacked(self._loop.length) for y in self._loop.split_outputs(self._loop.body.outputs).ys]
        return [*carries, *dict.fromkeys(sums), *map(buffers.finished, stacks, ys)]

    def _cycle(self, numbers: range, is_ramp: bool, arrived: ByStage) -> ByStage:
        """Transfers make IPUs wait for each other, so all stand together, before or after the stages."""
        if any(stage.loads for stage in self._schedule.stages):
            loaded = self._run("loads", numbers, is_ramp, [[] for _ in numbers])
            arrived = [[*copies, *loads] for copies, loads in zip(arrived, loaded)]
        return self._run("copies", numbers, is_ramp, self._run("stage", numbers, is_ramp, arrived))

    def _run(self, task: str, numbers: range, is_ramp: bool, arguments: ByStage) -> ByStage:
        """From the last stage, so that a row of a ring is read just before it is filled again, and none is spare."""
        in_blocks = is_ramp and len(self._schedule.stages) > _MOST_CALLED_ALONE
        results: list[Sequence[Tensor]] = []
        stop = numbers.stop
        while stop > numbers.start:
            count = 1
            while (
                in_blocks
                and stop % (count * _BLOCK) == 0
                and count * _BLOCK <= min(stop - numbers.start, len(numbers) - 1)
            ):
                count *= _BLOCK
            block, own = range(stop - count, stop), arguments[stop - count - numbers.start : stop - numbers.start]
            if task != "stage" and count == 1:
                results[:0] = [_transferred(getattr(self._schedule.stages[block.start], task), own[0])]
            else:
                results[:0] = self._routine(task, block, own)(own, is_ramp=is_ramp)
            stop -= count
        return results

    def _routine(self, task: str, block: range, like: ByStage) -> _Routine:
        key = task, block.start, block.stop
        if key not in self._routines and len(block) == 1:
            self._routines[key] = _Routine(
                f"pipeline_stage_{block.start}", functools.partial(self._work, block.start), like
            )
        elif key not in self._routines:
            self._routines[key] = _Routine("pipeline_block", functools.partial(self._run, task, block, True), like)
        return self._routines[key]

    def _work(self, number: int, arrived: ByStage) -> ByStage:
        loop, stage, depths = self._loop, self._schedule.stages[number], self._schedule.depths
        # Each IPU counts for itself, so that no index has to be copied.
        counters: dict[tuple[int | None, int], Tensor] = {}

        def index(stack: Tensor) -> Tensor:
            key = stack._value.ipu, len(stack)
            if key not in counters:
                with rewriting() as nodes:
                    counters[key] = zeros_of(Spec((1,), popxl.int32, key[0]))
                self._outer += nodes
            return counters[key]

        def fetch(value: Value) -> Tensor:
            stack = self._stacks[value]
            return stack if depths.get(value) == 1 else buffers.get_row(stack, index(stack), value)

        def put(stack: Tensor, x: Tensor) -> None:
            buffers.set_row(stack, index(stack), x)

        copies = self._schedule.stages[number - 1].copies if number else []
        known = {node.outputs[0]: x._value for node, x in zip([*copies, *stage.loads], arrived[0])}
        known.update(self._constants)
        # Copies, since another carry's next value may be this one's present one.
        known.update({loop.body.inputs[place]: _copy(self._results[place])._value for place in stage.carries})
        frame = Frame(known, fetch)
        for value in stage.keeps:
            frame.when_made(
                value, functools.partial(buffers.replace if depths[value] == 1 else put, self._stacks[value])
            )
        inside = set(stage.nodes)
        for place in stage.outputs:
            value, is_term = loop.body.outputs[place], loop.carries <= place < loop.carries + loop.sums
            if is_term:
                frame.add_to(self._results[place], self._terms.pieces(value, inside))
            else:
                give = buffers.replace if place < loop.carries else put
                frame.when_made(value, functools.partial(give, self._results[place]))
        frame.run(stage.nodes)
        sent = [frame.read(node.inputs[0]) for node in stage.copies]
        for (ipu, modulus), counter in counters.items():
            with placed(ipu):
                buffers.advance(counter, modulus=modulus)
        return [sent]


def _transferred(nodes: Sequence[Node], sent: Sequence[Tensor]) -> list[Tensor]:
    arrived, remaining = [], iter(sent)
    for node in nodes:
        with in_place_of(node):
            arrived.append(node.primitive(*[next(remaining) for _ in node.inputs], **node.params))
    return arrived


def _copy(x: Tensor) -> Tensor:
    with placed(x._value.ipu):
        return identity(x)
