"""Errors that arise while a program runs.

The program carries a fault of two uint32 words: the number of the first check that failed, or 0, and the value
that failed it. The host turns it into an exception.
"""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..popxl.errors import popart_exception


@jax.jit
def _first(fault: Array, failed: Array, number: Any, value: Any) -> Array:
    """Traced once, since a program may have hundreds of checks."""
    this = jnp.where(lax.iota(np.uint32, 2) == 0, number, jnp.asarray(value).astype(np.uint32))
    return lax.select(failed & (fault[0] == 0), this, fault)


class Faults:
    """The checks of one program."""

    def __init__(self) -> None:
        self._messages: list[tuple[str, bool]] = []

    @staticmethod
    def none() -> Array:
        return lax.full((2,), 0, np.uint32)

    def record(self, fault: Array, failed: Array, value: Any, message: str, signed: bool = False) -> Array:
        """`fault`, or this check's if it is the first to fail. `{value}` in the message stands for `value`."""
        self._messages.append((message, signed))
        return _first(fault, failed, np.uint32(len(self._messages)), value)

    def record_indices(self, fault: Array, indices: Array, size: int, culprit: str) -> Array:
        # As unsigned numbers, negative indices are the largest of all, so one comparison finds both kinds.
        worst = lax.convert_element_type(indices, np.uint32)
        worst = lax.reduce_max(worst, tuple(range(indices.ndim))) if indices.ndim else worst
        message = f"{culprit}: the index {{value}} is out of range; it must be from 0 to {size - 1}."
        return self.record(fault, lax.ge(worst, np.uint32(size)), worst, message, signed=indices.dtype.kind == "i")

    def error(self, faults: np.ndarray) -> popart_exception:
        """The exception for the first replica with a fault."""
        by_replica = faults.reshape(-1, 2)
        replica = np.flatnonzero(by_replica[:, 0])[0]
        number, value = by_replica[replica]
        message, signed = self._messages[number - 1]
        before, _, after = message.rpartition("{value}")
        where = f" (On replica {replica}.)" if len(by_replica) > 1 else ""
        return popart_exception(f"{before}{value.view(np.int32) if signed else value}{after}{where}")
