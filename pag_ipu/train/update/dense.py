"""What an update is given of a parameter: the elements that this replica updates, and the way to their state."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Callable, Dict, Mapping, NamedTuple

from pag_ipu.core.tensor import Tensor
from pag_ipu.ops.inplace import write_
from pag_ipu.ops.operands import as_tensor, convert, widen
from pag_ipu.ops.placement import ipu_holding
from pag_ipu.train.update.buckets import Holders

Slots = Dict[str, Tensor]

# The slot that holds the moving average of the weights. No rule sees it.
EMA = "ema"


def unchanged(x: Tensor) -> Tensor:
    return x


class Access(NamedTuple):
    """How a rule reaches an array, in float32. A variable that `read` gives may be overwritten in place.

    A skipped step writes what it read. For weights, `write` gives them as the `EMA` slot holds their average.
    """

    read: Callable[[], Tensor]
    write: Callable[[Tensor], Tensor]


@dataclass
class Part:
    """The part of one parameter that this replica updates.

    Attributes:
        gradient: not yet scaled. It is `widened` to float32 at each use, and the rule is given that as it is `seen`.
        ndim: the parameter's own rank, and `shape` the shape that the rule sees.
        counted: gives its argument with zeros for the elements that only fill up the part.
        copies: how many replicas have these very elements. None means all of them.
        peers: the replicas that apply the rule to these very elements, if known.
        is_whole: whether the rule sees the whole parameter, in its own shape.
    """

    name: str
    gradient: Tensor
    weight: Access
    slots: dict[str, Access]
    shape: tuple[int, ...]
    ndim: int
    is_whole: bool = True
    seen: Callable[[Tensor], Tensor] = unchanged
    counted: Callable[[Tensor], Tensor] = unchanged
    widened: Callable[[Tensor], Tensor] = unchanged
    copies: Any = None
    peers: Holders | None = None

    @property
    def ipu(self) -> int:
        return ipu_holding(self.gradient)


def put(variable: Any, new: Tensor) -> Tensor:
    """Make `new` the variable's value, which it already is if a rule left it alone or updated it in place."""
    old, storage = as_tensor(variable)._value.storage, new._value.storage
    if old is None or storage is None or storage.first is not old.first:
        return write_(variable, new)
    return variable._rebind(new) if isinstance(variable, Tensor) else new


def whole_of(variable: Any, holders: Holders | None = None) -> Access:
    """`holders` must keep equal values, though each would round to float16 in its own way."""

    def write(new: Tensor) -> Tensor:
        rounded = convert(new, variable.dtype)
        return widen(put(variable, holders.broadcast(rounded) if holders and new.dtype != rounded.dtype else rounded))

    return Access(lambda: widen(as_tensor(variable)), write)


def dense_part(
    name: str, gradient: Tensor, variable: Any, slots: Mapping[str, Any], holders: Holders | None = None
) -> Part:
    """All that this replica holds."""
    held = {slot: whole_of(x, holders) for slot, x in slots.items()}
    return Part(name, gradient, whole_of(variable, holders), held, gradient.shape, gradient.ndim)
