"""The matrix exponential."""

from __future__ import annotations

import numpy as np

from pag_ipu.core.tensor import Tensor
from pag_ipu.ops.composed import looped
from pag_ipu.ops.creation import arange
from pag_ipu.ops.exponential import log2
from pag_ipu.ops.linalg.solves import identity_like
from pag_ipu.ops.logic import where
from pag_ipu.ops.piecewise import ceil, maximum
from pag_ipu.ops.powers import exp2

# `matrix_exp` halves its argument at most this often, and gives NaN for one that is still not small.
_SQUARINGS = 32


def matrix_exp(a: Tensor) -> Tensor:
    """A Taylor series of a small fraction of `a`, which is then squared back."""
    if not a.size:
        return a
    size = abs(a.detach()).sum(-2, keepdims=True).max(-1, keepdims=True)
    halvings = maximum(ceil(log2(size)), 0)
    small = a * where(halvings > _SQUARINGS, np.nan, exp2(halvings).round() ** -1)
    total = identity_like(a)
    for n in range(11, 0, -1):
        total = small @ total / n + np.eye(a.shape[-1])

    def square(x: Tensor, step: Tensor) -> tuple[Tensor, None]:
        active = where(step < halvings, x, 0)
        return where(step < halvings, active @ active, x), None

    return looped(square, total, arange(_SQUARINGS, dtype=np.float32))[0]
