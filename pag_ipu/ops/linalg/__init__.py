"""Dense linear algebra under NumPy's names, on the last two axes of stacks of matrices. It is worked in float32.

Derivatives of every order take memory of the order of the matrix. Under `compile` and `Trainer`, a matrix with no
such factor or solution makes the run raise `numpy.linalg.LinAlgError`; in a graph of your own it gives NaN.
"""

from __future__ import annotations

import operator
from typing import Any, NamedTuple

import numpy as np

from pag_ipu.core.origin import op
from pag_ipu.core.tensor import Tensor
from pag_ipu.ops import reductions
from pag_ipu.ops.linalg import exponential, factors, loops, solves, spectral
from pag_ipu.ops.linalg.loops import diagonal, transposed
from pag_ipu.ops.linalg.solves import fail_if, identity_like, turned
from pag_ipu.ops.operands import as_axes, as_float, convert, is_tensor, same_dtype, widen
from pag_ipu.ops.piecewise import isfinite
from pag_ipu.ops.powers import square
from pag_ipu.ops.rearrange import expand_dims
from pag_ipu.ops.shape import moveaxis

__all__ = [
    *["cho_solve", "cholesky", "det", "eigh", "eigvalsh", "expm", "inv", "lstsq", "lu", "matrix_power"],
    *["matrix_rank", "norm", "pinv", "qr", "slogdet", "solve", "solve_triangular", "svd", "svdvals"],
]


class EighResult(NamedTuple):
    eigenvalues: Tensor
    eigenvectors: Tensor


class QRResult(NamedTuple):
    Q: Tensor
    R: Tensor


class SlogdetResult(NamedTuple):
    sign: Tensor
    logabsdet: Tensor


class SVDResult(NamedTuple):
    U: Tensor
    S: Tensor
    Vh: Tensor


def _matrices(a: Any, square: bool = True) -> tuple[Tensor, Any]:
    """In float32, and the dtype for the results."""
    a = as_float(a)
    if a.ndim < 2 or (square and a.shape[-1] != a.shape[-2]):
        raise ValueError(f"needs a {'square ' * square}matrix or a stack of them, but got {a._value}")
    return widen(a), a.dtype


def _system(a: Any, b: Any, square: bool = True) -> tuple[Tensor, Tensor, Any]:
    """`a`, `b` as columns, and what gives a solution the form that `b` had."""
    a, b = same_dtype(*[x if is_tensor(x) else np.asarray(x) * 1.0 for x in (a, b)])
    (wide, dtype), columns = _matrices(a, square), widen(b[..., None] if b.ndim == 1 else b)
    stacks = zip(a.shape[-3::-1], columns.shape[-3::-1])
    if not b.ndim or columns.shape[-2] != a.shape[-2] or any(1 not in pair and pair[0] != pair[1] for pair in stacks):
        raise ValueError(
            f"b is {b._value}, but for {a._value} must be one vector of {a.shape[-2]}, or matrices with as many rows "
            "in a stack that broadcasts; for a stack of vectors, pass b[..., None]"
        )
    return wide, columns, lambda x: convert(x[..., 0] if b.ndim == 1 else x, dtype)


def _each(dtype: Any, results: Any) -> list[Tensor]:
    return [convert(x, dtype) for x in results]


def _symmetric(a: Tensor, triangle: str | None = None) -> Tensor:
    if triangle not in (None, "L", "U"):
        raise ValueError(f"UPLO is 'L', 'U' or None, not {triangle!r}")
    return a / 2 + transposed(a) / 2 if triangle is None else solves.mirrored(a, triangle == "U")


@op
def cholesky(a: Any, *, upper: bool = False) -> Tensor:
    """The lower triangular `L` with `L @ L.T == a`, or its transpose. As in JAX, it is of the symmetric part of `a`."""
    a, dtype = _matrices(a)
    lower = factors.cholesky(_symmetric(a))
    # A NaN passes, so that a step whose float16 overflowed is skipped like any other.
    fail_if(~(diagonal(lower) > 0) & isfinite(a).all((-2, -1))[..., None], "the matrix is not positive definite")
    return convert(turned(lower, upper), dtype)


@op
def solve(a: Any, b: Any) -> Tensor:
    """The `x` with `a @ x == b`, by LU with partial pivoting. `b` is one vector, or a stack of matrices."""
    a, b, finished = _system(a, b)
    packed, swaps = loops.lu(a.detach())
    fail_if(diagonal(packed) == 0, "the matrix is singular")
    return finished(solves.implicit(solves.by_lu, False, a, b, packed, swaps))


@op
def solve_triangular(
    a: Any, b: Any, *, lower: bool = False, trans: bool = False, unit_diagonal: bool = False
) -> Tensor:
    """`solve` for one triangle of `a`, or with `trans` for the transpose of that, as in SciPy."""
    if trans not in (False, True, "N", "T"):
        raise ValueError(f"trans is a bool, 'N' or 'T', not {trans!r}")
    a, b, finished = _system(a, b)
    if not unit_diagonal:
        fail_if(diagonal(a) == 0, "the matrix is singular")
    return finished(solves.triangular(a, b, not lower, trans in (True, "T"), unit_diagonal))


@op
def cho_solve(factor_and_lower: tuple[Any, bool], b: Any) -> Tensor:
    """`solve` from a Cholesky factor, as in SciPy: `cho_solve((cholesky(a), True), b)`."""
    if not isinstance(factor_and_lower, tuple) or len(factor_and_lower) != 2:
        raise TypeError("needs a factor and whether it is the lower one, as in cho_solve((cholesky(a), True), b)")
    factor, lower = factor_and_lower
    halfway = solve_triangular(factor, b, lower=lower, trans=not lower)
    if as_float(b).ndim == 1:
        return solve_triangular(factor, halfway[..., None], lower=lower, trans=lower)[..., 0]
    return solve_triangular(factor, halfway, lower=lower, trans=lower)


@op
def inv(a: Any) -> Tensor:
    """The inverse. To multiply by it, `solve` is cheaper and more accurate."""
    a, dtype = _matrices(a)
    return convert(solve(a, identity_like(a)), dtype)


@op
def det(a: Any) -> Tensor:
    """The determinant. Its gradient is the cofactors, for a singular matrix too."""
    a, dtype = _matrices(a)
    return convert(solves.determinant(False, a, *loops.lu(a.detach())), dtype)


@op
def slogdet(a: Any) -> SlogdetResult:
    """The sign of the determinant, and the logarithm of its size."""
    a, dtype = _matrices(a)
    return SlogdetResult(*_each(dtype, solves.signed_logarithm(a, *loops.lu(a.detach()))))


@op
def lu(a: Any) -> tuple[Tensor, ...]:
    """`(P, L, U)` with `P @ L @ U == a`, as in SciPy."""
    a, dtype = _matrices(a, square=False)
    packed, swaps = factors.lu(a)
    return tuple(_each(dtype, [loops.permuted(identity_like(a), swaps, inverse=True), *factors.unpacked(packed)]))


@op
def qr(a: Any, mode: str = "reduced") -> Any:
    """`(Q, R)` by Householder reflections, or `R` alone for `mode="r"`. The derivative needs full rank."""
    if mode not in ("reduced", "complete", "r"):
        raise ValueError(f"mode is 'reduced', 'complete' or 'r', not {mode!r}")
    a, dtype = _matrices(a, square=False)
    result = QRResult(*_each(dtype, factors.qr(a, mode == "complete")))
    return result.R if mode == "r" else result


@op
def eigh(a: Any, UPLO: str | None = None, *, max_sweeps: int = spectral.MAX_SWEEPS) -> EighResult:
    """The rising eigenvalues, and the eigenvectors as columns, of the symmetric part of `a` or of one triangle.

    Jacobi's iteration fails if it has not converged in `max_sweeps`. Signs are arbitrary, and the vectors of equal
    values have no derivative.
    """
    a, dtype = _matrices(a)
    return EighResult(*_each(dtype, spectral.eigh(_symmetric(a, UPLO), max_sweeps)))


@op
def eigvalsh(a: Any, UPLO: str | None = None, *, max_sweeps: int = spectral.MAX_SWEEPS) -> Tensor:
    """The eigenvalues of `eigh`."""
    return eigh(a, UPLO, max_sweeps=max_sweeps).eigenvalues


@op
def svd(a: Any, full_matrices: bool = True, compute_uv: bool = True, *, max_sweeps: int = spectral.MAX_SWEEPS) -> Any:
    """`(U, S, Vh)` with falling singular values, or `S` alone. The iteration and its limits are as in `eigh`."""
    a, dtype = _matrices(a, square=False)
    result = SVDResult(*_each(dtype, spectral.svd(a, full_matrices and compute_uv, max_sweeps)))
    return result if compute_uv else result.S


@op
def svdvals(a: Any, *, max_sweeps: int = spectral.MAX_SWEEPS) -> Tensor:
    """The singular values of `svd`."""
    return svd(a, compute_uv=False, max_sweeps=max_sweeps)


@op
def pinv(a: Any, rtol: float | None = None) -> Tensor:
    """The pseudo-inverse. Singular values up to `rtol` of the largest count as zero; by default `max(M, N) * eps`."""
    a, dtype = _matrices(a, square=False)
    return convert(spectral.pseudo_inverse(a, rtol), dtype)


@op
def matrix_rank(a: Any, tol: Any = None, *, rtol: float | None = None) -> Tensor:
    """How many singular values are above `tol`, or else above `rtol` as in `pinv`."""
    a, _ = _matrices(a, square=False)
    tolerances = (rtol,) if tol is None else (rtol or 0.0, tol)
    return spectral.significant(svdvals(a.detach()), a, *tolerances).sum(-1)


@op
def lstsq(a: Any, b: Any, rcond: float | None = None) -> tuple[Tensor, ...]:
    """The least-squares solution of least norm, its squared residuals, and the rank and singular values of `a`.

    `rcond` is `pinv`'s `rtol`. Unlike NumPy's, the residuals are given whatever the rank.
    """
    a, b, finished = _system(a, b, square=False)
    x, s = spectral.pseudo_inverse(a, rcond) @ b, svdvals(a)
    solution, residuals = finished(x), square(a @ x - b).sum(-2)
    rank = spectral.significant(s, a, rcond).sum(-1)
    return solution, convert(residuals, solution.dtype), rank, convert(s, solution.dtype)


@op
def matrix_power(a: Any, n: int) -> Tensor:
    """`a` to a whole power, by repeated squaring."""
    (a, dtype), n = _matrices(a), operator.index(n)
    power = base = inv(a) if n < 0 else a if n else identity_like(a)
    for bit in f"{abs(n):b}"[1:]:
        power = power @ power @ base if bit == "1" else power @ power
    return convert(power, dtype)


@op
def expm(a: Any) -> Tensor:
    """The matrix exponential, by scaling and squaring."""
    a, dtype = _matrices(a)
    return convert(exponential.matrix_exp(a), dtype)


@op
def norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Tensor:
    """`np.linalg.norm`: a vector norm over one axis, or a matrix norm over two. For any axes, see `ops.norm`."""
    x = as_float(x)
    axes = as_axes(axis, x.ndim)
    if ord is None or (ord == "fro" and len(axes) == 2):
        return reductions.norm(x, 2, axes, keepdims=keepdims)
    if len(axes) == 1 and not isinstance(ord, str):
        return reductions.norm(x, ord, axes, keepdims=keepdims)
    if len(axes) != 2 or ord not in ("nuc", 1, -1, 2, -2, np.inf, -np.inf):
        raise ValueError(f"there is no norm of order {ord!r} over {len(axes)} axes of {x._value}")
    a = moveaxis(x, axes, (-2, -1))
    sizes = svdvals(a) if ord in ("nuc", 2, -2) else abs(a).sum(-2 if ord in (1, -1) else -1)
    total = sizes.sum(-1) if ord == "nuc" else sizes.max(-1) if ord > 0 else sizes.min(-1)
    return expand_dims(total, axes) if keepdims else total
