"""All that there is to know about a primitive, which is what the walks go by."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Callable, Sequence


@dataclass(frozen=True, eq=False)
class Definition:
    """An op's PopXL calls, its derivatives and its traits. `Primitive` applies one.

    `emit(*popxl_tensors, **params)` gives a PopXL tensor or a sequence of them. It is run again on every replay.
    `vjp(call, gradients, needed)` gives one entry per input, and `jvp(call, tangents)` one per output. None stands
    for zero throughout. A result may still be broadcast, or float32 in place of float16: the walks see to both.
    A primitive with no `vjp` has derivative zero.
    """

    name: str
    emit: Callable[..., Any]
    vjp: Callable[[Any, Sequence[Any], Sequence[bool]], Sequence[Any]] | None = None
    jvp: Callable[[Any, Sequence[Any]], Sequence[Any]] | None = None
    constant_inputs: frozenset[int] = frozenset()
    # Its `vjp` takes `Rows` as they are.
    passes_rows: bool = False
    # Its result is its input under another handle or dtype, so it is the same `Variable`.
    keeps_variable: bool = False
    # A loop saves its result instead of recomputing it.
    costly: bool = False
    # Every replica must run it, or none.
    collective: bool = False
    # It is ordered against others through its result, so it is never hoisted, and that result is never saved.
    pinned: bool = False
    # Stands in for `emit` in a scratch graph, where only the shapes matter.
    sketch: Callable[..., Any] | None = None
    # Stands in for the call itself on a replay, to save values if the inputs are now tracked. It may add outputs.
    rebind: Callable[..., Sequence[Any]] | None = None

    def differentiates(self, position: int) -> bool:
        return self.vjp is not None and position not in self.constant_inputs

    def __call__(self, *inputs: Any, **params: Any) -> Any:
        raise NotImplementedError
