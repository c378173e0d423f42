"""Two programs as PopXL's `conditional`.

Unlike a call, that op does not look inside its graphs to place a tensor: its results are on its own IPU, and it draws
a variable that it reads there. So it is put where most of its results belong, and the others are copied out and back.
"""

from __future__ import annotations

from collections import Counter
from typing import Any, Sequence

from pag_ipu.backend import allow_conditionals, ipu_of, popxl
from pag_ipu.control.emission import distinct, inputs_like, new_graph, ordered, replay, set_outputs
from pag_ipu.core.origin import beside_sequence, placed
from pag_ipu.core.primitive import nbytes
from pag_ipu.core.program import Program
from pag_ipu.ops.placement import current_ipu


def emit_conditional(pred: Any, programs: Sequence[Program], inputs: Sequence[Sequence[Any]]) -> list[Any]:
    allow_conditionals(popxl.gir())
    ipus = [a.ipu if a.ipu is not None else b.ipu for a, b in zip(*[program.outputs for program in programs])]
    weights: Counter[int] = Counter()
    for value, ipu in zip(programs[0].outputs, ipus):
        weights[current_ipu() if ipu is None else ipu] += nbytes(value)
    home = max(weights, key=weights.__getitem__, default=None)

    graphs = []
    for program in programs:
        with new_graph("branch") as graph:
            inner = [_held(x, value.ipu, home) for x, value in zip(inputs_like(program.inputs), program.inputs)]
            results = [_copied(y, home) for y in replay(program, inner)]
            with placed(home):
                set_outputs(results)
        graphs.append(graph)
    with ordered(*programs):
        operands = [
            distinct([_held(x, value.ipu, home) for x, value in zip(own, program.inputs)])
            for own, program in zip(inputs, programs)
        ]
        pred = _copied(pred, home)
        with placed(home):
            results = popxl.ops.conditional(pred, *graphs, *operands)
        return [_copied(y, ipu) for y, ipu in zip(results, ipus)]


def _copied(x: Any, ipu: int | None) -> Any:
    source = ipu_of(x)
    return x if source is None or ipu in (None, source) else popxl.ops.ipu_copy(x, ipu, source)


def _held(x: Any, ipu: int | None, home: int | None) -> Any:
    """A view that keeps `x` on `ipu`, since what an op produces is not moved by its readers."""
    if ipu in (None, home) or not x.nelms:
        return x
    with placed(ipu), beside_sequence():
        return popxl.ops.reshape_(x, x.shape)
