"""LU, Cholesky and QR of stacks of matrices, and substitution. Each is a PopXL loop with a step for each column."""

from __future__ import annotations

from typing import Any

import numpy as np

from pag_ipu import ops
from pag_ipu.control.scan.api import scan
from pag_ipu.core.tensor import Tensor
from pag_ipu.ops.scatter import take_checked
from pag_ipu.poptorch.rules.reductions import first_extreme


def transposed(a: Tensor) -> Tensor:
    return a.swapaxes(-1, -2)


def diagonal(a: Tensor) -> Tensor:
    return ops.diagonal(a, 0, -2, -1)


def _grid(a: Tensor) -> tuple[np.ndarray, np.ndarray]:
    return np.arange(a.shape[-2])[:, None], np.arange(a.shape[-1])


def _row(a: Tensor, k: Tensor) -> Tensor:
    return take_checked(a, k[None], a.ndim - 2)


def _column(a: Tensor, k: Tensor) -> Tensor:
    return take_checked(a, k[None], a.ndim - 1)


def _over_columns(step: Any, start: Any, count: int, reverse: bool = False) -> tuple[Any, Any]:
    """What the steps give is a 1 x 1 matrix each, and comes back along a last axis."""
    last, each = scan(step, start, ops.arange(count), reverse=reverse)
    return last, each and [ops.moveaxis(x[..., 0, 0], 0, -1) for x in each]


def substituted(a: Tensor, b: Tensor, upper: bool) -> Tensor:
    """The solution of `a x = b`. Only that triangle of `a` is read, and `b` has all the axes of the stack."""
    rows, _ = _grid(a)

    def step(x: Tensor, k: Tensor) -> tuple[Tensor, None]:
        column = _column(a, k)
        found = _row(x, k) / _row(column, k)
        return ops.where(k == rows, found, ops.where(k > rows if upper else k < rows, x - column * found, x)), None

    return _over_columns(step, b, len(rows), reverse=upper)[0] if b.size else b


def _swapped(a: Tensor, k: Tensor, other: Tensor) -> Tensor:
    rows, _ = _grid(a)
    brought = ops.where(other == rows, a, 0).sum(-2, keepdims=True)
    return ops.where(k == rows, brought, ops.where(other == rows, _row(a, k), a))


def lu(a: Tensor, pivoting: bool = True) -> tuple[Tensor, Tensor]:
    """Both factors in one matrix, and the row that each step swapped with its own."""
    rows, columns = _grid(a)
    if not a.size:
        return a, ops.zeros((*a.shape[:-2], min(a.shape[-2:])), np.int32)

    def step(a: Tensor, k: Tensor) -> tuple[Tensor, list[Tensor]]:
        other = first_extreme(ops.where(k <= rows if pivoting else k == rows, ops.abs(_column(a, k)), -1), -2)
        a = _swapped(a, k, other)
        row = _row(a, k)
        pivot = _column(row, k)
        factors = _column(a, k) / ops.where(pivot == 0, 1, pivot)
        reduced = ops.where(k == columns, factors, a - factors * row)
        return ops.where((k < rows) & (k <= columns), reduced, a), [other]

    factors, (swaps,) = _over_columns(step, a, min(a.shape[-2:]))
    return factors, swaps


def permuted(b: Tensor, swaps: Tensor, inverse: bool = False) -> Tensor:
    """`b` with the swaps of `lu` made in its rows, or undone."""

    def step(b: Tensor, k: Tensor) -> tuple[Tensor, None]:
        return _swapped(b, k, _column(swaps[..., None, :], k)), None

    return _over_columns(step, b, swaps.shape[-1], reverse=inverse)[0] if b.size and swaps.size else b


def cholesky(a: Tensor) -> Tensor:
    """The lower factor, from the lower triangle. From a minor that is not positive on, it holds NaN."""
    rows, columns = _grid(a)

    def step(a: Tensor, k: Tensor) -> tuple[Tensor, None]:
        column = _column(a, k)
        column = column / ops.sqrt(_row(column, k))
        return ops.where(k == columns, column, ops.where(k < columns, a - column * transposed(column), a)), None

    return ops.tril(_over_columns(step, a, len(rows))[0]) if a.size else a


def _reflect(c: Tensor, v: Tensor, tau: Tensor) -> Tensor:
    return c - v * tau * (v * c).sum(-2, keepdims=True)


def householder(a: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """R with the reflectors below it, their scales, and signs for the rows of R.

    Every column is reflected, so that the result is smooth. LAPACK leaves alone one with nothing below the diagonal;
    there the sign is -1.
    """
    rows, columns = _grid(a)
    if not a.size:
        return a, *[ops.zeros((*a.shape[:-2], min(a.shape[-2:])))] * 2  # type: ignore[return-value]

    def step(a: Tensor, k: Tensor) -> tuple[Tensor, list[Tensor]]:
        column = ops.where(k <= rows, _column(a, k), 0)
        head, length = _row(column, k), ops.norm(column, 2, -2, keepdims=True)
        image = ops.where(head < 0, length, -length)
        v = ops.where(k == rows, 1, ops.where(length == 0, 0, column / (head - image)))
        tau = ops.where(length == 0, 2, 1 - head / image)
        reflected = ops.where(k <= columns, _reflect(a, v, tau), a)
        sign = ops.where(ops.any((k < rows) & (column != 0), -2, keepdims=True), 1.0, -1.0)
        return ops.where((k == columns) & (k < rows), v, reflected), [tau, sign]

    packed, (taus, signs) = _over_columns(step, a, min(a.shape[-2:]))
    return packed, taus, signs


def reflected(packed: Tensor, taus: Tensor, c: Tensor, transpose: bool = False) -> Tensor:
    """Q, or its transpose, times `c`."""
    rows, _ = _grid(packed)

    def step(c: Tensor, k: Tensor) -> tuple[Tensor, None]:
        v = ops.where(k < rows, _column(packed, k), k == rows)
        return _reflect(c, v, _column(taus[..., None, :], k)), None

    return _over_columns(step, c, taus.shape[-1], reverse=not transpose)[0] if c.size and taus.size else c
