"""PopART's fused gradient ops, which `autodiff` gives for a graph of one op."""

from __future__ import annotations

from typing import NamedTuple, Sequence

from .._program import Op
from ..context import ipu
from ..graph import Graph
from ..tensor import Tensor, graph_input, graph_output

# After the gradient, each reads these inputs and then these outputs of its forward op.
_READS: dict[str, tuple[Sequence[int], Sequence[int]]] = {
    **dict.fromkeys(["gelu", "geluerf", "swish"], ([0], [])),
    "softmax": ([], [0]),
    "group_norm": ([0, 1], [1, 2]),
    "average_pool": ([0], [0]),
}


class Built(NamedTuple):
    graph: Graph
    saved: list[Tensor]


def build(graph: Graph, provided: Sequence[Tensor], required: Sequence[Tensor]) -> Built | None:
    """The gradient graph, if `graph` is one such op on its own inputs."""
    if len(graph._ops) != 1 or graph.name.startswith("pag_kernel"):
        return None
    (op,) = graph._ops
    is_whole = list(op.inputs) == list(graph.inputs) == list(required) and list(provided) == [op.outputs[0]]
    if op.name not in _READS or op.problem or op.writes or not is_whole:
        return None
    inputs, outputs = _READS[op.name]
    saved = [*[op.inputs[place] for place in inputs], *[op.outputs[place] for place in outputs]]
    with graph.ir.create_empty_graph(f"bwd_{graph.name}") as backward, ipu(op.ipu):
        g = graph_input(provided[0].shape, provided[0].dtype, f"Gradient___{provided[0].name}")
        gradient = Op(f"{op.kind}_grad", [g, *[graph_input(t.shape, t.dtype, t.name) for t in saved]], op.attrs)
        for t in required:
            graph_output(gradient.output_like(t, f"Gradient___{t.name}"))
    return Built(backward, saved)
