"""The ambient state of graph building: current graph, IPU, ordering and name scope."""

from __future__ import annotations

import itertools
import threading
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Callable, Dict, Iterator, Literal

from .errors import PublicOnly, left_out

if TYPE_CHECKING:
    from ._program import Op
    from .graph import Graph
    from .ir import Ir


class _Hooks(Dict[int, Callable[[Any], Any]]):
    """Functions to call for each new op, by handle."""

    _handles = itertools.count(1)

    def add(self, fn: Callable[[Any], Any]) -> int:
        handle = next(self._handles)
        self[handle] = fn
        return handle

    def remove(self, handle: int) -> None:
        if self.pop(handle, None) is None:
            raise ValueError(f"No op hook has the handle {handle}.")


class Context(PublicOnly, threading.local):
    """Unlike the SDK's, it is each thread's own, and is restored when an exception leaves a `with` block."""

    def __init__(self) -> None:
        self._reset()

    def _reset(self) -> None:
        self._graphs: list[Graph] = []
        self._hooks = _Hooks()
        self._ipu_id = 0
        self._io_tile_set = False
        self._name_scope: list[str] = []
        self._in_sequence: bool | None = None
        # Per graph: the last op made in sequence, if any, and the unordered ops made since.
        self._sequences: dict[Graph, tuple[tuple[Op, ...], list[Op]]] = {}

    @property
    def ipu_id(self) -> int:
        return self._ipu_id

    @property
    def io_tile_set(self) -> bool:
        return self._io_tile_set

    @property
    def name_scopes(self) -> list[str]:
        return list(self._name_scope)

    def push_name_scope(self, name: str) -> None:
        self._name_scope.append(name)

    def pop_name_scope(self) -> str:
        return self._name_scope.pop()

    def push_graph(self, g: Graph) -> None:
        if self._graphs and self._graphs[0].ir is not g.ir:
            raise RuntimeError(f"Cannot enter a graph of {g.ir} while inside a graph of {self._graphs[0].ir}.")
        self._graphs.append(g)

    def pop_graph(self) -> Graph:
        return self._graphs.pop()

    @property
    def graph(self) -> Graph:
        if not self._graphs:
            raise RuntimeError(
                "There is no current graph. Build inside `with ir.main_graph:`, or in a function "
                "given to `ir.create_graph`."
            )
        return self._graphs[-1]

    @property
    def main_graph(self) -> Graph:
        return self.graph.main_graph

    @property
    def ir(self) -> Ir:
        return self.graph.ir

    @property
    def in_sequence(self) -> bool | None:
        return self._in_sequence

    @in_sequence.setter
    def in_sequence(self, enabled: bool | None) -> None:
        if enabled is None:
            self._sequences.clear()
        self._in_sequence = enabled

    @in_sequence.deleter
    def in_sequence(self) -> None:
        raise AttributeError("`in_sequence` cannot be deleted; set it to False.")

    def register_op_created_hook(self, fn: Callable[[Any], Any]) -> int:
        return self._hooks.add(fn)

    def remove_op_created_hook(self, handle: int) -> None:
        self._hooks.remove(handle)

    def _predecessors(self, op: Op) -> tuple[Op, ...]:
        """Enter a new op into the current sequence, and return the ops that it must follow."""
        if self._in_sequence is None:
            return ()
        last, unordered = self._sequences.setdefault(op.graph, ((), []))
        if not self._in_sequence:
            unordered.append(op)
            return last
        self._sequences[op.graph] = ((op,), [])
        return (*last, *unordered)


_CONTEXT = Context()


def get_current_context() -> Context:
    return _CONTEXT


def get_current_graph() -> Graph:
    """The graph that new ops are added to."""
    return _CONTEXT.graph


def get_main_graph() -> Graph:
    return _CONTEXT.main_graph


def get_ir() -> Ir:
    return _CONTEXT.ir


gcg = get_current_graph
gmg = get_main_graph
gir = get_ir


@contextmanager
def _setting(attribute: str, value: object) -> Iterator[None]:
    previous = getattr(_CONTEXT, attribute)
    setattr(_CONTEXT, attribute, value)
    try:
        yield
    finally:
        setattr(_CONTEXT, attribute, previous)


@contextmanager
def ipu(ipu: int) -> Iterator[int]:
    """Place the block's ops on one IPU of the replica."""
    with _setting("_ipu_id", ipu):
        yield ipu


@contextmanager
def in_sequence(mode: bool | Literal["pass"] = True) -> Iterator[bool | None]:
    """Run the block's ops in creation order. `False` frees them among themselves, and `"pass"` ends the sequence."""
    if mode is None:
        raise TypeError("`None` cannot be passed to `in_sequence`; pass `False` for unordered ops.")
    if mode != "pass" and not isinstance(mode, bool):
        raise ValueError(f"The mode of `in_sequence` is True, False or 'pass', not {mode!r}.")
    enabled = mode if isinstance(mode, bool) else None
    with _setting("in_sequence", enabled):
        yield enabled


@contextmanager
def io_tiles() -> Iterator[None]:
    """Place the block's ops on the IO tiles."""
    with _setting("_io_tile_set", True):
        yield


@contextmanager
def name_scope(name: str) -> Iterator[list[str]]:
    """Prefix the names of the block's tensors."""
    with _setting("_name_scope", [*_CONTEXT._name_scope, name]):
        yield _CONTEXT.name_scopes


def _execution_context(context: object) -> None:
    left_out("_execution_context: the emulator has only PopXL's public API")


@contextmanager
def debug_context_frame_offset(i: int) -> Iterator[int]:
    """Accepted and ignored: an op's line is always the first one outside this package."""
    yield i + 1


def op_debug_context(name: Any) -> Any:
    """A decorator, with or without a name, that leaves the function as it is."""
    return name if callable(name) else lambda function: function
