"""Solutions and determinants. Their derivatives are more solutions with the same factors, and keep no steps."""

from __future__ import annotations

from typing import Any, Callable

import numpy as np

from pag_ipu.core.library import library
from pag_ipu.core.state import has_state
from pag_ipu.core.tensor import Tensor
from pag_ipu.ops.creation import broadcast_to, cast
from pag_ipu.ops.exponential import log
from pag_ipu.ops.faults import FAULT, flag_fault
from pag_ipu.ops.linalg.loops import diagonal, permuted, substituted, transposed
from pag_ipu.ops.logic import where
from pag_ipu.ops.piecewise import sign
from pag_ipu.ops.rearrange import eye, tril, triu


def fail_if(bad: Tensor, message: str) -> None:
    if has_state(FAULT) and bad.size:
        flag_fault(bad, np.linalg.LinAlgError, message)


def mirrored(a: Tensor, upper: bool) -> Tensor:
    """The symmetric matrix that has this triangle of `a`."""
    lower = tril(turned(a, upper))
    return lower + transposed(tril(lower, -1))


def identity_like(a: Tensor, columns: int | None = None) -> Tensor:
    shape = (a.shape[-2], a.shape[-2] if columns is None else columns)
    return broadcast_to(eye(*shape), a.shape[:-2] + shape)


def turned(a: Tensor, turn: bool) -> Tensor:
    return transposed(a) if turn else a


def stacked_as(b: Tensor, a: Tensor) -> Tensor:
    return broadcast_to(b, np.broadcast_shapes(a.shape[:-2], b.shape[:-2]) + b.shape[-2:])


def implicit(solver: Callable[..., Tensor], adjoint: bool, a: Tensor, b: Tensor, *factors: Tensor) -> Tensor:
    """The solution of `a x = b`, or with the transpose of `a`, which `solver(adjoint, b, *factors)` finds."""

    def solve(a: Tensor, b: Tensor, *factors: Tensor) -> Tensor:
        return solver(adjoint, b, *factors)

    def backward(g: Tensor, x: Tensor, a: Tensor, b: Tensor, *factors: Tensor) -> tuple[Tensor, Tensor]:
        for_b = implicit(solver, not adjoint, a, g, *factors)
        return -(x @ transposed(for_b) if adjoint else for_b @ transposed(x)), for_b

    def forward(tangents: Any, x: Tensor, a: Tensor, b: Tensor, *factors: Tensor) -> Tensor:
        return implicit(solver, adjoint, a, tangents[1] - turned(tangents[0], adjoint) @ x, *factors)

    rules = {(0, 1): backward, tuple(range(2, 2 + len(factors))): None}
    return library.custom_vjp(solve, rules, forward)(a, stacked_as(b, a), *factors)


def with_unit_diagonal(a: Tensor) -> Tensor:
    return where(np.eye(*a.shape[-2:], dtype=bool), 1, a)


def triangular(a: Tensor, b: Tensor, upper: bool, adjoint: bool = False, unit: bool = False) -> Tensor:
    def solver(adjoint: bool, b: Tensor, a: Tensor) -> Tensor:
        return substituted(turned(a, adjoint), b, upper != adjoint)

    a = (triu if upper else tril)(with_unit_diagonal(a) if unit else a)
    return implicit(solver, adjoint, a, b, a.detach())


def by_lu(adjoint: bool, b: Tensor, lu: Tensor, swaps: Tensor) -> Tensor:
    b = stacked_as(b, lu)
    if adjoint:
        return permuted(triangular(lu, triangular(lu, b, True, True), False, True, unit=True), swaps, inverse=True)
    return triangular(lu, triangular(lu, permuted(b, swaps), False, unit=True), True)


def _parity(swaps: Tensor) -> Tensor:
    return cast(1 - 2 * ((swaps != np.arange(swaps.shape[-1])).sum(-1) % 2), np.float32)


def determinant(logarithm: bool, a: Tensor, lu: Tensor, swaps: Tensor) -> Tensor:
    def det(a: Tensor, lu: Tensor, swaps: Tensor) -> Tensor:
        return log(abs(diagonal(lu))).sum(-1) if logarithm else diagonal(lu).prod(-1) * _parity(swaps)

    def slope(a: Tensor, lu: Tensor, swaps: Tensor) -> Tensor:
        if logarithm:
            return implicit(by_lu, True, a, identity_like(a), lu, swaps)
        # A singular matrix has cofactors too, and they are those of one beside it.
        size = abs(lu).max((-2, -1), keepdims=True)
        lu = where((lu == 0) & np.eye(lu.shape[-1], dtype=bool), where(size == 0, 1, size) * 2.0**-24, lu)
        return determinant(False, a, lu, swaps)[..., None, None] * implicit(by_lu, True, a, identity_like(a), lu, swaps)

    def forward(tangents: Any, out: Tensor, *inputs: Tensor) -> Tensor:
        return (tangents[0] * slope(*inputs)).sum((-2, -1))

    rules = {0: lambda g, out, *inputs: g[..., None, None] * slope(*inputs), (1, 2): None}
    return library.custom_vjp(det, rules, forward)(a, lu, swaps) if a.size else det(a, lu, swaps)


def signed_logarithm(a: Tensor, lu: Tensor, swaps: Tensor) -> tuple[Tensor, Tensor]:
    return sign(diagonal(lu)).prod(-1) * _parity(swaps), determinant(True, a, lu, swaps)
