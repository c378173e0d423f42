"""Which of our tensors each torch tensor stands for. Torch has views and in-place writes, and our values have neither.

A tensor with no entry, or whose base has no value, depends on no input. It is a constant, and torch's data is right.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Callable

import numpy as np
import torch

from pag_ipu import ops
from pag_ipu.core.record import current_record
from pag_ipu.core.tensor import Tensor
from pag_ipu.ops.operands import as_dtype, as_tensor
from pag_ipu.poptorch.errors import Error


def to_numpy(t: torch.Tensor) -> np.ndarray:
    if t.dtype == torch.bfloat16:
        raise TypeError("an IPU has no bfloat16; convert the model and its inputs with .float() or .half()")
    return t.detach().cpu().resolve_neg().numpy()


def dtype_of(dtype: torch.dtype) -> Any:
    return as_dtype(str(dtype).split(".")[1])


def example_of(x: Tensor) -> torch.Tensor:
    """Something for torch to compute with. Only its shape and dtype matter."""
    dtype = torch.int64 if x.dtype.name == "int32" else getattr(torch, x.dtype.name)
    return torch.full(x.shape, 0.5 if dtype.is_floating_point else 0, dtype=dtype)


@dataclass(eq=False)
class Entry:
    # Kept so that no other tensor takes its identity.
    tensor: torch.Tensor
    layout: tuple[Any, ...]
    value: Tensor | None = None
    parent: Entry | None = None
    view: Callable[[Tensor], Tensor] | None = None
    # For a view, the value of its parent from which `value` was made.
    made_from: Any = None
    detached: bool = False

    @property
    def base(self) -> Entry:
        return self if self.parent is None else self.parent.base

    def read(self) -> Tensor:
        if self.parent is not None and self.view is not None:
            source = self.parent.read()
            if source._value is not self.made_from or not _is_visible(self.value):
                self.value, self.made_from = self.view(source), source._value
        assert self.value is not None
        return as_tensor(self.value)

    def places(self) -> np.ndarray:
        """Where each element lies in the storage."""
        shape, strides, offset = self.layout
        return sum((index * stride for index, stride in zip(np.indices(shape, sparse=True), strides)), np.array(offset))


def _is_visible(x: Tensor | None) -> bool:
    return x is not None and x._value.record in current_record().lineage()


def _layout(t: torch.Tensor) -> tuple[Any, ...]:
    return tuple(t.shape), t.stride(), t.storage_offset()


class Bindings:
    def __init__(self, outer: Bindings | None = None) -> None:
        self._entries: dict[int, Entry] = dict(outer._entries) if outer else {}
        self._storages: set[int] = set(outer._storages) if outer else set()

    def bind(self, t: torch.Tensor, value: Tensor) -> None:
        self._entries[t._cdata] = Entry(t, _layout(t), as_tensor(value))
        self._storages.add(t.untyped_storage()._cdata)

    def entry(self, t: torch.Tensor) -> Entry:
        if t._cdata not in self._entries:
            if t.untyped_storage()._cdata in self._storages:
                raise Error("a tensor shares its memory with one that is traced, by a route that cannot be followed")
            self._entries[t._cdata] = Entry(t, _layout(t))
        return self._entries[t._cdata]

    def bind_view(self, t: torch.Tensor, parent: Entry, view: Callable[[Tensor], Tensor], detached: bool) -> None:
        self._entries[t._cdata] = Entry(t, _layout(t), None, parent, view, detached=detached or parent.detached)

    def is_traced(self, t: Any) -> bool:
        return isinstance(t, torch.Tensor) and self.entry(t).base.value is not None

    def read(self, t: torch.Tensor) -> Tensor:
        return self.entry(t).read() if self.is_traced(t) else as_tensor(to_numpy(t))

    def prepare_write(self, t: torch.Tensor) -> None:
        """Call it before torch overwrites a constant, whose other elements must be kept."""
        base = self.entry(t).base
        if base.value is None:
            base.value = as_tensor(to_numpy(base.tensor.as_strided(*base.layout)))
            self._storages.add(t.untyped_storage()._cdata)

    def write(self, t: torch.Tensor, value: Tensor, tracked: bool) -> None:
        """A write that torch's autograd does not see changes the value, and leaves its history as it was."""
        entry = self.entry(t)
        base, old = entry.base, entry.base.read()
        if old._value.record is not current_record() and not _is_constant(old):
            raise Error("a body of for_loop or cond cannot write to a tensor from outside it; return the result")
        if entry is not base:
            value = _written_into(old, base.places(), value, entry.places())
        if old.requires_grad and (entry.detached or not tracked):
            value = ops.stop_gradient(value) + (old - ops.stop_gradient(old))
        base.value = value


def _is_constant(x: Tensor) -> bool:
    return x._value.node is not None and not x._value.node.inputs


def _written_into(whole: Tensor, places: np.ndarray, part: Tensor, written: np.ndarray) -> Tensor:
    if np.array_equal(places.ravel(), written.ravel()):
        return ops.reshape(part, whole.shape)
    sources = np.full(places.max() + 1, -1)
    sources[written.ravel()] = np.arange(written.size)
    sources = sources[places]
    return ops.where(sources >= 0, ops.gather(ops.ravel(part), np.maximum(sources, 0)), whole)
