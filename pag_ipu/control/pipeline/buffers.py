"""Tensors that are changed in place, and the graphs that take them by reference.

Each primitive here hands back the PopXL tensor that it changed, so the record shows the order of the changes, and a
report sees that they take no memory. None has a derivative.
"""

from __future__ import annotations

from typing import Any, Callable, Sequence

from pag_ipu.backend import popxl
from pag_ipu.control.emission import inputs_like, new_graph, ordered, replay, set_outputs, sketch_of
from pag_ipu.control.tracing import Spec, split, trace
from pag_ipu.core.origin import placed
from pag_ipu.core.primitive import Primitive
from pag_ipu.core.program import Program
from pag_ipu.core.record import Value, current_record
from pag_ipu.core.tensor import Tensor
from pag_ipu.ops.narrow_ints import in_int32, recast
from pag_ipu.ops.placement import marker


def _in_place(name: str, change: Callable[..., Any]) -> Primitive:
    def emit(buffer: Any, *operands: Any, **params: Any) -> Any:
        # With a constant operand the change is made beside the sequence, as the buffer's other uses may be.
        with ordered():
            marker()
        change(buffer, *operands, **params)
        with ordered():
            marker()
        return buffer

    return Primitive(name, emit)


def _set_row(stack: Any, index: Any, x: Any) -> None:
    row = popxl.ops.reshape(recast(x, stack.dtype), (1, *stack.shape[1:]))
    popxl.ops.dynamic_update_(stack, index, row, [0], [1], True)


def _get_row(stack: Any, index: Any, shape: tuple[int, ...], dtype: Any) -> Any:
    return recast(popxl.ops.reshape(popxl.ops.dynamic_slice(stack, index, [0], [1], True), shape), dtype)


def _add(total: Any, term: Any) -> None:
    if total.dtype.is_floating_point:
        popxl.ops.var_updates.accumulate_(total, term)
    else:
        popxl.ops.var_updates.copy_var_update_(total, in_int32(popxl.ops.add)(total, term))


get_row = Primitive("restore", _get_row)
set_row = _in_place("stash", _set_row)
replace = _in_place("replace", popxl.ops.var_updates.copy_var_update_)
accumulate = _in_place("accumulate", _add)
advance = _in_place("advance", lambda counter, modulus: popxl.ops.increment_mod_(counter, 1, modulus))


class Buffers:
    """The latest value of each buffer, in the graph being built. A buffer is known by its first value."""

    def __init__(self) -> None:
        self.latest: dict[Value, Tensor] = {}

    def __getitem__(self, buffer: Value) -> Tensor:
        return self.latest.get(buffer, Tensor(buffer))

    def change(self, primitive: Primitive, buffer: Value, *operands: Tensor, **params: Any) -> None:
        with placed(buffer.ipu):
            self.latest[buffer] = primitive(self[buffer], *operands, **params)


class Task:
    """`work(buffers, arguments)` as one PopXL graph. It may use any tensor of the graph that it is made in."""

    def __init__(self, work: Callable[[Buffers, list[Tensor]], list[Tensor]], specs: Sequence[Spec] = ()) -> None:
        buffers = Buffers()

        def traced(arguments: list[Tensor]) -> list[Tensor]:
            # The nodes that it replays have had their checks and their copies.
            current_record().observer, current_record().is_staged = None, False
            results = work(buffers, arguments)
            return [*buffers.latest.values(), *results]

        body = trace(traced, specs)
        self._changed = list(buffers.latest)
        self._read = [value for value in body.captured if value not in buffers.latest]
        inputs = [*[body.record.captured[value] for value in self._changed + self._read], *body.arguments]
        self._body = Program(inputs, body.program.nodes, body.results)

    def run(self, buffers: Buffers, arguments: Sequence[Tensor] = (), times: int = 1, **labels: int) -> list[Tensor]:
        """Emit a call, or a loop of a task that has no results. `labels` are for reports."""
        if not self._body.outputs:
            return []
        inputs = [*[buffers[value] for value in self._changed + self._read], *arguments]
        outputs = _run(*inputs, body=self._body, changed=len(self._changed), times=times, **labels)
        changed, results = split(outputs, len(self._changed))
        buffers.latest.update(zip(self._changed, changed))
        return results


def _emit(*inputs: Any, body: Program, changed: int, times: int, **labels: int) -> list[Any]:
    name = "pipeline_" + "".join(f"{label}_{number}" for label, number in labels.items()) if labels else "pipeline"
    if name not in body.graphs:
        with new_graph(name) as body.graphs[name]:
            inner = [*inputs_like(inputs[:changed], by_ref=True), *inputs_like(inputs[changed:])]
            set_outputs(replay(body, inner)[changed:])
    graph = body.graphs[name]
    with ordered(body):
        results = popxl.ops.call(graph, *inputs) if times == 1 else popxl.ops.repeat(graph, times, *inputs)
    return [*inputs[:changed], *results]


_run = Primitive(
    "stage",
    _emit,
    repeats=lambda node: node.params["times"],
    spans_ipus=True,
    sketch=lambda *inputs, body, changed, **_: [*inputs[:changed], *sketch_of(body.outputs[changed:])],
)
