"""Finds a `forward` that draws from Python's or NumPy's generators. Its trace holds for one call only."""

from __future__ import annotations

import contextlib
import operator
import pickle
import random
import sys
import threading
from types import FrameType
from typing import Any, Callable, Iterator
from unittest import mock

import numpy as np

from pag_ipu.poptorch.errors import instructions_of, is_library

_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)
_UNIT_DRAWS = {("random", ()), ("rand", ()), ("uniform", ()), ("uniform", (0, 1))}


def _is_only_compared(frame: FrameType) -> bool:
    """Whether the frame keeps the result of its call in a variable that is only ever the left side of a comparison."""
    instructions = instructions_of(frame.f_code)
    store = next(each for each in instructions if each.offset > frame.f_lasti)
    if store.opname != "STORE_FAST":
        return False
    uses = [k for k, each in enumerate(instructions) if "LOAD_FAST" in each.opname and store.argval in each.argrepr]
    for place in uses:
        after = [each.opname for each in instructions[place + 1 :] if each.opname != "EXTENDED_ARG"]
        if next(name for name in after if not name.startswith("LOAD_")) != "COMPARE_OP":
            return False
    return True


class HostDraws:
    """Attributes:
    found: a draw that may have changed the trace.
    """

    def __init__(self) -> None:
        self.found: str | None = None
        self._held: list[tuple[Any, bytes, str]] = []

    def follow(self, value: Any, name: str) -> None:
        """Watch a generator, or the one behind a method, that the model holds."""
        generator = value.__self__ if hasattr(type(value), "__self__") else value
        if isinstance(generator, _GENERATORS) and not isinstance(generator, random.SystemRandom):
            self._held.append((generator, pickle.dumps(generator), name))

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for module in (random, np.random):
                for name in module.__all__:
                    function = getattr(module, name)
                    if isinstance(getattr(function, "__self__", None), _GENERATORS) and "state" not in name:
                        stack.enter_context(mock.patch.object(module, name, self._noting(name, function)))
            yield
        moved = [name for generator, state, name in self._held if pickle.dumps(generator) != state]
        self.found = self.found or next(iter(moved), None)

    def _noting(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        thread = threading.get_ident()

        def draw(*args: Any, **kwargs: Any) -> Any:
            frame, value = sys._getframe(1), function(*args, **kwargs)
            # A loader's thread may be drawing too.
            if threading.get_ident() != thread or is_library(frame.f_code):
                return value
            place = f"the host's random draw at {frame.f_code.co_filename}:{frame.f_lineno}"
            is_unit = not kwargs and all(type(x) in (int, float) for x in args) and (name, args) in _UNIT_DRAWS
            if is_unit and _is_only_compared(frame):
                return _Chance(value, lambda: setattr(self, "found", place))
            self.found = place
            return value

        return draw


def _comparison(compare: Callable[[Any, Any], bool]) -> Callable[..., bool]:
    def method(self: _Chance, other: Any) -> bool:
        if 0 < other < 1:
            self.note()
        return compare(self.value, other)

    return method


class _Chance:
    """A draw from (0, 1). LayerDrop makes one even at a rate of 0, where the outcome is certain."""

    def __init__(self, value: float, note: Callable[[], None]) -> None:
        self.value, self.note = value, note

    __lt__, __le__, __gt__, __ge__ = map(_comparison, (operator.lt, operator.le, operator.gt, operator.ge))
