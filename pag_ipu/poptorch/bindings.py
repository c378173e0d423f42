"""Which symbol each torch tensor stands for. Torch has views and in-place writes, and symbols have neither.

A tensor whose base has no symbol depends on no input. It is a constant, and torch's data is right.
"""

from __future__ import annotations

from collections import ChainMap
from dataclasses import dataclass
from typing import Any, Callable, NamedTuple

import torch
from torch.utils._mode_utils import no_dispatch

from pag_ipu import ops
from pag_ipu.core.tensor import Tensor
from pag_ipu.poptorch.errors import Error, module_line
from pag_ipu.poptorch.recording import Recording, Symbol
from pag_ipu.poptorch.stand_ins import is_stand_in, meta_of, no_data
from pag_ipu.poptorch.views import Write, reshaped


class View(NamedTuple):
    """`read` records the view of a symbol. No gradient passes through one that `detaches`."""

    parent: Entry
    read: Callable[[Symbol], Symbol]
    write: Write
    detaches: bool


@dataclass(eq=False)
class Entry:
    # Kept so that no other tensor takes its identity.
    tensor: torch.Tensor
    # A meta tensor with its layout, which an op such as `t_` may change later.
    like: torch.Tensor
    symbol: Symbol | None = None
    view: View | None = None
    # For a view, the symbol of its parent from which its own was made.
    made_from: Symbol | None = None
    # Why it may not be written, if so.
    read_only: str = ""

    @property
    def base(self) -> Entry:
        return self if self.view is None else self.view.parent.base

    def read(self, recording: Recording) -> Symbol:
        if self.view is not None:
            source = self.view.parent.read(recording)
            if source is not self.made_from or self.symbol is None or not recording.sees(self.symbol):
                self.symbol, self.made_from = self.view.read(source), source
        assert self.symbol is not None
        if not recording.sees(self.symbol):
            raise Error(f"a tensor used at {module_line()} has escaped from a body; return it from that body instead")
        return self.symbol


def with_history(old: Tensor, new: Tensor) -> Tensor:
    """The value of `new`, whose gradient goes to `old`."""
    new = ops.stop_gradient(new)
    return new + (old - ops.stop_gradient(old)) if old.requires_grad else new


def _storage(t: torch.Tensor) -> int:
    return t.untyped_storage()._cdata


class Bindings:
    def __init__(self, outer: Bindings | None = None) -> None:
        self._entries: ChainMap[int, Entry] = outer._entries.new_child() if outer else ChainMap()
        # By storage: the base that is traced although it has data, and where each constant was made.
        self._traced: ChainMap[int, Entry] = outer._traced.new_child() if outer else ChainMap()
        self._homes: ChainMap[int, Recording] = outer._homes.new_child() if outer else ChainMap()
        self._constants: dict[Entry, Symbol] = {}
        self._used: set[int] = outer._used if outer else set()

    def bind(self, t: torch.Tensor, symbol: Symbol | None = None, view: View | None = None) -> Entry:
        entry = self._entries[t._cdata] = Entry(t, meta_of(t), symbol, view)
        if symbol is not None and not is_stand_in(t):
            self._traced[_storage(t)] = entry
        return entry

    def bind_twin(self, t: torch.Tensor, entry: Entry) -> None:
        """A tensor with data as another name for a stand-in."""
        self._traced[_storage(t)] = self.bind(t, view=View(entry, lambda x: x, reshaped, False))

    def has_seen(self, t: torch.Tensor) -> bool:
        return t._cdata in self._entries

    def outsiders(self) -> list[torch.Tensor]:
        """The constants that were there before the trace, and that it has used."""
        tensors = [entry.tensor for entry in self._entries.values() if entry.view is None]
        return [t for t in tensors if not is_stand_in(t) and _storage(t) not in self._homes]

    def entry(self, t: torch.Tensor) -> Entry:
        if t._cdata not in self._entries:
            if is_stand_in(t):
                raise no_data(t)
            if t.layout != torch.strided:
                raise Error(f"the tensor used at {module_line()} is sparse, and an IPU's are dense; call .to_dense()")
            self.bind(t)
        return self._entries[t._cdata]

    def is_traced(self, t: Any) -> bool:
        if not isinstance(t, torch.Tensor):
            return False
        base = self.entry(t).base
        if base.symbol is None and t.numel() and _storage(base.tensor) in self._traced:
            raise Error(
                f"a tensor used at {module_line()} shares its memory with a parameter, a buffer or a traced tensor, "
                "by a route that cannot be followed; take the view inside forward"
            )
        return base.symbol is not None

    def read(self, t: torch.Tensor, recording: Recording) -> Symbol:
        return self.entry(t).read(recording) if self.is_traced(t) else self._constant(self.entry(t))

    def _constant(self, entry: Entry) -> Symbol:
        if entry not in self._constants:
            like = entry.like
            self.note_read(entry.tensor)
            with no_dispatch():
                data = entry.tensor.detach().as_strided(like.shape, like.stride(), like.storage_offset())
                # An axis that only repeats is copied once.
                once = data[tuple(slice(None if stride else 1) for stride in like.stride())]
                self._constants[entry] = Symbol(tuple(like.shape), like.dtype, data=once.clone().expand(like.shape))
        return self._constants[entry]

    def note_read(self, t: torch.Tensor) -> None:
        self._used.add(_storage(t))

    def was_read(self, t: torch.Tensor) -> bool:
        """Whether a constant's data was an operand, other than of an op that wrote to it."""
        return _storage(t) in self._used

    def note_made(self, t: torch.Tensor, recording: Recording) -> None:
        self._homes[_storage(t)] = recording

    def note_overwritten(self) -> None:
        """Torch has changed the data of some constant."""
        self._constants.clear()

    def home(self, t: torch.Tensor) -> Recording | None:
        """Where its memory was made. None is before the trace."""
        base = self.entry(t).base
        return base.symbol.home if base.symbol and base.symbol.home else self._homes.get(_storage(base.tensor))

    def follow(self, t: torch.Tensor) -> None:
        """Trace a constant from here on, with all that shares its base."""
        base = self.entry(t).base
        if not self.is_traced(t):
            base.symbol = self._constant(base)
            self._traced[_storage(base.tensor)] = base
