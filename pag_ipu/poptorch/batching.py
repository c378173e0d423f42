"""PopTorch's layout of inputs and outputs, and its groups of replicas."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import optree
import torch

from pag_ipu.ops.replicas import Group
from pag_ipu.poptorch.bindings import to_numpy
from pag_ipu.poptorch.enums import CommGroupType, OutputMode
from pag_ipu.poptorch.errors import Error
from pag_ipu.poptorch.loader import pieces_per_call


def across_groups(kind: CommGroupType, size: int, replicas: int) -> Group:
    """For groups of replicas that hold the same, the grouping in which a replica's rank is its group's number."""
    size = {CommGroupType.All: replicas, CommGroupType.NoGrouping: 1}.get(kind, size)
    if size < 1 or replicas % size:
        raise Error(f"groups of {size} do not divide {replicas} replicas")
    return Group(size if kind == CommGroupType.Consecutive else 1, replicas // size)


class Signature(NamedTuple):
    """What the first call fixes: each tensor's shape and dtype, and every other argument."""

    structure: Any
    leaves: list[Any]

    @classmethod
    def of(cls, arguments: Any) -> Signature:
        leaves, structure = optree.tree_flatten(arguments)
        return cls(structure, [_Fixed(tuple(x.shape), x.dtype) if isinstance(x, torch.Tensor) else x for x in leaves])

    def check(self, arguments: Any) -> None:
        given = Signature.of(arguments)
        if given.structure != self.structure:
            raise Error(f"the model was compiled for the arguments {self.structure}, but is given {given.structure}")
        for accessor, old, new in zip(self.structure.accessors(), self.leaves, given.leaves):
            if (
                type(old) is not type(new) or not np.array_equal(old, new)
                if isinstance(old, np.ndarray)
                else old != new
            ):
                path = "".join(f"[{entry.entry!r}]" for entry in accessor[1:])
                raise Error(f"Mismatch in argument {path}: the model was compiled for {old}, but is given {new}")

    def filled(self, tensors: Any) -> Any:
        remaining = iter(tensors)
        return self.structure.unflatten([next(remaining) if isinstance(x, _Fixed) else x for x in self.leaves])


class _Fixed(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype


def divided(arguments: Any, options: Any) -> list[np.ndarray]:
    """Each tensor among the arguments, with a new first axis for its micro-batches."""
    pieces, arrays = pieces_per_call(options), []
    for t in optree.tree_leaves(arguments):
        if isinstance(t, torch.Tensor):
            if pieces > 1 and (not t.ndim or len(t) % pieces):
                raise Error(
                    f"Invalid batch dimension: an input of shape {tuple(t.shape)} must lead with a multiple of "
                    f"{pieces}, which is device iterations x gradient accumulation x replicas with inputs of their own"
                )
            arrays.append(to_numpy(t).reshape(pieces, len(t) // pieces, *t.shape[1:]) if t.ndim else to_numpy(t)[None])
    return arrays


def returned(stacked: np.ndarray, dtype: torch.dtype | None, options: Any, default: OutputMode) -> torch.Tensor:
    """One output, from its values on the axes [iteration and micro-batch, replica]."""
    mode, period = default if options.defaultOutputMode() else options.output_mode, options.output_return_period
    if mode == OutputMode.EveryN and len(stacked) % period:
        raise Error(f"the output period {period} must divide the {len(stacked)} micro-batches of a call")
    if mode == OutputMode.Sum:
        stacked = stacked.sum(0, stacked.dtype, keepdims=True)
    elif mode != OutputMode.All:
        stacked = stacked[-1:] if mode == OutputMode.Final else stacked[period - 1 :: period]
    pieces = stacked.reshape(stacked.shape[0] * stacked.shape[1], *stacked.shape[2:])
    joined = np.concatenate(pieces) if pieces.ndim > 1 else pieces if len(pieces) > 1 else pieces[0, ...]
    return torch.tensor(joined, dtype=dtype)
