"""Refuses a tensor-parallel layer whose ranks a `Trainer` has dealt different examples."""

from __future__ import annotations

import math
from typing import Any

from pag_ipu.core.program import programs_of
from pag_ipu.core.record import Node, Value
from pag_ipu.core.scope import current_scope
from pag_ipu.core.tensor import Tensor
from pag_ipu.ops.replicas import Grouping


def check_same_examples(what: str, x: Any, group: Grouping) -> None:
    """Raise if `x` comes from a batch that is divided within `group`, with no collective since to make it the same."""
    examples = current_scope().examples
    differing = {value for value, data in examples.items() if _differs_within(data.ranks, group)}
    pending = [x._value] if differing and isinstance(x, Tensor) else []
    seen = set(pending)
    while pending:
        value = pending.pop()
        if value in differing:
            raise ValueError(
                f"the {group.size} ranks of the group must hold the same {what}, but the Trainer gives them different "
                f"examples; {_remedy(group)}, or all_gather the examples first"
            )
        sources = [source for source in _sources(value, group) if source not in seen]
        seen.update(sources)
        pending += sources


def _differs_within(labels: list[int], group: Grouping) -> bool:
    return any(label != labels[leader] for label, leader in zip(labels, group.leaders))


def _sources(value: Value, group: Grouping) -> list[Value]:
    if value.node is None:
        return [value.record.sources[value]] if value in value.record.sources else []
    inner = [node for program in programs_of(value.node) for node in program.all_nodes()]
    return [] if any(_evens_out(node, group) for node in [value.node, *inner]) else list(value.node.inputs)


def _evens_out(node: Node, group: Grouping) -> bool:
    """Whether it may be a collective that leaves all of `group` with one value."""
    if not node.primitive.collective or math.prod(node.outputs[0].shape) < math.prod(node.inputs[0].shape):
        return False
    members = node.params.get("group")
    # Several smaller collectives may span the group between them.
    return not isinstance(members, Grouping) or any(
        members.leaders[replica] == members.leaders[leader]
        for replica, leader in enumerate(group.leaders)
        if replica != leader
    )


def _remedy(group: Grouping) -> str:
    if group.size == group.replicas:
        return "give it data_group=pag.Group(size=1)"
    if group.stride == 1:
        return f"give it data_group=pag.Group(stride={group.size})"
    return f"give it data_group=pag.Group(size={group.stride})"
