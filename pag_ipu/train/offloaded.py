"""Updating parameters whose weights, gradient or optimiser state are off the chip: they come on one at a time."""

from __future__ import annotations

import contextlib
from typing import Any, Callable, Iterator, Mapping

from pag_ipu import ops
from pag_ipu.core.origin import placed
from pag_ipu.core.tensor import Tensor
from pag_ipu.ops.off_chip import is_off_chip
from pag_ipu.ops.placement import ipu_holding
from pag_ipu.runtime.executable import Executable
from pag_ipu.runtime.offloading import Offloaded, Scratch
from pag_ipu.train.update.dense import Piece


def _is_away(held: Any) -> bool:
    return isinstance(held, Tensor) and is_off_chip(held)


def is_offloaded(piece: Piece) -> bool:
    return any(map(_is_away, [piece.variable, *piece.slots.values()]))


@contextlib.contextmanager
def fetched(piece: Piece, executable: Executable) -> Iterator[None]:
    """A block in which the piece has copies of its arrays on the chip. They are stored again afterwards."""
    copies: list[tuple[Offloaded, Tensor]] = []

    def here(held: Any) -> Any:
        if not _is_away(held):
            return held
        home = executable.off_chip(held._value.variable.name)
        copies.append((home, home.fetch()))
        return copies[-1][1]

    with placed(piece.ipu):
        piece.variable, piece.slots = here(piece.variable), {slot: here(x) for slot, x in piece.slots.items()}
    yield
    with placed(piece.ipu):
        for home, copy in copies:
            home.put_back(copy)


class Gradients:
    """Those that the backward pass sent off the chip, each with the token of its store."""

    def __init__(self, sent: Mapping[str, tuple[Offloaded, Tensor]]) -> None:
        self._weights = {name: weight for name, (weight, _) in sent.items()}
        self._places = {name: (weight.gradient, token) for name, (weight, token) in sent.items()}

    def one_by_one(
        self, reduce: Callable[[str, Tensor], Tensor], for_the_last_time: bool
    ) -> Iterator[tuple[str, Tensor]]:
        """Each is loaded when it is asked for. `reduce(name, gradient)` sums it across replicas, and is called once."""
        for name, weight in self._weights.items():
            place, token = self._places[name]
            with placed(ipu_holding(token)):
                gradient = loaded = place.load(token)
                if place is weight.gradient:
                    gradient = reduce(name, loaded)
                if for_the_last_time and weight.sums:
                    weight.gradient.store_for_next_run(ops.zeros(weight.spec.shape))
                if not for_the_last_time and gradient._value is not loaded._value:
                    reduced = Scratch(gradient.shape, gradient.dtype)
                    self._places[name] = reduced, reduced.store(gradient)
            yield name, gradient
