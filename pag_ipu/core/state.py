"""Hidden state, such as the seed: values that ops read and replace without the user passing them around.

Whoever builds a whole program offers the state. A body takes it as an input on first use, and hands it back.
"""

from __future__ import annotations

import contextlib
from typing import Callable, Iterator

from pag_ipu.core.origin import placed
from pag_ipu.core.record import Record, current_record
from pag_ipu.core.tensor import Tensor

_training = True


def offer_state(key: str, make: Callable[[], Tensor]) -> None:
    """Let ops in the current graph use the state `key`. `make` emits its first value, if one of them does."""
    current_record().cache["state", key] = make


def has_state(key: str) -> bool:
    return ("state", key) in current_record().root.cache


def read_state(key: str, record: Record | None = None) -> Tensor:
    record = record or current_record()
    if key not in record.state:
        if record.parent is None:
            with record.graph, placed(0):
                record.state[key] = record.cache["state", key]()._value
        else:
            outer = read_state(key, record.parent)
            record.state[key] = record.state_inputs[key] = record.new_input(outer.shape, outer.dtype, 0)
    return Tensor(record.state[key])


def write_state(key: str, new: Tensor) -> None:
    current_record().state[key] = new._value


def is_training() -> bool:
    """False while `trainer.evaluate` or `trainer.compile` traces a function, and true otherwise."""
    return _training


@contextlib.contextmanager
def training_mode(training: bool) -> Iterator[None]:
    global _training
    outer, _training = _training, training
    try:
        yield
    finally:
        _training = outer
