"""Values that the backward pass makes again, in place of keeping them from the forward pass."""

from __future__ import annotations

import contextlib
import itertools
from typing import Collection, Iterable, Iterator, Sequence

from pag_ipu.core.origin import attributed, placed
from pag_ipu.core.program import programs_of
from pag_ipu.core.record import Node, Record, Value
from pag_ipu.core.tensor import Tensor
from pag_ipu.core.tracking import no_grad
from pag_ipu.runtime.offloading import loads_weight


def is_repeatable(node: Node) -> bool:
    """Whether it would give the same again, with no traffic and no other effect."""
    inner = [each for program in programs_of(node) for each in program.all_nodes()]
    if any(x.primitive.pinned or x.primitive.collective or x.primitive.moved for x in (node, *inner)):
        return False
    storages = [value.storage for value in node.inputs if value.storage is not None]
    return not any(storage.overwritten_by or storage.is_unwrapped for storage in storages)


def offloaded_values(forward: Sequence[Node]) -> set[Value]:
    """The offloaded weights, and their casts and views, which would otherwise stay on the chip."""
    found: set[Value] = set()
    for node in itertools.dropwhile(lambda node: not loads_weight(node), forward):
        others = [x for x in node.inputs if x not in found]
        is_derived = len(others) < len(node.inputs) and all(x.node and not x.node.inputs for x in others)
        if loads_weight(node) or (is_derived and not node.primitive.costly and is_repeatable(node)):
            found.update(node.outputs)
    return found


class Recall:
    """Makes each of the `dropped` values again at its first use, from those that were kept. No op runs a third time.

    Attributes:
        again: what it has made, by the value that each stands in for.
    """

    def __init__(self, dropped: Iterable[Value]) -> None:
        self._dropped = set(dropped)
        self.again: dict[Value, Value] = {}

    @contextlib.contextmanager
    def in_force(self, record: Record) -> Iterator[None]:
        record.recall = self if self._dropped else None
        try:
            yield
        finally:
            record.recall = None

    def __call__(self, value: Value) -> Value:
        if value not in self._dropped:
            return value
        for node in needed_for(value, self._dropped, self.again):
            with attributed(node.origin._replace(backward=True)), placed(node.ipu), no_grad():
                results = node.primitive(*map(Tensor, node.inputs), **node.params)
            for old, new in zip(node.outputs, [results] if isinstance(results, Tensor) else results):
                self.again[old] = new._value
        return self.again[value]


def needed_for(value: Value, dropped: Collection[Value], remade: Collection[Value]) -> list[Node]:
    """The nodes that make a dropped value from what is at hand, in their order."""
    nodes: set[Node] = set()
    waiting = [value]
    while waiting:
        value = waiting.pop()
        if value in dropped and value not in remade and value.node is not None and value.node not in nodes:
            nodes.add(value.node)
            waiting += value.node.inputs
    return sorted(nodes, key=lambda node: node.position)
