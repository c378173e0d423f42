"""Finds a `forward` that steers torch's random numbers. The device has a stream of its own, which cannot follow."""

from __future__ import annotations

import itertools
from typing import Any

import torch

from pag_ipu.poptorch.errors import Error, module_line

_unused_seeds = itertools.count(0x5EED << 40)
_ADVICE = (
    "but the device draws from its own stream. Seed that with Options.randomSeed; pass fixed noise as an argument, "
    "save a mask for the backward pass, or use torch.utils.checkpoint, which repeats its draws"
)


class Draws:
    """Each draw leaves the host's generator in a state that it never had, so any seeding or restoring shows.

    Use it inside `torch.random.fork_rng`.
    """

    def __init__(self) -> None:
        self._last, self._seed, self.count = "", 0, 0

    def start(self) -> None:
        self._seed = next(_unused_seeds)
        torch.default_generator.manual_seed(self._seed)

    def note(self, op: str, generator: Any) -> None:
        draw = f"{op} at {module_line()}"
        if generator is not None and generator.initial_seed() != self._seed:
            raise Error(f"{draw} is given a torch.Generator, {_ADVICE}")
        if torch.initial_seed() != self._seed:
            raise Error(f"{draw} follows a call of manual_seed, set_rng_state or fork_rng, {_ADVICE}")
        self._last, self.count = draw, self.count + 1
        self.start()

    def finish(self) -> None:
        if self._last and torch.initial_seed() != self._seed:
            raise Error(f"torch's random state is seeded or restored after {self._last}, {_ADVICE}")
