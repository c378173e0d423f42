"""Moving tensors between the IPUs of one replica."""

from __future__ import annotations

from typing import Any

from pag_ipu.backend import popxl
from pag_ipu.core.primitive import linear, nbytes
from pag_ipu.core.tensor import Tensor
from pag_ipu.ops.batching import broadcasting

_ipu_copy = linear(
    "ipu_copy",
    popxl.ops.ipu_copy,
    lambda g, x, destination, source: move(g, source, destination),
    onnx=lambda g, node, x, **ipus: x,
    moved=lambda node: nbytes(node.inputs[0]),
    batch=broadcasting,
)


def current_ipu() -> int:
    # PopXL shows its context only through the ops made in it. Nothing uses this one, so it gets no code.
    return popxl.ops.init((), popxl.int32).ipu


def ipu_holding(x: Tensor) -> int:
    """Where `x` is, or where the next op would put it if nothing has placed it yet."""
    ipu = x._value.ipu
    return current_ipu() if ipu is None else ipu


def move(x: Tensor, destination: int, source: int) -> Tensor:
    return Tensor(x._value) if destination == source else _ipu_copy(x, destination=destination, source=source)


def on_ipu(ipu: int, x: Any) -> Any:
    """`x` where ops on `ipu` can read it. Numbers and None are the same everywhere."""
    if not isinstance(x, Tensor) or x._value.ipu is None:
        return x
    return move(x, ipu, x._value.ipu)
