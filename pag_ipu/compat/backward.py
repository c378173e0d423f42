"""The reverse walk over a finished PopXL graph, in our ops. Gradients are summed in float32, whatever their dtype."""

from __future__ import annotations

from typing import Any, Callable, Mapping, Sequence

from pag_ipu import ops
from pag_ipu.compat.op_gradients import TWINS
from pag_ipu.compat.reach import bound_inputs
from pag_ipu.compat.transposes import TRANSPOSES
from pag_ipu.control.custom import custom_op
from pag_ipu.core.linearize import Linearisation
from pag_ipu.core.origin import placed
from pag_ipu.core.tensor import Tensor
from pag_ipu.emulator import popxl
from pag_ipu.emulator.popxl._program import Op
from pag_ipu.emulator.popxl.transforms import GradGraphInfo


def _raw(function: Callable[..., Sequence[popxl.Tensor]], inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    """PopXL calls as one node, which is dropped like any other if nothing needs it."""
    return custom_op(lambda *tensors: list(function(*tensors)), dict.fromkeys(range(len(inputs))))(*inputs)


def _giving(info: GradGraphInfo, side: int, wanted: Sequence[tuple[int, popxl.Tensor]]) -> popxl.Graph:
    """A branch's gradient graph with an output for each of `wanted`: zeros for those of the other branch."""

    def branch_grad(*inputs: popxl.Tensor) -> list[popxl.Tensor]:
        found = dict(zip(info.outputs, popxl.ops.call(info.graph, *inputs)))
        return [found[t] if owner == side else popxl.ops.init(t.shape, t.dtype) for owner, t in wanted]

    return info.graph.ir.create_graph(branch_grad, *info.graph.inputs)


class Backward:
    """`values` has what stands for each forward tensor in the graph that is being traced."""

    def __init__(self, values: Mapping[popxl.Tensor, Tensor], infos: Mapping[popxl.Graph, GradGraphInfo]) -> None:
        self._values = values
        self._infos = infos
        self._sums: dict[popxl.Tensor, Tensor] = {}

    def add(self, t: popxl.Tensor, part: Any) -> None:
        if part is not None:
            with placed(t._ipu):
                part = ops.cast(part, popxl.float32)
                self._sums[t] = self._sums[t] + part if t in self._sums else part

    def gradient(self, t: popxl.Tensor) -> Tensor:
        with placed(t._ipu):
            return ops.cast(self._sums[t], t.dtype) if t in self._sums else ops.zeros(t.shape, t.dtype)

    def visit(self, op: Op, passed: Sequence[int]) -> None:
        """Carry the gradients of an op's outputs to its inputs at the positions `passed`."""
        if not passed or not any(t in self._sums for t in op.outputs):
            return
        with placed(op.ipu):
            if op.kind == "call":
                self._call(op)
            elif op.kind == "conditional":
                self._conditional(op)
            elif op.name in TWINS:
                self._twin(op, passed)
            elif op.name in TRANSPOSES:
                others = [self._value(t) for i, t in enumerate(op.inputs) if i not in passed]
                parts = _raw(lambda *xs: TRANSPOSES[op.name](op, *xs), [*map(self.gradient, op.outputs), *others])
                for position, part in zip(passed, parts):
                    self.add(op.inputs[position], part)

    def _value(self, t: popxl.Tensor) -> Tensor:
        return ops.cast(t._data, t.dtype) if isinstance(t, popxl.tensor.Constant) else self._values[t]

    def _operand(self, op: Op, position: int, passed: Sequence[int]) -> Tensor:
        """As a twin takes it: an index as int32, a condition as it is, and all else as float32."""
        t = op.inputs[position]
        if position in passed or op.name == "fmod":
            return ops.cast(self._value(t), popxl.float32)
        return ops.cast(self._value(t), popxl.bool if op.name == "where" else popxl.int32)

    def _twin(self, op: Op, passed: Sequence[int]) -> None:
        results = [ops.cast(self._value(t), popxl.int32 if i else popxl.float32) for i, t in enumerate(op.outputs)]

        def twin(inputs: Sequence[Tensor]) -> list[Tensor]:
            named = iter(inputs[op.positional :])
            attrs = {key: next(named) if isinstance(value, popxl.Tensor) else value for key, value in op.attrs.items()}
            outputs = TWINS[op.name](op, results, *inputs[: op.positional], **attrs)
            listed = outputs if isinstance(outputs, list) else [outputs]
            return [ops.reshape(output, t.shape) for output, t in zip(listed, op.outputs)]

        positions = range(len(op.inputs))
        linear = Linearisation(
            twin, [self._operand(op, i, passed) for i in positions], [i in passed for i in positions]
        )
        seeds = [ops.cast(self.gradient(t), popxl.float32) if t in self._sums else None for t in op.outputs]
        for t, part in zip(op.inputs, linear.pull_back(seeds)):
            self.add(t, part)

    def _arguments(self, op: Op, info: GradGraphInfo, inputs: Sequence[popxl.Tensor]) -> list[Tensor]:
        """What a callee's gradient graph takes, where the callee took `inputs`."""
        callee = info.forward_graph
        results = list(zip(callee.outputs, op.outputs))
        outer = dict([*results, *zip(callee.inputs, inputs)])

        def seed(inner: popxl.Tensor) -> Tensor:
            first, *others = (self.gradient(t) for output, t in results if output is inner)
            return sum(others, first)

        return [self._value(outer[x.fwd_tensor]) if x._is_value else seed(x.fwd_tensor) for x in info.expected_inputs]

    def _call(self, op: Op) -> None:
        info = self._infos[op.called_graphs[0]]
        outer = dict(zip(bound_inputs(op), op.inputs))
        parts = _raw(lambda *xs: popxl.ops.call(info.graph, *xs), self._arguments(op, info, op.inputs))
        for inner, part in dict(zip(info.outputs, parts)).items():
            self.add(outer[inner], part)

    def _conditional(self, op: Op) -> None:
        infos = [self._infos[graph] for graph in op.called_graphs]
        boundary = 1 + len(op.called_graphs[0].inputs)
        given = op.inputs[1:boundary], op.inputs[boundary:]
        wanted = [(side, t) for side, info in enumerate(infos) for t in info.outputs]
        if not wanted:
            return
        then, otherwise = (_giving(info, side, wanted) for side, info in enumerate(infos))
        first, second = (self._arguments(op, info, inputs) for info, inputs in zip(infos, given))
        parts = _raw(
            lambda taken, *xs: popxl.ops.conditional(taken, then, otherwise, xs[: len(first)], xs[len(first) :]),
            [self._value(op.inputs[0]), *first, *second],
        )
        for (side, inner), part in zip(wanted, parts):
            self.add(given[side][op.called_graphs[side].inputs.index(inner)], part)
