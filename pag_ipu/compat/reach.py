"""Which tensors the SDK's autodiff gives a gradient, and which of those gradients it would leave incomplete.

An op with no gradient only leaves a line in the SDK's log. Whatever lies before it gets no gradient, or, if it is used
elsewhere too, silently a wrong one.
"""

from __future__ import annotations

from typing import Iterable, Mapping, NamedTuple, Sequence

import numpy as np

from pag_ipu.compat.op_gradients import TWINS
from pag_ipu.compat.transposes import TRANSPOSES
from pag_ipu.emulator.popxl import Graph, Tensor
from pag_ipu.emulator.popxl._program import Op
from pag_ipu.emulator.popxl.transforms import GradGraphInfo

# Their gradient is zeros, which counts as having one.
_STEPS = ("floor", "ceil", "sign")
# They are meant to pass none. `roi_align` names the op that reads the boxes.
_STOPS = ("detach", "detach_", "roi_align")
# A gradient that arrives at one of these is an error, whether or not anybody needs it.
_RAISING = {
    **dict.fromkeys(
        ["equal", "greater", "logical_and", "logical_or", "logical_not", "isfinite"],
        "Detach its result, or leave that out of `grads_provided`.",
    ),
    "slice_": "Use `slice`.",
    "batch_norm_inference": "Write it out in arithmetic.",
    "replicated_reduce_scatter": "Keep it out of the graph that is differentiated.",
}
# For the ops that do not give every input a gradient, the positions that do get one.
_PASSED = {
    **dict.fromkeys(["gather", "tied_gather", "groupedgather", "dynamic_slice", "nll_loss", "fmod"], (0,)),
    **dict.fromkeys(["dropout", "shaped_dropout"], (0,)),
    **dict.fromkeys(["scatter", "scatter_reduce", "dynamic_update"], (0, 2)),
    "where": (1, 2),
    "onehot": (1,),
}


class Reach(NamedTuple):
    """`passed` has, last op first, the positions of the inputs that each op gives a gradient."""

    passed: dict[Op, list[int]]
    reached: set[Tensor]
    # Tensors whose gradient lacks a part, or is missing, each with the cause.
    lost: dict[Tensor, str]


def bound_inputs(op: Op) -> list[Tensor | None]:
    """The callee's input behind each input of a call or conditional."""
    return [*[None] * (op.kind == "conditional"), *[t for graph in op.called_graphs for t in graph.inputs]]


def _resize_problem(op: Op) -> str | None:
    for axis, scale, indices, weights in op.attrs["taps"]:
        if weights is not None and len(weights) == 2:
            return "has no gradient on the SDK in the mode `linear`"
        places = np.arange(indices.shape[1], dtype=np.float32)
        assumed = places if len(places) == op.inputs[0].shape[axis] else np.floor(places * (np.float32(1) / scale))
        if weights is None and not np.array_equal(assumed, indices[0]):
            return "reads other elements than those to which the SDK sends its gradient, at floor(index / scale)"
    return None


def _own_flow(op: Op) -> tuple[list[int], str | None]:
    """The inputs that an op without callees gives a gradient, and why any other float input is owed one."""
    if op.name in _RAISING:
        raise op.error(f"a gradient reaches it, and PopXL's autodiff has none for this op. {_RAISING[op.name]}")
    if op.name in _STOPS or (op.name == "cast" and not op.inputs[0].dtype.is_floating_point):
        return [], None
    problem = _resize_problem(op) if op.name == "interpolate" else None
    if problem or not (op.name in TWINS or op.name in TRANSPOSES or op.name in _STEPS):
        owed = any(t.dtype.is_floating_point for t in op.outputs)
        return [], f"{op} {problem or 'has no gradient on the SDK'}" if owed else None
    passed = [position for position in range(len(op.inputs)) if position in _PASSED.get(op.name, [position])]
    return passed, f"{op} has no gradient for its divisor on the SDK" if op.name == "fmod" else None


class Reaches:
    """Follows gradients back through graphs whose callees are all in `infos`."""

    def __init__(self, infos: Mapping[Graph, GradGraphInfo]) -> None:
        self._infos = infos
        self._known: dict[tuple[Graph, frozenset[Tensor], frozenset[Tensor]], Reach] = {}

    def of(self, graph: Graph, provided: Iterable[Tensor], zeros: Iterable[Tensor] = ()) -> Reach:
        """`zeros` are given gradients too, but the caller ignores those outputs, so nothing is lost with them."""
        key = graph, frozenset(provided), frozenset(zeros)
        if key not in self._known:
            self._known[key] = self._walk(*key)
        return self._known[key]

    def _walk(self, graph: Graph, provided: frozenset[Tensor], zeros: frozenset[Tensor]) -> Reach:
        used, live = {*provided, *zeros}, set(provided)
        reach = Reach({}, set(used), {})
        if graph._made_by_autodiff:
            why = f"{graph.name} is a gradient graph, and few of the SDK's gradient ops have gradients of their own"
            return reach._replace(lost={t: why for t in graph.inputs if t.dtype.is_floating_point})
        for op in reversed(graph._ops):
            outputs = [t for t in op.outputs if t in used]
            if not outputs:
                continue
            used.update(op.inputs)
            missing = [t for t in outputs if t not in reach.reached]
            cause = next((reach.lost[t] for t in outputs if t in reach.lost), None)
            if len(missing) == len(outputs) and cause is None:
                continue
            dropped: dict[int, str]
            if missing and op.name in _RAISING:  # No gradient arrives, so the SDK does not raise.
                passed, dropped = list(range(len(op.inputs))), {}
            else:
                passed, dropped = self._flow(op, [t in live for t in op.outputs])
            if not missing:
                reach.passed[op] = passed
                reach.reached.update(op.inputs[position] for position in passed)
            if live.isdisjoint(outputs) or op.name in _STEPS:
                continue
            if missing and cause is None:
                cause = f"the SDK skips all of {op}, because its result {missing[0].name} is used but has no gradient"
            if cause is not None:
                dropped.update(dict.fromkeys(passed, cause))
            live.update(op.inputs[position] for position in (*passed, *dropped))
            reach.lost.update({op.inputs[i]: why for i, why in dropped.items() if op.inputs[i].dtype.is_floating_point})
        return reach

    def _flow(self, op: Op, seeded: Sequence[bool]) -> tuple[list[int], dict[int, str]]:
        """The positions of the inputs that get a gradient, and of those that miss one, with the cause."""
        if op.kind not in ("call", "conditional"):
            passed, cause = _own_flow(op)
            return passed, {i: cause for i in range(len(op.inputs)) if cause and i not in passed}
        given: set[Tensor] = set()
        lost: dict[Tensor, str] = {}
        for callee in op.called_graphs:
            info = self._infos[callee]
            _check_callable(op, info)
            given.update(info.outputs)
            if info._roots:
                seeds = [t for t, seed in zip(callee.outputs, seeded) if seed]
                lost.update(self.of(callee, seeds, info._roots).lost)
        inner = bound_inputs(op)
        # The SDK gives a conditional's condition a gradient too.
        passed = [i for i, t in enumerate(inner) if t is None or t in given]
        return passed, {i: lost[t] for i, t in enumerate(inner) if t in lost}


def _check_callable(op: Op, info: GradGraphInfo) -> None:
    inputs, outputs = set(info.forward_graph.inputs), set(info.forward_graph.outputs[: len(op.outputs)])
    for tensors, ends in ((info._provided, outputs), (info.inputs, inputs | outputs), (info.outputs, inputs)):
        for t in tensors:
            if t not in ends:
                raise op.error(
                    f"the gradient graph of {info.forward_graph} cannot be connected at {t}: it must take gradients "
                    "of that graph's outputs, and give gradients of its inputs."
                )
