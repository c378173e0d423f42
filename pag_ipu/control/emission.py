"""What calls, loops and branches share when they become real PopXL graphs."""

from __future__ import annotations

import contextlib
from typing import Any, Iterable, Iterator, Sequence

from pag_ipu.backend import ipu_of, popxl
from pag_ipu.control.tracing import Spec
from pag_ipu.core.origin import beside_sequence, placed, restoring
from pag_ipu.core.program import Program
from pag_ipu.core.record import Value, current_record
from pag_ipu.core.tensor import Tensor
from pag_ipu.ops.narrow_ints import emit_zeros
from pag_ipu.ops.placement import marker


def raw_zeros(spec: Spec) -> Any:
    with placed(spec.ipu):
        return emit_zeros(spec.shape, spec.dtype)


def sketch_of(values: Iterable[Value]) -> list[Any]:
    """Stand-ins for results in a scratch graph."""
    return [raw_zeros(Spec.of(value)) for value in values]


@contextlib.contextmanager
def new_graph(name: str) -> Iterator[Any]:
    graph = popxl.gir().create_empty_graph(name)
    with restoring(graph), restoring(popxl.in_sequence()):
        yield graph


def inputs_like(tensors: Iterable[Any], by_ref: bool = False) -> list[Any]:
    return [popxl.graph_input(x.shape, x.dtype, by_ref=by_ref) for x in tensors]


def replay(program: Program, inputs: Sequence[Any]) -> list[Any]:
    """Emit a program on PopXL tensors of the current graph."""
    record = current_record()
    results = [result._value.raw for result in program.run([Tensor(Value(raw, record)) for raw in inputs])]
    # No op has placed an input that is only passed on.
    for x, value in zip(results, program.outputs):
        if value.ipu is not None and ipu_of(x) is None:
            with placed(value.ipu):
                popxl.ops.identity(x)
    return results


def distinct(tensors: Iterable[Any], taken: Iterable[Any] = ()) -> list[Any]:
    """PopXL cannot take or return one tensor twice, so repeats are copied."""
    seen, copies = set(taken), []
    for x in tensors:
        with placed(ipu_of(x)), beside_sequence():
            copies.append(popxl.ops.identity(x) if x in seen else x)
        seen.add(x)
    return copies


def set_outputs(outputs: Sequence[Any]) -> None:
    graph = popxl.gcg()
    constants = [x for x in outputs if isinstance(x, popxl.tensor.Constant)]
    for x in distinct(outputs, [*graph.inputs, *constants]):
        popxl.graph_output(x)


def graph_of(program: Program, name: str) -> Any:
    """The PopXL graph that runs a program. It is built once, however often it is called."""
    if name not in program.graphs:
        with new_graph(name) as graph:
            set_outputs(replay(program, inputs_like(program.inputs)))
        program.graphs[name] = graph
    return program.graphs[name]


@contextlib.contextmanager
def bridged() -> Iterator[None]:
    """Run a user's PopXL calls in order. What follows them stays after what came before, even if the SDK erases one."""
    with restoring(popxl.in_sequence()):
        before = marker()
        yield
        popxl.ops.reshape_(before, (1,))


@contextlib.contextmanager
def ordered(*programs: Program, pinned: bool = False) -> Iterator[None]:
    """Run the block's ops in order; and if they use remote buffers, after all earlier ones of ours that did.

    A store and a load share no tensor, so nothing else would order them in a graph that is not `in_sequence`.
    """
    pinned = pinned or any(node.primitive.pinned for program in programs for node in program.all_nodes())
    record = current_record()
    with restoring(popxl.in_sequence()):
        if pinned and record.after_remote is not None:
            with placed(0):
                popxl.ops.identity(record.after_remote)
        yield
        if pinned:
            record.after_remote = raw_zeros(Spec((), popxl.int32, 0))
