"""The forward-mode walk."""

from __future__ import annotations

from typing import Sequence

from pag_ipu.core.analyses import ancestors
from pag_ipu.core.library import library
from pag_ipu.core.origin import attributed, placed
from pag_ipu.core.primitive import Call, Tangent
from pag_ipu.core.record import Node, Tracker, Value
from pag_ipu.core.tensor import Tensor


def push_forward(
    tracker: Tracker, nodes: Sequence[Node], seeds: dict[Value, Tensor], outputs: Sequence[Value]
) -> list[Tangent]:
    """Emit the tangents of `outputs`, given those of the tracker's leaves."""
    tangents = dict(seeds)
    for node in ancestors(nodes, outputs, known=seeds):
        incoming = [
            tangents.get(value) if node.primitive.differentiates(position) else None
            for position, value in enumerate(node.inputs)
        ]
        if all(tangent is None for tangent in incoming) or not any(tracker in out.trackers for out in node.outputs):
            continue
        with attributed(node.origin), placed(node.ipu):
            if node.primitive.jvp is None:
                raise NotImplementedError(f"forward mode needs a jvp rule, and '{node.primitive.name}' has none")
            for output, tangent in zip(node.outputs, node.primitive.jvp(Call.of(node), incoming)):
                if tangent is not None:
                    tangents[output] = library.broadcast_to(library.cast(tangent, output.dtype), output.shape)
    return [Tensor(tangents[output]._value) if output in tangents else None for output in outputs]
