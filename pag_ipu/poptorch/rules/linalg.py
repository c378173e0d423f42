"""ATen's linear algebra, on the parts of `ops.linalg`, with LAPACK's pivots and `info`."""

from __future__ import annotations

from typing import Any, Callable

from pag_ipu import ops
from pag_ipu.core.tensor import Tensor
from pag_ipu.ops.composed import with_tangent
from pag_ipu.ops.linalg import factors, loops, spectral
from pag_ipu.ops.linalg.exponential import matrix_exp
from pag_ipu.ops.linalg.factors import reflected
from pag_ipu.ops.linalg.loops import diagonal, permuted, substituted, transposed
from pag_ipu.ops.linalg.solves import (
    by_lu,
    determinant,
    identity_like,
    implicit,
    mirrored,
    signed_logarithm,
    triangular,
    turned,
)
from pag_ipu.ops.operands import widen
from pag_ipu.poptorch.rules.checks import refuse_if
from pag_ipu.poptorch.rules.reductions import first_extreme
from pag_ipu.poptorch.rules.table import add


def _first(bad: Tensor) -> Callable[[], Any]:
    """LAPACK's `info`: the first bad place on the last axis, counted from 1, and otherwise 0."""
    return lambda: ops.where(ops.any(bad, -1), first_extreme(bad, -1)[..., 0] + 1, 0) if bad.size else 0


def _checked(bad: Tensor, check_errors: bool, message: str) -> Callable[[], Any]:
    if check_errors:
        refuse_if(bad, message)
    return _first(bad)


def _singular(lu: Tensor, check_errors: bool) -> Callable[[], Any]:
    return _checked(diagonal(lu) == 0, check_errors, "the matrix is singular")


def _solve(a: Tensor, b: Tensor, left: bool = True, check_errors: bool = False) -> tuple[Any, ...]:
    lu, swaps = loops.lu(a.detach())
    b = b[..., None] if b.ndim == 1 or b.shape == a.shape[:-1] else b
    x = turned(implicit(by_lu, not left, a, turned(b, not left), lu, swaps), not left)
    return x, lu, lambda: swaps + 1, _singular(lu, check_errors)


def _lu_factor(a: Tensor, pivot: bool = True, check_errors: bool = False) -> tuple[Any, ...]:
    lu, swaps = factors.lu(a, pivot)
    return lu, swaps + 1, _singular(lu, check_errors)


def _lu_unpack(lu: Tensor, pivots: Tensor, unpack_data: bool = True, unpack_pivots: bool = True) -> tuple[Any, ...]:
    permutation = permuted(identity_like(lu), pivots - 1, inverse=True) if unpack_pivots else 0
    return permutation, *(factors.unpacked(lu) if unpack_data else (0, 0))


def _det(a: Tensor) -> tuple[Any, ...]:
    lu, swaps = loops.lu(a.detach())
    return determinant(False, a, lu, swaps), lu, lambda: swaps + 1


def _slogdet(a: Tensor) -> tuple[Any, ...]:
    lu, swaps = loops.lu(a.detach())
    return *signed_logarithm(a, lu, swaps), lu, lambda: swaps + 1


def _cholesky(a: Tensor, upper: bool = False, check_errors: bool = False) -> tuple[Any, ...]:
    lower = factors.cholesky(turned(a, upper))
    return turned(lower, upper), _checked(~(diagonal(lower) > 0), check_errors, "the matrix is not positive definite")


def _cholesky_solve(b: Tensor, factor: Tensor, upper: bool = False) -> Tensor:
    """As in torch, the gradient is that of the product of two whole matrices, although one triangle is read."""

    def solver(adjoint: bool, b: Tensor, lower: Tensor) -> Tensor:
        return substituted(transposed(lower), substituted(lower, b, False), True)

    lower = turned(factor, upper)
    return implicit(solver, False, lower @ transposed(lower), b, lower.detach())


def _qr(a: Tensor, mode: str = "reduced") -> tuple[Any, Tensor]:
    q, r = factors.qr(a, mode == "complete")
    return 0 if mode == "r" else q, r


def _hermitian(a: Tensor, upper: bool = False) -> Tensor:
    """One triangle is read, but as in torch the gradient is that of a symmetric matrix."""
    return with_tangent(lambda a: mirrored(a, upper), lambda da, out, a: (da + transposed(da)) / 2, a)


def _eigh(a: Tensor, UPLO: str = "L", compute_v: bool = True) -> tuple[Tensor, Any]:
    values, vectors = spectral.eigh(_hermitian(a, UPLO.upper() == "U"))
    return values, vectors if compute_v else 0


def _svd(a: Tensor, full_matrices: bool = False, compute_uv: bool = True, driver: Any = None) -> tuple[Any, ...]:
    u, s, vh = spectral.svd(a, full_matrices and compute_uv)
    return (u, s, vh) if compute_uv else (0, s, 0)


def _pinv(a: Tensor, *rcond: Any, atol: Any = None, rtol: Any = None, hermitian: bool = False) -> Tensor:
    rtol, hermitian = (*rcond, hermitian)[:2] if rcond else (rtol, hermitian)
    if rtol is None and atol is not None:
        rtol = ops.where(ops.greater(atol, 0), 0, max(a.shape[-2:]) * spectral.EPSILON)
    # As in torch, the gradient is that of a whole matrix although one triangle is read.
    a = with_tangent(lambda a: mirrored(a, False), lambda da, out, a: da, a) if hermitian else a
    return spectral.pseudo_inverse(a, rtol, 0.0 if atol is None else atol)


def _geqrf(a: Tensor) -> tuple[Tensor, Tensor]:
    packed, taus, signs = loops.householder(a)
    by_row = ops.concat([signs, ops.ones((*a.shape[:-2], a.shape[-2] - signs.shape[-1]))], -1)[..., None]
    return ops.tril(packed, -1) + ops.triu(packed) * by_row, ops.where(signs < 0, 0, taus)


def _check_errors(info: Tensor, name: str, is_matrix: bool = True) -> None:
    refuse_if(info != 0, f"{name}: the matrix is {'not positive definite' if 'cholesky' in name else 'singular'}")


def _in_float32(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: function(*[widen(x) if isinstance(x, Tensor) else x for x in args], **kwargs)


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "linalg_solve_triangular": lambda a, b, upper, left=True, unitriangular=False: turned(
        triangular(a, turned(b, not left), upper, not left, unitriangular), not left
    ),
    "triangular_solve": lambda b, a, upper=True, transpose=False, unit=False: (
        triangular(a, b, upper, transpose, unit),
        a,
    ),
    "_linalg_solve_ex": _solve,
    "linalg_inv_ex": lambda a, check_errors=False: _solve(a, identity_like(a), True, check_errors)[::3],
    "_linalg_det": _det,
    "_linalg_slogdet": _slogdet,
    "linalg_lu_factor_ex": _lu_factor,
    "linalg_lu": lambda a, pivot=True: _lu_unpack(*_lu_factor(a, pivot)[:2]),
    "lu_unpack": _lu_unpack,
    "linalg_lu_solve": lambda lu, pivots, b, left=True, adjoint=False: turned(
        by_lu(adjoint == left, turned(b, not left), lu, pivots - 1), not left
    ),
    "linalg_cholesky_ex": _cholesky,
    "cholesky": lambda a, upper=False: _cholesky(a, upper, check_errors=True)[0],
    "cholesky_solve": _cholesky_solve,
    "cholesky_inverse": lambda factor, upper=False: _cholesky_solve(identity_like(factor), factor, upper),
    "linalg_qr": _qr,
    "_linalg_eigh": _eigh,
    "_linalg_svd": _svd,
    "linalg_pinv": _pinv,
    "geqrf": _geqrf,
    "linalg_householder_product": lambda a, taus: reflected(a, taus, identity_like(a, a.shape[-1])),
    "ormqr": lambda a, taus, c, left=True, transpose=False: turned(
        reflected(a, taus, turned(c, not left), transpose == left), not left
    ),
    "linalg_matrix_exp": matrix_exp,
    "_linalg_check_errors": _check_errors,
}
add({name: _in_float32(function) for name, function in _FUNCTIONS.items()})
