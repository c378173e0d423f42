"""LU, Cholesky and QR of stacks of matrices, and substitution. Each is a PopXL loop with a step for each column."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from pag_ipu.core.tensor import Tensor
from pag_ipu.ops import rearrange
from pag_ipu.ops.composed import looped
from pag_ipu.ops.creation import arange, broadcast_to, zeros
from pag_ipu.ops.logic import where
from pag_ipu.ops.piecewise import nan_to_num
from pag_ipu.ops.powers import sqrt
from pag_ipu.ops.rearrange import tril
from pag_ipu.ops.reductions import norm
from pag_ipu.ops.scatter import take_checked
from pag_ipu.ops.shape import moveaxis


def transposed(a: Tensor) -> Tensor:
    return a.swapaxes(-1, -2)


def diagonal(a: Tensor) -> Tensor:
    return rearrange.diagonal(a, 0, -2, -1)


def _grid(a: Tensor) -> tuple[np.ndarray, np.ndarray]:
    return np.arange(a.shape[-2])[:, None], np.arange(a.shape[-1])


def _row(a: Tensor, k: Tensor) -> Tensor:
    return take_checked(a, k[None], a.ndim - 2)


def _column(a: Tensor, k: Tensor) -> Tensor:
    return take_checked(a, k[None], a.ndim - 1)


def _over_columns(step: Any, start: Any, count: int, reverse: bool = False) -> tuple[Any, Any]:
    """What the steps give is a 1 x 1 matrix each, and comes back along a last axis."""
    last, each = looped(step, start, arange(count), reverse=reverse)
    return last, each and [moveaxis(x[..., 0, 0], 0, -1) for x in each]


def substituted(a: Tensor, b: Tensor, upper: bool) -> Tensor:
    """The solution of `a x = b`. Only that triangle of `a` is read, and `b` has all the axes of the stack."""
    rows, _ = _grid(a)

    def step(x: Tensor, k: Tensor) -> tuple[Tensor, None]:
        column = _column(a, k)
        found = _row(x, k) / _row(column, k)
        return where(k == rows, found, where(k > rows if upper else k < rows, x - column * found, x)), None

    return _over_columns(step, b, len(rows), reverse=upper)[0] if b.size else b


def _swapped(a: Tensor, k: Tensor, other: Tensor) -> Tensor:
    rows, _ = _grid(a)
    brought = where(other == rows, a, 0).sum(-2, keepdims=True)
    return where(k == rows, brought, where(other == rows, _row(a, k), a))


def lu(a: Tensor, pivoting: bool = True) -> tuple[Tensor, Tensor]:
    """Both factors in one matrix, and the row that each step swapped with its own."""
    rows, columns = _grid(a)
    if not a.size:
        return a, zeros((*a.shape[:-2], min(a.shape[-2:])), np.int32)

    def step(a: Tensor, k: Tensor) -> tuple[Tensor, list[Tensor]]:
        sizes = where(k <= rows if pivoting else k == rows, nan_to_num(abs(_column(a, k))), -1)
        # The first of a tie, as in LAPACK. An IPU's argmax may give any.
        other = where(sizes == sizes.max(-2, keepdims=True), rows, len(rows) - 1).min(-2, keepdims=True)
        a = _swapped(a, k, other)
        row = _row(a, k)
        pivot = _column(row, k)
        factors = _column(a, k) / where(pivot == 0, 1, pivot)
        reduced = where(k == columns, factors, a - factors * row)
        return where((k < rows) & (k <= columns), reduced, a), [other]

    factors, (swaps,) = _over_columns(step, a, min(a.shape[-2:]))
    return factors, swaps


def rows_at(a: Tensor, order: Tensor) -> Tensor:
    """The rows of each matrix that `order` names. The two have one rank of stack."""
    starts = np.arange(math.prod(a.shape[:-2])).reshape(*a.shape[:-2], 1) * a.shape[-2]
    return take_checked(a.reshape(-1, a.shape[-1]), order + starts)


def permuted(b: Tensor, swaps: Tensor, inverse: bool = False) -> Tensor:
    """`b`, which has all the axes of the stack, with the swaps of `lu` made in its rows, or undone."""
    if not b.size or not swaps.size:
        return b

    def step(order: Tensor, k: Tensor) -> tuple[Tensor, None]:
        return _swapped(order, k, _column(swaps[..., None, :], k)), None

    start = broadcast_to(_grid(b)[0], (*swaps.shape[:-1], b.shape[-2], 1))
    return rows_at(b, _over_columns(step, start, swaps.shape[-1], reverse=inverse)[0][..., 0])


def cholesky(a: Tensor) -> Tensor:
    """The lower factor, from the lower triangle. From a minor that is not positive on, it holds NaN."""
    rows, columns = _grid(a)

    def step(a: Tensor, k: Tensor) -> tuple[Tensor, None]:
        column = _column(a, k)
        column = column / sqrt(_row(column, k))
        return where(k == columns, column, where(k < columns, a - column * transposed(column), a)), None

    return tril(_over_columns(step, a, len(rows))[0]) if a.size else a


def _reflect(c: Tensor, v: Tensor, tau: Tensor) -> Tensor:
    return c - v * tau * (v * c).sum(-2, keepdims=True)


def householder(a: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """R with the reflectors below it, their scales, and signs for the rows of R.

    Every column is reflected, so that the result is smooth. LAPACK leaves alone one with nothing below the diagonal;
    there the sign is -1.
    """
    rows, columns = _grid(a)
    if not a.size:
        return a, *[zeros((*a.shape[:-2], min(a.shape[-2:])))] * 2  # type: ignore[return-value]

    def step(a: Tensor, k: Tensor) -> tuple[Tensor, list[Tensor]]:
        column = where(k <= rows, _column(a, k), 0)
        head, length = _row(column, k), norm(column, 2, -2, keepdims=True)
        image = where(head < 0, length, -length)
        v = where(k == rows, 1, where(length == 0, 0, column / (head - image)))
        tau = where(length == 0, 2, 1 - head / image)
        reflected = where(k <= columns, _reflect(a, v, tau), a)
        sign = where(((k < rows) & (column != 0)).any(-2, keepdims=True), 1.0, -1.0)
        return where((k == columns) & (k < rows), v, reflected), [tau, sign]

    packed, (taus, signs) = _over_columns(step, a, min(a.shape[-2:]))
    return packed, taus, signs
