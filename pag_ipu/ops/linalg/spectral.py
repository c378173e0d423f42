"""Symmetric eigenproblems and singular values by Jacobi's method, with half of the rows turned against the others."""

from __future__ import annotations

import math
from typing import Any, Callable

import numpy as np

from pag_ipu.core.library import library
from pag_ipu.core.tensor import Tensor
from pag_ipu.ops.composed import looped, with_tangent, within_op
from pag_ipu.ops.linalg.factors import completed, qr
from pag_ipu.ops.linalg.loops import diagonal, rows_at, transposed
from pag_ipu.ops.linalg.solves import fail_if, identity_like
from pag_ipu.ops.logic import equal, not_equal, where
from pag_ipu.ops.piecewise import isfinite, maximum
from pag_ipu.ops.powers import sqrt
from pag_ipu.ops.rearrange import pad
from pag_ipu.ops.reductions import norm
from pag_ipu.ops.shape import concat, split
from pag_ipu.ops.sorting import topk

# Convergence is quadratic, and takes about 5 to 12 sweeps in float32.
MAX_SWEEPS = 30
EPSILON = 2.0**-23
# In a matrix whose largest element is 1, a row with a smaller squared norm counts as zero.
_NEGLIGIBLE = 1e-18


def _rotation(first: Tensor, second: Tensor, between: Tensor) -> tuple[Tensor, Tensor]:
    """The sine, and the tangent of half, of the angle that makes a symmetric 2 x 2 matrix diagonal."""
    ratio = (second - first) / (2 * between)
    slope = where(between == 0, 0, where(ratio < 0, -1, 1.0) / (abs(ratio) + sqrt(1 + ratio * ratio)))
    secant = sqrt(1 + slope * slope)
    return (slope / secant)[..., None], (slope / (1 + secant))[..., None]


def _moved_on(top: Any, bottom: Any, join: Callable[..., Any]) -> Any:
    """The rows as they are paired next. In a round-robin of n - 1 rounds all meet, and come back to their places."""
    if top.shape[-2] == 1:
        return join([top, bottom], -2)
    return join([top[..., :1, :], bottom[..., :1, :], top[..., 1:-1, :], bottom[..., 1:, :], top[..., -1:, :]], -2)


def _rotated(a: Tensor, sine: Tensor, half: Tensor) -> Tensor:
    top, bottom = split(a, 2, -2)
    # Rutishauser's form: a cosine that rounds to 1 would lengthen the rows a little at each of many steps.
    return _moved_on(top - sine * (bottom + half * top), bottom + sine * (top - half * bottom), concat)


def _swept(step: Callable[..., Any], is_open: Callable[[Tensor], Tensor], a: Tensor, max_sweeps: int) -> Any:
    """Take `step(a, turns)` in whole sweeps, until nothing `is_open`. If that is never, the results are NaN."""

    def sweep(carry: Any) -> Any:
        return looped(lambda carry, _: (step(*carry), None), carry, length=a.shape[-2] - 1)[0]

    test = within_op(lambda carry: is_open(carry[0]).any())
    (last, turns), _, _ = library.while_loop(test, within_op(sweep), (a, identity_like(a)), max_sweeps)
    failed = is_open(last).any((-2, -1), keepdims=True)
    fail_if(failed, f"the iteration did not converge in {max_sweeps} sweeps")
    failed |= ~isfinite(a).all((-2, -1), keepdims=True)
    return where(failed, np.nan, last), where(failed, np.nan, turns)


def _scaled(a: Tensor, *axes: int) -> tuple[Tensor, Tensor]:
    """`a` over its largest element and padded to an even length on `axes`, and that element."""
    size = abs(a).max((-2, -1), keepdims=True)
    size = where(size == 0, 1, size)
    return pad(a / size, [(0, a.shape[axis] % 2 * (axis in axes)) for axis in range(-a.ndim, 0)]), size[..., 0]


def _diagonalised(a: Tensor, max_sweeps: int) -> tuple[Tensor, Tensor]:
    n, (a, size) = a.shape[-1], _scaled(a, -2, -1)
    places, half = np.arange(a.shape[-1]), a.shape[-1] // 2
    pairs = _moved_on(places[:half, None], places[:half, None], np.concatenate)

    def off_diagonal() -> Tensor:
        return not_equal(places[:, None], places)

    def step(a: Tensor, turns: Tensor) -> tuple[Tensor, Tensor]:
        first, second = split(diagonal(a), 2, -1)
        angle = _rotation(first, second, diagonal(a[..., :half, half:]))
        a = _rotated(transposed(_rotated(a, *angle)), *angle)
        return where(equal(pairs, pairs.T) & off_diagonal(), 0, a), _rotated(turns, *angle)

    a, turns = _swept(step, lambda a: (abs(a) > EPSILON / 2) & off_diagonal(), a, max_sweeps)
    values, order = topk(diagonal(a)[..., :n], n, largest=False)
    return values * size, transposed(rows_at(turns[..., :n], order))


def _over_gaps(x: Tensor, values: Tensor) -> Tensor:
    """`x[i, j] / (values[j] - values[i])`, with zeros on the diagonal."""
    same = np.eye(x.shape[-1], dtype=bool)
    return where(same, 0, x / where(same, 1, values[..., None, :] - values[..., None]))


def eigh(a: Tensor, max_sweeps: int = MAX_SWEEPS) -> tuple[Tensor, Tensor]:
    """Of a symmetric `a`. As in torch, its gradient is right for changes that keep it so."""

    def tangent(da: Tensor, out: Any, a: Tensor) -> tuple[Tensor, Tensor]:
        values, vectors = out
        inner = transposed(vectors) @ da @ vectors
        return diagonal(inner), vectors @ _over_gaps(inner, values)

    return with_tangent(lambda a: _diagonalised(a, max_sweeps), tangent, a) if a.size else (diagonal(a), a)


def _orthogonalised(a: Tensor, max_sweeps: int) -> tuple[Tensor, Tensor, Tensor]:
    """The reduced SVD of a tall matrix by Hestenes' one-sided method, which turns its columns until orthogonal."""
    (m, n), (rows, size) = a.shape[-2:], _scaled(transposed(a), -2)
    places = np.arange(rows.shape[-2])

    def step(rows: Tensor, turns: Tensor) -> tuple[Tensor, Tensor]:
        top, bottom = split(rows, 2, -2)
        angle = _rotation((top * top).sum(-1), (bottom * bottom).sum(-1), (top * bottom).sum(-1))
        return _rotated(rows, *angle), _rotated(turns, *angle)

    def is_open(rows: Tensor) -> Tensor:
        gram = rows @ transposed(rows)
        norms = sqrt(where(diagonal(gram) < _NEGLIGIBLE, np.inf, diagonal(gram)))
        limit = norms[..., None] * norms[..., None, :] * (EPSILON * max(4, math.sqrt(m)))
        return (abs(gram) > limit) & not_equal(places[:, None], places)

    rows, turns = _swept(step, is_open, rows, max_sweeps)
    values, order = topk(norm(rows[..., :n, :], 2, -1), n)
    # Unlike a division by the norms, QR finds directions for the columns that are zero.
    q, r = qr(transposed(rows_at(rows, order)))
    return q * where(diagonal(r) < 0, -1, 1.0)[..., None, :], values * size, rows_at(turns[..., :n], order)


def _svd_tangent(da: Tensor, out: Any, a: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    u, s, vh = out
    moved = da @ transposed(vh)
    inner = transposed(u) @ moved
    sums = where(np.eye(s.shape[-1], dtype=bool), 1, s[..., None, :] + s[..., None])
    even, odd = _over_gaps(inner + transposed(inner), s) / 2, (inner - transposed(inner)) / sums / 2
    du = u @ (even + odd)
    if u.shape[-2] > u.shape[-1]:
        du = du + (moved - u @ inner) / s[..., None, :]
    return du, diagonal(inner), transposed(even - odd) @ vh


def svd(a: Tensor, full_matrices: bool, max_sweeps: int = MAX_SWEEPS) -> tuple[Tensor, Tensor, Tensor]:
    if a.shape[-2] < a.shape[-1]:
        v, s, uh = svd(transposed(a), full_matrices, max_sweeps)
        return transposed(uh), s, transposed(v)
    if not a.size:
        return identity_like(a, None if full_matrices else a.shape[-1]), diagonal(a), identity_like(transposed(a))
    u, s, vh = with_tangent(lambda a: _orthogonalised(a, max_sweeps), _svd_tangent, a)
    return completed(u) if full_matrices else u, s, vh


def significant(s: Tensor, a: Tensor, rtol: Any = None, atol: Any = 0.0) -> Tensor:
    """Which singular values of `a` are above both tolerances. A NaN is."""
    rtol = max(a.shape[-2:]) * EPSILON if rtol is None else rtol
    return ~(s <= maximum(s[..., 0] * rtol, atol)[..., None]) if s.size else s > 0


def pseudo_inverse(a: Tensor, rtol: Any = None, atol: Any = 0.0) -> Tensor:
    """Its derivative is Golub and Pereyra's, for a constant rank, so equal singular values do no harm."""
    if a.shape[-2] < a.shape[-1]:
        return transposed(pseudo_inverse(transposed(a), rtol, atol))

    def inverse(a: Tensor) -> Tensor:
        u, s, vh = svd(a, False)
        return transposed(u * where(significant(s, a, rtol, atol), 1 / s, 0)[..., None, :] @ vh)

    def tangent(da: Tensor, p: Tensor, a: Tensor) -> Tensor:
        left, right = p @ transposed(p) @ transposed(da), transposed(p @ da) @ p
        return left - left @ a @ p + right - p @ a @ right - p @ da @ p

    return with_tangent(inverse, tangent, a) if a.size else transposed(a)
