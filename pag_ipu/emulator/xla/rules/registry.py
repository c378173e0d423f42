"""The table of lowering rules."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

_F = TypeVar("_F", bound=Callable[..., Any])

# `check(indices, size)` fails the run if an index is outside `range(size)`.
Check = Callable[[Any, int], None]


class Rule(NamedTuple):
    """`compute(*inputs, **attrs)` returns an op's outputs, which the caller reshapes and rounds to their types.

    After the outputs comes the new value of any overwritten input that is not itself the output.
    """

    compute: Callable[..., Any]
    # Whether float16 inputs arrive as float32, so that the op rounds once, at its end.
    widens: bool
    # Whether `compute` takes a `Check` first.
    checks: bool


RULES: dict[str, Rule] = {}


def rule(kind: str | None = None, *, widens: bool = True, checks: bool = False) -> Callable[[_F], _F]:
    """Register a function for the ops of `kind`, which defaults to its name."""

    def add(compute: _F) -> _F:
        RULES[kind or compute.__name__] = Rule(compute, widens, checks)
        return compute

    return add
