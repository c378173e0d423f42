"""What is known of an array that stays on the device between runs."""

from __future__ import annotations

import dataclasses
from typing import Any, Callable, Iterable, Protocol, Sequence

import numpy as np


class Layout(Protocol):
    """How a whole array is dealt to the replicas. Rank k of `grouping` holds block k; without one, all hold it all."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype: ...

    @property
    def block_shape(self) -> tuple[int, ...]: ...

    @property
    def grouping(self) -> Any: ...

    def to_blocks(self, whole: np.ndarray) -> Sequence[np.ndarray]:
        """They may be views of `whole`."""

    def from_blocks(self, blocks: Iterable[np.ndarray]) -> np.ndarray:
        """It may be a view of a block."""


@dataclasses.dataclass(frozen=True, eq=False)
class Variable:
    """It rides on the `Value` that is a replica's block of the array, through casts and into bodies.

    Attributes:
        layout: of a parameter, the `Sharding` that a user gave it.
        table: the remote table that holds it, with others of the same rows; None if it is on the chip.
        look_up: `look_up(indices, gaps)` gives rows of the block, so that the block itself need never be made.
    """

    name: str
    layout: Any
    table: str | None = None
    look_up: Callable[[Any, bool], Any] | None = None

    def looked_up_by(self, look_up: Callable[[Any, bool], Any] | None) -> Variable:
        return self if look_up is self.look_up else dataclasses.replace(self, look_up=look_up)


def passed_on(variable: Variable | None) -> Variable | None:
    """For a value made from one with `variable`. Its rows are its own, so that their gradient passes through it."""
    return variable and variable.looked_up_by(None)
