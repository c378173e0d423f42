"""`popxl.transforms.autodiff` for the emulator.

The reverse walk is traced with every forward tensor at hand. Only what the required gradients need is then replayed
into the gradient graph, and the forward tensors that this reads are the ones to save.
"""

from __future__ import annotations

from typing import Iterable, Mapping, Sequence

from pag_ipu.compat.backward import Backward
from pag_ipu.compat.reach import Reach, Reaches
from pag_ipu.control.tracing import Body, trace
from pag_ipu.core.origin import placed
from pag_ipu.core.record import Spec
from pag_ipu.core.tensor import Tensor
from pag_ipu.emulator import popxl
from pag_ipu.emulator.popxl.errors import popart_exception, refuse
from pag_ipu.emulator.popxl.transforms import GradGraphInfo, _editing
from pag_ipu.ops.operands import as_tensor

Tensors = Sequence[popxl.Tensor]
Infos = Mapping[popxl.Graph, GradGraphInfo]


def differentiate(
    graph: popxl.Graph, provided: Tensors, required: Tensors, infos: dict[popxl.Graph, GradGraphInfo]
) -> None:
    """Add to `infos` the gradient graphs of `graph` and its callees that it lacks."""
    pending = [each for each in _callees_first(graph, {}) if each not in infos]
    for each in pending:
        _check_unmodified(each)
    reaches = Reaches(infos)
    with _editing.plain_context():
        for each in pending:
            if each is graph:
                reach = reaches.of(graph, provided)
                _check_reached(graph, required, reach)
                infos[graph] = _build(graph, provided, required, reach, infos, implicit=False)
            else:
                outputs = list(dict.fromkeys(each.outputs))
                reach = reaches.of(each, outputs)
                inputs = [t for t in each.inputs if t in reach.reached]
                infos[each] = _build(each, outputs, inputs, reach, infos, implicit=True)


def _callees_first(graph: popxl.Graph, found: dict[popxl.Graph, None]) -> Iterable[popxl.Graph]:
    for callee in graph.called_graphs:
        if callee not in found:
            _callees_first(callee, found)
    found[graph] = None
    return found


def _check_unmodified(graph: popxl.Graph) -> None:
    for op in graph._ops:
        if op.writes:
            raise popart_exception(
                f"The graph {graph.name} contains a modifying op: {op}. PopXL's autodiff takes no graph that "
                "overwrites a tensor, as `+=` and a call by reference do."
            )


def _check_reached(graph: popxl.Graph, required: Tensors, reach: Reach) -> None:
    for t in required:
        if t not in reach.reached:
            cause = reach.lost.get(t, "no provided gradient leads to it")
            refuse(
                "autodiff",
                f"Unable to provide required gradient output for {t} in {graph.name}: {cause}. "
                "Leave it out of `grads_required`, which by default holds every input.",
            )
        if t in reach.lost:
            refuse(
                "autodiff",
                f"the SDK would silently leave a part out of the gradient of {t}: {reach.lost[t]}. "
                "If that is meant, `detach` the input of that op.",
            )


def _trace(provided: Tensors, forward: Tensors, required: Tensors, reach: Reach, infos: Infos) -> Body:
    def walk(arguments: list[Tensor]) -> list[Tensor]:
        backward = Backward(dict(zip(forward, arguments[len(provided) :])), infos)
        for t, seed in zip(provided, arguments):
            backward.add(t, seed)
        for op, passed in reach.passed.items():
            backward.visit(op, passed)
        return list(map(backward.gradient, required))

    return trace(walk, [Spec(t.shape, t.dtype, t._ipu) for t in (*provided, *forward)])


def _may_add_outputs(graph: popxl.Graph) -> bool:
    """A conditional's branches must keep equal outputs, and a tuned kernel gives just those that its graph had."""
    is_branch = any(op.kind == "conditional" for op in _editing.call_sites(graph))
    return not is_branch and not graph.name.startswith("pag_kernel")


def _recomputed(graph: popxl.Graph, needed: Tensors) -> tuple[list[popxl.Tensor], list[_editing.Op]]:
    """The graph's inputs and outputs, and then its ops, that compute the `needed` tensors again."""
    ends, wanted, again = {*graph.inputs, *graph.outputs}, set(needed), []
    for op in reversed(graph._ops):
        if any(t in wanted and t not in ends for t in op.outputs):
            again.append(op)
            wanted.update(op.inputs)
    return [t for t in graph.tensors if t in wanted and t in ends], again[::-1]


def _input_for(t: popxl.Tensor, name: str) -> popxl.Tensor:
    inner = popxl.graph_input(t.shape, t.dtype, name, meta_shape=t.meta_shape)
    inner._suggest_place(t._ipu, "compute")
    return inner


def _build(
    graph: popxl.Graph, provided: Tensors, required: Tensors, reach: Reach, infos: Infos, implicit: bool
) -> GradGraphInfo:
    touched = {t for op in reach.passed for t in (*op.inputs, *op.outputs)}
    forward = [t for t in graph.tensors if t in touched and not isinstance(t, popxl.tensor.Constant)]
    with graph.ir.create_empty_graph(f"bwd_{graph.name}") as backward:
        body = _trace(provided, forward, required, reach, infos)
        used = body.program.used()
        is_read = [value in used for value in body.program.inputs]
        seeds = {t: _input_for(t, f"Gradient___{t.name}") for t, read in zip(provided, is_read) if read or not implicit}
        needed = [t for t, read in zip(forward, is_read[len(provided) :]) if read]
        saved, again = (needed, []) if _may_add_outputs(graph) else _recomputed(graph, needed)

        values = {t: _input_for(t, t.name) for t in saved}
        for op in again:
            inputs = [values[t] if t in values else popxl.constant(vars(t)["_data"], t.dtype) for t in op.inputs]
            values.update(zip(op.outputs, _editing.apply_again(op, inputs)))
        arguments = [*map(seeds.get, provided), *map(values.get, forward)]
        for t, gradient in zip(required, body.run([None if x is None else as_tensor(x) for x in arguments])):
            with placed(t._ipu):
                popxl.graph_output(popxl.ops.identity(gradient.unwrap(), f"Gradient___{t.name}"))
    ends = {*graph.inputs, *graph.outputs}
    _editing.append_outputs(graph, [t for t in saved if t not in ends])
    return GradGraphInfo._create(backward, graph, list(seeds), saved, required, provided if implicit else ())
