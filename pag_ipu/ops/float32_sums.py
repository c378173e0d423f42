"""float16 sums and counts, which stay exact on their way to a mean that fits.

A total is a float16 tensor that was rounded from a float32 sum. The ops that `keep_totals` read that sum in its place,
so the rounding happens only if another op needs it. Gradients still pass through the float16 tensor and its hooks.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
from typing import Any, Callable, Iterable, Sequence, TypeVar

import numpy as np

from pag_ipu.backend import popxl
from pag_ipu.core.origin import placed
from pag_ipu.core.primitive import Primitive
from pag_ipu.core.tensor import Tensor
from pag_ipu.ops.batching import broadcasting
from pag_ipu.ops.operands import as_tensor, convert, is_tensor, plain_cast, widen

Result = TypeVar("Result")

# Up to so many elements may be running sums, as for each class. More are activations, which had better stay float16.
_FEW = 1024

_round = dataclasses.replace(plain_cast)
_unround = Primitive(
    "unround",
    lambda rounded, exact: exact,
    lambda call, gradients, needed: [gradients[0], None],
    lambda call, tangents: [widen(tangents[0]) if tangents[1] is None else tangents[1]],
    batch=broadcasting,
    view=True,
    forwards=True,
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


def as_exact_as(x: Tensor, source: Tensor) -> Tensor:
    """`x`, which has the value of `source` and derivatives of its own, as a total if `source` is one."""
    if not is_total(source):
        return x
    node: Any = source._value.node
    return as_total(_unround(x, Tensor(node.inputs[0])), x.dtype)


class Totals:
    """Which of some tensors cross the edge of a loop, branch or subgraph as totals, and so in float32."""

    def __init__(self, marks: Iterable[bool]) -> None:
        self.marks = list(marks)

    @classmethod
    def among(cls, tensors: Iterable[Tensor]) -> Totals:
        return cls(map(is_total, tensors))

    def exact(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """What crosses."""
        if any(is_total(x) > mark for x, mark in zip(tensors, self.marks)):
            raise _BecameTotal(Totals(is_total(x) or mark for x, mark in zip(tensors, self.marks)))
        return self._marked(unrounded, tensors)

    def noted(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """`exact`, for a body's results, which decide the marks."""
        self.marks = list(map(is_total, tensors))
        return self.exact(tensors)

    def rounded(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """What the other side is given."""
        return self._marked(lambda x: as_total(x, popxl.float16), tensors)

    def _marked(self, change: Callable[[Tensor], Tensor], tensors: Sequence[Tensor]) -> list[Tensor]:
        changed = list(tensors)
        for place in itertools.compress(range(len(changed)), self.marks):
            with placed(changed[place]._value.ipu):
                changed[place] = change(changed[place])
        return changed


class _BecameTotal(Exception):
    def __init__(self, totals: Totals) -> None:
        self.totals = totals
        super().__init__("a carry became a total", totals.marks)


def carrying_totals(loop: Callable[[Totals], Result], init: Sequence[Tensor]) -> Result:
    """`loop(totals)`, for the carries that are or become totals.

    A float16 scalar is taken for one from the start. An array that becomes one has the loop traced again.
    """
    totals = Totals(is_total(x) or (x.dtype == popxl.float16 and x.size == 1) for x in init)
    while True:
        try:
            return loop(totals)
        except _BecameTotal as found:
            totals = found.totals


def keeps_totals(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Work in float32 if an operand is a total and none is larger. Totals and small tensors give a total again."""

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
        return (as_total if max(others, default=0) <= _FEW else convert)(result, popxl.float16)

    return call


def moves_totals(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """For an op that only picks or rearranges the elements of its first operand."""

    @functools.wraps(function)
    def call(x: Any, *args: Any, **kwargs: Any) -> Tensor:
        if not is_total(x):
            return function(x, *args, **kwargs)
        exact = unrounded(x)
        moved = function(exact, *args, **kwargs)
        return as_tensor(x) if moved._value is exact._value else as_total(moved, popxl.float16)

    return call


def _size(x: Any) -> int:
    return int(np.prod(x.shape))
