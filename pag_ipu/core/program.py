"""Programs, which are pieces of a record, and the replay walk that emits one again."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass, field
from typing import Any, Container, Hashable, Iterable, Iterator, Sequence

from pag_ipu.core.origin import attributed, placed
from pag_ipu.core.primitive import alias
from pag_ipu.core.record import Node, Value, current_record
from pag_ipu.core.tensor import Tensor
from pag_ipu.core.tracking import no_grad


def ancestors(nodes: Sequence[Node], outputs: Iterable[Value], known: Container[Value] = ()) -> list[Node]:
    """The nodes that compute `outputs` from what is `known`."""
    live = {output for output in outputs if output not in known}
    kept = []
    for node in reversed(nodes):
        if not live.isdisjoint(node.outputs):
            kept.append(node)
            live.update(value for value in node.inputs if value not in known)
    return kept[::-1]


@dataclass(eq=False)
class Program:
    """A function as data. Only the nodes that its outputs need are kept; an input may be a node's output too."""

    inputs: Sequence[Value]
    nodes: Sequence[Node]
    outputs: Sequence[Value]
    # What is derived from it once: what it shares with equal programs, its PopXL graph under each name, itself with
    # what a backward pass reads as further outputs, those backward passes, and itself for a batch.
    signature: Hashable = field(default=None, init=False, repr=False)
    graphs: dict[str, Any] = field(default_factory=dict, init=False, repr=False)
    saving: dict[Hashable, Program] = field(default_factory=dict, init=False, repr=False)
    reversals: list[Any] = field(default_factory=list, init=False, repr=False)
    batches: dict[Hashable, Program] = field(default_factory=dict, init=False, repr=False)

    def __post_init__(self) -> None:
        self.nodes = ancestors(self.nodes, self.outputs, set(self.inputs))

    @classmethod
    def lean(cls, offered: Iterable[Value], nodes: Sequence[Node], outputs: Sequence[Value]) -> Program:
        """The program that takes only those of the `offered` inputs that it uses."""
        program = cls(list(offered), nodes, outputs)
        used = program.used()
        program.inputs = [value for value in program.inputs if value in used]
        return program

    def used(self) -> set[Value]:
        return {value for node in self.nodes for value in node.inputs} | set(self.outputs)

    def all_nodes(self) -> Iterator[Node]:
        """Its nodes, and those of the programs inside them."""
        for node in self.nodes:
            yield node
            for inner in programs_of(node):
                yield from inner.all_nodes()

    def run(self, arguments: Sequence[Tensor | None]) -> list[Tensor]:
        """Emit the program into the current graph. An argument that it does not use may be None."""
        record = current_record()
        # Whatever the observer adds is among the nodes already.
        observer, record.observer = record.observer, None
        try:
            values = self._replay(arguments)
        finally:
            record.observer = observer
        return [Tensor(values[output]._value) for output in self.outputs]

    def _replay(self, arguments: Sequence[Tensor | None]) -> dict[Value, Tensor]:
        values = {old: _with_hooks(old, new) for old, new in zip(self.inputs, arguments) if new is not None}
        for node in self.nodes:
            apply = node.primitive.rebind or node.primitive
            with attributed(node.origin), placed(node.ipu), no_grad() if node.detached else contextlib.nullcontext():
                results = apply(*[values[value] for value in node.inputs], **node.params)
            for old, new in zip(node.outputs, [results] if isinstance(results, Tensor) else results):
                if old not in values:
                    values[old] = _with_hooks(old, new)
        return values


def programs_of(node: Node) -> list[Program]:
    return [param for param in node.params.values() if isinstance(param, Program)]


def _with_hooks(old: Value, new: Tensor) -> Tensor:
    if old.hooks:
        new = alias(new)
        new._value.hooks = old.hooks
    return new
