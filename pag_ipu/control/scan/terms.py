"""How a step's term joins its sum in place: piece by piece, with no cast, product or table made on the way."""

from __future__ import annotations

import functools
from collections import Counter
from typing import Callable, Container, Iterator, NamedTuple

from pag_ipu.backend import popxl
from pag_ipu.control.scan.loop import Loop
from pag_ipu.core.definition import Role
from pag_ipu.core.record import Node, Value
from pag_ipu.core.tensor import Tensor
from pag_ipu.ops import buffers
from pag_ipu.ops.lookup import index_add
from pag_ipu.ops.operands import convert


class Piece(NamedTuple):
    """`add(total, *operands)` adds it to the sum."""

    operands: tuple[Value, ...]
    add: Callable[..., None]


class Terms:
    """The terms of a loop."""

    def __init__(self, loop: Loop) -> None:
        self._of_halves = 1 / loop.length if loop.style.averages_halves else 1.0
        uses = Counter([*loop.body.outputs, *[value for node in loop.body.nodes for value in node.inputs]])
        self._makers = {
            node.outputs[0]: node for node in loop.body.nodes if len(node.outputs) == 1 == uses[node.outputs[0]]
        }

    def pieces(self, term: Value, nodes: Container[Node]) -> list[Piece]:
        """It looks only through these nodes, which are those that run beside the sum."""
        if not term.dtype.is_floating_point:
            return [Piece((term,), buffers.accumulate)]
        return list(self._pieces(term, nodes, self._of_halves if term.dtype == popxl.float16 else 1.0))

    def _pieces(self, value: Value, nodes: Container[Node], number: float) -> Iterator[Piece]:
        pending: list[tuple[Value, tuple[Value, ...]]] = [(value, ())]
        while pending:
            value, factors = pending.pop()
            node = self._makers[value] if self._makers.get(value) in nodes else None
            role, inputs = (None, ()) if node is None else (node.primitive.role, node.inputs)
            if role is Role.CAST and inputs[0].dtype.is_floating_point:
                pending.append((inputs[0], factors))
            elif role is Role.SUM and all(x.shape == value.shape for x in inputs):
                pending += [(x, factors) for x in inputs]
            elif role is Role.SCALED and inputs[0].shape and not inputs[1].shape and value.dtype == popxl.float32:
                pending.append((inputs[0], (*factors, inputs[1])))
            elif node is not None and node.primitive is index_add:
                pending.append((inputs[0], factors))
                yield Piece((*inputs[1:], *factors), functools.partial(_add_rows, number))
            elif role is not Role.ZEROS:
                yield Piece((value, *factors), functools.partial(_add, number))


def _factor(number: float, factors: tuple[Tensor, ...]) -> tuple[list[Tensor], dict[str, float]]:
    if not factors:
        return [], {} if number == 1 else {"f": number}
    product = functools.reduce(Tensor.__mul__, factors)
    return [product if number == 1 else product * number], {}


def _add(number: float, total: Tensor, x: Tensor, *factors: Tensor) -> None:
    tensors, numbers = _factor(number, factors)
    buffers.accumulate(total, x, *tensors, **numbers)


def _add_rows(number: float, total: Tensor, indices: Tensor, rows: Tensor, *factors: Tensor) -> None:
    for factor in [*factors, *[number] * (number != 1)]:
        rows = rows * factor
    buffers.accumulate_rows(total, convert(rows, total.dtype), indices)
