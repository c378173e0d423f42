"""Walks a program, asks each primitive for its ONNX form, and writes the model."""

from __future__ import annotations

import itertools
import os
from typing import Any, Callable, Iterator, Sequence

import numpy as np
import onnx
import optree
from onnx import GraphProto, NodeProto, helper, numpy_helper

from pag_ipu import storage
from pag_ipu.backend import popxl
from pag_ipu.control.tracing import trace
from pag_ipu.core.interpreter import interpret
from pag_ipu.core.lowering import as_list
from pag_ipu.core.program import Program, programs_of
from pag_ipu.core.record import Node, Spec

OPSET = 18
_IR_VERSION = 8


def save(program: Program, inputs: Sequence[str], outputs: Sequence[str], path: str | os.PathLike[str]) -> None:
    graph = Graph(itertools.count())
    for result, name in zip(graph.run(program, inputs), outputs):
        graph.nodes.append(helper.make_node("Identity", [result], [name]))
    proto = graph.finish(inputs, program.inputs, outputs, program.outputs)
    opsets = [helper.make_opsetid("", OPSET)]
    model = helper.make_model(proto, producer_name="pag_ipu", opset_imports=opsets, ir_version=_IR_VERSION)
    onnx.checker.check_model(model)
    storage.write_bytes(path, model.SerializeToString())


class Graph:
    """The `Writer` that primitives are given."""

    def __init__(self, numbers: Iterator[int]) -> None:
        self._numbers = numbers
        self.nodes: list[NodeProto] = []

    def __getattr__(self, op: str) -> Any:
        return lambda *inputs, **attributes: self.node(op, inputs, 1, **attributes)[0]

    def node(self, op: str, inputs: Sequence[Any], count: int, **attributes: Any) -> list[str]:
        names = [x if isinstance(x, str) else self.constant(x) for x in inputs]
        outputs = [self._fresh() for _ in range(count)]
        self.nodes.append(helper.make_node(op, names, outputs, **attributes))
        return outputs

    def cast(self, x: str, dtype: Any) -> str:
        return self.Cast(x, to=_element_type(dtype))

    def zeros(self, shape: Sequence[int], dtype: Any) -> str:
        return self.ConstantOfShape(shape, value=numpy_helper.from_array(np.zeros(1, dtype.as_numpy())))

    def run(self, program: Program, arguments: Sequence[str]) -> list[str]:
        return interpret(program, arguments, self._write)

    def body(self, inputs: Sequence[Any], write: Callable[..., Sequence[str]], outputs: Sequence[Any]) -> GraphProto:
        inner, names = Graph(self._numbers), [self._fresh() for _ in inputs]
        # Copied, since an output may be neither an input, nor an outer value, nor given twice.
        return inner.finish(names, inputs, list(map(inner.Identity, write(inner, *names))), outputs)

    def finish(
        self, inputs: Sequence[str], like_inputs: Sequence[Any], outputs: Sequence[str], like_outputs: Sequence[Any]
    ) -> GraphProto:
        described = _described(inputs, like_inputs), _described(outputs, like_outputs)
        return helper.make_graph(self.nodes, self._fresh(), *described)

    def _fresh(self) -> str:
        return f"v{next(self._numbers)}"

    def constant(self, data: Any) -> str:
        """Python's floats become float32, and its integers int64, as ONNX wants shapes and axes."""
        ints = type(data) is int or isinstance(data, (tuple, list))
        array = np.asarray(data, np.float32 if isinstance(data, float) else np.int64 if ints else None)
        return self.Constant(value=numpy_helper.from_array(array))

    def _write(self, node: Node, inputs: list[str]) -> Sequence[str]:
        primitive, form = node.primitive, node.primitive.onnx
        if form is None:
            return self._without_form(node, inputs)
        # Runtimes have few float16 kernels, and our own ops also round only their results.
        exact = primitive.view or primitive.keeps_variable or programs_of(node)
        widens = not exact and any(value.dtype == popxl.float16 for value in node.inputs)
        if widens:
            inputs = [self.cast(x, np.float32) if v.dtype == popxl.float16 else x for x, v in zip(inputs, node.inputs)]
        written = self.node(form, inputs, 1) if isinstance(form, str) else form(self, node, *inputs, **node.params)
        results = optree.tree_leaves(written)
        return [self.cast(x, value.dtype) for x, value in zip(results, node.outputs)] if widens else results

    def _without_form(self, node: Node, inputs: list[str]) -> Sequence[str]:
        if node.primitive.forwards:
            return as_list(node.primitive.emit(*inputs, **node.params))
        composite = node.primitive.composite
        if composite is None:
            raise NotImplementedError(f"'{node.primitive.name}' has no ONNX form")
        body = trace(lambda xs: optree.tree_leaves(composite(*xs, **node.params)), map(Spec.of, node.inputs))
        return self.run(body.program, inputs)


def _element_type(dtype: Any) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype.as_numpy() if hasattr(dtype, "as_numpy") else dtype))


def _described(names: Sequence[str], like: Sequence[Any]) -> list[Any]:
    return [helper.make_tensor_value_info(name, _element_type(x.dtype), x.shape) for name, x in zip(names, like)]
