"""float16 sums and counts, which stay exact on their way to a mean that fits.

A total is a float16 tensor that was rounded from a float32 sum. The ops that `keep_totals` read that sum in its place,
so the rounding happens only if another op needs it. Gradients still pass through the float16 tensor and its hooks.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
from typing import Any, Callable

import numpy as np

from pag_ipu.backend import popxl
from pag_ipu.core.primitive import Primitive
from pag_ipu.core.tensor import Tensor
from pag_ipu.ops.batching import broadcasting
from pag_ipu.ops.operands import as_tensor, convert, is_tensor, plain_cast, widen

_round = dataclasses.replace(plain_cast)
_unround = Primitive(
    "unround",
    lambda rounded, exact: exact,
    lambda call, gradients, needed: [gradients[0], None],
    lambda call, tangents: [widen(tangents[0]) if tangents[1] is None else tangents[1]],
    batch=broadcasting,
    view=True,
)


def as_total(exact: Tensor, dtype: Any) -> Tensor:
    """The sum `exact` in `dtype`."""
    narrows = exact.dtype == popxl.float32 and dtype == popxl.float16
    return _round(exact, dtype=dtype) if narrows else convert(exact, dtype)


def is_total(x: Any) -> bool:
    return isinstance(x, Tensor) and x._value.node is not None and x._value.node.primitive is _round


def unrounded(x: Tensor) -> Tensor:
    """`widen(x)`, which for a total is the sum itself."""
    node: Any = x._value.node
    return _unround(x, Tensor(node.inputs[0])) if is_total(x) else widen(x)


def keeps_totals(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Work in float32 if an operand is a total and none is larger. Totals and scalars alone give a total again."""

    def wide(x: Any) -> Any:
        return unrounded(as_tensor(x)) if is_tensor(x) else x

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Tensor:
        operands = [*args, *kwargs.values()]
        if not any(map(is_total, operands)):
            return function(*args, **kwargs)
        arrays = [x for x in operands if is_tensor(x) or isinstance(x, np.ndarray)]
        largest = max(_size(x) for x in arrays if is_total(x))
        others = list(map(_size, itertools.filterfalse(is_total, arrays)))
        mixed = any(x.dtype not in (popxl.float16, popxl.bool) for x in filter(is_tensor, arrays))
        if mixed or max(others, default=0) > largest:
            return function(*args, **kwargs)
        result = function(*map(wide, args), **{key: wide(x) for key, x in kwargs.items()})
        return (as_total if max(others, default=0) <= 1 else convert)(result, popxl.float16)

    return call


def _size(x: Any) -> int:
    return int(np.prod(x.shape))
