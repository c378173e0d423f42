"""A look inside emulated programs, for tests and benchmarks. PopXL's public API has no such thing."""

from __future__ import annotations

from contextlib import contextmanager
from typing import Any, Iterator, NamedTuple, cast

from .popxl import Ir, Session, TensorSpec, _settings
from .popxl._analysis import called_graphs
from .popxl._verify import verify


class OpInfo(NamedTuple):
    """One op. `kind` is the PopXL function that made it, and `graph` is `""` for the main graph."""

    kind: str
    graph: str
    ipu: int
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    called_graphs: tuple[str, ...]
    line: tuple[str, int]
    is_view: bool


def list_ops(ir: Ir, live_only: bool = False) -> list[OpInfo]:
    """The ops of the main graph and of every graph it can reach, each graph once.

    With `live_only`, ops that no output of their graph, variable or stream depends on are left out.
    """
    if live_only:
        ops = [op for summary in verify(ir).values() for op in summary.live_ops]
    else:
        ops = [op for graph in called_graphs(ir) for op in graph._ops]
    return [
        OpInfo(
            op.name,
            op.graph.name,
            op.ipu,
            tuple(t.spec for t in op.inputs),
            tuple(t.spec for t in op.outputs),
            tuple(graph.name for graph in op.called_graphs),
            op.line,
            op.is_view,
        )
        for op in ops
    ]


def check(ir: Ir) -> None:
    """Raise whatever making a `Session` would, without compiling and without JAX."""
    verify(ir)


def memory_analysis(session: Session) -> Any:
    """XLA's figures for one replica: `temp_size_in_bytes`, `argument_size_in_bytes`, `alias_size_in_bytes`, ..."""
    executable: Any = session._executable
    if executable.spare_sizes:
        # Temporaries that lie in the workspace would count as arguments.
        executable = type(executable)(session.ir, verify(session.ir), with_workspace=False)
    return executable.compiled.memory_analysis()


def compiled_text(session: Session) -> str:
    """The optimised HLO."""
    return cast(Any, session._executable).compiled.as_text() or ""


def kernels_used(session: Session) -> list[str]:
    """The tuned kernels in a compiled program."""
    return sorted(cast(Any, session._executable).kernels_used)


@contextmanager
def run_time_checks(enabled: bool) -> Iterator[None]:
    """Turn the index checks on or off for sessions made in the block, to measure their cost."""
    previous, _settings.run_time_checks = _settings.run_time_checks, enabled
    try:
        yield
    finally:
        _settings.run_time_checks = previous
