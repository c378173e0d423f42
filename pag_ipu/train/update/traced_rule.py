"""An optimiser's rule, traced once for each shape, with its work on scalars set apart to be done once for all."""

from __future__ import annotations

import math
from typing import Callable, Sequence

from pag_ipu.control.sharing import shared
from pag_ipu.control.subgraphs import subgraph
from pag_ipu.control.tracing import Body, Spec, split, trace
from pag_ipu.core.program import Program
from pag_ipu.core.record import Node, Value, current_record
from pag_ipu.core.tensor import Tensor
from pag_ipu.ops.random import SEED
from pag_ipu.train.update.fused import is_in_place

Function = Callable[["list[Tensor]", "list[Tensor]"], Sequence[Tensor]]

# With no more ops than this, a call and the copies that it makes would save nothing.
_FEW_OPS = 4


class Formula:
    """`function(arrays, scalars)`, for tensors like these on one IPU.

    Attributes:
        prelude: what depends on the scalars alone. Formulas that have equal ones have the same.
        is_random: it draws from the hidden seed.
        mixing: a node through which one element's result depends on other elements, if one can be told by its sizes.
    """

    def __init__(self, function: Function, arrays: Sequence[Tensor], scalars: Sequence[Tensor], ipu: int) -> None:
        def flat(inputs: list[Tensor]) -> Sequence[Tensor]:
            # The step's checks are over by now.
            current_record().observer = None
            return function(*split(inputs, len(arrays)))

        traced = trace(flat, [Spec(x.shape, x.dtype, ipu) for x in (*arrays, *scalars)])
        nodes, outputs = traced.program.nodes, traced.program.outputs
        own, common, hidden = split(traced.program.inputs, len(arrays), len(scalars))
        varying = _downstream([*own, *hidden], nodes, lambda node: any(output.shape for output in node.outputs))
        read = [value for node in nodes if node.outputs[0] in varying for value in node.inputs]
        settled = _downstream(common, nodes) - varying
        passed = [value for value in dict.fromkeys([*read, *outputs]) if value in settled]
        self.prelude = shared(Program(common, nodes, passed))
        rest = Program([*own, *passed, *hidden], nodes, outputs)
        self._body = Body(traced.record, rest, traced.state, traced.captured)
        self._is_worth_sharing = sum(bool(node.inputs) for node in rest.nodes) > _FEW_OPS and not any(
            is_in_place(node.outputs[0]) for node in rest.nodes
        )
        self.is_random = SEED in traced.state
        elements = _downstream(own, nodes)
        self.mixing = next((node for node in nodes if node.outputs[0] in elements and _mixes(node)), None)

    def __call__(self, arrays: Sequence[Tensor], from_prelude: Sequence[Tensor], repeated: bool) -> list[Tensor]:
        """Emit it. If it is `repeated` for other arrays, they may share one subgraph."""
        return (subgraph(self._replay) if repeated and self._is_worth_sharing else self._replay)(*arrays, *from_prelude)

    def _replay(self, *arguments: Tensor) -> list[Tensor]:
        current_record().observer = None
        return self._body.run(arguments)


def _downstream(
    sources: Sequence[Value], nodes: Sequence[Node], is_source: Callable[[Node], bool] = lambda node: False
) -> set[Value]:
    reached = set(sources)
    for node in nodes:
        if is_source(node) or not reached.isdisjoint(node.inputs):
            reached.update(node.outputs)
    return reached


def _mixes(node: Node) -> bool:
    largest = max(math.prod(value.shape) for value in node.inputs)
    return math.prod(node.outputs[0].shape) < largest or node.primitive.flops(node) > 0
