"""What users pass to a compiled function or a trainer, as arrays."""

from __future__ import annotations

import operator
from dataclasses import dataclass
from typing import Any, Sequence

import numpy as np
import optree

from pag_ipu.core import trees
from pag_ipu.ops.operands import as_dtype, as_shape, device_array, is_tensor


@dataclass(frozen=True)
class ArraySpec:
    """Stands for an array in `params` and in `report(...)`, so that a model is planned without its memory."""

    shape: Sequence[int]
    dtype: Any = np.float32

    def __post_init__(self) -> None:
        object.__setattr__(self, "shape", as_shape(self.shape))
        object.__setattr__(self, "dtype", np.dtype(as_dtype(self.dtype).as_numpy()))
        if min(self.shape, default=0) < 0:
            raise ValueError(f"an ArraySpec's sizes cannot be negative, but its shape is {self.shape}")


class Whole:
    __slots__ = ("array",)

    def __init__(self, array: Any) -> None:
        self.array = array


def whole(x: Any) -> Any:
    """Mark an argument, an array or a tree of them, to reach every step, micro-batch and replica undivided."""
    return optree.tree_map(lambda leaf: leaf if isinstance(leaf, Whole) else Whole(leaf), x)


def with_blanks(tree: Any) -> Any:
    """For a report: in place of each `ArraySpec`, an array that takes no memory."""

    def blank(leaf: Any) -> Any:
        if isinstance(leaf, Whole):
            return Whole(blank(leaf.array))
        return np.broadcast_to(np.zeros((), leaf.dtype), leaf.shape) if isinstance(leaf, ArraySpec) else leaf

    specs = any(isinstance(leaf, (ArraySpec, Whole)) for leaf in optree.tree_leaves(tree))
    return optree.tree_map(blank, tree) if specs else tree


def flatten(tree: Any) -> tuple[list[Any], trees.Structure, tuple[str, ...]]:
    """The leaves, the structure, and the dicts' keys as they were given, which equal structures need not share."""
    keys: list[str] = []

    def note(node: Any) -> bool:
        if isinstance(node, dict) and node:
            keys.append(repr(list(node)))
        return False

    leaves, structure = optree.tree_flatten(tree, note)
    return leaves, structure, tuple(keys)


def as_array(leaf: Any, dtype: Any = None) -> np.ndarray:
    """It may share memory with `leaf`."""
    if type(leaf) is not np.ndarray:
        leaf = leaf.array if isinstance(leaf, Whole) else leaf
        if is_tensor(leaf):
            raise TypeError("needs an array, not a tensor; inside a graph, call the plain function")
        if isinstance(leaf, ArraySpec):
            raise TypeError("an ArraySpec has no data, so it can only be reported on")
    return device_array(leaf, dtype)


def by_replica(leaf: Any, replicas: int | None, dtype: Any = None) -> np.ndarray:
    """An array that leads with the replicas, if there are any. Numbers, and what is `whole`, go to all of them."""
    array = as_array(leaf, dtype)
    if replicas is not None and isinstance(leaf, (int, float, Whole)):
        return np.broadcast_to(array, (replicas, *array.shape))
    if replicas is not None and array.shape[:1] != (replicas,):
        raise ValueError(f"its shape is {array.shape}, but must lead with the {replicas} replicas")
    return array


def checked_count(name: str, count: Any) -> int:
    if isinstance(count, bool) or not isinstance(count, (int, np.integer)) or count < 1:
        raise ValueError(f"{name} must be a positive integer, not {count!r}")
    return operator.index(count)


def checked_seed(seed: Any) -> int:
    if not isinstance(seed, (int, np.integer)) or seed < 0:
        raise ValueError(f"seed must be an integer from 0 up, not {seed!r}")
    return int(seed)
