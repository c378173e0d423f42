"""Learning rates that depend on the number of steps taken so far. Any function of that number will do."""

from __future__ import annotations

import math
from typing import Callable

Schedule = Callable[[int], float]


def _warm_then_fall(peak: float, steps: int, warmup: int, final: float, left: Callable[[float], float]) -> Schedule:
    if not 0 <= warmup <= steps or steps < 1:
        raise ValueError(f"a schedule needs steps >= 1 and 0 <= warmup <= steps, but got {steps} and {warmup}")

    def schedule(step: int) -> float:
        if step < warmup:
            return peak * (step + 1) / warmup
        return final if step >= steps else final + (peak - final) * left((step - warmup) / (steps - warmup))

    return schedule


def linear_schedule(peak: float, steps: int, *, warmup: int = 0, final: float = 0.0) -> Schedule:
    """Rise to `peak` over `warmup` steps, then fall in a straight line to `final` at `steps`, and stay there."""
    return _warm_then_fall(peak, steps, warmup, final, lambda done: 1 - done)


def cosine_schedule(peak: float, steps: int, *, warmup: int = 0, final: float = 0.0) -> Schedule:
    """Rise to `peak` over `warmup` steps, then fall along half a cosine to `final` at `steps`, and stay there."""
    return _warm_then_fall(peak, steps, warmup, final, lambda done: (1 + math.cos(math.pi * done)) / 2)
