"""What the nodes of a record cost a replica, by what their primitives state: arithmetic, and bytes received."""

from __future__ import annotations

import math
from typing import Iterator, Sequence

from pag_ipu.core.primitive import nbytes as nbytes
from pag_ipu.core.primitive import size
from pag_ipu.core.program import Program, programs_of
from pag_ipu.core.record import Node


def flops(node: Node) -> int:
    return node.primitive.flops(node)


def moved(node: Node) -> tuple[str, int] | None:
    """The kind of transfer that a node makes, and its bytes: those that a replica receives, or swaps out."""
    rule = node.primitive.moved or (_pages if "table" in node.params else None)
    return None if rule is None else (node.primitive.name, round(rule(node)))


def _pages(node: Node) -> int:
    """A remote table's rows are loaded by the page. To add to them, each page is stored again too."""
    table, indices = node.params["table"], node.inputs[1 if node.outputs else 0]
    return size(indices) * table.page_rows * math.prod(table.shape[1:]) * (4 if node.outputs else 8)


def executed(nodes: Sequence[Node], times: int = 1) -> Iterator[tuple[Node, int]]:
    """Each node, those of bodies too, with the number of times that it runs. Of two branches, the costlier."""
    for node in nodes:
        yield node, times
        if programs_of(node):
            yield from executed(max(programs_of(node), key=_weight).nodes, times * node.primitive.repeats(node))


def _weight(program: Program) -> tuple[int, int]:
    return sum(flops(node) * times for node, times in executed(program.nodes)), len(program.nodes)
