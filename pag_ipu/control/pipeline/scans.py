"""`scan_with_sums`, with its steps overlapped."""

from __future__ import annotations

import dataclasses
import warnings
from typing import Any, Callable, Hashable, Sequence

import numpy as np

from pag_ipu.control.pipeline.cycles import Pipeline
from pag_ipu.control.pipeline.schedule import Recurrence, Schedule
from pag_ipu.control.scan.api import Memory, scan_with_sums
from pag_ipu.control.scan.hoisting import Hoisting
from pag_ipu.control.scan.lowering import Loop, Results, Style
from pag_ipu.control.scan.primitive import StepFunction, apply_loop, trace_step
from pag_ipu.control.sums import parts_of
from pag_ipu.control.tracing import Spec, split
from pag_ipu.core.origin import placed, restoring, user_line
from pag_ipu.core.program import Program
from pag_ipu.core.record import Value, current_record
from pag_ipu.core.scope import current_scope
from pag_ipu.core.state import home_of, kind_of, read_state, write_state
from pag_ipu.core.tensor import Tensor
from pag_ipu.ops.creation import arange
from pag_ipu.ops.faults import FAULT
from pag_ipu.ops.logic import where
from pag_ipu.ops.placement import on_ipu
from pag_ipu.ops.random import SEED, derive_seed, split_seed

_NO_FAULT = np.iinfo(np.int32).max


def pipelined_scan(body: Callable[[Any, Any], Any], init: Any, xs: Any, length: int) -> tuple[Any, Any, Any]:
    """The results of `scan_with_sums`, random draws apart. They have no derivative: `body` holds any backward pass."""
    return scan_with_sums(body, init, xs, length, run=_run)


def _run(
    step: StepFunction, init: list[Tensor], xs: list[Tensor], length: int, style: Style, memory: Memory
) -> Results:
    """No step hands hidden state to the next. Each has its own seed and fault code on each IPU."""
    scope = current_scope()

    def pipelined_step(carries: list[Tensor], rows: list[Tensor]) -> Results:
        scope.pipelined = current_record()
        try:
            return step(carries, rows)
        finally:
            scope.pipelined = None

    body, results = trace_step(pipelined_step, init, xs)
    old, rows = split(body.arguments, len(init))
    operands = dataclasses.replace(body, state=list(map(kind_of, body.state))).operands([*init, *xs])
    bound, codes = dict(zip(body.program.inputs, operands)), []
    for key, first, last in zip(body.state, body.old_state, body.new_state):
        if kind_of(key) == SEED:
            bound[first] = _seeds(length, home_of(key))
            rows.append(first)
        else:
            bound[first] = Spec.of(first).zeros()
            codes.append(last)
    plan = Hoisting(body.program.nodes, bound, dict(zip(old, results.carries)), rows, length, style, _apply)
    carries, sums, stacks = plan.run(old, results.sums, [*results.ys, *codes])
    ys, stacked_codes = split(stacks, len(results.ys))
    if codes:
        _raise_first(stacked_codes, length)
    return Results(carries, sums, ys)


def _seeds(length: int, ipu: int) -> Tensor:
    with placed(0):
        kept, drawn = split_seed(read_state(SEED), count=2)
        write_state(SEED, kept)
    with placed(ipu):
        return derive_seed(on_ipu(ipu, drawn), arange(length).reshape(length, 1))


def _raise_first(stacks: Sequence[Tensor], length: int) -> None:
    """Pass on the code of the first check to fail in the first step that had one."""
    count = len(current_scope().faults) + 1
    with placed(0):
        first: Tensor | int = _NO_FAULT
        for codes in [on_ipu(0, stack) for stack in stacks]:
            earliest = where(codes == 0, _NO_FAULT, arange(length) * count + codes).min()
            first = where(earliest < first, earliest, first)
        before = read_state(FAULT)
        write_state(FAULT, where((before == 0) & (first != _NO_FAULT), first % count, before))


def _apply(loop: Loop, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    try:
        schedule = Schedule(loop)
    except Recurrence as found:
        return _with_recurrence(loop, inputs, found.args[0])
    if len(schedule.stages) == 1:
        return apply_loop(loop, inputs)
    record = current_record()
    # Whatever the observer adds is among the body's nodes already.
    observer, record.observer = record.observer, None
    try:
        loop, totals = _with_terms_by_stage(loop, schedule)
        return Pipeline(loop, totals, inputs).emit()
    finally:
        record.observer = observer


def _with_terms_by_stage(loop: Loop, schedule: Schedule) -> tuple[Loop, list[int]]:
    """Two stages of one IPU that share a weight each add to its gradient. It gives the sum that each term goes to."""
    carries, terms, ys = loop.split_outputs(loop.body.outputs)
    record = loop.body.nodes[0].outputs[0].record
    record.observer = None

    def place(value: Value) -> Hashable:
        stage = schedule.first_stage(value)
        return None if stage is None else (value.ipu, stage)

    parts = []
    with restoring(record.graph):
        for number, term in enumerate(terms):
            found = [x._value for x in parts_of(Tensor(term), place)]
            parts += [(number, x) for x in (found if all(x.ipu == term.ipu for x in found) else [term])]
    body = Program(loop.body.inputs, record.nodes, [*carries, *[x for _, x in parts], *ys])
    return loop._replace(body=body, sums=len(parts)), [number for number, _ in parts]


def _with_recurrence(loop: Loop, inputs: Sequence[Tensor], place: int) -> Sequence[Tensor]:
    """A carry that needs no data, such as a counter, runs ahead in a loop of its own. Others stop the overlap."""
    body, bound = loop.body, dict(zip(loop.body.inputs, inputs))
    old, rows, constants = loop.split_inputs(body.inputs)
    new, early = dict(zip(old, body.outputs)), [old[place]]
    while True:
        ahead = Program([*early, *constants], body.nodes, [*[new[value] for value in early], *early])
        needed = [value for value in old if value in ahead.used()]
        if needed == early:
            break
        early = needed
    if not ahead.used().isdisjoint(rows):
        warnings.warn(
            f"pipeline: the next value of the {old[place]} state depends on a later stage than the one that first "
            "reads it, so each micro-batch waits for the one before; read and replace it in one stage "
            f"(at {user_line()})",
            stacklevel=1,
        )
        return apply_loop(loop, inputs)
    first = loop._replace(body=ahead, carries=len(early), xs=0, sums=0)
    final, stacks = split(apply_loop(first, [bound[value] for value in ahead.inputs]), len(early))
    bound.update(zip(early, stacks))
    late = [value for value in old if value not in early]
    outputs = [*[new[value] for value in late], *body.outputs[loop.carries :]]
    rest = Program([*late, *early, *rows, *constants], body.nodes, outputs)
    second = loop._replace(body=rest, carries=len(late), xs=len(early) + len(rows))
    carries, others = split(_apply(second, [bound[value] for value in rest.inputs]) if outputs else [], len(late))
    bound.update(zip(early + late, final + carries))
    return [*[bound[value] for value in old], *others]
