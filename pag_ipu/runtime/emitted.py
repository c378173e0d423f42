"""The PopXL ops that a step runs, each with the node that made it, and the copies that the SDK is known to add."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Mapping, NamedTuple, Sequence

from pag_ipu import op_listing
from pag_ipu.core.lowering import lowering_of, made_in
from pag_ipu.core.record import Node
from pag_ipu.op_listing import EmittedOp, EmittedTensor

# Why the SDK copies. docs/sdk.md has the sources.
MATRICES = "operands of a product of rank 2"
CARRIES = "what a loop carries"
ARGUMENTS = "arguments and results of bodies, since a conditional turns aliasZeroCopy off"
LANDINGS = "what is streamed in"


class Op(NamedTuple):
    """`node` is None for raw PopXL calls. The op `opens` its node if it is the first. `added` says why the SDK does."""

    emitted: EmittedOp
    node: Node | None = None
    opens: bool = False
    graphs: Sequence[Graph] = ()
    added: str = ""


@dataclass(eq=False)
class Graph:
    """It has only the ops that get code. `variables` has the store's name for each of its tensors that is one."""

    inputs: Sequence[EmittedTensor]
    ops: list[Op]
    outputs: Sequence[EmittedTensor]
    has_effects: bool = False
    variables: Mapping[str, str] | None = None


def emitted_graph(graph: Any, variables: Mapping[str, str]) -> Graph:
    found = _Reader("conditionals" in made_in(graph.ir)).read(graph)
    found.variables = variables
    return found


class _Reader:
    def __init__(self, copies_arguments: bool) -> None:
        self._copies_arguments = copies_arguments
        self._graphs: dict[Any, Graph] = {}

    def read(self, graph: Any) -> Graph:
        inputs, emitted, outputs = op_listing.emitted(graph)
        # A loop's own nodes end before it does, so they come first.
        nodes: dict[int, Node] = {}
        for node, start, stop in reversed(lowering_of(graph).spans):
            nodes.update(dict.fromkeys(range(start, stop), node))
        needed, live, has_effects = set(outputs), [], False
        for place in reversed(range(len(emitted))):
            op = emitted[place]
            # No step takes the branches by which the host reaches a remote table.
            graphs = [self._body(x, op) for x in op.graphs if "remote_service" not in x.name]
            acts = op.name in ("host_store", "remote_store") or any(body.has_effects for body in graphs)
            if (acts or op.writes or not needed.isdisjoint(op.outputs)) and not any(x.is_constant for x in op.outputs):
                live.append(Op(op, nodes.get(place), False, graphs))
                needed.update(op.inputs)
                has_effects |= acts
        ops, opened = [], set()
        for each in reversed(live):
            ops += _with_copies(each._replace(opens=each.node not in opened))
            opened.add(each.node)
        return Graph(inputs, ops, outputs, has_effects)

    def _body(self, graph: Any, op: EmittedOp) -> Graph:
        if graph.id not in self._graphs:
            self._graphs[graph.id] = self.read(graph)
        body = self._graphs[graph.id]
        count = len(body.inputs) if self._copies_arguments else len(body.outputs) * (op.name == "repeat")
        if count and (graph.id, count) not in self._graphs:
            why = ARGUMENTS if self._copies_arguments else CARRIES
            inputs, results = list(map(_like, body.inputs)), list(map(_like, body.outputs))
            before, after = [_copy(x, why) for x in inputs[:count]], [_copy(x, why) for x in results]
            taken = [*[copy.emitted.outputs[0] for copy in before], *inputs[count:]]
            ops = [*before, Op(EmittedOp("call", taken, results), graphs=[body]), *after]
            self._graphs[graph.id, count] = Graph(inputs, ops, [x.emitted.outputs[0] for x in after], body.has_effects)
        return self._graphs[graph.id, count] if count else body


def _like(x: EmittedTensor) -> EmittedTensor:
    return EmittedTensor("", x.shape, x.dtype, x.ipu)


def _copy(x: EmittedTensor, why: str, into: EmittedTensor | None = None, node: Node | None = None) -> Op:
    return Op(EmittedOp("identity", [x], [into or _like(x)]), node, added=why)


def _with_copies(op: Op) -> list[Op]:
    emitted = op.emitted
    if emitted.name == "host_load":
        landed = _like(emitted.outputs[0])
        return [
            op._replace(emitted=emitted._replace(outputs=[landed])),
            _copy(landed, LANDINGS, emitted.outputs[0], op.node),
        ]
    if emitted.name == "matmul" and len(emitted.outputs[0].shape) < 3:
        before, result = [_copy(x, MATRICES, None, op.node) for x in emitted.inputs], _like(emitted.outputs[0])
        product = emitted._replace(inputs=[copy.emitted.outputs[0] for copy in before], outputs=[result])
        return [*before, op._replace(emitted=product), _copy(result, MATRICES, emitted.outputs[0], op.node)]
    return [op]
