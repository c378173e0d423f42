"""Which derivatives follow a value, and the ways to pause them."""

from __future__ import annotations

import contextlib
import itertools
from typing import Iterator, Sequence

from pag_ipu.core.record import Record, Value, current_record

_serials = itertools.count(1)
_paused_before = 0


class Tracker:
    """One independent derivative. Every value that depends on its leaves carries it."""

    def __init__(self, saves: bool = True) -> None:
        self.serial = next(_serials)
        self.pauses = 0
        self.closed = False
        # Whether loops and subgraphs should keep values for a reverse walk. Without them it recomputes.
        self.saves = saves
        # The position of the first leaf in each record, before which no walk need look.
        self.starts: dict[Record, int] = {}

    @property
    def active(self) -> bool:
        return not self.pauses and not self.closed and self.serial > _paused_before

    def start_at(self, value: Value) -> None:
        value.trackers |= {self}
        self.starts.setdefault(value.record, value.position)


def active_trackers(values: Sequence[Value]) -> frozenset[Tracker]:
    found = frozenset(tracker for value in values for tracker in value.trackers if tracker.active)
    # An input's own set if it is equal, so that a long chain holds one and not one for each op.
    return next((value.trackers for value in values if value.trackers == found), found)


def awaits_reverse(value: Value) -> bool:
    """Whether a reverse walk over the current graph is expected to pass through `value`."""
    record = current_record()
    return any(tracker.saves and record in tracker.starts for tracker in active_trackers([value]))


def is_detached() -> bool:
    return _paused_before > 0


@contextlib.contextmanager
def detached(on: bool) -> Iterator[None]:
    global _paused_before
    outer, _paused_before = _paused_before, next(_serials) if on else 0
    try:
        yield
    finally:
        _paused_before = outer


@contextlib.contextmanager
def no_grad() -> Iterator[None]:
    """Make the results of the block constants, in both modes, for every derivative begun before it.

    A tape or a `pag.grad` begun inside the block works as usual. It can also decorate a function.
    """
    with detached(True):
        yield
