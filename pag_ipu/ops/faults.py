"""Run-time checks made of PopXL ops, so that they work on an IPU too.

A program carries one int32 fault code. It is 0 until a check fails, and then keeps the number of that first check.
"""

from __future__ import annotations

from pag_ipu.core.origin import current_origin, placed
from pag_ipu.core.scope import Fault, current_scope
from pag_ipu.core.state import home_of, key_on, read_state, write_state
from pag_ipu.core.tensor import Tensor
from pag_ipu.ops.logic import where
from pag_ipu.ops.placement import ipu_holding, move
from pag_ipu.ops.shape import sum

FAULT = "fault"


def flag_fault(bad: Tensor, kind: type[Exception], message: str) -> None:
    """Make the run raise `kind` if any of `bad` is true. Call it only if `has_state(FAULT)`."""
    origin = current_origin("check")
    faults = current_scope().faults
    fault = Fault(kind, f"{origin.title}: {message} (at {origin.line})")
    # One code for one message, so that equal bodies stay equal and can share a graph.
    if fault not in faults:
        faults.append(fault)
    failed = sum(bad) > 0 if bad.shape else bad
    key = key_on(FAULT, ipu_holding(failed))
    failed = move(failed, home_of(key), ipu_holding(failed))
    with placed(home_of(key)):
        code = read_state(key)
        write_state(key, where(failed & (code == 0), faults.index(fault) + 1, code))
