"""Phased execution: one segment of the model at a time is on the chip, and all the micro-batches go through it.

The loop over micro-batches becomes a loop for each segment of each pass. Offloaded weights are loaded before a loop,
and their gradients stored after it. What one loop makes for another waits in remote memory.
"""

from __future__ import annotations

import dataclasses
import math
from collections import defaultdict
from typing import Callable, Hashable, Mapping, NamedTuple, Sequence

import numpy as np

from pag_ipu.backend import popxl
from pag_ipu.control.scan.loop import Loop
from pag_ipu.control.scan.lowering import as_repeat
from pag_ipu.control.scan.primitive import micro_batches
from pag_ipu.control.sharing import operation_of, shared
from pag_ipu.control.subgraphs import call
from pag_ipu.core.analyses import ancestors, descendants, invariants, nbytes, producers, readers
from pag_ipu.core.definition import Role
from pag_ipu.core.interpreter import fresh, in_place_of, reading, rewriting, rewritten, with_bodies
from pag_ipu.core.origin import BACKWARD, attributed, placed
from pag_ipu.core.program import Program
from pag_ipu.core.record import Node, Spec, Value, current_record
from pag_ipu.core.tensor import Tensor
from pag_ipu.ops.chunks import gather_chunks, scatter_chunks
from pag_ipu.ops.creation import zeros_of
from pag_ipu.ops.narrow_ints import sliceable_dtype
from pag_ipu.ops.operands import as_tensor, convert
from pag_ipu.ops.remote import RemoteBuffer, remote_add, remote_load, remote_store
from pag_ipu.passes.offloading import load_variable
from pag_ipu.passes.partial_sums import joined_parts, with_partial_sums
from pag_ipu.passes.settings import PassSettings

# In bytes: what may as well stay on the chip, and what does so for every micro-batch, as a seed or a count does.
SMALL, _TINY = 1 << 12, 16


def run_in_phases(program: Program, settings: PassSettings) -> Program:
    node = next((x for x in program.nodes if x.primitive is micro_batches and not x.is_lowered), None)
    if settings.phases is None or node is None or node.params["style"].pipelined:
        return program
    phases = _Phases(node, settings.phases)

    def visit(each: Node) -> Sequence[Tensor] | None:
        if each.primitive is micro_batches:
            with attributed(each.origin):
                return phases.emit(each.inputs)
        # A gradient's first part takes the place of the zeros.
        return [] if each.primitive is remote_store and each.params["buffer"] in phases.unfilled else None

    return rewritten(program, visit)


class _Sent(NamedTuple):
    """The way of an offloaded weight's gradient: through `scatter`, if it is sharded, and then into `add`'s buffer."""

    scatter: Node | None
    add: Node


class _Waiting:
    """Remote buffers, in which a value has an entry for each micro-batch until its last reader has had it."""

    def __init__(self, length: int) -> None:
        self._length = length
        self._buffers: dict[Spec, RemoteBuffer] = {}
        self._free: dict[RemoteBuffer, list[int]] = defaultdict(list)
        self.places: dict[Value, tuple[RemoteBuffer, int]] = {}

    def admit(self, value: Value) -> None:
        # Loops that use one buffer can share their code.
        spec = Spec(value.shape, sliceable_dtype(value.dtype), value.ipu)
        buffer = self._buffers.setdefault(spec, RemoteBuffer(spec, 0))
        if not self._free[buffer]:
            self._free[buffer].append(buffer.entries)
            buffer.entries += self._length
        self.places[value] = buffer, self._free[buffer].pop()

    def release(self, value: Value) -> None:
        buffer, first = self.places.pop(value)
        self._free[buffer].append(first)

    def entries(self, value: Value) -> Value:
        entries = as_tensor(self.places[value][1] + np.arange(self._length, dtype=np.int32))._value
        entries.settle(value.ipu)
        return entries


class _Phases:
    """`holds` has, by segment, the most bytes of weights and sums that stay on the chip throughout a phase."""

    def __init__(self, node: Node, holds: Mapping[int, float]) -> None:
        self.holds, self.given = holds, Loop(**node.params)
        loop, self.sent = _with_sent_as_sums(_with_carries_apart(self.given))
        self.unfilled = {sent.add.params["buffer"] for sent in self.sent}
        loop, self.fixed = _without_repeats(loop)
        self._numbers = _numbered(loop, self.fixed)
        made_in = {value: number for each, number in self._numbers.items() for value in each.outputs}
        self.loop, self.totals = with_partial_sums(loop, made_in.get, crosses=False)
        body = self.loop.body
        self.fixed = _fixed(self.loop)
        self._made_in = {old: made_in.get(new, -1) for old, new in zip(body.inputs[: loop.carries], body.outputs)}
        self.nodes: dict[int, list[Node]] = defaultdict(list)
        for each in [each for each in body.nodes if each.effect or not self.fixed.issuperset(each.outputs)]:
            number = self._numbers.get(each, max([self._made_in.get(x, -1) for x in each.inputs], default=-1))
            self._made_in.update(dict.fromkeys(each.outputs, number))
            self.nodes[number].append(each)
        self.last_read = {
            x: number for number in sorted(self.nodes) for each in self.nodes[number] for x in each.inputs
        }
        self.makers, self.waiting = producers(body.nodes), _Waiting(loop.length)
        self.stacks: dict[Value, Value] = {}
        self.results: dict[int, Tensor] = {}

    def emit(self, inputs: Sequence[Value]) -> list[Tensor]:
        loop = self.loop
        self.outer = dict(zip(loop.body.inputs, inputs))
        self.stacks.update(zip(loop.split_inputs(loop.body.inputs).xs, loop.split_inputs(inputs).xs))
        places: dict[int, list[int]] = defaultdict(list)
        for place, value in enumerate(loop.body.outputs):
            places[self._made_in.get(value, -1)].append(place)
        for number in sorted({*self.nodes, *places}):
            _Phase(self, number, places[number]).emit()
        carries, _, ys = loop.split_outputs([self.results.get(place) for place in range(len(loop.body.outputs))])
        parts: dict[int, list[Tensor]] = defaultdict(list)
        for place, total in enumerate(self.totals, loop.carries):
            parts[total] += [self.results[place]] if total < self.given.sums else []
        return [
            *carries,
            *map(
                joined_parts,
                [parts[k] for k in range(self.given.sums)],
                self.given.split_outputs(self.given.body.outputs).sums,
            ),
            *ys,
        ]


class _Phase:
    """One loop. `places` are those of the body's outputs that it gives."""

    def __init__(self, phases: _Phases, number: int, places: list[int]) -> None:
        self._phases, self._number, self._places = phases, number, places
        self._work, loop = phases.nodes[number], phases.loop
        self._outputs = {place: loop.body.outputs[place] for place in places}
        self._carries = {loop.body.inputs[place]: place for place in places if place < loop.carries}
        totals = {
            place: phases.totals[place - loop.carries] for place in places if 0 <= place - loop.carries < loop.sums
        }
        self._sent = {
            place: phases.sent[k - phases.given.sums] for place, k in totals.items() if k >= phases.given.sums
        }
        self._terms = [place for place in totals if place not in self._sent]
        self._known: dict[Value, Value] = {}
        # The body's inputs, with what the loop is given for each.
        self._rows: dict[Value, Value] = {}
        self._constants: dict[Value, Value] = {}
        self._choose()

    def _choose(self) -> None:
        """What stays on the chip while there is room: first what saves a remote transfer, then a collective."""
        phases = self._phases
        read = [x for node in self._work for x in node.inputs if x in phases.fixed]
        needed = ancestors(phases.loop.body.nodes, [*read, *[x for x in self._outputs.values() if x in phases.fixed]])
        loaded: dict[Value, None] = {}
        for node in needed:
            if node.primitive is load_variable or (node.primitive.role is Role.CAST and node.inputs[0] in loaded):
                loaded.pop(next(iter(node.inputs), None), None)  # type: ignore[arg-type]
                loaded[node.outputs[0]] = None
        of_weights = descendants(needed, [node.outputs[0] for node in needed if node.primitive is load_variable])
        # A number, such as a penalty on the weights, is worked out once.
        self._held = {
            x
            for node in needed
            if node.inputs
            for x in node.outputs
            if nbytes(x) <= (_TINY if x in of_weights else SMALL)
        }
        segment = next((node.origin.segment for node in reversed(self._work) if node.origin.segment is not None), 0)
        room = phases.holds.get(segment, math.inf)

        def has_room(value: Value, in_place_of: Value | None = None) -> bool:
            nonlocal room
            more = nbytes(value) - (0 if in_place_of is None else nbytes(in_place_of))
            room -= more * (fits := more <= room)
            return fits

        self._held.update(filter(has_room, loaded))
        self._summed = {place: x.add.inputs[0] for place, x in self._sent.items() if has_room(x.add.inputs[0])}
        gathers = [node for node in needed if node.primitive is gather_chunks]
        self._held.update([node.outputs[0] for node in gathers if has_room(node.outputs[0], node.inputs[0])])
        self._summed.update(
            {k: self._outputs[k] for k, chunk in self._summed.items() if has_room(self._outputs[k], chunk)}
        )

    def emit(self) -> None:
        phases, loop = self._phases, self._phases.loop
        self._before = current_record().nodes
        leaving = [
            x
            for x in [*self._carries, *[y for node in self._work for y in node.outputs]]
            if phases.last_read.get(x, -1) > self._number
        ]
        stacked = [x for x in leaving if nbytes(x) <= max(SMALL / loop.length, _TINY)]
        for place, sent in self._sent.items():
            if place not in self._summed:
                self._store(sent, zeros_of(sent.add.params["buffer"].spec), is_zero=True)
        with rewriting() as nodes:
            sums = self._body([x for x in leaving if x not in stacked])
            carries, terms = (
                [self._read(self._outputs[place]) for place in each] for each in (self._carries.values(), self._terms)
            )
            rows = [place for place in self._places if place >= loop.carries + loop.sums]
            ys = [self._read(x) for x in [*[self._outputs[place] for place in rows], *stacked]]
        outputs = [*carries, *terms, *sums.values(), *ys]
        body = Program([*self._carries, *self._rows, *self._constants], nodes, outputs)
        own = loop._replace(body=body, carries=len(carries), xs=len(self._rows), sums=len(terms) + len(sums))
        given = [*[phases.outer[x] for x in self._carries], *self._rows.values(), *self._constants.values()]
        start = len(self._before)
        results = own.split_outputs(as_repeat(own, list(map(Tensor, given))) if outputs or body.has_effects else [])
        self._before[start:] = [with_bodies(node, shared) for node in self._before[start:]]
        phases.results.update(zip([*self._carries.values(), *self._terms], results.carries + results.sums))
        phases.results.update(zip(rows, results.ys))
        phases.stacks.update(zip(stacked, [x._value for x in results.ys[len(rows) :]]))
        for place, total in zip(sums, results.sums[len(terms) :]):
            is_whole = self._summed[place] is self._outputs[place]
            self._store(self._sent[place], _scattered(self._sent[place], total) if is_whole else total)
        for value in [x for x in phases.waiting.places if phases.last_read[x] == self._number]:
            phases.waiting.release(value)

    def _store(self, sent: _Sent, x: Tensor, is_zero: bool = False) -> None:
        buffer, unfilled = sent.add.params["buffer"], self._phases.unfilled
        with in_place_of(sent.add):
            if buffer in unfilled or not is_zero:
                (remote_store if buffer in unfilled else remote_add)(x, buffer=buffer)
        unfilled.discard(buffer)

    def _body(self, remote: Sequence[Value]) -> dict[int, Value]:
        """Emit the work. It gives the terms of the offloaded gradients that are summed on the chip."""
        waiting, sums = self._phases.waiting, {}
        due: dict[Value, list[int]] = defaultdict(list)
        for place in self._sent:
            due[self._outputs[place]].append(place)

        def made(value: Value) -> None:
            if value in remote:
                waiting.admit(value)
                buffer = waiting.places[value][0]
                remote_store(convert(Tensor(value), buffer.spec.dtype), self._entry(value), buffer=buffer)
            for place in due.pop(value, ()):
                sent, x = self._sent[place], Tensor(self._read(value))
                x = x if self._summed.get(place) is value else _scattered(sent, x)
                if place in self._summed:
                    sums[place] = x._value
                else:
                    with in_place_of(sent.add):
                        remote_add(x, **sent.add.params)

        self._known.update({x: x for x in self._carries})
        for value in self._carries:
            with placed(value.ipu):
                made(value)
        for node in self._work:
            with in_place_of(node):
                current_record().nodes.append(reading(node, {x: self._read(x) for x in node.inputs}))
                for value in node.outputs:
                    self._known[value] = value
                    made(value)
        for value in list(due):
            made(value)
        return sums

    def _entry(self, value: Value) -> Tensor:
        with rewriting() as nodes:
            entries = self._phases.waiting.entries(value)
        self._before += nodes
        row = Value((), popxl.int32, value.ipu, value.record)
        self._rows[row] = entries
        return Tensor(row)

    def _read(self, value: Value) -> Value:
        phases = self._phases
        if value in phases.fixed and value not in self._held and value not in phases.outer:
            # For each reader, so that a weight is on the chip only while it is used.
            return _again(phases.makers[value], self._read, current_record().nodes)[value]
        if value not in self._known:
            self._known[value] = fresh(value)
            if value in phases.fixed:
                self._constants[self._known[value]] = self._outside(value, {})
            elif value in phases.stacks:
                self._rows[self._known[value]] = phases.stacks[value]
            else:
                with placed(value.ipu):
                    loaded = remote_load(self._entry(value), buffer=phases.waiting.places[value][0])
                    self._known[value] = convert(loaded, value.dtype)._value
        return self._known[value]

    def _outside(self, value: Value, made: dict[Value, Value]) -> Value:
        if value in self._phases.outer:
            return self._phases.outer[value]
        if value not in made:
            made.update(_again(self._phases.makers[value], lambda x: self._outside(x, made), self._before))
        return made[value]


def _again(node: Node, read: Callable[[Value], Value], nodes: list[Node]) -> dict[Value, Value]:
    inputs, outputs = tuple(map(read, node.inputs)), tuple(map(fresh, node.outputs))
    nodes.append(dataclasses.replace(node, inputs=inputs, outputs=outputs))
    return dict(zip(node.outputs, outputs))


def _scattered(sent: _Sent, x: Tensor) -> Tensor:
    with in_place_of(sent.add):
        return x if sent.scatter is None else scatter_chunks(x, **sent.scatter.params)


def _with_sent_as_sums(loop: Loop) -> tuple[Loop, list[_Sent]]:
    body, makers, sent = loop.body, producers(loop.body.nodes), []
    for add in [node for node in body.nodes if node.primitive is remote_add]:
        maker = makers[add.inputs[0]]
        sent.append(_Sent(maker if maker.primitive is scatter_chunks else None, add))
    carries, terms, ys = loop.split_outputs(body.outputs)
    outputs = [*carries, *terms, *[(x.scatter or x.add).inputs[0] for x in sent], *ys]
    nodes = [node for node in body.nodes if node.primitive is not remote_add]
    return loop._replace(body=Program(body.inputs, nodes, outputs), sums=loop.sums + len(sent)), sent


def _fixed(loop: Loop) -> set[Value]:
    """What is the same for every micro-batch, as the offloaded weights are."""

    def is_movable(node: Node) -> bool:
        return node.primitive is load_variable or not (node.effect or node.primitive.pinned)

    return invariants(loop.body.nodes, loop.split_inputs(loop.body.inputs).constants, is_movable)


def _without_repeats(loop: Loop) -> tuple[Loop, set[Value]]:
    """Each pass has loaded the weights for itself, but a phase that recomputes has both passes."""
    fixed = _fixed(loop)
    first: dict[Hashable, Node] = {}

    def visit(node: Node) -> list[Tensor] | None:
        if not node.outputs or node.outputs[0] not in fixed:
            return None
        same = first.setdefault((operation_of(node), node.inputs), node)
        return None if same is node else list(map(Tensor, same.outputs))

    return loop._replace(body=rewritten(loop.body, visit)), fixed


def _with_carries_apart(loop: Loop) -> Loop:
    """A call that moves the seed on becomes two, so that the next micro-batch's seed need not wait for this one."""
    body, makers = loop.body, producers(loop.body.nodes)
    chain: set[Value] = set()
    pending = [x for x in body.outputs[: loop.carries] if not x.dtype.is_floating_point]
    while pending:
        value = pending.pop()
        if value not in chain and value in makers:
            chain.add(value)
            pending += [x for x in makers[value].inputs if (x.shape, x.dtype) == (value.shape, value.dtype)]
    halves: dict[Hashable, Program] = {}
    nodes = []
    for node in body.nodes:
        kinds = tuple([value in chain for value in node.outputs])
        if node.primitive is not call or node.effect or len(set(kinds)) < 2:
            nodes.append(node)
            continue
        inner = node.params["body"]
        for kind in (True, False):
            places = [place for place, own in enumerate(kinds) if own == kind]
            half = halves.setdefault(
                (inner, *places), Program.lean(inner.inputs, inner.nodes, [inner.outputs[k] for k in places])
            )
            inputs = tuple([outer for outer, value in zip(node.inputs, inner.inputs) if value in half.inputs])
            outputs = tuple([node.outputs[place] for place in places])
            nodes.append(
                dataclasses.replace(node, inputs=inputs, outputs=outputs, params={**node.params, "body": half})
            )
    return loop._replace(body=Program(body.inputs, nodes, body.outputs))


def _numbered(loop: Loop, fixed: set[Value]) -> dict[Node, int]:
    """The phase of each node that differs between micro-batches. The last segment has one for both passes."""
    work = [node for node in loop.body.nodes if node.effect or not fixed.issuperset(node.outputs)]
    makers, read_by = producers(work), readers(work)
    last = max([node.origin.segment or 0 for node in work], default=0)
    numbers: dict[Node, float] = {}
    for node in work:
        segment, given = node.origin.segment, [numbers[makers[x]] for x in node.inputs if x in makers]
        if segment is None:
            numbers[node] = max([number for number in given if number < math.inf], default=math.inf)
        else:
            numbers[node] = 2 * last - segment if node.origin.phase == BACKWARD else segment
    for node in reversed(work):
        numbers[node] = min([numbers[node], *[numbers[each] for x in node.outputs for each in read_by[x]]])
        numbers[node] = last if numbers[node] == math.inf else numbers[node]

    # All that leads from a carry to its next value is in one phase: a first of its own, if it needs no data.
    carries = dict(zip(loop.body.inputs[: loop.carries], loop.body.outputs))
    cycles = {}
    for old, new in carries.items():
        reached, needed = descendants(work, [old]), ancestors(work, [new])
        if all(x is old or x in fixed or (x in makers and x in reached) for node in needed for x in node.inputs):
            numbers.update(dict.fromkeys(needed, -1))
        cycles[old] = [node for node in needed if not reached.isdisjoint(node.inputs) or new in node.outputs]
    while True:
        before, ready = dict(numbers), {}
        for old, cycle in cycles.items():
            ready[old] = max([numbers[node] for node in cycle], default=-1)
            numbers.update(dict.fromkeys(cycle, ready[old]))
        for node in work:
            numbers[node] = max([numbers[node], *[ready.get(x, -1) for x in node.inputs]])
            ready.update(dict.fromkeys(node.outputs, numbers[node]))
        if numbers == before:
            return {node: int(number) for node, number in numbers.items()}
