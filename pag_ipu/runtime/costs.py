"""What the nodes of a record cost a replica, by what their primitives state: arithmetic, and bytes received."""

from __future__ import annotations

from typing import Iterable, Iterator, Sequence

from pag_ipu.core.primitive import nbytes as nbytes
from pag_ipu.core.program import Program, programs_of
from pag_ipu.core.record import Node, Value


def flops(node: Node) -> int:
    return node.primitive.flops(node)


def moved(node: Node) -> tuple[str, int] | None:
    """The kind of transfer that a node makes, and its bytes: those that a replica receives, or swaps out."""
    rule = node.primitive.moved
    return None if rule is None else (node.primitive.name, round(rule(node)))


def executed(nodes: Sequence[Node], times: int = 1) -> Iterator[tuple[Node, int]]:
    """Each node, those of bodies too, with the number of times that it runs. Of two branches, the costlier."""
    for node in nodes:
        yield node, times
        if programs_of(node):
            yield from executed(costlier(programs_of(node)).nodes, times * node.primitive.repeats(node))


def costlier(programs: Sequence[Program]) -> Program:
    return max(programs, key=_weight) if len(programs) > 1 else programs[0]


def _weight(program: Program) -> tuple[int, int]:
    return sum(flops(node) * times for node, times in executed(program.nodes)), len(program.nodes)


def placement(nodes: Sequence[Node], outputs: Iterable[Value]) -> dict[Value, int | None]:
    """The IPU of each value that the nodes read or make, in their bodies too."""
    values, seen, pending = set(outputs), set(), list(nodes)
    while pending:
        node = pending.pop()
        values.update(node.inputs, node.outputs)
        for program in programs_of(node):
            if program not in seen:
                seen.add(program)
                values.update(program.inputs)
                pending += program.nodes
    return {value: value.ipu for value in values}
