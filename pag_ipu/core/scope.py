"""What is true while one program is built."""

from __future__ import annotations

import contextlib
import contextvars
from dataclasses import dataclass, field
from typing import Any, Callable, Hashable, Iterator, Mapping, NamedTuple

from pag_ipu import backend
from pag_ipu.core import interrupts
from pag_ipu.core.origin import attributed, placed, restoring
from pag_ipu.core.program import Program
from pag_ipu.core.record import Observer, Record, current_record, record_of
from pag_ipu.core.tensor import Tensor
from pag_ipu.core.tracking import detached
from pag_ipu.core.variable import Variable


class Fault(NamedTuple):
    kind: type[Exception]
    message: str


@dataclass(eq=False)
class Scope:
    """`record` is the graph that the program's function is traced into."""

    record: Record
    training: bool = True
    # For each kind of hidden state, such as the seed, what emits its first value if an op uses it.
    hidden: dict[str, Callable[[], Tensor]] = field(default_factory=dict)
    # What the fault codes from 1 up mean.
    faults: list[Fault] = field(default_factory=list)
    observer: Observer | None = None
    parameters: Mapping[str, Variable] = field(default_factory=dict)
    # If `record` is not the main graph, its input for each tensor of that which it uses.
    inputs_from_main: dict[Any, Any] = field(default_factory=dict)
    # While the step of a pipelined loop is traced, its record. Each IPU then has hidden state of its own.
    pipelined: Record | None = None
    # Whether a loop saves only its carries for the backward pass, to meet a memory budget.
    lean_loops: bool = False
    # Why the program can have no replicas, if so.
    no_replicas: str = ""
    # What is made once and then shared: bodies, kernels' graphs, and variables that hold a number for each replica.
    bodies: dict[Hashable, Program] = field(default_factory=dict)
    kernels: dict[Hashable, tuple[Any, bool]] = field(default_factory=dict)
    replica_numbers: dict[Hashable, Any] = field(default_factory=dict)
    # The graph in which `current_ipu` asks PopXL.
    probes: Any = None

    @property
    def in_reach(self) -> bool:
        """Whether ops now go into `record` or a body traced from it, and not into some raw PopXL subgraph."""
        return current_record().root is self.record

    def passed_in(self, tensor: Any) -> Any:
        """A PopXL tensor of the main graph as `record` sees it, to read and to overwrite."""
        graph = self.record.graph
        if graph == graph.main_graph:
            return tensor
        if tensor not in self.inputs_from_main:
            with restoring(graph):
                self.inputs_from_main[tensor] = backend.popxl.graph_input(tensor.shape, tensor.dtype, by_ref=True)
        return self.inputs_from_main[tensor]

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """Build in `record`, in order and on IPU 0, whatever modes the caller is in."""
        with backend.graph_context_lock, interrupts.held(outside_user_code=True):
            token = _scope.set(self)
            self.record.observer = self.observer
            try:
                with restoring(self.record.graph), restoring(backend.popxl.in_sequence()), placed(0):  # noqa: SIM117
                    with detached(False), attributed(None):
                        yield
            finally:
                _scope.reset(token)
                # It leads back to the program, which the graph must not keep alive.
                self.hidden = {}


_scope: contextvars.ContextVar[Scope | None] = contextvars.ContextVar("scope", default=None)


def current_scope() -> Scope:
    """The one that was entered. A graph built by hand has a plain one, which is kept on it."""
    scope = _scope.get()
    if scope is None:
        main = current_record().graph.ir.main_graph
        if "pag_scope" not in vars(main):
            vars(main)["pag_scope"] = Scope(record_of(main))
        scope = vars(main)["pag_scope"]
    return scope


def is_sequenced() -> bool:
    """Whether every op so far was made in `in_sequence`, which cannot be known of a graph built by hand."""
    return _scope.get() is not None


def is_training() -> bool:
    """False while `trainer.evaluate` or `trainer.compile` traces a function, and true otherwise."""
    scope = _scope.get()
    return scope is None or scope.training
