"""Tensors that stand for a remote table. No PopXL tensor is behind one, so only its rows can be had."""

from __future__ import annotations

from typing import Any, Callable

from pag_ipu.core.record import Storage, Value, current_record
from pag_ipu.core.tensor import Tensor
from pag_ipu.core.variable import Variable


class _OffChip(Storage):
    def check_intact(self) -> None:
        variable: Any = self.first.variable
        raise ValueError(
            f"remote {variable.label} is off the chip, so it can only be looked up by rows, as in "
            "table[indices]; a loop must use it from outside, and not carry it"
        )


def off_chip(variable: Variable, dtype: Any) -> Tensor:
    value = Value(variable.layout.block_shape, dtype, None, current_record())
    value.storage, value.variable = _OffChip(value), variable
    return Tensor(value)


def is_off_chip(x: Tensor) -> bool:
    return isinstance(x._value.storage, _OffChip)


def row_by_row(table: Tensor, dtype: Any, change: Callable[[Tensor], Tensor]) -> Tensor:
    """`change(table)`, which has `dtype`, as a table that applies it to the rows that are looked up."""
    variable: Any = table._value.variable
    return off_chip(variable.looked_up_by(lambda indices, gaps: change(variable.look_up(indices, gaps))), dtype)
