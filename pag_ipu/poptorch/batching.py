"""PopTorch's layout of inputs and outputs, and its groups of replicas."""

from __future__ import annotations

import array
import copy
from typing import Any, Mapping, NamedTuple, Sequence

import numpy as np
import torch

from pag_ipu.ops.replicas import Group
from pag_ipu.poptorch.enums import CommGroupType, OutputMode
from pag_ipu.poptorch.errors import Error
from pag_ipu.poptorch.loader import pieces_per_call
from pag_ipu.poptorch.recording import to_numpy
from pag_ipu.poptorch.structures import Holder, contents, label
from pag_ipu.poptorch.subclasses import is_data, require_plain


def across_groups(kind: CommGroupType, size: int, replicas: int) -> Group:
    """For groups of replicas that hold the same, the grouping in which a replica's rank is its group's number."""
    size = {CommGroupType.All: replicas, CommGroupType.NoGrouping: 1}.get(kind, size)
    if size < 1 or replicas % size:
        raise Error(f"groups of {size} do not divide {replicas} replicas")
    return Group(size if kind == CommGroupType.Consecutive else 1, replicas // size)


class Mismatch(Error):
    """Arguments that the model was not compiled for."""


class Signature:
    """What the first call fixes: each tensor's shape and dtype, and every other argument."""

    def __init__(self, arguments: Mapping[str, Any]) -> None:
        self._fixed = {path: _fixed(path, leaf) for path, leaf in contents(arguments)}

    def tensors(self, arguments: Mapping[str, Any]) -> list[torch.Tensor]:
        """Those of a call with matching arguments, in the order of the first call."""
        given = dict(contents(arguments))
        for path in {**self._fixed, **given}:
            old, new = self._fixed.get(path, _ABSENT), _fixed(path, given.get(path, _ABSENT))
            if not _is_equal(old, new):
                kind, expected, got = _difference(old, new)
                # Programs match PopTorch's words.
                raise Mismatch(
                    f"{kind} mismatch for {label(path)}: expected {expected} but got {got}. The model was compiled for "
                    f"{old}, and is given {new}. Wrap it again, or call destroy(); to choose what counts in an object "
                    "of your own, see registerCustomArgParser"
                )
        return [given[path] for path, leaf in self._fixed.items() if isinstance(leaf, _Tensor)]


class _Tensor(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype

    def __str__(self) -> str:
        return f"a {self.dtype} tensor of shape {tuple(self.shape)}"


_ABSENT = "no such argument"


def _fixed(path: Any, leaf: Any) -> Any:
    if is_data(leaf):
        if type(leaf) is not torch.Tensor:
            require_plain(type(leaf), f"the argument {label(path)}")
        return _Tensor(leaf.shape, leaf.dtype)
    if isinstance(leaf, torch.Tensor):
        return f"a {type(leaf).__name__} with {vars(leaf)}"
    if isinstance(leaf, Holder):
        # PyTorch Geometric makes a batch's class anew in each process, so only the name can be compared.
        return f"a {type(leaf.container).__name__}"
    return copy.copy(leaf) if isinstance(leaf, (np.ndarray, set, bytearray, array.array)) else leaf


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


def check_periods(options: Any) -> None:
    count = options.device_iterations * options.Training.gradient_accumulation
    anchors = [how for _, *how in options.anchored_tensors.values()]
    for mode, period in [(options.output_mode, options.output_return_period), *anchors]:
        if mode == OutputMode.EveryN and count % period:
            raise Error(f"the output period {period} must divide the {count} micro-batches of a call")


def returned(stacked: np.ndarray, dtype: torch.dtype | None, mode: int, period: int) -> torch.Tensor:
    """One output, from its values on the axes [iteration and micro-batch, replica]."""
    if mode == OutputMode.Sum:
        stacked = stacked.sum(0, stacked.dtype, keepdims=True)
    elif mode != OutputMode.All:
        stacked = stacked[-1:] if mode == OutputMode.Final else stacked[period - 1 :: period]
    pieces = stacked.reshape(stacked.shape[0] * stacked.shape[1], *stacked.shape[2:])
    joined = np.concatenate(pieces) if pieces.ndim > 1 else pieces if len(pieces) > 1 else pieces[0, ...]
    return torch.tensor(joined, dtype=dtype)
