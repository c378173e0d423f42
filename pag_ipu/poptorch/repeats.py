"""Finds the layers of a model that do the same, whose code an IPU then needs only once."""

from __future__ import annotations

import itertools
from collections import Counter
from typing import Hashable, Iterator, Sequence

import optree

from pag_ipu.core.origin import Site
from pag_ipu.poptorch.recording import EMISSION, Recording, Step

# With fewer ATen ops, the copies that a call makes would cost more than the code that it saves.
_FEWEST_OPS = 6


def repeated_layers(recording: Recording) -> dict[int, int]:
    """The start and the stop, among the steps, of each outermost call of a module that has a like."""
    steps = recording.steps
    if recording.watched:
        return {}
    calls = {span: _signature(steps[slice(*span)], recording) for span in _calls(steps)}
    alike, found, reached = Counter(calls.values()), {}, 0
    for start, stop in sorted(calls, key=lambda span: (span[0], -span[1])):
        if start >= reached and calls[start, stop] is not None and alike[calls[start, stop]] > 1:
            found[start] = reached = stop
    return found


def _calls(steps: Sequence[Step]) -> Iterator[tuple[int, int]]:
    # A view is recorded when it is first read, so it belongs to its reader.
    chains: list[list[Site]] = []
    for step in reversed(steps):
        chains.append(chains[-1] if step.stays and chains else _callers(step))
    chains.reverse()
    for depth in range(max(map(len, chains), default=0)):
        for site, group in itertools.groupby(range(len(steps)), lambda place: chains[place][depth : depth + 1]):  # noqa: B023
            places = list(group)
            if site:
                yield places[0], places[-1] + 1


def _callers(step: Step) -> list[Site]:
    chain, site = [], step.origin.site
    while site is not None and site.caller is not None:
        site = site.caller
        chain.append(site)
    return chain[::-1]


def _signature(steps: Sequence[Step], recording: Recording) -> Hashable:
    """None if they had better not be a subgraph: the user's own rules and prints must stay where they are."""
    computing = [step for step in steps if not step.stays]
    place = steps[0].place
    if len(computing) < _FEWEST_OPS or place.stretch in recording.recomputed:
        return None
    for step in steps:
        is_users = step.origin.op == "ipu_print_tensor" or any(
            x is EMISSION for x in optree.tree_leaves(step.arguments)
        )
        if is_users or step.place != place or any(symbol.hooks for symbol in step.results):
            return None
    return place.ipu, *[(step.origin[:2], step.tracked, *[x.shape for x in step.results]) for step in computing]
