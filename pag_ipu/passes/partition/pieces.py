"""`Pieces`: a tensor that is cut along one axis, and whose pieces are made only when something needs them."""

from __future__ import annotations

import functools
import itertools
from typing import Any, Callable, Sequence, Union

from pag_ipu.core.record import Spec
from pag_ipu.core.tensor import Tensor
from pag_ipu.core.tracking import detached
from pag_ipu.core.variable import Variable
from pag_ipu.ops.shape import concat, resized


class Pieces:
    """`piece(k)` is a tensor, or `Pieces` again. So one piece goes through a chain of ops before the next is begun.

    Attributes:
        variable: the weight that it is, if any.
    """

    def __init__(self, axis: int, sizes: Sequence[int], make: Callable[[int], Whole]) -> None:
        self.axis, self.sizes, self.piece = axis, tuple(sizes), functools.lru_cache(maxsize=None)(make)
        self.starts = [stop - size for size, stop in zip(sizes, itertools.accumulate(sizes))]
        self.variable: Variable | None = None

    @classmethod
    def of(cls, pieces: Sequence[Whole], axis: int) -> Pieces:
        return cls(axis, [spec_of(piece).shape[axis] for piece in pieces], pieces.__getitem__)

    @property
    def pieces(self) -> list[Whole]:
        return list(map(self.piece, range(len(self.sizes))))

    def each(self, change: Callable[[Any], Whole], axis: int | None = None) -> Pieces:
        """`change` applied to each piece, after which they are cut along `axis`."""
        return Pieces(self.axis if axis is None else axis, self.sizes, lambda k: change(self.piece(k)))

    @functools.cached_property
    def whole(self) -> Tensor:
        # Whether its first reader is differentiated says nothing about the next.
        with detached(False):
            return concat(list(map(joined, self.pieces)), self.axis)


Whole = Union[Tensor, Pieces]


def joined(x: Whole) -> Tensor:
    return x.whole if isinstance(x, Pieces) else x


def spec_of(x: Whole) -> Spec:
    if not isinstance(x, Pieces):
        return Spec.of(x)
    first = spec_of(x.piece(0))
    return Spec(resized(first.shape, x.axis, sum(x.sizes)), first.dtype, None, x.variable, first.source)


def leaves_of(x: Whole) -> list[Tensor]:
    return [leaf for piece in x.pieces for leaf in leaves_of(piece)] if isinstance(x, Pieces) else [x]


def with_leaves(x: Whole, next_leaf: Callable[[], Tensor]) -> Whole:
    return Pieces.of([with_leaves(y, next_leaf) for y in x.pieces], x.axis) if isinstance(x, Pieces) else next_leaf()
