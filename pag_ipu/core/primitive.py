"""Primitives: PopXL calls together with their derivatives."""

from __future__ import annotations

import functools
from typing import Any, Callable, NamedTuple, Optional, Sequence, Union

from pag_ipu.backend import current_ipu
from pag_ipu.core import interrupts
from pag_ipu.core.definition import Definition, Role
from pag_ipu.core.inference import inferred, specs_of
from pag_ipu.core.library import library
from pag_ipu.core.lowering import as_list, catch_up, lowering_of
from pag_ipu.core.origin import current_origin
from pag_ipu.core.program import programs_of
from pag_ipu.core.record import Node, Record, Value, current_record
from pag_ipu.core.tensor import Rows, Tensor, Window
from pag_ipu.core.tracking import active_trackers, is_detached
from pag_ipu.core.variable import passed_on

Tangent = Optional[Tensor]
Cotangent = Union[Tensor, Rows, None]


class Call(NamedTuple):
    """What a rule is told about the application that it differentiates."""

    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    params: dict[str, Any]

    @classmethod
    def of(cls, node: Node) -> Call:
        return cls(tuple(map(Tensor, node.inputs)), tuple(map(Tensor, node.outputs)), node.params)


class Primitive(Definition):
    """An op that the walks know. Calling it adds a node to the current record."""

    def __call__(self, *inputs: Tensor, **params: Any) -> Any:
        if interrupts.waiting:
            interrupts.deliver()
        record = current_record()
        if record.is_staged and not self.spans_ipus and not self.floats:
            inputs = library.fetched(inputs)
        values = tuple([record.localise(tensor._value) for tensor in inputs])
        for value in values:
            if value.storage is not None and not record.is_rewrite:
                value.storage.check_intact()

        node = Node(self, values, params, current_origin(self.name), len(record.nodes), is_detached())
        node.effect = self.effect or bool(node.written) or any(body.has_effects for body in programs_of(node))
        # Nothing says what else a user's calls do. In a body they must depend on their arguments alone.
        node.effect |= self.users_calls and record.parent is None and not record.is_rewrite
        results = self._forwarded(node, record) if self.forwards else self._computed(node, record)
        record.nodes.append(node)
        trackers = active_trackers(node.differentiable_inputs)
        for output in node.outputs:
            if output.dtype.is_floating_point:
                output.trackers = trackers
        if self.keeps_variable:
            node.outputs[0].variable = passed_on(values[0].variable)
        if record.is_eager and not node.is_lowered:
            lowering_of(record.graph).add(node)
            node.is_lowered = True
        return tuple(map(Tensor, node.outputs)) if isinstance(results, (tuple, list)) else Tensor(node.outputs[0])

    def _forwarded(self, node: Node, record: Record) -> Any:
        picked = self.emit(*node.inputs, **node.params)
        node.outputs = tuple([Value(x.shape, x.dtype, None, record, node) for x in as_list(picked)])
        for output, source in zip(node.outputs, as_list(picked)):
            output.place, output.storage = source.place, source.storage
        return picked

    def _computed(self, node: Node, record: Record) -> Any:
        here = None if self.floats else current_ipu()
        specs, emitted = None, None
        if self.types is not None:
            specs = self.types(*node.inputs, **node.params)
        elif not record.is_eager:
            try:
                specs = inferred(node)
            except Exception:
                if not node.effect or not self.users_calls:
                    raise
                catch_up(record)  # The user's calls may read tensors of this graph, which a throwaway one lacks.
        for value in node.inputs:
            value.settle(here)
        if specs is None:
            emitted, node.is_lowered = lowering_of(record.graph).emit(node), True
            specs = specs_of(emitted, self)
        node.outputs = tuple([Value(x.shape, x.dtype, x.ipu, record, node) for x in as_list(specs)])
        for output in node.outputs:
            output.settle(here)
            if self.floats and node.inputs:
                output.place = node.inputs[0].place
        if node.is_lowered:
            lowering_of(record.graph).bind(node.outputs, as_list(emitted))
        return specs


def linear(
    name: str, emit: Callable[..., Any], *transposes: Callable[..., Cotangent | Window], **traits: Any
) -> Primitive:
    """A primitive that is linear in each of its first inputs separately, as `sum` and `matmul` are.

    `transposes[i](g, *inputs, **params)` gives the gradient of input i. Any later inputs are integers.
    """

    def vjp(call: Call, gradients: Sequence[Tensor], needed: Sequence[bool]) -> list[Cotangent | Window]:
        return [
            transposes[position](gradients[0], *call.inputs, **call.params) if need else None
            for position, need in enumerate(needed)
        ]

    def jvp(call: Call, tangents: Sequence[Tangent]) -> list[Tangent]:
        terms = [
            primitive(*call.inputs[:position], tangent, *call.inputs[position + 1 :], **call.params)
            for position, tangent in enumerate(tangents)
            if tangent is not None
        ]
        return [functools.reduce(library.add, terms)]

    primitive = Primitive(name, emit, vjp, jvp, **traits)
    return primitive


def jointly_linear(
    name: str, emit: Callable[..., Any], transpose: Callable[..., Cotangent], **traits: Any
) -> Primitive:
    """A primitive that is linear in all its float inputs together, as `concat` and `where` are.

    `transpose(g, position, *inputs, **params)` gives the gradient of one input.
    """

    def vjp(call: Call, gradients: Sequence[Tensor], needed: Sequence[bool]) -> list[Cotangent]:
        return [
            transpose(gradients[0], position, *call.inputs, **call.params) if need else None
            for position, need in enumerate(needed)
        ]

    def jvp(call: Call, tangents: Sequence[Tangent]) -> list[Tangent]:
        arguments = [
            or_zeros(tangent, x) if x.dtype.is_floating_point else x for x, tangent in zip(call.inputs, tangents)
        ]
        return [primitive(*arguments, **call.params)]

    primitive = Primitive(name, emit, vjp, jvp, **traits)
    return primitive


def or_zeros(derivative: Tangent, like: Tensor | Value) -> Tensor:
    return library.zeros(like.shape, like.dtype) if derivative is None else derivative


# The same tensor as a new value, at which a gradient can start or be read apart from the old one's.
alias = Primitive(
    "alias",
    lambda x: x,
    vjp=lambda call, gradients, needed: gradients,
    jvp=lambda call, tangents: tangents,
    passes_rows=True,
    keeps_variable=True,
    forwards=True,
    spans_ipus=True,
    role=Role.SAME,
    view=True,
)
