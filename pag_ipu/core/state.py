"""Hidden state, such as the seed: values that ops read and replace without the user passing them around.

A program's `Scope` offers the state. A body takes it as an input on first use, and hands it back.
"""

from __future__ import annotations

from pag_ipu.core.origin import placed
from pag_ipu.core.record import Record, current_record
from pag_ipu.core.scope import current_scope
from pag_ipu.core.tensor import Tensor


def has_state(key: str) -> bool:
    scope = current_scope()
    return key in scope.hidden and scope.in_reach


def read_state(key: str, record: Record | None = None) -> Tensor:
    record = record or current_record()
    if key not in record.state:
        if record.parent is None:
            with record.graph, placed(0):
                record.state[key] = current_scope().hidden[key]()._value
        else:
            outer = read_state(key, record.parent)
            record.state[key] = record.state_inputs[key] = record.new_input(outer.shape, outer.dtype, 0)
    return Tensor(record.state[key])


def write_state(key: str, new: Tensor) -> None:
    current_record().state[key] = new._value
