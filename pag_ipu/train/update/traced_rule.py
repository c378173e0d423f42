"""An optimiser's rule, traced once for each shape, with its work on scalars set apart to be done once for all."""

from __future__ import annotations

import math
from typing import Callable, Sequence

from pag_ipu.control.sharing import shared
from pag_ipu.control.subgraphs import subgraph
from pag_ipu.control.tracing import Body, split, trace
from pag_ipu.core.analyses import descendants
from pag_ipu.core.program import Program
from pag_ipu.core.record import Node, Spec
from pag_ipu.core.tensor import Tensor
from pag_ipu.ops.random import SEED
from pag_ipu.train.update.fused import is_in_place

Function = Callable[["list[Tensor]", "list[Tensor]"], Sequence[Tensor]]

# With no more ops than this, a call and the copies that it makes would save nothing.
_FEW_OPS = 4


class TracedRule:
    """`function(arrays, scalars)`, for tensors like these on one IPU.

    Attributes:
        prelude: what depends on the scalars alone. Rules that have equal ones have the same.
        is_random: it draws from the hidden seed.
        mixing: a node through which one element's result depends on other elements, if one can be told by its sizes.
    """

    def __init__(self, function: Function, arrays: Sequence[Tensor], scalars: Sequence[Tensor], ipu: int) -> None:
        specs = [Spec(x.shape, x.dtype, ipu) for x in (*arrays, *scalars)]
        traced = trace(lambda inputs: function(*split(inputs, len(arrays))), specs)
        nodes, outputs = traced.program.nodes, traced.program.outputs
        own, common, hidden = split(traced.program.inputs, len(arrays), len(scalars))
        shaped = [x for node in nodes if any(output.shape for output in node.outputs) for x in node.outputs]
        varying = descendants(nodes, [*own, *hidden, *shaped])
        read = [value for node in nodes if node.outputs[0] in varying for value in node.inputs]
        settled = descendants(nodes, common) - varying
        passed = [value for value in dict.fromkeys([*read, *outputs]) if value in settled]
        self.prelude = shared(Program(common, nodes, passed))
        rest = Program([*own, *passed, *hidden], nodes, outputs)
        self._body = Body(traced.record, rest, traced.state, traced.captured)
        self._is_worth_sharing = sum(bool(node.inputs) for node in rest.nodes) > _FEW_OPS and not any(
            is_in_place(node.outputs[0]) for node in rest.nodes
        )
        self.is_random = SEED in traced.state
        elements = descendants(nodes, own)
        self.mixing = next((node for node in nodes if node.outputs[0] in elements and _mixes(node)), None)

    def __call__(self, arrays: Sequence[Tensor], from_prelude: Sequence[Tensor], repeated: bool) -> list[Tensor]:
        """Emit it. If it is `repeated` for other arrays, they may share one subgraph."""
        return (subgraph(self._replay) if repeated and self._is_worth_sharing else self._replay)(*arrays, *from_prelude)

    def _replay(self, *arguments: Tensor) -> list[Tensor]:
        return self._body.run(arguments)


def _mixes(node: Node) -> bool:
    largest = max(math.prod(value.shape) for value in node.inputs)
    return math.prod(node.outputs[0].shape) < largest or node.primitive.flops(node) > 0
