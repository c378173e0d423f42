"""In-place updates: state that changes by a few rows, as a KV cache does, is not copied. A failed check undoes them."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

from pag_ipu.core.analyses import producers, readers
from pag_ipu.core.definition import Role
from pag_ipu.core.interpreter import in_place_of, rewritten
from pag_ipu.core.program import Program
from pag_ipu.core.record import Node, Value
from pag_ipu.core.tensor import Tensor
from pag_ipu.ops.inplace import copy_into
from pag_ipu.ops.logic import where
from pag_ipu.ops.row_updates import row_of, with_row, with_row_
from pag_ipu.passes.settings import PassSettings


class _Chain(NamedTuple):
    """The `updates` that lead from a variable to its new value, which is written unless `go` is false."""

    updates: list[Node]
    go: Value | None


def update_in_place(program: Program, settings: PassSettings) -> Program:
    if not any(node.primitive is with_row for node in program.nodes):
        return program
    chains = _chains(program)
    updates = {node.outputs[0] for chain in chains.values() for node in chain.updates}
    old_rows: dict[Value, tuple[Tensor, Tensor]] = {}

    def visit(node: Node) -> Node | list[Tensor] | None:
        result = node.outputs[0] if node.outputs else None
        with in_place_of(node):
            if result in updates:
                x, index, _ = map(Tensor, node.inputs)
                old_rows[result] = index, row_of(x, index, **node.params)
                return dataclasses.replace(node, primitive=with_row_, effect=True)
            if result not in chains:
                return None
            steps, go = chains[result]
            x = Tensor(steps[-1].outputs[0])
            if go is None:
                return [x]
            for step in reversed(steps):
                index, old = old_rows[step.outputs[0]]
                x = with_row_(x, index, where(Tensor(go), row_of(x, index, **step.params), old), **step.params)
            return [x]

    return rewritten(program, visit)


def _chains(program: Program) -> dict[Value, _Chain]:
    """By the result of each write that ends one."""
    makers, read_by = producers(program.nodes), readers(program.nodes)
    turns, chains = {node: turn for turn, node in enumerate(program.nodes)}, {}
    for write in [node for node in program.nodes if node.primitive is copy_into and not node.is_lowered]:
        (variable, new), choice, go = write.inputs, makers.get(write.inputs[1]), None
        if choice is not None and choice.primitive.role is Role.CHOICE and choice.inputs[2] is variable:
            go, new = choice.inputs[:2]
            if go.shape or len(read_by[choice.outputs[0]]) > 1:
                continue
        later = write
        updates: list[Node] = []
        # Each version must have been read for the last time when the next takes its place.
        while all(turns[x] < turns[later] or x in (later, write, go and choice) for x in read_by[new]):
            if new is variable and updates:
                chains[write.outputs[0]] = _Chain(updates[::-1], go)
            if new not in makers:
                break
            later = makers[new]
            if later.primitive is not with_row or later.is_lowered or later.inputs[0] is later.inputs[2]:
                break
            updates.append(later)
            new = later.inputs[0]
    return chains
