"""Dense linear algebra in float32. Solutions, determinants and Cholesky factors have derivatives that keep no steps."""

from __future__ import annotations

from typing import Any, Callable

import numpy as np

from pag_ipu import ops
from pag_ipu.control.custom import custom_vjp
from pag_ipu.control.scan.api import scan
from pag_ipu.core.tensor import Tensor
from pag_ipu.ops.operands import widen
from pag_ipu.poptorch.rules import factorisations
from pag_ipu.poptorch.rules.checks import refuse_if
from pag_ipu.poptorch.rules.factorisations import diagonal, permuted, reflected, substituted, transposed
from pag_ipu.poptorch.rules.reductions import first_extreme
from pag_ipu.poptorch.rules.table import add

# `matrix_exp` halves its argument at most this often, and gives NaN for one that is still not small.
_SQUARINGS = 32


def _identity(a: Tensor, columns: int | None = None) -> Tensor:
    shape = (a.shape[-2], a.shape[-2] if columns is None else columns)
    return ops.broadcast_to(ops.eye(*shape), a.shape[:-2] + shape)


def _turned(a: Tensor, turn: bool) -> Tensor:
    return transposed(a) if turn else a


def _stacked_as(b: Tensor, a: Tensor) -> Tensor:
    return ops.broadcast_to(b, np.broadcast_shapes(a.shape[:-2], b.shape[:-2]) + b.shape[-2:])


def _implicit(solver: Callable[..., Tensor], adjoint: bool, a: Tensor, b: Tensor, *factors: Tensor) -> Tensor:
    """The solution of `a x = b`, or with the transpose of `a`, which `solver(adjoint, b, *factors)` finds."""

    def solve(a: Tensor, b: Tensor, *factors: Tensor) -> Tensor:
        return solver(adjoint, b, *factors)

    def backward(g: Tensor, x: Tensor, a: Tensor, b: Tensor, *factors: Tensor) -> tuple[Tensor, Tensor]:
        for_b = _implicit(solver, not adjoint, a, g, *factors)
        return -(x @ transposed(for_b) if adjoint else for_b @ transposed(x)), for_b

    def forward(tangents: Any, x: Tensor, a: Tensor, b: Tensor, *factors: Tensor) -> Tensor:
        return _implicit(solver, adjoint, a, tangents[1] - _turned(tangents[0], adjoint) @ x, *factors)

    rules = {(0, 1): backward, tuple(range(2, 2 + len(factors))): None}
    return custom_vjp(solve, rules, forward)(a, _stacked_as(b, a), *factors)


def _with_unit_diagonal(a: Tensor) -> Tensor:
    return ops.where(np.eye(*a.shape[-2:], dtype=bool), 1, a)


def _triangular(a: Tensor, b: Tensor, upper: bool, adjoint: bool = False, unit: bool = False) -> Tensor:
    def solver(adjoint: bool, b: Tensor, a: Tensor) -> Tensor:
        return substituted(_turned(a, adjoint), b, upper != adjoint)

    a = (ops.triu if upper else ops.tril)(_with_unit_diagonal(a) if unit else a)
    return _implicit(solver, adjoint, a, b, a.detach())


def _by_lu(adjoint: bool, b: Tensor, lu: Tensor, swaps: Tensor) -> Tensor:
    b = _stacked_as(b, lu)
    if adjoint:
        return permuted(_triangular(lu, _triangular(lu, b, True, True), False, True, unit=True), swaps, inverse=True)
    return _triangular(lu, _triangular(lu, permuted(b, swaps), False, unit=True), True)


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
    lu, swaps = factorisations.lu(a.detach())
    b = b[..., None] if b.ndim == 1 or b.shape == a.shape[:-1] else b
    x = _turned(_implicit(_by_lu, not left, a, _turned(b, not left), lu, swaps), not left)
    return x, lu, lambda: swaps + 1, _singular(lu, check_errors)


def _lu_factor(a: Tensor, pivot: bool = True, check_errors: bool = False) -> tuple[Any, ...]:
    lu, swaps = factorisations.lu(a, pivot)
    return lu, swaps + 1, _singular(lu, check_errors)


def _lu_unpack(lu: Tensor, pivots: Tensor, unpack_data: bool = True, unpack_pivots: bool = True) -> tuple[Any, ...]:
    rank = min(lu.shape[-2:])
    permutation = permuted(_identity(lu), pivots - 1, inverse=True) if unpack_pivots else 0
    if not unpack_data:
        return permutation, 0, 0
    return permutation, _with_unit_diagonal(ops.tril(lu[..., :rank])), ops.triu(lu[..., :rank, :])


def _parity(swaps: Tensor) -> Tensor:
    return ops.cast(1 - 2 * ((swaps != np.arange(swaps.shape[-1])).sum(-1) % 2), np.float32)


def _determinant(logarithm: bool, a: Tensor, lu: Tensor, swaps: Tensor) -> Tensor:
    def det(a: Tensor, lu: Tensor, swaps: Tensor) -> Tensor:
        return ops.log(ops.abs(diagonal(lu))).sum(-1) if logarithm else diagonal(lu).prod(-1) * _parity(swaps)

    def slope(a: Tensor, lu: Tensor, swaps: Tensor) -> Tensor:
        if logarithm:
            return _implicit(_by_lu, True, a, _identity(a), lu, swaps)
        # A singular matrix has cofactors too, and they are those of one beside it.
        size = ops.max(ops.abs(lu), (-2, -1), keepdims=True)
        lu = ops.where((lu == 0) & np.eye(lu.shape[-1], dtype=bool), ops.where(size == 0, 1, size) * 2.0**-24, lu)
        return _determinant(False, a, lu, swaps)[..., None, None] * _implicit(_by_lu, True, a, _identity(a), lu, swaps)

    def forward(tangents: Any, out: Tensor, *inputs: Tensor) -> Tensor:
        return (tangents[0] * slope(*inputs)).sum((-2, -1))

    rules = {0: lambda g, out, *inputs: g[..., None, None] * slope(*inputs), (1, 2): None}
    return custom_vjp(det, rules, forward)(a, lu, swaps) if a.size else det(a, lu, swaps)


def _det(a: Tensor) -> tuple[Any, ...]:
    lu, swaps = factorisations.lu(a.detach())
    return _determinant(False, a, lu, swaps), lu, lambda: swaps + 1


def _slogdet(a: Tensor) -> tuple[Any, ...]:
    lu, swaps = factorisations.lu(a.detach())
    return ops.sign(diagonal(lu)).prod(-1) * _parity(swaps), _determinant(True, a, lu, swaps), lu, lambda: swaps + 1


def _cholesky(a: Tensor, upper: bool = False, check_errors: bool = False) -> tuple[Any, ...]:
    """One triangle is read, but as in torch the gradient is that of a symmetric matrix."""

    def halved(x: Tensor) -> Tensor:
        return ops.tril(x) * (1 - np.eye(x.shape[-1]) / 2)

    def both_sides(lower: Tensor, x: Tensor, adjoint: bool) -> Tensor:
        x = _triangular(lower, transposed(_triangular(lower, x, False, adjoint)), False, adjoint)
        return (x + transposed(x)) / 2

    rules = {0: lambda g, lower, a: both_sides(lower, halved(transposed(lower) @ g), True)}
    lower = custom_vjp(
        factorisations.cholesky, rules, lambda tangents, lower, a: lower @ halved(both_sides(lower, tangents[0], False))
    )(_turned(a, upper))
    return _turned(lower, upper), _checked(~(diagonal(lower) > 0), check_errors, "the matrix is not positive definite")


def _cholesky_solve(b: Tensor, factor: Tensor, upper: bool = False) -> Tensor:
    """As in torch, the gradient is that of the product of two whole matrices, although one triangle is read."""

    def solver(adjoint: bool, b: Tensor, lower: Tensor) -> Tensor:
        return substituted(transposed(lower), substituted(lower, b, False), True)

    lower = _turned(factor, upper)
    return _implicit(solver, False, lower @ transposed(lower), b, lower.detach())


def _qr(a: Tensor, mode: str = "reduced") -> tuple[Any, Tensor]:
    packed, taus, signs = factorisations.householder(a)
    rank = a.shape[-2] if mode == "complete" else min(a.shape[-2:])
    signs = ops.concat([signs, ops.ones((*a.shape[:-2], rank - signs.shape[-1]))], -1)
    q = 0 if mode == "r" else reflected(packed, taus, _identity(a, rank)) * signs[..., None, :]
    return q, ops.triu(packed[..., :rank, :]) * signs[..., None]


def _geqrf(a: Tensor) -> tuple[Tensor, Tensor]:
    packed, taus, signs = factorisations.householder(a)
    by_row = ops.concat([signs, ops.ones((*a.shape[:-2], a.shape[-2] - signs.shape[-1]))], -1)[..., None]
    return ops.tril(packed, -1) + ops.triu(packed) * by_row, ops.where(signs < 0, 0, taus)


def _matrix_exp(a: Tensor) -> Tensor:
    """A Taylor series of a small fraction of `a`, which is then squared back."""
    size = ops.max(ops.abs(a.detach()).sum(-2, keepdims=True), -1, keepdims=True)
    halvings = ops.maximum(ops.ceil(ops.log2(size)), 0)
    small = a * ops.where(halvings > _SQUARINGS, np.nan, ops.round(ops.exp2(halvings)) ** -1)
    total = _identity(a)
    for n in range(11, 0, -1):
        total = small @ total / n + np.eye(a.shape[-1])

    def square(x: Tensor, step: Tensor) -> tuple[Tensor, None]:
        active = ops.where(step < halvings, x, 0)
        return ops.where(step < halvings, active @ active, x), None

    return scan(square, total, ops.arange(_SQUARINGS, dtype=np.float32))[0]


def _check_errors(info: Tensor, name: str, is_matrix: bool = True) -> None:
    refuse_if(info != 0, f"{name}: the matrix is {'not positive definite' if 'cholesky' in name else 'singular'}")


def _in_float32(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: function(*[widen(x) if isinstance(x, Tensor) else x for x in args], **kwargs)


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "linalg_solve_triangular": lambda a, b, upper, left=True, unitriangular=False: _turned(
        _triangular(a, _turned(b, not left), upper, not left, unitriangular), not left
    ),
    "triangular_solve": lambda b, a, upper=True, transpose=False, unit=False: (
        _triangular(a, b, upper, transpose, unit),
        a,
    ),
    "_linalg_solve_ex": _solve,
    "linalg_inv_ex": lambda a, check_errors=False: _solve(a, _identity(a), True, check_errors)[::3],
    "_linalg_det": _det,
    "_linalg_slogdet": _slogdet,
    "linalg_lu_factor_ex": _lu_factor,
    "linalg_lu": lambda a, pivot=True: _lu_unpack(*_lu_factor(a, pivot)[:2]),
    "lu_unpack": _lu_unpack,
    "linalg_lu_solve": lambda lu, pivots, b, left=True, adjoint=False: _turned(
        _by_lu(adjoint == left, _turned(b, not left), lu, pivots - 1), not left
    ),
    "linalg_cholesky_ex": _cholesky,
    "cholesky": lambda a, upper=False: _cholesky(a, upper, check_errors=True)[0],
    "cholesky_solve": _cholesky_solve,
    "cholesky_inverse": lambda factor, upper=False: _cholesky_solve(_identity(factor), factor, upper),
    "linalg_qr": _qr,
    "geqrf": _geqrf,
    "linalg_householder_product": lambda a, taus: reflected(a, taus, _identity(a, a.shape[-1])),
    "ormqr": lambda a, taus, c, left=True, transpose=False: _turned(
        reflected(a, taus, _turned(c, not left), transpose == left), not left
    ),
    "linalg_matrix_exp": _matrix_exp,
    "_linalg_check_errors": _check_errors,
}
add({name: _in_float32(function) for name, function in _FUNCTIONS.items()})
