"""PopTorch's layout of inputs and outputs, and its groups of replicas."""

from __future__ import annotations

from typing import Any, Mapping, NamedTuple, Sequence

import numpy as np
import torch

from pag_ipu.ops.replicas import Group
from pag_ipu.poptorch.enums import CommGroupType, OutputMode
from pag_ipu.poptorch.errors import Error
from pag_ipu.poptorch.loader import pieces_per_call
from pag_ipu.poptorch.recording import to_numpy
from pag_ipu.poptorch.structures import Holder, contents


def across_groups(kind: CommGroupType, size: int, replicas: int) -> Group:
    """For groups of replicas that hold the same, the grouping in which a replica's rank is its group's number."""
    size = {CommGroupType.All: replicas, CommGroupType.NoGrouping: 1}.get(kind, size)
    if size < 1 or replicas % size:
        raise Error(f"groups of {size} do not divide {replicas} replicas")
    return Group(size if kind == CommGroupType.Consecutive else 1, replicas // size)


class Signature:
    """What the first call fixes: each tensor's shape and dtype, and every other argument."""

    def __init__(self, arguments: Mapping[str, Any]) -> None:
        self._fixed = {path: _fixed(leaf) for path, leaf in contents(arguments)}

    def tensors(self, arguments: Mapping[str, Any]) -> list[torch.Tensor]:
        """Those of a call with matching arguments, in the order of the first call."""
        given = dict(contents(arguments))
        for path in {**self._fixed, **given}:
            old, new = self._fixed.get(path, _ABSENT), _fixed(given.get(path, _ABSENT))
            if not _is_equal(old, new):
                label = path[0] + "".join(f"[{key!r}]" for key in path[1:])
                kind, expected, got = _difference(old, new)
                # Programs match PopTorch's words.
                raise Error(
                    f"{kind} mismatch for {label}: expected {expected} but got {got}. The model was compiled for "
                    f"{old}, and is given {new}. Wrap it again, or call destroy(); for tensors in an object of your "
                    "own, see registerCustomArgParser"
                )
        return [given[path] for path, leaf in self._fixed.items() if isinstance(leaf, _Tensor)]


class _Tensor(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype

    def __str__(self) -> str:
        return f"a {self.dtype} tensor of shape {tuple(self.shape)}"


_ABSENT = "no such argument"


def _fixed(leaf: Any) -> Any:
    if isinstance(leaf, torch.Tensor):
        return _Tensor(leaf.shape, leaf.dtype)
    # PyTorch Geometric makes a batch's class anew in each process, so only the name can be compared.
    return f"a {leaf.kind.__name__}" if isinstance(leaf, Holder) else leaf.copy() if type(leaf) is np.ndarray else leaf


def _is_equal(old: Any, new: Any) -> bool:
    if isinstance(old, np.ndarray) or isinstance(new, np.ndarray):
        return type(old) is type(new) and np.array_equal(old, new)
    return old is new or bool(old == new)


def _difference(old: Any, new: Any) -> tuple[str, Any, Any]:
    if isinstance(old, _Tensor) and isinstance(new, _Tensor):
        return ("Shape", old.shape, new.shape) if old.dtype == new.dtype else ("Data type", old.dtype, new.dtype)
    if old is _ABSENT or new is _ABSENT:
        return "Length", old, new
    return ("Value", old, new) if type(old) is type(new) else ("Type", type(old).__name__, type(new).__name__)


def divided(tensors: Sequence[torch.Tensor], options: Any) -> list[np.ndarray]:
    """Each tensor with a new first axis for its micro-batches."""
    pieces, arrays = pieces_per_call(options), []
    for t in tensors:
        if pieces > 1 and (not t.ndim or len(t) % pieces):
            raise Error(
                f"Invalid batch dimension: an input of shape {tuple(t.shape)} must lead with a multiple of "
                f"{pieces}, which is device iterations x gradient accumulation x replicas with inputs of their own"
            )
        arrays.append(to_numpy(t).reshape(pieces, len(t) // pieces, *t.shape[1:]) if t.ndim else to_numpy(t)[None])
    return arrays


def returned(stacked: np.ndarray, dtype: torch.dtype | None, mode: int, period: int) -> torch.Tensor:
    """One output, from its values on the axes [iteration and micro-batch, replica]."""
    if mode == OutputMode.EveryN and len(stacked) % period:
        raise Error(f"the output period {period} must divide the {len(stacked)} micro-batches of a call")
    if mode == OutputMode.Sum:
        stacked = stacked.sum(0, stacked.dtype, keepdims=True)
    elif mode != OutputMode.All:
        stacked = stacked[-1:] if mode == OutputMode.Final else stacked[period - 1 :: period]
    pieces = stacked.reshape(stacked.shape[0] * stacked.shape[1], *stacked.shape[2:])
    joined = np.concatenate(pieces) if pieces.ndim > 1 else pieces if len(pieces) > 1 else pieces[0, ...]
    return torch.tensor(joined, dtype=dtype)
