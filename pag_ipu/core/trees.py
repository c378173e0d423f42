"""Nested tuples, lists and dicts of tensors."""

from __future__ import annotations

from typing import Any, Sequence

import optree
from typing_extensions import TypeAlias

from pag_ipu.core.library import library
from pag_ipu.core.tensor import Tensor

Structure: TypeAlias = optree.PyTreeSpec


def flatten(tree: Any) -> tuple[list[Tensor], Structure]:
    """The leaves as fresh handles, so that what is done to them in place stays with the callee."""
    leaves, structure = optree.tree_flatten(tree)
    return [library.as_tensor(leaf) for leaf in leaves], structure


def unflatten(structure: Structure, leaves: Sequence[Any]) -> Any:
    return optree.tree_unflatten(structure, leaves)


def leaves_like(what: str, tree: Any, structure: Structure) -> list[Any]:
    """The leaves of a tree that must have `structure`."""
    leaves, found = optree.tree_flatten(tree)
    if found != structure:
        raise TypeError(f"{what} has the structure {describe(found)}, but must have {describe(structure)}")
    return leaves


def describe(structure: Structure) -> str:
    return str(structure)[len("PyTreeSpec(") : -1]


def leaf_names(what: str, structure: Structure) -> list[str]:
    """A name for each leaf in an error message, such as `carry['h']`."""
    return [what + "".join(f"[{key!r}]" for key in path) for path in structure.paths()]


def fresh_handles(tree: Any) -> Any:
    """A tree with tensors gets new handles to them. Anything else is passed as it is."""
    leaves, structure = optree.tree_flatten(tree)
    if not any(isinstance(leaf, Tensor) for leaf in leaves):
        return tree
    return unflatten(structure, [Tensor(leaf._value) if isinstance(leaf, Tensor) else leaf for leaf in leaves])
