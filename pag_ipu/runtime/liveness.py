"""The memory that is live at each node, when nodes run in the order in which they were emitted."""

from __future__ import annotations

from collections import Counter
from typing import Iterable, Sequence

from pag_ipu.core.program import programs_of
from pag_ipu.core.record import Node, Value
from pag_ipu.runtime.costs import nbytes


def running_nodes(nodes: Sequence[Node], outputs: Iterable[Value]) -> list[Node]:
    """The nodes that an output, a variable or a remote buffer depends on. PopXL makes no code for the others."""
    needed, kept = set(outputs), []
    for node in reversed(nodes):
        if not node.outputs or not needed.isdisjoint(node.outputs) or overwrites(node):
            kept.append(node)
            needed.update(node.inputs)
    return kept[::-1]


def overwrites(node: Node) -> bool:
    return any(out.storage is not None and out.storage.replaced is node.inputs[0] for out in node.outputs)


def is_new_memory(node: Node, output: Value) -> bool:
    return not overwrites(node) and all(output.raw is not value.raw for value in node.inputs)


def timeline(nodes: Sequence[Node], outputs: Iterable[Value]) -> list[Counter[int]]:
    """For each node, the bytes on each IPU of the results that exist while it runs. Inputs are not counted."""
    last_use = {id(value.raw): place for place, node in enumerate(nodes) for value in node.inputs}
    last_use.update({id(value.raw): len(nodes) for value in outputs})
    live: Counter[int] = Counter()
    freed: dict[int, list[Value]] = {}
    moments = []
    for place, node in enumerate(nodes):
        for output in node.outputs:
            if is_new_memory(node, output):
                live[output.ipu or 0] += nbytes(output)
                freed.setdefault(max(last_use.get(id(output.raw), place), place), []).append(output)
        inner: Counter[int] = Counter()
        for program in programs_of(node):
            for moment in timeline(program.nodes, program.outputs):
                inner |= moment
        moments.append(live + inner)
        for value in freed.pop(place, ()):
            live[value.ipu or 0] -= nbytes(value)
    return moments
