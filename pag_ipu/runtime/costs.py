"""What one node of a record costs a replica: arithmetic, and bytes received."""

from __future__ import annotations

import math
from typing import Callable, Iterator, Sequence

import numpy as np

from pag_ipu.core.program import Program, programs_of
from pag_ipu.core.record import Node, Value


def size(value: Value) -> int:
    return math.prod(value.shape)


def nbytes(value: Value) -> int:
    return size(value) * np.dtype(value.dtype.as_numpy()).itemsize


def _convolution(result: Value, weight: Value) -> int:
    return 2 * size(result) * math.prod(weight.shape[1:])


def _pairs(node: Node) -> int:
    a, b = node.inputs[-2:]
    return size(a) * b.shape[0]


_FLOPS: dict[str, Callable[[Node], int]] = {
    "matmul": lambda node: 2 * size(node.outputs[0]) * node.inputs[0].shape[-1],
    "conv": lambda node: _convolution(node.outputs[0], node.inputs[1]),
    "conv_transpose": lambda node: _convolution(node.inputs[0], node.inputs[1]),
    "conv_weight_grad": lambda node: _convolution(node.inputs[1], node.outputs[0]),
    "distance": lambda node: 3 * _pairs(node),
    "distance_pull": lambda node: (2 + len(node.outputs)) * _pairs(node),
    "distance_push": lambda node: 4 * _pairs(node),
}


def flops(node: Node) -> int:
    """Products, convolutions and distances, with a multiply-add as two. Elementwise work is left out."""
    return _FLOPS[node.primitive.name](node) if node.primitive.name in _FLOPS else 0


def _ring(node: Node) -> float:
    return nbytes(node.inputs[0]) * (1 - 1 / node.params["group"].size)


def _pages(node: Node, indices: Value) -> int:
    table = node.params["table"]
    return size(indices) * table.page_rows * math.prod(table.shape[1:]) * 4


_RECEIVED: dict[str, Callable[[Node], float]] = {
    "all_gather": lambda node: nbytes(node.outputs[0]) - nbytes(node.inputs[0]),
    "all_reduce": lambda node: 2 * _ring(node),
    "reduce_scatter": _ring,
    "all_to_all": lambda node: nbytes(node.inputs[0]) * sum((p - 1) ** 2 / p for p in node.params["rounds"]),
    "ipu_copy": lambda node: nbytes(node.inputs[0]),
    "ipu_all_reduce": lambda node: 2 * nbytes(node.inputs[0]) * (len(node.inputs) - 1),
    "remote_load": lambda node: nbytes(node.outputs[0]),
    "remote_rows": lambda node: _pages(node, node.inputs[1]),
    "remote_add": lambda node: 2 * _pages(node, node.inputs[0]),
}


def moved(node: Node) -> tuple[str, int] | None:
    """The kind of transfer that a node makes, and its bytes: those that a replica receives, or swaps out."""
    if node.params.get("swaps"):
        stored = node.params["body"].outputs[-len(node.params["swaps"]) :]
        return "remote_store", node.params["length"] * sum(map(nbytes, stored))
    name = node.primitive.name
    return (name, round(_RECEIVED[name](node))) if name in _RECEIVED else None


def executed(nodes: Sequence[Node], times: int = 1) -> Iterator[tuple[Node, int]]:
    """Each node, those of bodies too, with the number of times that it runs. Of two branches, the costlier."""
    for node in nodes:
        yield node, times
        if programs_of(node):
            yield from executed(max(programs_of(node), key=_weight).nodes, times * node.params.get("length", 1))


def _weight(program: Program) -> tuple[int, int]:
    return sum(flops(node) * times for node, times in executed(program.nodes)), len(program.nodes)
