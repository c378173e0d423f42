"""What a built program will cost, read from its record before anything is compiled."""

from __future__ import annotations

import os
from collections import Counter
from pathlib import Path
from typing import NamedTuple, Sequence

from pag_ipu.core.record import Node, Value
from pag_ipu.runtime import costs, liveness
from pag_ipu.runtime.drawing import page
from pag_ipu.runtime.executable import Executable

NOTE = (
    "This is an estimate, for one step on one replica. Memory leaves out code, exchange buffers and the temporaries "
    "inside an op. FLOPs are those of products, convolutions and distances."
)
_MOST_SAVED = 10


class Transfer(NamedTuple):
    """`bytes` is the total over the times that it runs. For a collective, it is what one replica receives."""

    kind: str
    bytes: int
    phase: str
    source: str


class Saved(NamedTuple):
    """A result of the forward pass that the backward pass reads."""

    tensor: str
    bytes: int
    source: str


def phase_of(node: Node) -> str:
    return "backward" if node.origin.backward else "update" if node.origin.op.startswith("Trainer.") else "forward"


class Report:
    """Print it for a table, or call `save_html`.

    Attributes:
        ops: by phase, which is "forward", "backward" or a trainer's "update", how many ops run.
        flops: by phase. A loop counts all its steps, and a branch its costlier side.
        collectives: each transfer between replicas, between IPUs, or to or from a remote buffer.
        streams: each argument and result, as a transfer from or to the host.
        peak_bytes: by IPU, the most that is live at once, with variables and arguments.
        saved: the largest saved tensors.
    """

    def __init__(self, executable: Executable) -> None:
        outputs = [port.value for port in executable.outputs]
        self._nodes = liveness.running_nodes(executable.record.nodes, outputs)
        self.ops, self.flops = {"forward": 0, "backward": 0}, {"forward": 0, "backward": 0}
        self.collectives: list[Transfer] = []
        for outer in self._nodes:
            for node, times in costs.executed([outer]):
                self._count(node, times, phase_of(outer if outer.origin.backward else node))
        self.streams = [
            Transfer(kind, costs.nbytes(port.value), "", str(port.value))
            for kind, ports in (("host_load", executable.inputs), ("host_store", executable.outputs))
            for port in ports
        ]
        resident: Counter[int] = Counter({0: 0})
        for value in {value for node in self._nodes for value in node.inputs if value.node is None}:
            if value.storage is None or value.storage.replaced is None:
                resident[value.ipu or 0] += costs.nbytes(value)
        self._memory = [resident + moment for moment in liveness.timeline(self._nodes, outputs)] or [resident]
        ipus = sorted({0, *[ipu for moment in self._memory for ipu in moment]})
        self.peak_bytes = {ipu: max(moment[ipu] for moment in self._memory) for ipu in ipus}
        self.saved = _largest_saved(self._nodes)

    def _count(self, node: Node, times: int, phase: str) -> None:
        computes = bool(node.inputs) and (not node.outputs or node.outputs[0].raw is not node.inputs[0].raw)
        self.ops[phase] = self.ops.get(phase, 0) + times * computes
        self.flops[phase] = self.flops.get(phase, 0) + times * costs.flops(node)
        transfer = costs.moved(node)
        if transfer is not None:
            self.collectives.append(Transfer(transfer[0], transfer[1] * times, phase, str(node.origin)))

    def _tables(self) -> dict[str, list[Sequence[object]]]:
        """By title, a header and then the rows."""
        work = [(phase, self.ops[phase], self.flops[phase]) for phase in self.ops]
        streams = [(stream.kind, stream.bytes, stream.source) for stream in self.streams]
        tables: dict[str, list[Sequence[object]]] = {
            "Work": [("phase", "ops", "FLOPs"), *work],
            "Collectives and copies": [("kind", "bytes", "phase", "made by"), *self.collectives],
            "Streams": [("kind", "bytes", "tensor"), *streams],
            "Peak live memory": [("IPU", "bytes"), *self.peak_bytes.items()],
            "Largest saved tensors": [("tensor", "bytes", "made by"), *self.saved],
        }
        return {title: rows for title, rows in tables.items() if len(rows) > 1}

    def __str__(self) -> str:
        return "\n\n".join([*[f"{title}\n{_aligned(rows)}" for title, rows in self._tables().items()], NOTE])

    __repr__ = __str__

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """Write one page that needs no other file, with the tables, memory over time, and the graph."""
        phases = list(map(phase_of, self._nodes))
        Path(path).write_text(page(NOTE, self._tables(), self._nodes, phases, self._memory), encoding="utf-8")


def _largest_saved(nodes: Sequence[Node]) -> list[Saved]:
    found: dict[int, Value] = {}
    for node in nodes:
        for value in node.inputs if node.origin.backward else ():
            if value.node is not None and value.storage is None and phase_of(value.node) == "forward":
                found.setdefault(id(value.raw), value)
    largest = sorted(found.values(), key=costs.nbytes, reverse=True)[:_MOST_SAVED]
    return [Saved(str(value), costs.nbytes(value), str(value.node.origin)) for value in largest if value.node]


def _aligned(rows: Sequence[Sequence[object]]) -> str:
    numeric = [isinstance(cell, int) for cell in rows[1]]
    cells = [[f"{cell:,}" if isinstance(cell, int) else str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells)]
    return "\n".join(
        "".join(f"  {cell:{'>' if right else '<'}{width}}" for cell, width, right in zip(row, widths, numeric)).rstrip()
        for row in cells
    )
