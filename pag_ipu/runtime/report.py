"""What a built program will cost, read from its record before anything is compiled."""

from __future__ import annotations

import os
from collections import Counter
from pathlib import Path
from typing import NamedTuple, Sequence

from pag_ipu.core.record import Node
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
        outline = liveness.Outline(executable)
        self._steps = outline.main
        self.ops, self.flops = {"forward": 0, "backward": 0}, {"forward": 0, "backward": 0}
        self.collectives: list[Transfer] = []
        for step in outline.steps:
            if step.times:
                self._count(step.node, step.times, step.phase)
        self.streams = [
            Transfer(kind, costs.nbytes(port.value), "", str(port.value))
            for kind, ports in (("host_load", executable.inputs), ("host_store", executable.outputs))
            for port in ports
        ]
        levels = outline.levels()
        self._memory = [
            Counter({ipu: int(levels[ipu, step.index : step.end + 1].max()) for ipu in outline.ipus})
            for step in outline.main
        ] or [Counter(outline.peak_bytes())]
        self.peak_bytes = outline.peak_bytes()
        saved = sorted([b for b in outline.buffers if b.kind == liveness.SAVED], key=lambda b: -b.bytes)[:_MOST_SAVED]
        self.saved = [Saved(str(b.value), b.bytes, str(b.maker.node.origin)) for b in saved if b.maker]

    def _count(self, node: Node, times: int, phase: str) -> None:
        self.ops[phase] = self.ops.get(phase, 0) + times * liveness.computes(node)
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
        nodes, phases = [step.node for step in self._steps], [step.phase for step in self._steps]
        Path(path).write_text(page(NOTE, self._tables(), nodes, phases, self._memory), encoding="utf-8")


def _aligned(rows: Sequence[Sequence[object]]) -> str:
    numeric = [isinstance(cell, int) for cell in rows[1]]
    cells = [[f"{cell:,}" if isinstance(cell, int) else str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells)]
    return "\n".join(
        "".join(f"  {cell:{'>' if right else '<'}{width}}" for cell, width, right in zip(row, widths, numeric)).rstrip()
        for row in cells
    )
