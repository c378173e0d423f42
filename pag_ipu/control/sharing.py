"""Finds out when two traces are the same program, so that they can share one PopXL graph."""

from __future__ import annotations

from typing import Any, Hashable

from pag_ipu.core.inference import hashable
from pag_ipu.core.program import Program
from pag_ipu.core.record import Node
from pag_ipu.core.scope import current_scope


def shared(program: Program) -> Program:
    """The first program of this graph that does the same."""
    if "shared" not in program.derived:
        numbers: dict[Any, Hashable] = {value: number for number, value in enumerate(program.inputs)}
        steps: list[Hashable] = [(value.shape, value.dtype.name, value.ipu, value.hooks) for value in program.inputs]
        for number, node in enumerate(program.nodes, len(steps)):
            sources = tuple([numbers[value] for value in node.inputs])
            hooks = tuple([output.hooks for output in node.outputs])
            steps.append((operation_of(node), sources, node.detached, hooks, node.origin[:2], node.origin.phase))
            for place, output in enumerate(node.outputs):
                numbers.setdefault(output, (number, place))
        signature = (tuple(steps), tuple([numbers[value] for value in program.outputs]))
        program.derived["shared"] = current_scope().shared.setdefault(signature, program)
    return program.derived["shared"]


def operation_of(node: Node) -> Hashable:
    """Equal for nodes that build the same PopXL ops from inputs of the same types."""
    params = {key: shared(x) if isinstance(x, Program) else x for key, x in node.params.items()}
    return node.primitive, hashable(params), node.ipu
