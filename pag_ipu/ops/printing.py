"""Printing from the device."""

from __future__ import annotations

from typing import Any

from pag_ipu.backend import popxl
from pag_ipu.core.origin import op, placed
from pag_ipu.core.primitive import Primitive
from pag_ipu.core.state import has_state, home_of, key_on, read_state, write_state
from pag_ipu.core.tensor import Tensor
from pag_ipu.ops.faults import FAULT
from pag_ipu.ops.operands import as_tensor
from pag_ipu.ops.placement import ipu_holding, move


def _emit(x: Any, code: Any, label: str) -> Any:
    popxl.ops.print_tensor(x, label)
    return popxl.ops.identity(code)


# The hidden fault code passes through it. So it runs once and in order, as a check does, and not in a recomputation.
_print = Primitive("print", _emit, batch=lambda batch, x, code, label: batch.apply(x, code))
# A graph of the user's own has no hidden state.
_print_alone = Primitive("print", popxl.ops.print_tensor, effect=True, onnx=lambda g, node, x, title: x)


@op
def print(x: Any, label: str = "") -> Tensor:
    """`x` itself, which the device prints to standard error each time that it comes here, used or not.

    Under `vmap` all the elements are printed together. To see a gradient, print it in `x.register_hook`.
    """
    if not isinstance(label, str):
        raise TypeError(f"the label comes second and is a string, but got {type(label).__name__}")
    x = as_tensor(x)
    label, ipu = label or str(x._value), ipu_holding(x)
    with placed(ipu):
        if x.size and has_state(FAULT):
            key = key_on(FAULT, ipu)
            code = _print(x, move(read_state(key), ipu, home_of(key)), label=label)
            write_state(key, move(code, home_of(key), ipu))
        elif x.size:
            _print_alone(x, title=label)
    return x
