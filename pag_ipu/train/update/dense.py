"""What an update is given of each parameter: the elements that this replica updates, and where their state is."""

from __future__ import annotations

from typing import Any, Dict, Mapping

from pag_ipu.core.tensor import Tensor
from pag_ipu.ops.inplace import write_
from pag_ipu.ops.operands import as_tensor, convert, widen
from pag_ipu.ops.placement import ipu_holding
from pag_ipu.train.update.buckets import Holders

Slots = Dict[str, Tensor]

# The slot that holds the moving average of the weights. No rule sees it.
EMA = "ema"


def put(variable: Any, new: Tensor) -> Tensor:
    """Make `new` the variable's value, which it already is if a rule left it alone or updated it in place."""
    old, storage = as_tensor(variable)._value.storage, new._value.storage
    if old is None or storage is None or storage.owner is not old.owner:
        return write_(variable, new)
    return variable._rebind(new) if isinstance(variable, Tensor) else new


class Piece:
    """All that this replica holds of a parameter. Subclasses stand for less of it, or more.

    An update calls `read` and `load` just before it applies the rule, and `store` and `commit` just after, all on
    `ipu`. A variable that the first two give may be overwritten in place. A skipped step stores what it loaded.

    Attributes:
        gradient: in float32, and not yet scaled.
        slots: by name, where the optimiser state is.
        copies: how many replicas have these very elements. None means all of them.
        twins: the replicas that apply the rule to these very elements, if known.
        is_whole: whether the rule sees the whole parameter, in its own shape.
    """

    def __init__(self, name: str, gradient: Tensor, variable: Any, slots: Mapping[str, Any]) -> None:
        self.name, self.gradient, self.variable, self.slots = name, gradient, variable, slots
        self.ipu = ipu_holding(gradient)
        self.copies: Any = None
        self.twins: Holders | None = None
        self.is_whole = True
        self.shape, self.ndim = gradient.shape, gradient.ndim

    def counted(self, x: Tensor) -> Tensor:
        """`x`, with zeros for the elements that only fill up the piece."""
        return x

    def read(self) -> tuple[Tensor, Tensor]:
        """The weights and their gradient, as the rule sees them."""
        return widen(as_tensor(self.variable)), self.gradient

    def load(self, slot: str) -> Tensor:
        return as_tensor(self.slots[slot])

    def store(self, slot: str, new: Tensor) -> None:
        put(self.slots[slot], new)

    def commit(self, weight: Tensor) -> Tensor:
        """Store the new weights, and give them as the `EMA` slot holds their average."""
        return widen(put(self.variable, convert(weight, self.variable.dtype)))
