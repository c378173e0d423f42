"""What the nodes of a record cost a replica, by what their primitives state: arithmetic, and bytes received."""

from __future__ import annotations

from typing import Iterator, Sequence

from pag_ipu.core.primitive import nbytes as nbytes
from pag_ipu.core.program import Program, programs_of
from pag_ipu.core.record import Node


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
            yield from executed(max(programs_of(node), key=_weight).nodes, times * node.primitive.repeats(node))


def _weight(program: Program) -> tuple[int, int]:
    return sum(flops(node) * times for node, times in executed(program.nodes)), len(program.nodes)
