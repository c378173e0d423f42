"""Run-time checks made of PopXL ops, so that they work on an IPU too.

A program carries one int32 fault code. It is 0 until a check fails, and then keeps the number of that first check.
"""

from __future__ import annotations

import functools
from typing import Sequence

import numpy as np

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
    failed = sum(bad) > 0 if bad.shape else bad
    key = key_on(FAULT, ipu_holding(failed))
    failed = move(failed, home_of(key), ipu_holding(failed))
    with placed(home_of(key)):
        write_state(key, with_fault(read_state(key), failed, kind, message))


def with_fault(code: Tensor, failed: Tensor, kind: type[Exception], message: str) -> Tensor:
    """The code after one more check."""
    return where(failed & (code == 0), fault_code(kind, message), code)


def fault_code(kind: type[Exception], message: str) -> int:
    origin, faults = current_origin("check"), current_scope().faults
    # One code for one message, so that equal bodies stay equal and can share a graph.
    return faults.setdefault(Fault(kind, f"{origin.title}: {message} (at {origin.line})"), len(faults) + 1)


def first_fault(stacks: Sequence[Tensor], reverse: bool = False) -> Tensor:
    """Of stacks with a code for each step of a loop, the least code of the first step that has one."""
    codes = functools.reduce(least_fault, stacks)
    steps = np.arange(len(codes), dtype=np.int32)[:: -1 if reverse else 1]
    return sum(where(where(codes == 0, len(codes), steps).min() == steps, codes, 0))


def least_fault(a: Tensor, b: Tensor) -> Tensor:
    """Checks are numbered in their order, so of two that failed on different IPUs this is the cause."""
    return where((a == 0) | ((b != 0) & (b < a)), b, a)
