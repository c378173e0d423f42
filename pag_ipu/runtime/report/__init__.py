"""What a built program will cost, read from its PopXL ops before anything is compiled."""

from __future__ import annotations

import functools
import os
from collections import Counter
from typing import Any, NamedTuple

from pag_ipu import storage
from pag_ipu.core.analyses import nbytes
from pag_ipu.core.record import Spec
from pag_ipu.runtime.executable import Executable
from pag_ipu.runtime.liveness import Step
from pag_ipu.runtime.report import tables
from pag_ipu.runtime.report.advice import Advice, Terms, Trained, advise
from pag_ipu.runtime.report.chips import chip_named
from pag_ipu.runtime.report.estimate import Estimate, short
from pag_ipu.runtime.report.page import page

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
    """Print it for the verdict, what to change and the figures behind them, or call `save_html`. All are estimates.

    Attributes:
        ir, program: the `popxl.Ir` that was counted, and the `Program` that was lowered into it, which prints.
        ops: by phase, which is "forward", "backward" or a trainer's "update", how many PopXL ops run. Views are free.
        added: by their cause, how many of those ops are copies that the SDK adds, and so are not in `ir`.
        flops: by phase. A loop counts all its steps, and a branch its costlier side.
        collectives: each transfer between replicas, between IPUs, or to or from a remote buffer.
        streams: each argument and result, as a transfer from or to the host.
        peak_bytes: by IPU, the most that is live at once, with the variables and constants.
        saved: the largest saved tensors.
        plan: what the planner chose, if it was asked. There is then no advice.
    """

    def __init__(self, executable: Executable, trained: Trained | None = None, plan: Any = None) -> None:
        self.plan = plan
        self._executable, self._trained, self._terms = executable, trained, Terms()
        self._estimate = Estimate(executable)
        self.ir, self.program = executable.ir, executable.program
        self.ops, self.flops = {"forward": 0, "backward": 0}, {"forward": 0, "backward": 0}
        self.added: dict[str, int] = Counter()
        self.collectives: list[Transfer] = []
        self._moves: list[tuple[int, tuple[str, ...]]] = []
        self._added_bytes: dict[str, int] = Counter()
        for step in self._estimate.outline.steps:
            if step.times:
                self._count(step)
        self.streams = [
            Transfer(kind, nbytes(Spec(port.shape, port.dtype, 0)), "", f"{port.dtype.name}{list(port.shape)}")
            for kind, ports in (
                ("host_load", executable.loaded),
                ("host_store", [*executable.outputs, *executable.written_back]),
            )
            for port in ports
        ]
        self.peak_bytes = dict(self._estimate.peaks)
        largest = sorted(self._estimate.saved, key=lambda pair: -pair[0].tensor.bytes)[:_MOST_SAVED]
        self.saved = [Saved(str(buffer), buffer.tensor.bytes, str(step.origin)) for buffer, step in largest]

    def _count(self, step: Step) -> None:
        op, node, phase = step.op, step.node if step.opens else None, step.phase
        self.ops[phase] = self.ops.get(phase, 0) + step.times * (not op.graphs and not op.emitted.is_view)
        self.flops[phase] = self.flops.get(phase, 0) + (step.times * node.primitive.flops(node) if node else 0)
        if op.added:
            self.added[op.added] += step.times
            self._added_bytes[op.added] += step.times * op.emitted.outputs[0].bytes
        if node is not None and node.primitive.moved is not None:
            kind, moved = node.primitive.name, round(node.primitive.moved(node)) * step.times
            self.collectives.append(Transfer(kind, moved, phase, str(step.origin)))
            self._moves.append((moved, (kind, phase, _made_by(step))))

    def fits(self, chip: str = "bow") -> str:
        """Whether it fits on IPUs of this kind, which is "gc200", "bow" or "c600".

        "no" if the live tensors alone exceed an IPU, "likely" if they take under 15% of each, and "unknown" between.
        """
        return self._estimate.verdict(chip_named(chip))[0]

    def step_time(self, chip: str = "bow") -> float:
        """The estimated seconds of one step or call, whether or not it fits. The printed report gives the range."""
        return self._estimate.timeline(chip_named(chip)).seconds

    @functools.cached_property
    def advice(self) -> list[Advice]:
        """Each `change` worth making, with the `bytes` that it takes off the peak of `ipu` and the `seconds` saved."""
        return [] if self.plan else advise(self._executable, self._estimate, self._trained, self._terms)

    def _tables(self) -> tables.Tables:
        saved = [(buffer.tensor.bytes, (str(buffer), _made_by(step))) for buffer, step in self._estimate.saved]
        streams = [(stream.bytes, (stream.kind, stream.source)) for stream in self.streams]
        added = [(why, count, tables.in_table(self._added_bytes[why])) for why, count in self.added.items()]
        found: tables.Tables = {
            **(self.plan._tables() if self.plan else {}),
            **tables.memory_tables(self._estimate),
            "Largest saved tensors": [("tensor", "made by", "count", "MB"), *tables.largest(saved)],
            **tables.time_tables(self._estimate),
            "Work": [("phase", "ops", "FLOPs"), *[(phase, self.ops[phase], self.flops[phase]) for phase in self.ops]],
            "Copies that the SDK adds, among those ops": [("of", "ops", "MB"), *added],
            "Collectives and copies": [("kind", "phase", "made by", "count", "MB"), *tables.largest(self._moves)],
            "Streams": [("kind", "tensor", "count", "MB"), *tables.largest(streams)],
        }
        return {title: rows for title, rows in found.items() if len(rows) > 1}

    def __str__(self) -> str:
        return tables.as_text(self._estimate, self.advice, self._tables())

    __repr__ = __str__

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """Write one page that needs no other file, with the tables, memory over time, the timeline and the graph."""
        storage.write_text(path, page(self._estimate, self.advice, self._tables()))


def _made_by(step: Step) -> str:
    return f"{step.origin.title} at {short(step.origin.line)}"
