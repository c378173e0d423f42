"""Changes to finished graphs, which a transform needs and the public API lacks."""

from __future__ import annotations

from contextlib import contextmanager
from typing import Iterator, Sequence

from .._program import Op, is_tensor
from ..context import _setting, ipu
from ..graph import Graph
from ..tensor import Tensor


@contextmanager
def plain_context() -> Iterator[None]:
    """A transform's ops take no name scope or tile set from the block that it is called in."""
    with _setting("_name_scope", []), _setting("_io_tile_set", False):
        yield


def call_sites(graph: Graph) -> list[Op]:
    """The calls, loops and conditionals that run `graph`."""
    parents = (graph.main_graph, *graph.ir._subgraphs)
    return [op for parent in parents for op in parent._ops if any(graph is callee for callee in op.called_graphs)]


def _add_output(op: Op, like: Tensor, name: str) -> None:
    t = op.output_like(like, name)
    if like._ipu is not None:
        t._ipu, t._tile_set = like._ipu, like._tile_set


def append_outputs(graph: Graph, tensors: Sequence[Tensor]) -> None:
    """Give a graph more outputs, and the calls to it more results."""
    graph._outputs += tensors
    for op in call_sites(graph):
        if op.kind == "call":
            for t in graph._outputs[len(op.outputs) :]:
                _add_output(op, t, "autodiff_output")


def apply_again(op: Op, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """Add to the current graph an op that does to `inputs` what `op`, which overwrites nothing, does to its own."""
    named = iter(inputs[op.positional :])
    attrs = {key: next(named) if is_tensor(value) else value for key, value in op.attrs.items()}
    with ipu(op.ipu):
        again = Op(op.kind, inputs[: op.positional], attrs, name=op.name, problem=op.problem)
    for t in op.outputs:
        _add_output(again, t, t.name)
    return again.outputs
