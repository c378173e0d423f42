"""Offloading: a variable that lives in a remote buffer is on the chip only while one phase of the step uses it."""

from __future__ import annotations

import dataclasses

from pag_ipu.control.scan.primitive import micro_batches
from pag_ipu.core.analyses import ancestors, producers
from pag_ipu.core.interpreter import in_place_of, reading, rewritten
from pag_ipu.core.origin import FORWARD, UPDATE
from pag_ipu.core.program import Program
from pag_ipu.core.record import Node, Value, current_record
from pag_ipu.core.tensor import Tensor
from pag_ipu.ops.chunks import gather_chunks
from pag_ipu.ops.placement import is_copy
from pag_ipu.ops.remote import remote_load, remote_store
from pag_ipu.passes.remat import is_repeatable, remade
from pag_ipu.passes.settings import PassSettings

# The trace reads such a variable once, and overwrites it as it would one on the chip.
load_variable = dataclasses.replace(remote_load, floats=True)


def offload(program: Program, settings: PassSettings) -> Program:
    loads = producers(node for node in program.nodes if node.primitive is load_variable)
    if not loads:
        return program
    derived = _derived(program)
    writes = [(node, node.outputs[0].storage) for node in program.nodes if node.outputs and node.written]
    last = {(x.first, node.origin.phase): node.outputs[0] for node, x in writes if x is not None and x.first in loads}
    stored = {value: loads[first].params["buffer"] for (first, _), value in last.items()}

    def visit(node: Node) -> Node | list[Tensor] | None:
        if node.primitive is micro_batches and not node.is_lowered:
            return _loading_for_itself(node, program, derived)
        if not node.outputs or node.outputs[0] not in stored:
            return None
        current_record().nodes.append(node)
        with in_place_of(node):
            remote_store(Tensor(node.outputs[0]), buffer=stored[node.outputs[0]])
        return [Tensor(node.outputs[0])]

    return _reloading(rewritten(program, visit))


def _derived(program: Program) -> set[Value]:
    """The offloaded variables, and the casts, views and copies of them that would otherwise stay on the chip."""
    found: set[Value] = set()
    constants = set(producers(node for node in program.nodes if not node.inputs and not node.primitive.pinned))
    for node in program.nodes:
        is_of_weights = not found.isdisjoint(node.inputs) and all(x in found or x in constants for x in node.inputs)
        is_cheap = is_of_weights and not node.primitive.costly and (is_copy(node) or is_repeatable(node))
        is_cheap |= is_of_weights and node.primitive is gather_chunks
        if node.primitive is load_variable or (is_cheap and node.origin.phase == FORWARD and node.outputs):
            found.update(node.outputs)
    return found


def _reloading(program: Program) -> Program:
    derived, makers = _derived(program), producers(program.nodes)

    def remakes(reader: Node, value: Value) -> bool:
        # By the time that the update reads what the forward pass made, it may have changed the variable.
        is_stale = reader.origin.phase == UPDATE and makers[value].primitive is not load_variable
        return not is_stale and derived.isdisjoint(reader.outputs)

    return Program(program.inputs, remade(program.nodes, derived, remakes), program.outputs)


def _loading_for_itself(node: Node, program: Program, derived: set[Value]) -> Node:
    """The loop, with what it took of the offloaded variables made in its body."""
    body = node.params["body"]
    fixed = node.params["carries"] + node.params["xs"]
    sunk = {inner: outer for inner, outer in list(zip(body.inputs, node.inputs))[fixed:] if outer in derived}
    # The variables on the chip stay outside.
    making = [x for x in ancestors(program.nodes, sunk.values()) if x.outputs[0] in derived]
    nodes = [dataclasses.replace(x, is_lowered=False) for x in making] + [reading(x, sunk) for x in body.nodes]
    kept = {inner: outer for inner, outer in zip(body.inputs, node.inputs) if inner not in sunk}
    body = _reloading(Program.closed(list(kept), nodes, [sunk.get(value, value) for value in body.outputs]))
    inputs = [kept.get(value, value) for value in body.inputs]
    return dataclasses.replace(node, inputs=tuple(inputs), params={**node.params, "body": body})
