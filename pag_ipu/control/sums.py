"""A sum over a loop's steps whose terms come from several places, as the gradient of a tied weight does.

Each place sums its own part, so that no part has to travel or wait at each step.
"""

from __future__ import annotations

import functools
from typing import Callable, Dict, Hashable, Mapping, Sequence

from pag_ipu.control.tracing import Spec
from pag_ipu.core.definition import Role
from pag_ipu.core.origin import attributed, placed
from pag_ipu.core.record import Value, current_record
from pag_ipu.core.tensor import Tensor
from pag_ipu.ops.lookup import index_add
from pag_ipu.ops.operands import widen
from pag_ipu.ops.placement import is_copy, on_ipu

# Where a value is computed, such as its IPU. None is for one that can be had anywhere.
Place = Callable[[Value], Hashable]
Parts = Dict[Hashable, Tensor]


def parts_of(term: Tensor, place: Place) -> list[Tensor]:
    """Tensors that add up to `term`, one for each place that has a share in it."""
    parts: dict[Value, Parts | None] = {}
    pending = [term._value]
    while pending:
        value = pending[-1]
        addends = () if value in parts or place(value) is None else _addends(value)
        unknown = [addend for addend in addends if addend not in parts]
        if unknown:
            pending += unknown
        else:
            whole = all(parts[x] is None and place(x) in (None, place(value)) for x in addends)
            parts.setdefault(pending.pop(), None if whole else _divided(value, parts, place))
    found = parts[term._value]
    return [term] if found is None else list(found.values())


def joined(totals: Sequence[Tensor], ipu: int | None) -> Tensor:
    with placed(ipu):
        return functools.reduce(Tensor.__add__, [x if ipu is None else on_ipu(ipu, x) for x in totals])


def _addends(value: Value) -> tuple[Value, ...]:
    """The inputs that `value` is the sum of, or only another form of."""
    node = value.node
    if node is None or value.record is not current_record() or Tensor(value).requires_grad:
        return ()
    if node.primitive is index_add:
        return node.inputs[:1]
    if node.primitive.role is Role.SUM:
        return node.inputs if all(x.shape == value.shape for x in node.inputs) else ()
    passes = is_copy(node) or node.primitive.role in (Role.SAME, Role.CAST, Role.RESHAPE, Role.TRANSPOSE)
    return node.inputs if passes and node.inputs[0].dtype.is_floating_point and value.dtype.is_floating_point else ()


def _divided(value: Value, parts: Mapping[Value, Parts | None], place: Place) -> Parts:
    node, here = value.node, place(value)
    assert node is not None
    found: list[tuple[Hashable, Tensor]] = []
    for addend in _addends(value):
        found += (parts[addend] or {here if place(addend) is None else place(addend): Tensor(addend)}).items()
    totals: Parts = {}
    with attributed(node.origin):
        if node.primitive is index_add:
            with placed(value.ipu):
                found.append((here, index_add(Spec.of(value).zeros(), *map(Tensor, node.inputs[1:]))))
        is_moved = node.primitive.role in (Role.RESHAPE, Role.TRANSPOSE)
        for key, x in found:
            with placed(value.ipu if x._value.ipu is None else x._value.ipu):
                x = widen(node.primitive(x, **node.params) if is_moved else x)
                totals[key] = totals[key] + x if key in totals else x
    return totals
