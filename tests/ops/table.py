"""The vocabulary of the op table, whose rows are in `rows/`. It imports without PyTorch."""

from __future__ import annotations

import importlib
import operator
import pkgutil
from typing import Any, NamedTuple

import numpy as np
import optree
import pytest

from pag_ipu import ops


class _LazyModule:
    def __init__(self, name):
        self._name = name

    def __getattr__(self, attribute):
        return getattr(importlib.import_module(self._name), attribute)


torch = _LazyModule("torch")
F = _LazyModule("torch.nn.functional")

_rng = np.random.default_rng(0)


def _on_grid(values):
    """Values that float16 holds exactly, so that one oracle result serves both dtypes."""
    return np.asarray(values).astype(np.float16).astype(np.float64)


def normal(*shape):
    return _on_grid(_rng.normal(size=shape))


def uniform(low, high, *shape):
    return _on_grid(_rng.uniform(low, high, shape))


def integers(low, high, *shape):
    return np.asarray(_rng.integers(low, high, shape))


def booleans(*shape):
    return np.asarray(_rng.random(shape) < 0.5)


class Sample(NamedTuple):
    """Arrays among `args` become run-time tensors. With `error`, the call must raise it, and say `words`."""

    args: tuple
    kwargs: dict
    error: Any = None
    words: str = ""

    @property
    def arrays(self):
        arrays = [leaf for leaf in optree.tree_leaves(self.args) if isinstance(leaf, np.ndarray)]
        return [_on_grid(array) if array.dtype.kind == "f" else array for array in arrays]

    def apply(self, function, tensors):
        """The flat results of `function`, given `tensors` in place of the arrays."""
        remaining = iter(tensors)
        args = optree.tree_map(lambda leaf: next(remaining) if isinstance(leaf, np.ndarray) else leaf, self.args)
        return optree.tree_leaves(function(*args, **self.kwargs))


def sample(*args, **kwargs):
    return Sample(args, kwargs)


def bad(error, words, *args, **kwargs):
    return Sample(args, kwargs, error, words)


class Row:
    """One op: its name, an oracle in PyTorch that takes the same arguments, and samples with the richest first."""

    def __init__(self, name, oracle, *samples, call=None, tolerance=1):
        self.name = name
        self.oracle = oracle
        self.samples = [each for each in samples if each.error is None]
        self.bad_samples = [each for each in samples if each.error is not None]
        self.call = call or operator.attrgetter(name)(ops)
        self.tolerance = tolerance


def _load(name):
    global _rng
    # Seeded for each file, so that a new row changes no other file's samples.
    _rng = np.random.default_rng(list(name.encode()))
    return importlib.import_module(f"tests.ops.rows.{name}")


def families():
    """The modules of `rows/`, by name."""
    package = importlib.import_module("tests.ops.rows")
    return {module.name: _load(module.name) for module in pkgutil.iter_modules(package.__path__)}


def rows(costly):
    """Those of the families whose every derivative is several device loops, or those of the others."""
    return [row for each in families().values() if getattr(each, "IS_COSTLY", False) == costly for row in each.ROWS]


def rows_in_ci(chosen):
    """All rows as parameters. The costly ones need `--exhaustive`, but for those that are `chosen`."""
    marked = [pytest.param(x, marks=() if x.name in chosen else pytest.mark.exhaustive) for x in rows(costly=True)]
    return [*rows(costly=False), *marked]
