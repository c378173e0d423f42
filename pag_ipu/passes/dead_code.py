"""Dead-code elimination, across the edges of bodies too, and the removal of nodes that only derivatives needed."""

from __future__ import annotations

import dataclasses
import itertools
from collections import defaultdict
from typing import Any, Sequence

from pag_ipu.control.scan.loop import Loop
from pag_ipu.control.scan.primitive import is_loop
from pag_ipu.core.interpreter import everywhere, fresh, rewritten
from pag_ipu.core.lowering import as_list
from pag_ipu.core.program import Program, programs_of
from pag_ipu.core.record import Node
from pag_ipu.core.tensor import Tensor
from pag_ipu.passes.settings import PassSettings


def remove_aliases(program: Program, settings: PassSettings) -> Program:
    """From here on one tensor is one value, and no value is both an input and a node's output."""
    return everywhere(program, _without_aliases)


def _without_aliases(program: Program) -> Program:
    given = set(program.inputs)
    if not any(node.primitive.forwards or not given.isdisjoint(node.outputs) for node in program.nodes):
        return program

    def visit(node: Node) -> Node | list[Tensor] | None:
        if node.primitive.forwards:
            picked = as_list(node.primitive.emit(*node.inputs, **node.params))
            return [Tensor(old if old in given else new) for old, new in zip(node.outputs, picked)]
        if given.isdisjoint(node.outputs):
            return None
        return dataclasses.replace(node, outputs=tuple([fresh(x) if x in given else x for x in node.outputs]))

    return rewritten(program, visit)


def remove_dead_code(program: Program, settings: PassSettings) -> Program:
    """A `Program` drops its own dead nodes. This drops the results of bodies that nothing reads, until none is left."""
    while True:
        narrowed = _Narrowing(program).of(program)
        if narrowed is program:
            return program
        program = narrowed


class _Narrowing:
    def __init__(self, program: Program) -> None:
        # A body that is shared keeps what any of its callers reads, so that it stays shared.
        self._wanted: dict[Program, set[int]] = defaultdict(set)
        self._done: dict[Any, Program] = {}
        for each in program.with_bodies():
            used = each.used()
            for node in filter(programs_of, each.nodes):
                self._wanted[programs_of(node)[0]].update(i for i, x in enumerate(node.outputs) if x in used)

    def of(self, program: Program) -> Program:
        if program not in self._done:
            nodes = [
                self._narrowed(node) if programs_of(node) and not node.is_lowered else node for node in program.nodes
            ]
            self._done[program] = program if nodes == program.nodes else Program(program.inputs, nodes, program.outputs)
        return self._done[program]

    def _lean(self, body: Program, kept: Sequence[bool]) -> Program:
        if (body, *kept) not in self._done:
            lean = Program.lean(body.inputs, self.of(body).nodes, list(itertools.compress(body.outputs, kept)))
            is_same = all(kept) and self.of(body) is body and len(lean.inputs) == len(body.inputs)
            self._done[(body, *kept)] = body if is_same else lean
        return self._done[(body, *kept)]

    def _narrowed(self, node: Node) -> Node:
        bodies = programs_of(node)
        kept = [place in self._wanted[bodies[0]] for place in range(len(node.outputs))]
        params = self._loop(Loop(**node.params), kept)._asdict() if is_loop(node) else dict(node.params)
        for key, body in node.params.items() if not is_loop(node) else ():
            params[key] = self._lean(body, kept) if isinstance(body, Program) else body
        leaner = [x for x in params.values() if isinstance(x, Program)]
        if leaner == bodies:
            return node
        taken = [value in read for body, read in zip(bodies, [set(x.inputs) for x in leaner]) for value in body.inputs]
        # A conditional's predicate stands before its branches' inputs.
        inputs = itertools.compress(node.inputs, [True] * (len(node.inputs) - len(taken)) + taken)
        outputs = itertools.compress(node.outputs, kept)
        return dataclasses.replace(node, inputs=tuple(inputs), outputs=tuple(outputs), params=params)

    def _loop(self, loop: Loop, kept: list[bool]) -> Loop:
        """A carry stays if a step needs it, and is then added to `kept`."""
        carries, xs, constants = loop.split_inputs(loop.body.inputs)
        while True:
            lean = self._lean(loop.body, kept + kept[-1:] * (len(loop.swaps) - 1))
            read = set(lean.inputs)
            needed = [keep or value in read for keep, value in zip(kept, carries)]
            if needed == kept[: loop.carries]:
                break
            kept[: loop.carries] = needed
        carries, xs = list(itertools.compress(carries, needed)), [x for x in xs if x in read]
        inputs = [*carries, *xs, *[value for value in constants if value in read]]
        is_same = all(kept) and self.of(loop.body) is loop.body and len(inputs) == len(loop.body.inputs)
        body = loop.body if is_same else Program(inputs, lean.nodes, lean.outputs)
        sums, swaps = sum(kept[loop.carries :][: loop.sums]), loop.swaps * any(kept[-1:])
        return loop._replace(body=body, carries=len(carries), xs=len(xs), sums=sums, swaps=swaps)
