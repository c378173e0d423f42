"""What is chosen about the passes for one program."""

from __future__ import annotations

from typing import Any, Callable, Collection, Mapping, NamedTuple

from pag_ipu.core.program import Program
from pag_ipu.core.record import Value


class PassSettings(NamedTuple):
    """With the defaults, no pass changes a result or trades time for memory.

    Attributes:
        nan_phases: the phases whose results are checked for NaNs.
        recompute: given one micro-batch, the forward values that its backward pass is to make again.
        lean_loops: a loop saves only its carries, and its backward pass computes each step again.
        phases: to run in phases, the most bytes of weights and sums that each segment's may hold, if there is a limit.
        outlines: repeated layers share their code.
        rounds_at_random: float16 is rounded stochastically, which only the device can do.
        half_partials: a float16 product keeps its partial sums in float16.
        memory_proportions: by IPU, the share of its memory that a product may take for its temporaries.
    """

    nan_phases: tuple[str, ...] = ()
    recompute: Callable[[Program], Collection[Value]] | None = None
    lean_loops: bool = False
    phases: Mapping[int, float] | None = None
    outlines: bool = True
    rounds_at_random: bool = False
    half_partials: bool = False
    memory_proportions: Mapping[Any, float] = {}
