"""A built program laid out in the order in which it runs, and the memory that is live at each point.

A call's ops stand where it is called, and a loop's body stands once. Nothing is done in place but what PopXL is told
to do so. A body is taken to share the memory of its arguments, which is the best that the SDK can make of it.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Iterable, Sequence

import numpy as np

from pag_ipu.backend import popxl
from pag_ipu.core.origin import Site
from pag_ipu.core.primitive import nbytes, size
from pag_ipu.core.program import Program, programs_of
from pag_ipu.core.record import Node, Value
from pag_ipu.runtime.costs import costlier
from pag_ipu.runtime.executable import Executable

WEIGHTS, COPIES, OPTIMISER, GRADIENTS = "weights", "copies of weights", "optimiser state", "gradients"
SAVED, TEMPORARIES, OTHER = "saved activations", "temporaries", "arguments, state and constants"
KINDS = (WEIGHTS, COPIES, OPTIMISER, GRADIENTS, SAVED, TEMPORARIES, OTHER)


@dataclass(eq=False)
class Step:
    """A node at one place in the order. The steps of its bodies follow it, up to `end`.

    Attributes:
        phase: "forward", "backward", which includes what that recomputes, or a trainer's own "update".
        times: how often it runs; 0 on the cheaper side of a branch.
        sites: the user's lines that were running, outermost first.
        body: the steps of its body, or of its costlier branch.
    """

    node: Node
    index: int
    phase: str
    times: int
    ipu: int
    sites: tuple[Site, ...]
    outer: Step | None
    reads: list[Buffer]
    makes: list[Buffer] = field(default_factory=list)
    body: list[Step] = field(default_factory=list)
    end: int = 0

    @property
    def is_users(self) -> bool:
        return not self.node.origin.op.startswith("Trainer.")


@dataclass(eq=False)
class Buffer:
    """Memory that is live from step `first` to step `last`, or always if it has no `maker`.

    Attributes:
        variable: the name of the variable that it is, or is a copy of.
        source: the step of the user's to which it is put down.
        stash: where a pipeline keeps it for a later stage.
    """

    value: Value
    bytes: int
    ipu: int
    kind: str
    maker: Step | None = None
    variable: str | None = None
    source: Step | None = None
    first: int = 0
    last: int = 0
    readers: list[Step] = field(default_factory=list)
    stash: Buffer | None = None


def running_nodes(nodes: Sequence[Node], outputs: Iterable[Value]) -> list[Node]:
    """The nodes that an output, a variable or a remote buffer depends on. PopXL makes no code for the others."""
    needed, kept = set(outputs), []
    for node in reversed(nodes):
        if not node.outputs or not needed.isdisjoint(node.outputs) or overwrites(node):
            kept.append(node)
            needed.update(node.inputs)
    return kept[::-1]


def overwrites(node: Node) -> bool:
    return any(out.storage is not None and out.storage.replaced is node.inputs[0] for out in node.outputs)


def computes(node: Node) -> bool:
    """False for what only makes a constant or zeros, or hands on its input."""
    return bool(node.inputs) and (not node.outputs or node.outputs[0].raw is not node.inputs[0].raw)


def peak_bytes(executable: Executable) -> dict[int, int]:
    """For each IPU of a replica, the most that is live at once."""
    return Outline(executable).peak_bytes()


class Outline:
    """The `steps` of a built program, of which `main` are those outside any body, and its `buffers`."""

    def __init__(self, executable: Executable) -> None:
        self._ipus = executable.ipus
        passed_in = {id(outer): inner for outer, inner in executable.scope.inputs_from_main.items()}
        self._names = {
            id(passed_in.get(id(raw), raw)): executable.declared[key].name for key, raw in executable.on_chip.items()
        }
        self._resident: dict[int, Buffer] = {}
        self._sites: dict[tuple[Site | None, tuple[Site, ...]], tuple[Site, ...]] = {}
        self._phases: dict[int, str] = {}
        self.steps: list[Step] = []
        self.buffers: list[Buffer] = []

        outputs = [port.value for port in executable.outputs]
        held: dict[Value, Buffer] = {}
        self.main = self._walk(running_nodes(executable.record.nodes, outputs), held, None, 1)
        self.length = max(len(self.steps), 1)
        for buffer in [self._buffer_of(value, held) for value in outputs] + list(self._resident.values()):
            buffer.last = self.length - 1
        self._put_weights_down()
        self.ipus = sorted({0, *[buffer.ipu for buffer in self.buffers]})

    def levels(self, lives: Iterable[tuple[int, float, int, int]] | None = None) -> np.ndarray:
        """Live bytes by IPU number and step. `lives` stand in for the buffers: an IPU, bytes, a first and last step."""
        lives = [(b.ipu, b.bytes, b.first, b.last) for b in self.buffers] if lives is None else list(lives)
        ipus, sizes, firsts, lasts = np.array(lives, np.int64).reshape(-1, 4).T
        changes = np.zeros((self.ipus[-1] + 1, self.length + 1), np.int64)
        np.add.at(changes, (ipus, firsts), sizes)
        np.add.at(changes, (ipus, lasts + 1), -sizes)
        return changes.cumsum(axis=1)[:, :-1]

    def peak_bytes(self) -> dict[int, int]:
        peaks = self.levels().max(axis=1)
        return {ipu: int(peaks[ipu]) for ipu in self.ipus}

    def _put_weights_down(self) -> None:
        """A parameter's source, and that of its copies and its optimiser state, is the first op that works with it."""
        named = [(_parameter_of(buffer.variable), buffer) for buffer in self.buffers if buffer.variable is not None]
        uses = [(step, name) for name, buffer in named for step in buffer.readers if step.is_users]
        uses.sort(key=lambda use: (any(made.kind == COPIES for made in use[0].makes), use[0].index), reverse=True)
        first = {name: step for step, name in uses}
        for name, buffer in named:
            buffer.source = first.get(name)

    def _walk(self, nodes: Sequence[Node], held: dict[Value, Buffer], outer: Step | None, times: int) -> list[Step]:
        steps = []
        for node in nodes:
            if not node.inputs and node.outputs and isinstance(node.outputs[0].raw, popxl.tensor.Constant):
                continue
            reads = [self._buffer_of(value, held) for value in node.inputs]
            ipu = next((self._ipus[x] for x in node.outputs + node.inputs if self._ipus[x] is not None), None) or 0
            key = node.origin.site, () if outer is None else outer.sites
            if key not in self._sites:
                self._sites[key] = _sites(*key)
            step = Step(
                node, len(self.steps), self._phase(node, ipu, outer), times, ipu, self._sites[key], outer, reads
            )
            self.steps.append(step)
            steps.append(step)
            results = self._enter(step) if programs_of(node) else self._apply(step)
            step.end = len(self.steps) - 1
            for value, buffer in zip(node.outputs, results):
                held.setdefault(value, buffer)
        return steps

    def _phase(self, node: Node, ipu: int, outer: Step | None) -> str:
        if node.origin.backward or (outer is not None and outer.phase == "backward"):
            self._phases[ipu] = "backward"
        elif not node.origin.op.startswith("Trainer."):
            self._phases[ipu] = "forward"
        elif outer is None or programs_of(node):
            return "update"
        # What a trainer adds to a micro-batch belongs with the ops before it.
        return self._phases.get(ipu, "forward")

    def _buffer_of(self, value: Value, held: dict[Value, Buffer]) -> Buffer:
        """What no step made is a variable, an argument or a constant."""
        if value in held:
            return held[value]
        key = id(value.raw if value.storage is None else value.storage.owner)
        if key not in self._resident:
            name = self._names.get(key)
            kind = OTHER if name is None else _kind_of(name, WEIGHTS)
            self._resident[key] = Buffer(value, nbytes(value), self._ipus[value] or 0, kind, variable=name)
            self.buffers.append(self._resident[key])
        return self._resident[key]

    def _apply(self, step: Step) -> list[Buffer]:
        node = step.node
        given = _by_tensor(step)
        changes = len(node.inputs) > 1 and len(node.outputs) == 1 and node.outputs[0].raw is node.inputs[0].raw
        for buffer in step.reads if changes or computes(node) else ():
            self._read(buffer, step)
        if changes:
            _note_content(step.reads[0], step.reads[-1])
        return [given.get(id(value.raw)) or self._new(value, step, step.reads) for value in node.outputs]

    def _enter(self, step: Step) -> list[Buffer]:
        node, programs = step.node, programs_of(step.node)
        # The bodies' inputs, one body's after another's, are the last of the node's.
        start = len(node.inputs) - sum(len(program.inputs) for program in programs)
        for buffer in step.reads[:start]:
            self._read(buffer, step)
        arguments = iter(step.reads[start:])
        bound = [dict(zip(program.inputs, arguments)) for program in programs]
        repeats = node.primitive.repeats(node)
        if len(programs) == 1 and _is_call(node, programs[0], repeats):
            step.body = self._walk(programs[0].nodes, bound[0], step, step.times)
            return [self._buffer_of(value, bound[0]) for value in programs[0].outputs]

        given = _by_tensor(step)
        results = [given.get(id(value.raw)) or self._new(value, step, ()) for value in node.outputs]
        carries = node.params.get("carries", 0)
        for program, held in zip(programs, bound):
            for place, (value, buffer) in enumerate(list(held.items())):
                if place < carries or value.shape != buffer.value.shape:
                    self._read(buffer, step)
                    held[value] = results[place] if place < carries else self._new(value, step, [buffer])
            runs = program is costlier(programs)
            body = self._walk(program.nodes, held, step, step.times * repeats * runs)
            step.body = body if runs else step.body
            for place, value in enumerate(program.outputs):
                part = self._buffer_of(value, held)
                part.last = len(self.steps) - 1
                if place < len(results) and part.kind in (GRADIENTS, COPIES):
                    results[place].kind, results[place].source = part.kind, part.source
        # The next pass reads a loop's inputs again.
        for buffer in results + (step.reads[carries:] if repeats > 1 else []):
            buffer.last = len(self.steps) - 1
        return results

    def _read(self, buffer: Buffer, step: Step) -> None:
        buffer.last = step.index
        buffer.readers.append(step)
        maker = buffer.maker
        if step.phase == "backward" and buffer.kind == TEMPORARIES and maker and maker.is_users:
            buffer.kind = SAVED if maker.phase == "forward" else TEMPORARIES

    def _new(self, value: Value, step: Step, operands: Sequence[Buffer]) -> Buffer:
        ipu = self._ipus[value]
        kind = GRADIENTS if step.node.origin.backward else TEMPORARIES
        buffer = Buffer(value, nbytes(value), step.ipu if ipu is None else ipu, kind, step, None, step)
        buffer.first = buffer.last = step.index
        large = [operand for operand in operands if size(operand.value) > 1]
        like = large[0] if len(large) == 1 and size(large[0].value) >= size(value) > 1 else None
        if like is not None and like.kind in (WEIGHTS, COPIES) and len(operands) == 1:
            buffer.kind, buffer.variable = COPIES, like.variable
        elif value.variable is not None and not any(operand.kind == GRADIENTS for operand in operands):
            buffer.kind = _kind_of(value.variable.name, COPIES)
            buffer.variable = value.variable.name
        elif large and not (step.is_users and step.sites) and step.phase != "forward":
            buffer.source = large[0].source
            buffer.kind = GRADIENTS if all(operand.kind == GRADIENTS for operand in large) else kind
        step.makes.append(buffer)
        self.buffers.append(buffer)
        return buffer


def _kind_of(variable: str, of_weights: str) -> str:
    return of_weights if variable.startswith("params/") else OPTIMISER if "optimizer/" in variable else OTHER


def _parameter_of(variable: str) -> str:
    """The name of the parameter that a variable is, or is optimiser state for."""
    if _kind_of(variable, WEIGHTS) == OPTIMISER:
        variable = variable.partition("optimizer/")[2]
    return variable.partition("/")[2]


def _note_content(buffer: Buffer, content: Buffer) -> None:
    """A pipeline's sums and stashes begin as zeros, and are of the kind that is put in them."""
    if buffer.maker is not None and not buffer.maker.reads and size(content.value) > 1:
        buffer.kind, buffer.source = GRADIENTS if content.kind == GRADIENTS else SAVED, content.source
        content.stash = buffer


def _by_tensor(step: Step) -> dict[int, Buffer]:
    """The inputs' memory by PopXL tensor. A result that is among them was changed in place, or not at all."""
    node = step.node
    given = {id(value.raw): buffer for value, buffer in zip(node.inputs, step.reads)}
    return {**given, id(node.outputs[0].raw): step.reads[0]} if overwrites(node) else given


def _is_call(node: Node, program: Program, repeats: int) -> bool:
    outer, inner = node.inputs + node.outputs, [*program.inputs, *program.outputs]
    return repeats == 1 and [value.shape for value in outer] == [value.shape for value in inner]


def _sites(site: Site | None, above: tuple[Site, ...]) -> tuple[Site, ...]:
    """A body that is shared remembers only where it was first called from."""
    sites = []
    while site is not None:
        sites.append(site)
        site = site.caller
    sites.reverse()
    shared = 0
    while shared < min(len(sites), len(above)) and sites[shared].function == above[shared].function:
        shared += 1
    return (*above, *sites[shared:])
