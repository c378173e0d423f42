"""Two programs as PopXL's `conditional`.

Unlike a call, that op does not look inside its graphs to place a tensor: its results are on its own IPU, and it draws
a variable that it reads there. So it is put where most of its results belong, and the others are copied out and back.
"""

from __future__ import annotations

from collections import Counter
from typing import Any, Sequence

from pag_ipu.backend import popxl
from pag_ipu.control.tracing import split
from pag_ipu.core import lowering
from pag_ipu.core.analyses import nbytes
from pag_ipu.core.origin import placed
from pag_ipu.core.program import programs_of
from pag_ipu.core.record import Node, Value


def lower_cond(outer: lowering.Lowering, node: Node, pred: Any, *inputs: Any) -> list[Any]:
    lowering.allow_conditionals()
    programs = programs_of(node)
    weights: Counter[Any] = Counter()
    for value in programs[0].outputs:
        weights[value.ipu] += nbytes(value)
    home = max(weights, key=weights.__getitem__)

    graphs, operands = [], []
    for program, own in zip(programs, split(inputs, len(programs[0].inputs))):
        with lowering.new_graph("branch") as inner:
            results = inner.run(program, _held(lowering.inputs_like(own), program.inputs, home))
            moved = [_copied(y, home, value.ipu) for y, value in zip(results, program.outputs)]
            lowering.set_outputs(moved, [home] * len(moved))
        graphs.append(inner.graph)
        operands.append(lowering.distinct(_held(own, program.inputs, home), [value.ipu for value in program.inputs]))
    pred = _copied(pred, home, node.inputs[0].ipu)
    with placed(home):
        results = popxl.ops.conditional(pred, *graphs, *operands)
    return [_copied(y, value.ipu, home) for y, value in zip(results, programs[0].outputs)]


def _copied(x: Any, destination: int | None, source: int | None) -> Any:
    return x if destination == source else popxl.ops.ipu_copy(x, destination, source)


def _held(tensors: Sequence[Any], values: Sequence[Value], home: int) -> list[Any]:
    """Views that keep tensors on their own IPUs, since what an op produces is not moved by its readers."""
    held = []
    for x, value in zip(tensors, values):
        with placed(value.ipu), lowering.beside_sequence():
            held.append(x if value.ipu == home or not x.nelms else popxl.ops.reshape_(x, x.shape))
    return held
