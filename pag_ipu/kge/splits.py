"""Divides triples at random into those for training, validation and test."""

from __future__ import annotations

import math
from typing import Any, Iterable

import numpy as np

from pag_ipu.kge.files import DataError
from pag_ipu.kge.graph import SPLITS

_MOST_HELD_OUT = 10_000


def shares_of(split: Any) -> np.ndarray:
    try:
        shares = np.array(split.split(",") if isinstance(split, str) else split, float)
    except ValueError:
        shares = np.zeros(0)
    if shares.shape != (3,) or not ((shares >= 0).all() and abs(shares.sum() - 1) < 1e-6):
        raise DataError(f"--split must be three shares that add up to 1, such as 0.9,0.05,0.05; got {split!r}")
    return shares


def distinct(triples: np.ndarray) -> np.ndarray:
    """Each triple once, in order."""
    sizes = [int(column.max(initial=0)) + 1 for column in triples.T]
    if triples.min(initial=0) < 0 or math.prod(sizes) >= 2**63:
        return np.unique(triples, axis=0)
    # One sort of 64-bit keys is many times as fast.
    keys = np.sort(np.ravel_multi_index(tuple(triples.T), sizes))
    keys = keys[np.diff(keys, prepend=-1) > 0]
    unique = np.empty((len(keys), 3), np.int32)
    for column in (2, 1, 0):
        np.divmod(keys, sizes[column], out=(keys, unique[:, column]), casting="unsafe")
    return unique


def divided(parts: Iterable[np.ndarray], shares: np.ndarray | None) -> dict[str, np.ndarray]:
    """The same split whatever the order of the rows. A repeated triple counts once, or it could be on both sides."""
    triples = distinct(np.concatenate(list(parts)))
    # Only this generator gives the same numbers in every version of NumPy.
    triples = triples.take(np.random.RandomState(0).permutation(len(triples)), axis=0)
    if shares is None:
        valid = test = min(round(len(triples) / 20), _MOST_HELD_OUT)
    else:
        valid, test = (round(share * len(triples)) for share in shares[1:].tolist())
    train = max(len(triples) - valid - test, 0)
    return dict(zip(SPLITS, np.split(triples, [train, train + valid])))
