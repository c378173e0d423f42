"""The analyses that derivatives, loops and passes share: reachability, loop invariance and liveness."""

from __future__ import annotations

import math
from collections import defaultdict
from typing import Callable, Container, Iterable, Sequence

import numpy as np

from pag_ipu.core.record import Node, Spec, Value


def size(value: Value | Spec) -> int:
    return math.prod(value.shape)


def nbytes(value: Value | Spec) -> int:
    return size(value) * np.dtype(value.dtype.as_numpy()).itemsize


def producers(nodes: Iterable[Node]) -> dict[Value, Node]:
    """Passes share values between programs, so after the trace this, and not `Value.node`, says what makes each."""
    return {value: node for node in nodes for value in node.outputs}


def readers(nodes: Iterable[Node]) -> dict[Value, list[Node]]:
    """The nodes that read each value, once for each time that they do."""
    found = defaultdict(list)
    for node in nodes:
        for value in node.inputs:
            found[value].append(node)
    return found


def _all_inputs(node: Node) -> Iterable[Value]:
    return node.inputs


def ancestors(
    nodes: Sequence[Node],
    outputs: Iterable[Value],
    known: Container[Value] = (),
    reads: Callable[[Node], Iterable[Value]] = _all_inputs,
    effects: bool = False,
) -> list[Node]:
    """The nodes that compute `outputs` from what is `known`, by way of what each `reads`; with `effects`, those too."""
    live = {output for output in outputs if output not in known}
    kept = []
    for node in reversed(nodes):
        if not live.isdisjoint(node.outputs) or (effects and node.effect):
            kept.append(node)
            live.update([value for value in reads(node) if value not in known])
    return kept[::-1]


def descendants(
    nodes: Iterable[Node], sources: Iterable[Value], reads: Callable[[Node], Iterable[Value]] = _all_inputs
) -> set[Value]:
    """`sources`, and the values that depend on any of them by way of what each node `reads`."""
    reached = set(sources)
    for node in nodes:
        if not reached.isdisjoint(reads(node)):
            reached.update(node.outputs)
    return reached


def invariants(nodes: Iterable[Node], fixed: Iterable[Value], is_movable: Callable[[Node], bool]) -> set[Value]:
    """`fixed`, and the values that movable nodes make from those alone, and so need not make at each step of a loop."""
    reached = set(fixed)
    for node in nodes:
        if reached.issuperset(node.inputs) and is_movable(node):
            reached.update(node.outputs)
    return reached


def lifetimes(nodes: Sequence[Node], outputs: Iterable[Value]) -> dict[Value, list[int]]:
    """For each value that the nodes make, the positions of its maker and of its last reader."""
    lives: dict[Value, list[int]] = {}
    for position, node in enumerate(nodes):
        for value in node.inputs:
            if value in lives:
                lives[value][1] = position
        for value in node.outputs:
            lives[value] = [position, position]
    for value in outputs:
        if value in lives:
            lives[value][1] = len(nodes)
    return lives


def live_bytes(lives: Iterable[tuple[int, int, int]], length: int) -> np.ndarray:
    """The total at each of `length` positions, of lives that are bytes, a first position and a last."""
    sizes, firsts, lasts = np.array(list(lives), np.int64).reshape(-1, 3).T
    changes = np.zeros(length + 2, np.int64)
    np.add.at(changes, firsts, sizes)
    np.add.at(changes, lasts + 1, -sizes)
    return changes.cumsum()[:length]
