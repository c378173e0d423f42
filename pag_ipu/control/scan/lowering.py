"""A loop as PopXL's `repeat`, which has neither a counter nor stacked inputs and outputs.

Sums and stacks are changed in place, and each term joins its sum as soon as it is made.
"""

from __future__ import annotations

import functools
from typing import Any, Callable, Iterable, Sequence

import numpy as np

from pag_ipu.backend import popxl
from pag_ipu.control.scan.loop import Loop
from pag_ipu.control.scan.terms import Piece, Terms
from pag_ipu.control.subgraphs import call
from pag_ipu.core.analyses import producers, size
from pag_ipu.core.interpreter import reading, rewriting
from pag_ipu.core.lowering import Lowering
from pag_ipu.core.origin import attributed, current_origin, placed
from pag_ipu.core.program import Program
from pag_ipu.core.record import Node, Spec, Value, current_record
from pag_ipu.core.tensor import Tensor
from pag_ipu.ops import buffers
from pag_ipu.ops.creation import zeros_of
from pag_ipu.ops.narrow_ints import sliceable_dtype
from pag_ipu.ops.operands import as_tensor, convert
from pag_ipu.ops.placement import beside
from pag_ipu.ops.remote import remote_store
from pag_ipu.ops.shape import reshape


class Frame:
    """Some of a body's nodes, while they are copied into the graph that will run them.

    `known` has what stands for some of the body's values there, and `fetch` gives any other that they do not make.
    """

    def __init__(self, known: dict[Value, Value], fetch: Callable[[Value], Tensor]) -> None:
        self._known, self._fetch = dict(known), fetch
        self._awaited: set[Value] = set()
        self._due: dict[Value, list[Callable[[Tensor], Any]]] = {}

    def read(self, value: Value) -> Tensor:
        if value not in self._known:
            self._known[value] = (self._fetch(value) if size(value) else zeros_of(value))._value
        return Tensor(self._known[value])

    def when_made(self, value: Value, use: Callable[[Tensor], Any]) -> None:
        if size(value):
            self._due.setdefault(value, []).append(use)

    def add_to(self, total: Tensor, pieces: Iterable[Piece]) -> None:
        """Add each piece of a term to its sum, as soon as its largest operand is made."""
        for piece in pieces:
            self.when_made(max(piece.operands, key=size), functools.partial(self._add, total, piece))

    def _add(self, total: Tensor, piece: Piece, _: Tensor) -> None:
        late = [x for x in piece.operands if x in self._awaited]
        if late:
            self.when_made(late[0], functools.partial(self._add, total, piece))
        else:
            piece.add(total, *map(self.read, piece.operands))

    def run(self, nodes: Sequence[Node]) -> None:
        self._awaited = set(producers(nodes))
        for node in nodes:
            with attributed(node.origin):
                current_record().nodes.append(reading(node, {x: self.read(x)._value for x in node.inputs}))
                for value in node.outputs:
                    self._known.setdefault(value, value)
                    self._awaited.discard(value)
                    self._use(value)
        for value in list(self._due):
            self._use(value)

    def _use(self, value: Value) -> None:
        for use in self._due.pop(value, ()):
            with placed(value.ipu):
                use(self.read(value))


def new_buffer(value: Value, makers: dict[Value, Node], rows: int | None = None) -> Tensor:
    """Zeros for one of a body's values, or for so many of them. A report puts them down to the op that makes those."""
    with attributed(makers[value].origin if value in makers else current_origin("scan")):
        return zeros_of(value) if rows is None else buffers.new_stack(value, rows)


def sliceable(x: Tensor) -> Tensor:
    return beside(convert, x, sliceable_dtype(x.dtype))


def as_repeat(loop: Loop, inputs: Sequence[Tensor]) -> list[Tensor]:
    """The results of a loop, as nodes of a rewrite."""
    given, inner = loop.split_inputs(inputs), loop.split_inputs(loop.body.inputs)
    makers, (carries, terms, ys) = producers(loop.body.nodes), loop.split_outputs(loop.body.outputs)
    sums = [new_buffer(term, makers) for term in terms]
    stacks = [new_buffer(y, makers, loop.length) for y in ys]
    xs = dict(zip(inner.xs, map(sliceable, given.xs)))

    # Each IPU counts for itself, so that no index has to be copied.
    counters: dict[int | None, Value] = {}
    origin = current_origin("scan")

    def index(x: Tensor | Value) -> Tensor:
        ipu = Spec.of(x).ipu
        return Tensor(counters.setdefault(ipu, Value((1,), popxl.int32, ipu, current_record())))

    def fetch(row: Value) -> Tensor:
        with attributed(origin):
            return buffers.get_row(xs[row], index(xs[row]), row)

    with rewriting() as nodes:
        known = dict(zip(inner.carries + inner.constants, inner.carries + [x._value for x in given.constants]))
        frame = Frame(known, fetch)
        divided, inside = Terms(loop), set(loop.body.nodes)
        for total, term in zip(sums, terms):
            frame.add_to(total, divided.pieces(term, inside))
        for stack, y in zip(stacks, ys):
            frame.when_made(y, lambda x, stack=stack: buffers.set_row(stack, index(stack), x))  # type: ignore[misc]
        for swap, value in zip(loop.swaps, loop.swapped(loop.body.outputs)):
            frame.when_made(value, lambda x, to=swap: remote_store(x, reshape(index(x), ()), buffer=to))  # type: ignore[misc]
        frame.run(loop.body.nodes)
        results, starts, following = list(map(frame.read, carries)), [], []
        for ipu, counter in counters.items():
            with placed(ipu):
                following.append(Tensor(counter) + (-1 if loop.style.reverse else 1))
    for ipu in counters:
        starts.append(as_tensor(np.array([loop.length - 1 if loop.style.reverse else 0], np.int32)))
        starts[-1]._value.settle(ipu)
    body = Program.closed([*counters.values(), *inner.carries], nodes, [x._value for x in following + results])
    others = map(Tensor, body.inputs[len(body.outputs) :])
    final = call(*starts, *given.carries, *others, body=body, kind="loop", times=loop.length)[len(starts) :]
    return [
        *final,
        *[buffers.finished(total, Spec.of(total)) for total in sums],
        *[buffers.finished(stack, Spec.of(y).stacked(loop.length)) for stack, y in zip(stacks, ys)],
        *[zeros_of(Spec((), popxl.int32, None)) for _ in loop.swaps[:1]],
    ]


def lower_loop(lowering: Lowering, node: Node, *inputs: Any) -> list[Any]:
    with rewriting() as nodes:
        results = as_repeat(Loop(**node.params), list(map(Tensor, node.inputs)))
    return lowering.run(Program(node.inputs, nodes, [x._value for x in results]), inputs)
