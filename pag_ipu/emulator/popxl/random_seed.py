"""Seeds made on the host."""

from __future__ import annotations

import numpy as np

_WORD = 2**32
MAX_UINT64 = _WORD**2 - 1


def create_seeds(
    seed: int, offset: int = 0, batches_per_step: int = 1, gradient_accumulation_factor: int = 1, replicas: int = 1
) -> np.ndarray:
    """Distinct uint32 seeds of shape `(batches_per_step, gradient_accumulation_factor, replicas, 2)`, squeezed."""
    shape = (batches_per_step, gradient_accumulation_factor, replicas)
    wide = np.random.default_rng(seed + offset).integers(_WORD**2, size=shape, dtype=np.uint64)
    return np.stack(np.divmod(wide, np.uint64(_WORD)), axis=-1).astype(np.uint32).squeeze()


def uint64_to_two_uint32(num: int) -> tuple[int, int]:
    if not 0 <= num <= MAX_UINT64:
        raise ValueError(f"{num} does not fit a uint64.")
    return divmod(int(num), _WORD)


def two_uint32_to_uint64(a: int, b: int) -> int:
    if not (0 <= a < _WORD and 0 <= b < _WORD):
        raise ValueError(f"{a} and {b} do not both fit a uint32.")
    return int(a) * _WORD + int(b)
