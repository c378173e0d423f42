"""Primitives: PopXL calls together with their derivatives."""

from __future__ import annotations

import contextlib
import functools
import math
from typing import Any, Callable, NamedTuple, Optional, Sequence, Union

import numpy as np

from pag_ipu.core import interrupts
from pag_ipu.core.definition import Definition, Role
from pag_ipu.core.library import library
from pag_ipu.core.origin import beside_sequence, current_origin
from pag_ipu.core.record import Node, Value, current_record
from pag_ipu.core.tensor import Rows, Tensor, Window
from pag_ipu.core.tracking import active_trackers, is_detached
from pag_ipu.core.variable import passed_on

Tangent = Optional[Tensor]
Cotangent = Union[Tensor, Rows, None]
_IN_SEQUENCE = contextlib.nullcontext()


class Call(NamedTuple):
    """What a rule is told about the application that it differentiates."""

    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    params: dict[str, Any]

    @classmethod
    def of(cls, node: Node) -> Call:
        return cls(tuple(map(Tensor, node.inputs)), tuple(map(Tensor, node.outputs)), node.params)


class Primitive(Definition):
    """An op that the walks know. Calling it emits PopXL at once and records a node."""

    def __call__(self, *inputs: Tensor, **params: Any) -> Any:
        if interrupts.waiting:
            interrupts.deliver()
        record = current_record()
        if record.is_staged and not self.spans_ipus:
            inputs = library.fetched(inputs)
        values = tuple([record.localise(tensor._value) for tensor in inputs])
        storages = {id(value.raw): value.storage for value in values if value.storage is not None}
        for storage in storages.values():
            storage.check_intact()

        emit = self.sketch if self.sketch is not None and record.parent is not None else self.emit
        constants = sum([value.is_constant for value in values])
        with beside_sequence() if constants else _IN_SEQUENCE:
            emitted = emit(*[value.raw for value in values], **params)
        several = isinstance(emitted, (tuple, list))

        node = Node(self, values, params, current_origin(self.name), len(record.nodes), is_detached())
        node.outputs = tuple([Value(raw, record, node) for raw in (emitted if several else [emitted])])
        record.nodes.append(node)
        trackers = active_trackers(node.differentiable_inputs)
        for output in node.outputs:
            output.storage = storages.get(id(output.raw))
            output.is_constant |= 0 < constants == len(values)
            if output.dtype.is_floating_point:
                output.trackers = trackers
        if self.keeps_variable:
            node.outputs[0].variable = passed_on(values[0].variable)
        for storage in storages.values():
            storage.readers.append(node)
        if record.observer is not None:
            record.observer(node)
        return tuple(map(Tensor, node.outputs)) if several else Tensor(node.outputs[0])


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


def size(value: Value) -> int:
    return math.prod(value.shape)


def nbytes(value: Value) -> int:
    return size(value) * np.dtype(value.dtype.as_numpy()).itemsize


def or_zeros(derivative: Tangent, like: Tensor | Value) -> Tensor:
    return library.zeros(like.shape, like.dtype) if derivative is None else derivative


# The same PopXL tensor as a new value, at which a gradient can start or be read apart from the old one's.
alias = Primitive(
    "alias",
    lambda x: x,
    vjp=lambda call, gradients, needed: gradients,
    jvp=lambda call, tangents: tangents,
    passes_rows=True,
    keeps_variable=True,
    spans_ipus=True,
    role=Role.SAME,
    view=True,
)
