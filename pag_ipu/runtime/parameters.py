"""Nested parameters: their names, and how each is divided among the replicas."""

from __future__ import annotations

import fnmatch
from dataclasses import dataclass
from typing import Any, Iterable, Mapping, Sequence

import numpy as np
import optree

from pag_ipu.core import trees
from pag_ipu.core.origin import attributed, current_origin
from pag_ipu.core.scope import current_scope
from pag_ipu.core.tensor import Tensor
from pag_ipu.core.variable import Variable
from pag_ipu.ops.creation import arange
from pag_ipu.ops.operands import as_axis, device_array
from pag_ipu.ops.replicas import Grouping, as_grouping, replica_index
from pag_ipu.runtime.executable import Executable
from pag_ipu.runtime.weights import Weights


@dataclass(frozen=True)
class Shard:
    """Divide a parameter along `axis` over the ranks of `group`, by default all the replicas.

    Rank k sees the k-th block of `ceil(N / G)` rows, padded with zeros.
    """

    axis: int = 0
    group: Any = None


@dataclass(frozen=True)
class Layout:
    """One parameter's whole shape, and how it is divided. Without a `grouping`, every replica holds all of it."""

    shape: tuple[int, ...]
    dtype: np.dtype
    axis: int = 0
    grouping: Grouping | None = None

    @property
    def shards(self) -> int:
        return 1 if self.grouping is None else self.grouping.size

    @property
    def block_shape(self) -> tuple[int, ...]:
        """The shape that one replica sees."""
        return tuple(-(-size // self.shards) if axis == self.axis else size for axis, size in enumerate(self.shape))

    @property
    def host_shape(self) -> tuple[int, ...]:
        return self.block_shape if self.shards == 1 else (self.shards, *self.block_shape)

    def to_blocks(self, whole: np.ndarray) -> np.ndarray:
        """A copy in PopXL's host layout, which leads with the shards if there are several."""
        if self.shards == 1:
            return np.array(whole, order="C")
        blocks = np.zeros((self.shards, *self.block_shape), whole.dtype)
        length = self.block_shape[self.axis]
        for rank, block in enumerate(blocks):
            rows = whole.swapaxes(0, self.axis)[rank * length : (rank + 1) * length]
            block.swapaxes(0, self.axis)[: len(rows)] = rows
        return blocks

    def from_blocks(self, blocks: np.ndarray) -> np.ndarray:
        """A whole copy, without the padding."""
        if self.shards == 1:
            return np.array(blocks)
        padded = np.concatenate(list(blocks), self.axis)
        return np.ascontiguousarray(padded[(slice(None),) * self.axis + (slice(self.shape[self.axis]),)])

    def variable_grouping(self) -> Any:
        """PopXL's grouping of the replicas that hold the same block. Group k holds block k."""
        return None if self.grouping is None or self.shards == 1 else self.grouping.to_popxl().transpose()


def leaf_names(structure: trees.Structure) -> list[str]:
    """Each leaf's path joined by dots. A named tuple's fields go by their names."""
    return [
        ".".join(str(getattr(entry, "field", entry.entry)) for entry in accessor) for accessor in structure.accessors()
    ]


def matching(option: str, patterns: str | Iterable[str], names: Sequence[str]) -> list[str]:
    """The names that match any of the `fnmatch` patterns. A pattern that matches none raises."""
    found = set()
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        matches = [name for name in names if name == pattern or fnmatch.fnmatchcase(name, pattern)]
        if not matches:
            known = ", ".join(map(repr, names[:20])) + ", ..." * (len(names) > 20)
            raise ValueError(f"{option} has {pattern!r}, which matches no parameter; the names are {known}")
        found.update(matches)
    return [name for name in names if name in found]


class Parameters:
    """A tree of parameters, kept in `weights` under their names."""

    def __init__(self, params: Any, sharded: Any, replicas: int) -> None:
        leaves, self.structure = optree.tree_flatten(params)
        self.names = leaf_names(self.structure)
        if len(set(self.names)) < len(self.names):
            twice = next(name for name in self.names if self.names.count(name) > 1)
            raise ValueError(f"two parameters have the name {twice!r}, since a name is a path joined by dots")
        shards = self._shards(sharded)
        arrays = {name: _parameter_array(name, leaf) for name, leaf in zip(self.names, leaves)}
        self.layouts = {name: _layout(name, array, shards.get(name), replicas) for name, array in arrays.items()}
        self.weights = Weights({name: self.layouts[name].to_blocks(array) for name, array in arrays.items()})

    def _shards(self, sharded: Any) -> dict[str, Shard]:
        if not isinstance(sharded, Mapping):
            return dict.fromkeys(matching("sharded", sharded, self.names), Shard())
        shards: dict[str, Shard] = {}
        for pattern, shard in sharded.items():
            if not isinstance(shard, Shard):
                raise TypeError(f"sharded[{pattern!r}] must be a pag.Shard, not {shard!r}")
            for name in matching("sharded", pattern, self.names):
                if shards.setdefault(name, shard) is not shard and repr(shards[name]) != repr(shard):
                    raise ValueError(f"sharded gives {name!r} both {shards[name]} and {shard}")
        return shards

    def get(self) -> Any:
        """Whole copies of the current values, nested as they were given."""
        return self.nest({name: self.layouts[name].from_blocks(self.weights.read(name)) for name in self.names})

    def set(self, params: Any) -> None:
        """Replace all the values, or none if one does not fit."""
        arrays = {}
        for name, leaf in zip(self.names, trees.leaves_like("params", params, self.structure)):
            layout = self.layouts[name]
            array = _parameter_array(name, leaf, layout.dtype)
            if array.shape != layout.shape:
                raise ValueError(f"parameter {name!r} has shape {layout.shape}, but the new value has {array.shape}")
            arrays[name] = layout.to_blocks(array)
        self.weights.write(arrays)

    def nest(self, by_name: Mapping[str, Any]) -> Any:
        return trees.unflatten(self.structure, [by_name[name] for name in self.names])

    def variable(self, executable: Executable, name: str) -> Tensor:
        """This replica's block of one parameter, in the program being built."""
        return self.described(name, executable.variable(name, self.layouts[name].variable_grouping()))

    def described(self, name: str, block: Tensor) -> Tensor:
        """Let `ops.sharded_gather` know which parameter `block` is of."""
        block._value.variable = block._value.variable or Variable(name, self.layouts[name])
        return block

    def variables(self, executable: Executable) -> dict[str, Tensor]:
        """Every parameter's block, in the program being built."""
        executable.scope.parameters = {name: Variable(name, x) for name, x in self.layouts.items()}
        return {name: self.variable(executable, name) for name in self.names}

    def arguments(self, executable: Executable, args: Sequence[Any]) -> list[Any]:
        """What a compiled function is called with."""
        return [self.nest(self.variables(executable)), *args]


def _parameter_array(name: str, leaf: Any, dtype: Any = None) -> np.ndarray:
    try:
        return device_array(leaf, dtype)
    except (TypeError, ValueError) as error:
        raise type(error)(f"parameter {name!r}: {error}") from None


def _layout(name: str, array: np.ndarray, shard: Shard | None, replicas: int) -> Layout:
    if shard is None:
        return Layout(array.shape, array.dtype)
    try:
        return Layout(array.shape, array.dtype, as_axis(shard.axis, array.ndim), as_grouping(shard.group, replicas))
    except ValueError as error:
        raise ValueError(f"parameter {name!r} of shape {array.shape} cannot be sharded: {error}") from None


def layout_of(name: str) -> Layout:
    """The layout of a parameter of the program being built."""
    layouts = {name: x.layout for name, x in current_scope().parameters.items()}
    if name not in layouts:
        raise ValueError(f"there is no parameter {name!r}; the function being compiled has {list(layouts)}")
    return layouts[name]


def shard_rows(name: str) -> tuple[Tensor, Tensor]:
    """The global index of each row of this replica's block of a parameter, and whether it is real or padding."""
    with attributed(current_origin("shard_rows")):
        layout = layout_of(name)
        if not layout.shape:
            raise ValueError(f"parameter {name!r} is a scalar, and has no rows")
        length = layout.block_shape[layout.axis]
        rows = arange(length)
        if layout.shards > 1:
            rows = rows + replica_index(layout.grouping) * length
        return rows, rows < layout.shape[layout.axis]
