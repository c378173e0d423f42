"""Bitwise ops and common divisors. PopXL has no bitwise op, so those of integers are arithmetic."""

from __future__ import annotations

import functools
import operator
from typing import Any, Callable

import numpy as np

from pag_ipu import ops
from pag_ipu.backend import popxl
from pag_ipu.control.scan.api import scan
from pag_ipu.core.tensor import Tensor
from pag_ipu.ops.lookup import take
from pag_ipu.ops.operands import as_tensor, broadcast_shape
from pag_ipu.poptorch.rules.table import add

_POWERS = (2 ** np.arange(32, dtype=np.int64)).astype(np.uint32)
# Euclid's algorithm is slowest on Fibonacci numbers, of which this many fit in 32 bits.
_EUCLID_STEPS = 47


def _bits(x: Any) -> Tensor:
    return ops.fmod(ops.cast(ops.cast(x, np.int32), np.uint32)[..., None] // _POWERS, 2) == 1


def _bitwise(combine: Callable[[Any, Any], Tensor], a: Any, b: Any) -> Tensor:
    if any(isinstance(x, Tensor) and x.dtype == popxl.bool for x in (a, b)):
        return combine(ops.cast(a, bool), ops.cast(b, bool))
    if combine is operator.and_ and isinstance(b, int) and 0 <= b < 2**30 and not b & (b + 1):
        return ops.mod(ops.cast(a, np.int32), b + 1)
    return ops.where(combine(_bits(a), _bits(b)), _POWERS.view(np.int32), 0).sum(-1)


def _power_of_two(exponent: Tensor, most: int) -> Tensor:
    return take(as_tensor(_POWERS.view(np.int32)), ops.clip(exponent, 0, most), axis=0)


def _shift_left(x: Any, by: Any) -> Tensor:
    x, by = ops.cast(x, np.int32), ops.cast(by, np.int32)
    return ops.where((by < 0) | (by > 31), 0, x * _power_of_two(by, 31))


def _shift_right(x: Any, by: Any) -> Tensor:
    x, by = ops.cast(x, np.int32), ops.cast(by, np.int32)
    # Of a negative number, the complement is shifted, so that nothing overflows.
    shifted = ops.where((by < 0) | (by > 30), 0, ops.where(x < 0, -1 - x, x) // _power_of_two(by, 30))
    return ops.where(x < 0, -1 - shifted, shifted)


def _gcd(a: Tensor, b: Tensor) -> Tensor:
    def step(pair: tuple[Tensor, Tensor], _: None) -> tuple[tuple[Tensor, Tensor], None]:
        a, b = pair
        return (ops.where(b == 0, a, b), ops.fmod(a, ops.where(b == 0, 1, b))), None

    start = tuple(ops.broadcast_to(ops.abs(ops.cast(x, np.int32)), broadcast_shape(a, b)) for x in (a, b))
    return scan(step, start, length=_EUCLID_STEPS)[0][0]


add(
    {
        "bitwise_and": functools.partial(_bitwise, operator.and_),
        "bitwise_or": functools.partial(_bitwise, operator.or_),
        "bitwise_xor": functools.partial(_bitwise, operator.xor),
        "bitwise_not": lambda x: ~x if x.dtype == popxl.bool else -1 - ops.cast(x, np.int32),
        "bitwise_left_shift __lshift__ __ilshift__": _shift_left,
        "bitwise_right_shift __rshift__ __irshift__": _shift_right,
        "gcd": _gcd,
    },
    promotes="result",
)
