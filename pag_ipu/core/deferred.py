"""Values that are made at their first use, and so on the IPU of that use."""

from __future__ import annotations

from typing import Any, Callable

from pag_ipu.core.origin import attributed, current_origin, restoring
from pag_ipu.core.record import Value
from pag_ipu.core.tensor import Tensor
from pag_ipu.core.tracking import detached
from pag_ipu.core.variable import passed_on


class _Deferred(Value):
    """It has no `raw` until that is asked for."""

    __slots__ = ("_make", "_origin")

    def __init__(self, source: Value, shape: tuple[int, ...], dtype: Any, make: Callable[[], Tensor]) -> None:
        self.shape, self.dtype, self.record, self.trackers = shape, dtype, source.record, source.trackers
        self.node, self.hooks, self.storage, self.variable = None, (), None, passed_on(source.variable)
        self.is_constant = source.is_constant
        self._make, self._origin = make, current_origin("cast")

    @property
    def ipu(self) -> int | None:
        return None if self.node is None else super().ipu

    def __getattr__(self, name: str) -> Any:
        if name != "raw":
            raise AttributeError(name)
        with restoring(self.record.graph), attributed(self._origin), detached(False):
            made: Any = self._make()._value
        self.raw, self.node = made.raw, made.node
        made.node.outputs = (self,)
        if self.record.observer is not None:
            self.record.observer(made.node)
        return self.raw


def deferred(source: Tensor, dtype: Any, make: Callable[[], Tensor], shape: tuple[int, ...] | None = None) -> Tensor:
    """`make()`, whose last op gives `source`, or the array of `shape` that it stands for, in `dtype`.

    Until it is used, nothing decides the IPU of either.
    """
    return Tensor(_Deferred(source._value, source.shape if shape is None else shape, dtype, make))
