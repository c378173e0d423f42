"""What is known of an array that stays on the device between runs."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from typing import Any, Callable, Tuple

# An axis, and the sizes of the pieces along it. Each further pair divides those pieces again.
Cuts = Tuple[Tuple[int, Tuple[int, ...]], ...]


@dataclasses.dataclass(frozen=True, eq=False)
class Variable:
    """It rides on the `Value` that is a replica's block of the array, through casts and into bodies.

    Attributes:
        name: its path in a checkpoint, such as `params/head.w`.
        layout: its whole shape and dtype, and which replica has which block.
        dtype: NumPy's name for what the device holds it as.
        table: the remote table that holds it, with the other arrays of the same rows; None if it is on the chip.
        stays_on_host: the host is to keep that table, even for a step that changes it.
        offloaded: it lives in a remote buffer of its own, and is loaded whole.
        may_differ: replicas that began with one block may since have written different values to it.
        look_up: `look_up(indices, gaps)` gives rows of the block, so that the block itself need never be made.
        division: how it is cut into `pieces`, which the device holds as variables of their own.
    """

    name: str
    layout: Any
    dtype: Any
    table: str | None = None
    offloaded: bool = False
    may_differ: bool = False
    stays_on_host: bool = False
    look_up: Callable[[Any, bool], Any] | None = None
    division: Cuts = ()

    @functools.cached_property
    def pieces(self) -> list[Variable]:
        """By the first of its divisions. Each is named as a slice."""
        (axis, sizes), rest = self.division[0], self.division[1:]
        return [
            dataclasses.replace(
                self,
                name=f"{self.name}[{':, ' * axis}{stop - size}:{stop}]",
                layout=self.layout.resized(axis, size),
                division=rest,
            )
            for size, stop in zip(sizes, itertools.accumulate(sizes))
        ]

    @property
    def leaves(self) -> list[Variable]:
        """What the device holds: its smallest pieces, or itself."""
        return [leaf for piece in self.pieces for leaf in piece.leaves] if self.division else [self]

    def joined(self, value_of: Callable[[Variable], Any], join: Callable[[list[Any], int], Any]) -> Any:
        """Its value from those of its leaves, by `join(values, axis)`."""
        if not self.division:
            return value_of(self)
        return join([piece.joined(value_of, join) for piece in self.pieces], self.division[0][0])

    @property
    def label(self) -> str:
        kind, _, name = self.name.partition("/")
        return f"parameter {name!r}" if kind == "params" else self.name.rstrip("/")

    def looked_up_by(self, look_up: Callable[[Any, bool], Any] | None) -> Variable:
        return self if look_up is self.look_up else dataclasses.replace(self, look_up=look_up)


def passed_on(variable: Variable | None) -> Variable | None:
    """For a value made from one with `variable`. Its rows are its own, so that their gradient passes through it."""
    return variable and variable.looked_up_by(None)
