"""PopART's own gradient ops. PopXL has no function for them, but `autodiff` of a one-op graph is a graph of one."""

from __future__ import annotations

import dataclasses
from typing import Any, Callable, Sequence

from pag_ipu.backend import autodiff, current_ipu, popxl
from pag_ipu.core.lowering import beside_sequence, inputs_like, once
from pag_ipu.core.origin import restoring
from pag_ipu.core.primitive import Primitive
from pag_ipu.ops.kernels import kernel

raw = popxl.ops


class Differentiated:
    """The PopXL op `name` on inputs of the types of `like`, and its gradient op. Both take raw tensors."""

    def __init__(self, name: str, like: Sequence[Any], **options: Any) -> None:
        def built() -> Any:
            with beside_sequence():
                with restoring(popxl.gir().create_empty_graph(name)):
                    graph = popxl.gcg()
                    popxl.graph_output(getattr(raw, name)(*inputs_like(like), **options))
                return autodiff(graph)

        # A gradient op is on the IPU of its forward op.
        key = (name, current_ipu(), *options.items(), *[(t.shape, t.dtype.name) for t in like])
        self._info = once(key, built)
        self._graph = self._info.forward_graph

    def _outputs(self) -> list[Any]:
        """The result, and then by name the op's other outputs, which `autodiff` appends in an order of its own."""
        result, *others = self._graph.outputs
        return [result, *sorted(others, key=lambda t: t.name)]

    def forward(self, *inputs: Any) -> list[Any]:
        results = dict(zip([t.id for t in self._graph.outputs], raw.call(self._graph, *inputs)))
        return [results[t.id] for t in self._outputs()]

    def backward(self, g: Any, inputs: Sequence[Any] = (), outputs: Sequence[Any] = ()) -> Sequence[Any]:
        """Every input's gradient. The forward op's `inputs` and `outputs` may be None, or end, where it reads none."""
        saved = {t.id: x for t, x in [*zip(self._graph.inputs, inputs), *zip(self._outputs(), outputs)]}
        return raw.call(self._info.graph, g, *[saved[t.id] for t in self._info.inputs[1:]])


def emitted_as(primitive: Primitive, body: Callable[..., Any]) -> Primitive:
    """A `fused` primitive with a raw PopXL `body` as its kernel. Its composite still gives its derivatives."""
    return dataclasses.replace(primitive, emit=kernel(primitive.name, body))


def in_dtype(x: Any, dtype: Any) -> Any:
    return x if x.dtype == dtype else raw.cast(x, dtype)


def zero_where(unused: Any, x: Any) -> Any:
    """PopART's gradient ops make NaN of 0 times NaN, but what is discarded must send back nothing."""
    return raw.where(unused, popxl.constant(0, x.dtype), x)


def is_zero(g: Any, axis: int | None = None) -> Any:
    """Elementwise, or with `axis` for all the elements along that."""
    return raw.equal(g if axis is None else raw.l1(g, [axis], keepdims=True), popxl.constant(0, g.dtype))
