"""Branches as Python's own, for `pag.eager`. They leave the hidden seed as the traced ones do."""

from __future__ import annotations

from typing import Any, Callable

from pag_ipu.control.scan.loop import Results, Style
from pag_ipu.control.scan.primitive import StepFunction, run_loop
from pag_ipu.core.origin import placed
from pag_ipu.core.state import read_state, write_state
from pag_ipu.ops.random import SEED, beyond_draws


def taken(branch: Callable[[], Any]) -> tuple[Any, bool]:
    """What a branch gives, and whether it drew any random number."""
    before = read_state(SEED)
    result = branch()
    draws = read_state(SEED)._value is not before._value
    if draws:
        with placed(0):
            write_state(SEED, beyond_draws(before))
    return result, draws


def skip_draws(count: int) -> None:
    """Move the hidden seed on as so many branches do, of which the side not taken draws."""
    if count:
        with placed(0):
            step: StepFunction = lambda seeds, _: Results([beyond_draws(*seeds)], [], [])  # noqa: E731
            write_state(SEED, *run_loop(step, [read_state(SEED)], [], count, Style()).carries)
