"""`debug_nans=True`: checks, made of PopXL ops, that name the first op to give a NaN."""

from __future__ import annotations

from pag_ipu.core.origin import attributed, placed
from pag_ipu.core.record import Node, Value
from pag_ipu.core.tensor import Tensor
from pag_ipu.ops.faults import flag_fault
from pag_ipu.ops.piecewise import isnan


class NanWatch:
    """Checks each result as it leaves the op that made it. Inside an op, a NaN may be made and then discarded."""

    def __init__(self) -> None:
        self._unchecked: set[Value] = set()
        self._checking = False

    def __call__(self, node: Node) -> None:
        if self._checking:
            return
        for value in node.inputs:
            if value.node is not None and value.node.origin[:2] != node.origin[:2]:
                self.release(value)
        if node.inputs:
            self._unchecked.update(output for output in node.outputs if output.dtype.is_floating_point)

    def release(self, value: Value) -> None:
        if value not in self._unchecked or value.node is None or 0 in value.shape:
            return
        self._unchecked.remove(value)
        if value.storage is not None and value.storage.overwritten_by is not None:
            return
        self._checking = True
        try:
            with attributed(value.node.origin), placed(value.ipu):
                flag_fault(isnan(Tensor(value)), FloatingPointError, f"gave the first NaN, in a {value} tensor")
        finally:
            self._checking = False
