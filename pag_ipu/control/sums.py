"""A sum over a loop's steps whose terms come from several IPUs, as the gradient of a tied weight does.

Each IPU sums its own part, and only the totals cross.
"""

from __future__ import annotations

import functools
from typing import Mapping, Optional, Sequence

from pag_ipu.control.tracing import Spec
from pag_ipu.core.definition import Role
from pag_ipu.core.origin import attributed, placed
from pag_ipu.core.record import Value, current_record
from pag_ipu.core.tensor import Tensor
from pag_ipu.ops.lookup import index_add
from pag_ipu.ops.operands import widen
from pag_ipu.ops.placement import is_copy, on_ipu

Parts = Mapping[Optional[int], Tensor]


def by_ipu(term: Tensor) -> list[Tensor]:
    """Tensors that add up to `term`, each on the IPU that computed it."""
    parts: dict[Value, Parts | None] = {}
    pending = [term._value]
    while pending:
        value = pending[-1]
        addends = _addends(value)
        unknown = [addend for addend in addends if addend not in parts]
        if unknown:
            pending += unknown
        else:
            parts[pending.pop()] = _parts(value, {addend: parts[addend] for addend in addends}) if addends else None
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


def _parts(value: Value, addends: Mapping[Value, Parts | None]) -> Parts | None:
    """None if nothing in it has crossed."""
    node = value.node
    assert node is not None
    if not is_copy(node) and not any(addends.values()):
        return None
    found = [pair for addend in _addends(value) for pair in (addends[addend] or {addend.ipu: Tensor(addend)}).items()]
    totals: dict[int | None, Tensor] = {}
    with attributed(node.origin):
        if node.primitive is index_add:
            with placed(value.ipu):
                found.append((value.ipu, index_add(Spec.of(value).zeros(), *map(Tensor, node.inputs[1:]))))
        for ipu, x in found:
            with placed(ipu):
                is_moved = node.primitive.role in (Role.RESHAPE, Role.TRANSPOSE)
                x = widen(node.primitive(x, **node.params) if is_moved else x)
                totals[ipu] = totals[ipu] + x if ipu in totals else x
    return totals
