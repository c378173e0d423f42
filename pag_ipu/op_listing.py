"""Reads the ops of a built graph, on either backend, for the cost model. PopXL's public API has no list of them."""

from __future__ import annotations

import math
import re
from typing import Any, Iterable, NamedTuple, Sequence

import numpy as np

from pag_ipu.backend import NAME, ipu_of, popxl


class EmittedTensor:
    """A tensor as the cost model sees it. With `is_constant`, the SDK works it out on the host."""

    __slots__ = ("id", "shape", "dtype", "bytes", "ipu", "is_constant")

    def __init__(self, id: str, shape: Iterable[int], dtype: str, ipu: int, is_constant: bool = False) -> None:
        self.id, self.shape, self.dtype, self.ipu, self.is_constant = id, tuple(shape), dtype, ipu, is_constant
        self.bytes = math.prod(self.shape) * np.dtype(dtype).itemsize

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


class EmittedOp(NamedTuple):
    """A PopXL op, by the name of the function that makes it. It runs one of its `graphs`, so many `times`."""

    name: str
    inputs: Sequence[EmittedTensor]
    outputs: Sequence[EmittedTensor]
    writes: bool = False
    is_view: bool = False
    graphs: Sequence[Any] = ()
    times: int = 1


def ops_of(graph: Any) -> Sequence[Any]:
    """A list that grows with the ops of a graph."""
    if NAME == "emulator":
        return graph._ops
    ops = list(graph._pb_graph.getOps())
    graph.register_op_created_hook(ops.append)
    return ops


def keep(graph: Any) -> None:
    """Have `emitted` list the graph as it is now, before the SDK merges its transfers into one op."""
    if NAME == "sdk":
        vars(graph)["pag_listing"] = emitted(graph)


def emitted(graph: Any) -> tuple[list[EmittedTensor], list[EmittedOp], list[EmittedTensor]]:
    """The inputs, ops and outputs of a graph. On the SDK, ask before there is a session, which changes them."""
    if "pag_listing" in vars(graph):
        return vars(graph)["pag_listing"]
    known: dict[Any, EmittedTensor] = {}

    def of_emulator(tensors: Iterable[Any]) -> list[EmittedTensor]:
        return [
            known.get(id(t))
            or known.setdefault(id(t), EmittedTensor(t._name, t._shape, t._dtype.name, t._ipu or 0, t._folded))
            for t in tensors
        ]

    def of_sdk(tensors: Iterable[Any], is_folded: bool = False) -> list[EmittedTensor]:
        for t in [t for t in tensors if t.id not in known]:
            shown, is_constant = popxl.Tensor._from_pb_tensor(t), is_folded or t.tensor_type() == "Const"
            known[t.id] = EmittedTensor(shown.name, shown.shape, shown.dtype.name, ipu_of(shown) or 0, is_constant)
        return [known[t.id] for t in tensors]

    def op_of_sdk(op: Any) -> EmittedOp:
        name = re.sub(r"(?<!^)(?=[A-Z])", "_", op.opType().replace("Inplace", "")).lower()
        inputs, name = of_sdk(op.getInputTensors()), _SDK_NAMES.get(name, name)
        outputs = of_sdk(op.getOutputTensors(), name in _FOLDED and all(t.is_constant for t in inputs))
        # PopXL puts a loop's body inside a graph that only calls it.
        callers = [x for called in op.getCalledGraphs() for x in called.getOps()] if name == "repeat" else [op]
        graphs = [popxl.Graph._from_pb(called) for caller in callers for called in caller.getCalledGraphs()]
        # A transfer fills a tensor that PopXL has just made for it.
        writes = "load" not in name and any(map(op.modifiesIndex, op.getInputIndexMap()))
        is_view = op.opType() in ("ReshapeInplace", "TransposeInplace", "SliceInplace", "ConcatInplace")
        return EmittedOp(
            name, inputs, outputs, writes, is_view, graphs, op.getTripCountValue() if name == "repeat" else 1
        )

    if NAME == "sdk":
        ops = list(map(op_of_sdk, graph._pb_graph.getOps()))
        return of_sdk([t._pb_tensor for t in graph.inputs]), ops, of_sdk([t._pb_tensor for t in graph.outputs])
    ops = [
        EmittedOp(
            op.name if op.name == "ipu_copy" else op.kind,
            of_emulator(op.inputs),
            of_emulator(op.outputs),
            bool(op.writes),
            op.is_view,
            op.called_graphs,
            op.attrs["count"] if op.kind == "repeat" else 1,
        )
        for op in graph._ops
    ]
    return of_emulator(graph._inputs), ops, of_emulator(graph._outputs)


_SDK_NAMES = {"mat_mul": "matmul", "loop": "repeat", "if": "conditional", "subtract": "sub"}
_FOLDED = [
    "add",
    "sub",
    "mul",
    "div",
    "fmod",
    "floor",
    "cast",
    "identity",
    "gather",
    "concat",
    "reshape",
    "slice",
    "transpose",
]
