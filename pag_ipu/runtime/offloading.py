"""Dense arrays that live in remote buffers, and are on the chip only while they are used.

A load takes a token, which it does not read. For a weight that is a scalar that stands for it on the tape, and whose
gradient is the token of the store that sent the true gradient off the chip. So no walk drops a store, or moves a load
ahead of one.
"""

from __future__ import annotations

import functools
from typing import Any, Callable, Sequence

from pag_ipu.backend import popxl
from pag_ipu.control.emission import raw_zeros
from pag_ipu.control.tracing import Spec
from pag_ipu.core.deferred import deferred
from pag_ipu.core.origin import restoring
from pag_ipu.core.primitive import Call, Cotangent, Primitive, nbytes
from pag_ipu.core.record import Node, Storage
from pag_ipu.core.tensor import Tensor
from pag_ipu.core.variable import Variable
from pag_ipu.ops.creation import zeros
from pag_ipu.ops.operands import as_dtype, convert
from pag_ipu.ops.replicas import Grouping
from pag_ipu.runtime.layouts import blank, dealt


class Scratch:
    """A remote buffer for one tensor. With a `grouping` it is a PopXL variable too, which begins as zeros."""

    def __init__(self, shape: tuple[int, ...], dtype: Any, grouping: Grouping | None = None) -> None:
        self.spec, self._grouping = Spec(shape, as_dtype(dtype), None), grouping
        self.held: Any = None

    @functools.cached_property
    def buffer(self) -> Any:
        buffer = popxl.remote_buffer(self.spec.shape, self.spec.dtype, 1)
        if self._grouping is not None:
            with restoring(popxl.gmg()):
                data, grouping = blank(self.spec.shape, self.spec.dtype.as_numpy(), self._grouping)
                self.held = popxl.remote_variable(data, buffer, 0, name="weight", replica_grouping=grouping)
        return buffer

    def load(self, token: Tensor) -> Tensor:
        return _load(token, place=self)

    def store(self, x: Tensor) -> Tensor:
        """It gives the token for a load."""
        return _store(x, place=self)[0]

    def store_for_next_run(self, x: Tensor) -> None:
        _store_last(x, place=self)


class Offloaded(Scratch):
    """This replica's block of one of a store's arrays."""

    def __init__(self, variable: Variable, replicas: int) -> None:
        super().__init__(variable.layout.block_shape, variable.dtype, dealt(variable, replicas))
        self.variable, self.is_written = variable, False
        self._everyone = Grouping(replicas, 1, 1)

    def as_tensor(self, anchor: Tensor, dtype: Any) -> Tensor:
        """For the user's function. It is loaded at its first use, on the IPU of that."""
        return deferred(anchor, dtype, lambda: convert(_load_weight(anchor, place=self), dtype), self.spec.shape)

    def expect_gradient(self, sums: bool, prepare: Callable[[Tensor], Tensor]) -> None:
        """Have the backward pass put `prepare(g)` in `gradient`, or with `sums` add it to zeros that must be there."""
        self.sums, self.prepare = sums, prepare
        self.gradient = Scratch(self.spec.shape, self.spec.dtype, self._everyone if sums else None)

    def fetch(self) -> Tensor:
        """A copy on the chip that can be overwritten, as a variable can."""
        copy = self.load(zeros(()))
        copy._value.storage, copy._value.variable = Storage(copy._value.raw), self.variable
        return copy

    def put_back(self, copy: Tensor) -> None:
        self.is_written = True
        self.store_for_next_run(copy)


def _emit_load(token: Any, place: Scratch) -> Any:
    return popxl.ops.remote_load(place.buffer, 0)


def _emit_store(x: Any, place: Scratch) -> tuple[()]:
    popxl.ops.remote_store(place.buffer, 0, x)
    return ()


def _token(x: Any, place: Scratch) -> list[Any]:
    return [raw_zeros(Spec((), popxl.float32, None))]


def _send_gradient(call: Call, gradients: Sequence[Tensor], needed: Sequence[bool]) -> list[Cotangent]:
    weight = call.params["place"]
    g = weight.prepare(gradients[0])
    return [weight.gradient.store(weight.gradient.load(g) + g if weight.sums else g)]


def _loader(**traits: Any) -> Primitive:
    return Primitive(
        "remote_load",
        _emit_load,
        sketch=lambda token, place: raw_zeros(place.spec),
        moved=lambda node: nbytes(node.outputs[0]),
        pinned=True,
        spans_ipus=True,
        **traits,
    )


def _storer(emit: Any, **traits: Any) -> Primitive:
    return Primitive("remote_store", emit, moved=lambda node: nbytes(node.inputs[0]), pinned=True, **traits)


_load, _load_weight = _loader(), _loader(vjp=_send_gradient, keeps_variable=True)
_store = _storer(lambda x, place: [*_emit_store(x, place), *_token(x, place)], sketch=_token)
_store_last = _storer(_emit_store)


def loads_weight(node: Node) -> bool:
    return node.primitive is _load_weight
