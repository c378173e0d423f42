"""Where the next step of a trace goes: on which IPU, and in which of the stretches that may be computed again."""

from __future__ import annotations

from typing import NamedTuple

from pag_ipu.poptorch.strategies import PipelinedExecution


class Place(NamedTuple):
    """`ipu` is None until a block has been opened."""

    ipu: int | None = None
    stretch: int = 0


class Placement:
    """Attributes:
    recomputes: whether every stretch but the last is computed again in the backward pass.
    marked: stretches that are in any case.
    """

    def __init__(self) -> None:
        self.place, self.strategy, self.unnamed = Place(), PipelinedExecution(), 0
        self.recomputes = False
        self.marked: set[int] = set()
        self._ipus: dict[str, int] = {}
        self._depth = 0

    def start_block(self, name: str | None, own: int | None) -> None:
        if name is None:
            name, self.unnamed = str(self.unnamed), self.unnamed + 1
        ipu = self.strategy._ipu_of(name, own)
        ipu = self._ipus[name] = self._ipus.get(name, len(self._ipus)) if ipu is None else ipu
        if ipu != self.place.ipu:
            self.place = self.place._replace(ipu=ipu)
            self.cut()

    def cut(self) -> None:
        self.place = self.place._replace(stretch=self.place.stretch + 1)
        if self._depth:
            self.marked.add(self.place.stretch)

    def begin_recomputed(self) -> None:
        self._depth += 1
        self.cut()

    def end_recomputed(self) -> None:
        self._depth -= 1
        self.cut()

    def recomputed(self) -> set[int]:
        return self.marked.union(range(self.place.stretch) if self.recomputes else ())
