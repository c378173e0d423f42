"""Printing from the device."""

from __future__ import annotations

from typing import Any

from pag_ipu.backend import popxl
from pag_ipu.core.origin import op
from pag_ipu.core.primitive import Primitive
from pag_ipu.core.tensor import Tensor
from pag_ipu.ops.operands import as_tensor


def _emit(x: Any, label: str) -> None:
    popxl.ops.print_tensor(x, label)


# It has no result, so no derivative meets it, and no recomputation needs it.
_print = Primitive(
    "print",
    _emit,
    effect=True,
    types=lambda x, label: (),
    batch=lambda batch, x, label: batch.apply(x),
    onnx=lambda g, node, x, label: [],
)


@op
def print(x: Any, label: str = "") -> Tensor:
    """`x` itself, which the device prints to standard error each time that it comes here, used or not.

    Under `vmap` all the elements are printed together. To see a gradient, print it in `x.register_hook`.
    """
    if not isinstance(label, str):
        raise TypeError(f"the label comes second and is a string, but got {type(label).__name__}")
    x = as_tensor(x)
    if x.size:
        _print(x, label=label or str(x._value))
    return x
