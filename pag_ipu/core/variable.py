"""What is known of an array that stays on the device between runs."""

from __future__ import annotations

import dataclasses
from typing import Any, Callable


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
    """

    name: str
    layout: Any
    dtype: Any
    table: str | None = None
    offloaded: bool = False
    may_differ: bool = False
    stays_on_host: bool = False
    look_up: Callable[[Any, bool], Any] | None = None

    @property
    def label(self) -> str:
        kind, _, name = self.name.partition("/")
        return f"parameter {name!r}" if kind == "params" else self.name.rstrip("/")

    def looked_up_by(self, look_up: Callable[[Any, bool], Any] | None) -> Variable:
        return self if look_up is self.look_up else dataclasses.replace(self, look_up=look_up)


def passed_on(variable: Variable | None) -> Variable | None:
    """For a value made from one with `variable`. Its rows are its own, so that their gradient passes through it."""
    return variable and variable.looked_up_by(None)
