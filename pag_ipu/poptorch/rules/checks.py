"""What torch checks of a tensor's data. Constants are checked now, and other tensors by the run."""

from __future__ import annotations

from typing import Any

from pag_ipu.backend import popxl
from pag_ipu.core.state import has_state
from pag_ipu.core.tensor import Tensor
from pag_ipu.ops.faults import FAULT, flag_fault
from pag_ipu.ops.scatter import indices_into
from pag_ipu.poptorch.rules.table import add


def refuse_if(bad: Tensor, message: str, kind: type[Exception] = RuntimeError) -> None:
    if has_state(FAULT) and bad.size:
        flag_fault(bad, kind, message)


def strict_indices(x: Tensor, axis: int, index: Tensor) -> Tensor:
    """Checked indices for the ops in which, unlike in `x[index]`, a negative one is an error."""
    if index.dtype != popxl.int32 and index.size:
        raise IndexError(f"an index must be int64 or int32, but got {index._value}")
    return indices_into(x, axis, index, wraps=False)


def _assert(holds: Tensor, message: Any = "the tensor is false") -> None:
    refuse_if(holds == 0, str(message))


add({"_assert_async": _assert, "_assert_tensor_metadata": lambda *args, **expected: None})
