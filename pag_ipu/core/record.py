"""The record of one PopXL graph: every op that was emitted through us, as data, in order."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, field
from typing import Any, Callable, Iterator, Protocol, Sequence

from pag_ipu.backend import ipu_of, popxl
from pag_ipu.core.definition import Definition
from pag_ipu.core.origin import Origin, placed
from pag_ipu.core.variable import Variable, passed_on

serials = itertools.count(1)


class Tracker:
    """One independent derivative. Every value that depends on its leaves carries it."""

    def __init__(self, saves: bool = True) -> None:
        self.serial = next(serials)
        self.pauses = 0
        self.closed = False
        # Whether loops and subgraphs should keep values for a reverse walk. Without them it recomputes.
        self.saves = saves
        # The position of the first leaf in each record, before which no walk need look.
        self.starts: dict[Record, int] = {}

    def start_at(self, value: Value) -> None:
        value.trackers |= {self}
        self.starts.setdefault(value.record, value.position)


@dataclass(eq=False)
class Storage:
    """The memory behind a tensor that came from PopXL, which `ops.write_` may overwrite."""

    owner: Any
    replaced: Value | None = None
    readers: list[Node] = field(default_factory=list)
    overwritten_by: Origin | None = None
    # Raw PopXL calls have had it, and may have written to it.
    is_unwrapped: bool = False

    def check_intact(self) -> None:
        if self.overwritten_by is not None:
            raise RuntimeError(
                f"needs the old value of a variable that {self.overwritten_by} overwrote; "
                "write after the backward pass, or work on a copy from ops.identity"
            )


class Value:
    """One immutable result in a graph."""

    __slots__ = ("raw", "shape", "dtype", "record", "node", "trackers", "hooks", "storage", "variable", "is_constant")

    def __init__(self, raw: Any, record: Record, node: Node | None = None) -> None:
        self.raw = raw
        self.shape: tuple[int, ...] = tuple(raw.shape)
        self.dtype = raw.dtype
        self.record = record
        self.node = node
        self.trackers: frozenset[Tracker] = frozenset()
        self.hooks: tuple[Callable[..., Any], ...] = ()
        self.storage: Storage | None = None
        self.variable: Variable | None = None
        # Whether it comes from constants alone, so that the SDK may work it out on the host.
        self.is_constant = isinstance(raw, popxl.tensor.Constant)

    @property
    def ipu(self) -> int | None:
        return ipu_of(self.raw)

    @property
    def position(self) -> int:
        return -1 if self.node is None else self.node.position

    def __str__(self) -> str:
        return f"{self.dtype.name}{list(self.shape)}"


@dataclass(eq=False)
class Node:
    """One application of a primitive. `detached` says that it was made under `no_grad`."""

    primitive: Definition
    inputs: tuple[Value, ...]
    params: dict[str, Any]
    origin: Origin
    position: int
    detached: bool
    outputs: tuple[Value, ...] = ()

    @property
    def ipu(self) -> int | None:
        return next((value.ipu for value in self.outputs + self.inputs), None)

    @property
    def differentiable_inputs(self) -> list[Value]:
        return [value for index, value in enumerate(self.inputs) if self.primitive.differentiates(index)]


class Observer(Protocol):
    """Adds checks to a program while it is built."""

    def __call__(self, node: Node) -> None:
        """Called after each node is emitted."""

    def release(self, value: Value) -> None:
        """Called before a value enters or leaves a body, or leaves the program."""


class Record:
    """The nodes of one graph. With a `parent` it is a scratch graph, in which a body is being traced."""

    def __init__(self, graph: Any) -> None:
        self.graph = graph
        self.nodes: list[Node] = []
        self.parent: Record | None = None
        self.externals: dict[Any, Value] = {}
        self.captured: dict[Value, Value] = {}
        # For an argument of a body, the outer value that it is first taken from.
        self.sources: dict[Value, Value] = {}
        # The inputs that a trainer divides among replicas, each with the grouping by whose ranks it does.
        self.examples: dict[Value, Any] = {}
        self.state: dict[str, Value] = {}
        self.state_inputs: dict[str, Value] = {}
        self.observer: Observer | None = None
        # During a backward pass, it gives what to read in place of a value that was not kept.
        self.recall: Callable[[Value], Value] | None = None
        # Whether it is traced only to learn what a backward pass will read.
        self.is_rehearsal = False
        # Whether ops fetch their inputs from other IPUs, and the copy of each value on each IPU that it has reached.
        self.is_staged = False
        self.copies: dict[tuple[Value, int], Value] = {}
        # A PopXL tensor made after the latest use of a remote buffer, for the next use to follow.
        self.after_remote: Any = None
        # The PopXL tensor that was last compared with zero for a guarded product, and the result.
        self.zeros_of: tuple[Any, Any] = (None, None)

    def lineage(self) -> Iterator[Record]:
        record: Record | None = self
        while record is not None:
            yield record
            record = record.parent

    @property
    def root(self) -> Record:
        return list(self.lineage())[-1]

    def new_input(self, shape: Sequence[int], dtype: Any, ipu: int | None, variable: Variable | None = None) -> Value:
        with self.graph, placed(ipu):
            raw = popxl.graph_input(shape, dtype)
            if ipu is not None:
                popxl.ops.identity(raw)  # PopXL puts an input where its first reader is.
        value = Value(raw, self)
        value.variable = passed_on(variable)
        return value

    def external(self, raw: Any) -> Value:
        """The value of a PopXL tensor of this graph, or of the one around this body."""
        root = self.root
        if raw.ir != root.graph.ir or raw not in root.graph:
            if self.parent is not None and raw.ir == root.graph.ir and raw in self.graph:
                raise ValueError("a body is replayed from our ops, so a raw PopXL call in it must go through custom_op")
            raise ValueError(f"PopXL tensor '{raw.name}' belongs to another graph; pass it in as an input of this one")
        if raw not in root.externals:
            root.externals[raw] = Value(raw, root)
            root.externals[raw].storage = Storage(raw)
        return root.externals[raw]

    def localise(self, value: Value) -> Value:
        """`value` as this graph sees it: an outer one becomes a graph input on first use."""
        if value.record is self:
            return value if self.recall is None else self.recall(value)
        if value.record not in self.lineage():
            made = f", made by {value.node.origin}," if value.node else ""
            if value.record.parent is not None:
                raise ValueError(f"a {value} tensor{made} has escaped from a body; return it from that body instead")
            raise ValueError(f"a {value} tensor{made} belongs to another graph; pass it in as an input of this one")
        if value not in self.captured:
            self.captured[value] = self.new_input(value.shape, value.dtype, value.ipu, value.variable)
            self.captured[value].trackers = value.trackers
        return self.captured[value]


def record_of(graph: Any) -> Record:
    # Kept on the graph, so that the two are freed together.
    attributes = vars(graph)
    if "pag_record" not in attributes:
        attributes["pag_record"] = Record(graph)
    return attributes["pag_record"]


def current_record() -> Record:
    try:
        graph = popxl.gcg()
    except RuntimeError:
        raise RuntimeError("no graph is being built; call this under pag.compile or `with ir.main_graph:`") from None
    return record_of(graph)
