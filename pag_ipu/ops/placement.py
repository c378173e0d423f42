"""Putting ops on the IPUs of one replica, and moving tensors between those."""

from __future__ import annotations

import contextlib
from typing import Any, Callable, Iterator, Sequence

import numpy as np

from pag_ipu.backend import current_ipu as current_ipu
from pag_ipu.backend import popxl
from pag_ipu.core.analyses import nbytes
from pag_ipu.core.origin import attributed, current_origin, placed, restoring
from pag_ipu.core.primitive import Call, Cotangent, Primitive
from pag_ipu.core.record import Node, Spec, Value, current_record
from pag_ipu.core.reverse import Gradient
from pag_ipu.core.tensor import Rows, Tensor
from pag_ipu.core.tracking import detached
from pag_ipu.ops.batching import broadcasting


def _copy_back(call: Call, gradients: Sequence[Any], needed: Sequence[bool]) -> list[Cotangent]:
    (g,), x, source, destination = gradients, call.inputs[0]._value, call.params["source"], call.params["destination"]
    if isinstance(g, Rows) and x.variable is not None:
        return [Rows(on_ipu(source, g.indices), move(g.values, source, destination))]
    total = Gradient(x)
    total.add(g)
    return [move(total.whole(), source, destination)]


def _copy_types(x: Value, destination: int, source: int) -> Spec:
    x.settle(source)
    return Spec(x.shape, x.dtype, destination)


_ipu_copy = Primitive(
    "ipu_copy",
    popxl.ops.ipu_copy,
    _copy_back,
    lambda call, tangents: [move(tangents[0], **call.params)],
    onnx=lambda g, node, x, **ipus: x,
    moved=lambda node: nbytes(node.inputs[0]),
    batch=broadcasting,
    passes_rows=True,
    keeps_variable=True,
    spans_ipus=True,
    types=_copy_types,
)


def is_copy(node: Node) -> bool:
    return node.primitive is _ipu_copy


def as_ipu(ipu: Any) -> int:
    if not isinstance(ipu, (int, np.integer)) or ipu < 0:
        raise ValueError(f"an IPU is numbered within its replica, from 0 up, but got {ipu!r}")
    return int(ipu)


@contextlib.contextmanager
def stage(ipu: int) -> Iterator[None]:
    """Run the block's ops, and their gradients, on one IPU of the replica. It can also decorate a function.

    From here on, in a stage or not, an op copies what it needs from other IPUs, and each value crosses once to each.
    A parameter lives where it is first used, with its optimiser state. Ops outside every stage run on IPU 0.
    """
    with attributed(current_origin("stage")):
        ipu = as_ipu(ipu)
        for record in current_record().lineage():
            record.is_staged = True
    with placed(ipu):
        yield


def ipu_holding(x: Tensor) -> int:
    """Where `x` is, or where the next op would put it if nothing has placed it yet."""
    ipu = x._value.ipu
    return current_ipu() if ipu is None else ipu


def beside(function: Callable[..., Tensor], x: Tensor, *args: Any) -> Tensor:
    """`function(x, *args)` on the IPU that holds `x`."""
    with placed(x._value.ipu):
        return function(x, *args)


def move(x: Tensor, destination: int, source: int) -> Tensor:
    """`x` on `destination`. It lies on `source`, unless it has been placed elsewhere, as a user's tangent may be."""
    source = source if x._value.ipu is None else x._value.ipu
    return Tensor(x._value) if destination == source else _ipu_copy(x, destination=destination, source=source)


def on_ipu(ipu: int, x: Any) -> Any:
    """`x` where ops on `ipu` can read it. Numbers and None are the same everywhere.

    It is copied only once, and in its own graph: so not at each step of a loop that uses it from outside.
    """
    if not isinstance(x, Tensor):
        return x
    value = x._value
    if value.ipu in (None, ipu):
        return Tensor(value)
    if current_record().is_rewrite:
        return move(x, ipu, ipu)
    if value.record not in current_record().lineage():
        current_record().localise(value)  # It raises, and says why.
    copies = value.record.copies
    if (value, ipu) not in copies or (value.storage is not None and value.storage.is_unwrapped):
        # Whether this use is differentiated says nothing about the next.
        with restoring(value.record.graph), detached(False):
            copies[value, ipu] = _copy(value, ipu)._value
        copies[value, ipu].trackers = value.trackers
    return Tensor(copies[value, ipu])


def _copy(value: Value, ipu: int) -> Tensor:
    node = value.node
    if node is None or node.inputs or node.primitive.costly or node.primitive.pinned or value.storage is not None:
        return _ipu_copy(Tensor(value), destination=ipu, source=value.ipu)
    # A constant is made again.
    with placed(ipu):
        return settled(ipu, node.primitive(**node.params))


def settled(ipu: int | None, x: Tensor) -> Tensor:
    """`on_ipu` for what a body will read there. That is a first use, if nothing has placed `x` yet."""
    x._value.settle(ipu)
    return x if ipu is None else on_ipu(ipu, x)


def fetched(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """In a graph with stages, the tensors where the next op can read them."""
    if not current_record().is_staged or all(x._value.ipu is None for x in tensors):
        return tensors
    ipu = current_ipu()
    return [on_ipu(ipu, x) for x in tensors]
