"""Hidden state, such as the seed: values that ops read and replace without the user passing them around.

A program's `Scope` offers the state. A body takes it as an input on first use, and hands it back.
"""

from __future__ import annotations

from pag_ipu.core.origin import placed, restoring
from pag_ipu.core.record import Record, Value, current_record
from pag_ipu.core.scope import current_scope
from pag_ipu.core.tensor import Tensor


def has_state(key: str) -> bool:
    scope = current_scope()
    return key in scope.hidden and scope.in_reach


def key_on(kind: str, ipu: int) -> str:
    """The key of the state that ops on `ipu` use. Outside a pipeline, all use that of IPU 0."""
    return f"{kind}@{ipu}" if ipu and current_scope().pipelined is not None else kind


def kind_of(key: str) -> str:
    return key.partition("@")[0]


def home_of(key: str) -> int:
    return int(key.partition("@")[2] or 0)


def read_state(key: str, record: Record | None = None) -> Tensor:
    record = record or current_record()
    if key not in record.state:
        if record.parent is None:
            with restoring(record.graph), placed(0):
                record.state[key] = current_scope().hidden[key]()._value
        else:
            outer = read_state(kind_of(key) if record is current_scope().pipelined else key, record.parent)
            record.state[key] = record.state_inputs[key] = Value(outer.shape, outer.dtype, home_of(key), record)
    return Tensor(record.state[key])


def write_state(key: str, new: Tensor) -> None:
    record = current_record()
    record.state[key], record.state_versions[new._value] = new._value, key
