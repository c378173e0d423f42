"""Views: a reshape, transpose, slice or concatenation shares its inputs' memory, where no write could show through."""

from __future__ import annotations

import dataclasses
from collections import Counter, defaultdict
from typing import Sequence

from pag_ipu.core.analyses import size
from pag_ipu.core.interpreter import everywhere
from pag_ipu.core.program import Program
from pag_ipu.core.record import Node, Value
from pag_ipu.passes.settings import PassSettings


def use_views(program: Program, settings: PassSettings) -> Program:
    return everywhere(program, _with_views)


def _with_views(program: Program) -> Program:
    nodes = list(program.nodes)
    candidates = [node for node in nodes if node.primitive.emit_view and not node.is_lowered]
    if not candidates:
        return program
    memory, writes = writes_of(nodes)
    last_read = _last_reads(program)
    written = {value for node in nodes for value in node.written}
    shown: Counter[Value] = Counter()
    for node in candidates:
        shown[node.inputs[0]] += sum(map(size, node.outputs))
    given, leaving = set(program.inputs), set(program.outputs)
    bases: dict[Value, set[Value]] = {}
    for turn, node in enumerate(nodes):
        if not node.primitive.emit_view or node.is_lowered or not written.isdisjoint(node.outputs):
            continue
        parts = [bases.get(value) or {first_version(value, memory)} for value in node.inputs]
        shared = set().union(*parts)
        end, source = max(last_read.get(value, turn) for value in node.outputs), node.inputs[0]
        is_overwritten = any(turn < write <= end for base in shared for write in writes.get(base, ()))
        returns_input = not leaving.isdisjoint(node.outputs) and not given.isdisjoint(shared)
        # A small slice would keep all of its source alive.
        is_wasteful = 2 * shown[source] < size(source) and not all(x in given or x.storage for x in shared)
        overlaps = len(shared) < sum(map(len, parts))
        if not (is_overwritten or returns_input or is_wasteful or overlaps):
            nodes[turn] = dataclasses.replace(node, is_view=True)
            bases.update(dict.fromkeys(node.outputs, shared))
    return Program(program.inputs, nodes, program.outputs)


def first_version(value: Value, memory: dict[Value, Value]) -> Value:
    return memory.get(value) or (value if value.storage is None else value.storage.first)


def writes_of(nodes: Sequence[Node]) -> tuple[dict[Value, Value], dict[Value, list[int]]]:
    """For a later version of some memory, the first. For a first, the turns at which it is overwritten."""
    memory: dict[Value, Value] = {}
    writes: dict[Value, list[int]] = defaultdict(list)
    for turn, node in enumerate(nodes):
        # A user's PopXL calls get variables themselves, and may write to them.
        for value in [x for x in node.inputs if x.storage] if node.primitive.users_calls else node.written:
            writes[first_version(value, memory)].append(turn)
        if node.primitive.lower is None and node.outputs and node.written:
            memory[node.outputs[0]] = first_version(node.inputs[0], memory)
    return memory, writes


def _last_reads(program: Program) -> dict[Value, int]:
    """The last turn at which each value may be read, itself or through views of it."""
    last = dict.fromkeys(program.outputs, len(program.nodes))
    for turn, node in reversed(list(enumerate(program.nodes))):
        end = max([last.get(value, turn) for value in node.outputs]) if node.primitive.emit_view else turn
        for value in node.inputs:
            last[value] = max(end, last.get(value, end))
    return last
