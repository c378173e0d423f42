"""LU, Cholesky and QR, with derivatives that are formulas in the factors and so keep none of the loops' steps."""

from __future__ import annotations

from typing import Any

import numpy as np

from pag_ipu.core.tensor import Tensor
from pag_ipu.ops.composed import with_tangent
from pag_ipu.ops.creation import zeros_like
from pag_ipu.ops.linalg import loops
from pag_ipu.ops.linalg.loops import diagonal, permuted, transposed
from pag_ipu.ops.linalg.solves import identity_like, triangular, with_unit_diagonal
from pag_ipu.ops.logic import where
from pag_ipu.ops.piecewise import sign
from pag_ipu.ops.rearrange import tril, triu
from pag_ipu.ops.shape import concat


def _over(x: Tensor, upper: Tensor) -> Tensor:
    """`x` times the inverse of an upper triangle."""
    return transposed(triangular(upper, transposed(x), True, adjoint=True))


def _lu_tangent(da: Tensor, out: Any, a: Tensor) -> tuple[Tensor, Tensor]:
    (packed, swaps), rank = out, min(a.shape[-2:])
    da, square = permuted(da, swaps), packed[..., :rank, :rank]
    inner = _over(triangular(square, da[..., :rank, :rank], False, unit=True), square)
    dl, du = with_unit_diagonal(tril(square)) @ tril(inner, -1), triu(inner) @ triu(square)
    if a.shape[-2] > rank:
        return concat([dl + du, _over(da[..., rank:, :] - packed[..., rank:, :] @ du, square)], -2), swaps
    if a.shape[-1] > rank:
        rest = triangular(square, da[..., rank:] - dl @ packed[..., rank:], False, unit=True)
        return concat([dl + du, rest], -1), swaps
    return dl + du, swaps


def lu(a: Tensor, pivoting: bool = True) -> tuple[Tensor, Tensor]:
    """Both factors in one matrix, and the row that each step swapped with its own."""
    return with_tangent(lambda a: loops.lu(a, pivoting), _lu_tangent, a) if a.size else loops.lu(a)


def unpacked(packed: Tensor) -> tuple[Tensor, Tensor]:
    rank = min(packed.shape[-2:])
    return with_unit_diagonal(tril(packed[..., :rank])), triu(packed[..., :rank, :])


def cholesky(a: Tensor) -> Tensor:
    """The lower triangle is read, but as in torch the gradient is that of a symmetric matrix."""

    def tangent(da: Tensor, lower: Tensor, a: Tensor) -> Tensor:
        x = triangular(lower, transposed(triangular(lower, da, False)), False)
        x = tril(x + transposed(x))
        return lower @ where(np.eye(x.shape[-1], dtype=bool), x / 4, x / 2)

    return with_tangent(loops.cholesky, tangent, a)


def reflected(packed: Tensor, taus: Tensor, c: Tensor, transpose: bool = False) -> Tensor:
    """The product of Householder reflectors, or its transpose, times `c`. They are applied at once, in the UT form."""
    if not c.size or not taus.size:
        return c
    v, taus = with_unit_diagonal(tril(packed[..., : taus.shape[-1]])), taus[..., None]
    return c - v @ triangular(taus * (transposed(v) @ v), taus * (transposed(v) @ c), not transpose, unit=True)


def _tall_qr(a: Tensor) -> tuple[Tensor, Tensor]:
    packed, taus, signs = loops.householder(a)
    q = reflected(packed, taus, identity_like(a, a.shape[-1]))
    return q * signs[..., None, :], triu(packed[..., : a.shape[-1], :]) * signs[..., None]


def _qr_tangent(da: Tensor, out: Any, a: Tensor) -> tuple[Tensor, Tensor]:
    q, r = out
    moved = _over(da, r)
    inner = transposed(q) @ moved
    upper = triu(inner) + transposed(tril(inner, -1))
    return moved - q @ upper, upper @ r


def qr(a: Tensor, complete: bool = False) -> tuple[Tensor, Tensor]:
    (m, n), rank = a.shape[-2:], min(a.shape[-2:])
    if not a.size:
        return (identity_like(a), a) if complete else (a[..., :rank], a[..., :rank, :])
    q, r = with_tangent(_tall_qr, _qr_tangent, a[..., :rank])
    if complete and m > n:
        return completed(q), concat([r, zeros_like(a[..., n:, :])], -2)
    return q, concat([r, transposed(q) @ a[..., m:]], -1) if n > m else r


def completed(q: Tensor) -> Tensor:
    """Orthonormal columns with the rest of a basis beside them, as LAPACK would choose it.

    The reflectors are found again by an LU (Ballard et al., 2014), whose derivative keeps no steps.
    """
    (m, n), fixed = q.shape[-2:], q.detach()
    if m == n:
        return q
    packed, _, _ = loops.householder(fixed)
    packed, _ = lu(identity_like(q, n) - q * sign(diagonal(packed))[..., None, :], pivoting=False)
    return concat([q, reflected(packed, diagonal(packed), identity_like(q)[..., n:])], -1)
