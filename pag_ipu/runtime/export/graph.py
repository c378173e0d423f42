"""An ONNX graph under construction, whose values are names."""

from __future__ import annotations

import itertools
from typing import Any, Iterator, Sequence

import numpy as np
from onnx import GraphProto, NodeProto, helper, numpy_helper

from pag_ipu.control.tracing import Spec


def element_type(dtype: Any) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype.as_numpy() if hasattr(dtype, "as_numpy") else dtype))


class Graph:
    """`graph.Add(a, b)` adds a node of that ONNX op and gives its result. An array among the inputs is a constant."""

    def __init__(self, numbers: Iterator[int] | None = None) -> None:
        self._numbers = numbers or itertools.count()
        self._nodes: list[NodeProto] = []

    def inner(self) -> Graph:
        """A graph for a body. It can read this one's names."""
        return Graph(self._numbers)

    def fresh(self) -> str:
        return f"v{next(self._numbers)}"

    def node(self, op: str, inputs: Sequence[Any], count: int, **attributes: Any) -> list[str]:
        names = [x if isinstance(x, str) else self.constant(x) for x in inputs]
        outputs = [self.fresh() for _ in range(count)]
        self._nodes.append(helper.make_node(op, names, outputs, **attributes))
        return outputs

    def __getattr__(self, op: str) -> Any:
        return lambda *inputs, **attributes: self.node(op, inputs, 1, **attributes)[0]

    def constant(self, data: Any) -> str:
        """Python's floats become float32, and its integers int64, as ONNX wants shapes and axes."""
        array = np.asarray(data, np.float32 if isinstance(data, float) else np.int64 if _is_ints(data) else None)
        return self.Constant(value=numpy_helper.from_array(array))

    def cast(self, x: str, dtype: Any) -> str:
        return self.Cast(x, to=element_type(dtype))

    def zeros(self, shape: Sequence[int], dtype: Any) -> str:
        return self.ConstantOfShape(shape, value=numpy_helper.from_array(np.zeros(1, dtype.as_numpy())))

    def finish(
        self, inputs: Sequence[tuple[str, Spec]], outputs: Sequence[tuple[str, Spec]], names: Sequence[str] = ()
    ) -> GraphProto:
        """An output that is an input, an outer value or given twice is copied, as is one that needs one of `names`."""
        own = {name for node in self._nodes for name in node.output}
        described = []
        for place, (name, spec) in enumerate(outputs):
            if names:
                self._nodes.append(helper.make_node("Identity", [name], [names[place]]))
            described.append((names[place] if names else name if name in own else self.Identity(name), spec))
            own.discard(name)
        return helper.make_graph(self._nodes, self.fresh(), _described(inputs), _described(described))


def _is_ints(data: Any) -> bool:
    return type(data) is int or isinstance(data, (tuple, list))


def _described(values: Sequence[tuple[str, Spec]]) -> list[Any]:
    return [helper.make_tensor_value_info(name, element_type(spec.dtype), spec.shape) for name, spec in values]
