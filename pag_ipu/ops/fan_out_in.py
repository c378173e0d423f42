"""Branches on the IPUs of one replica, and their sum. Each op is the other's transpose."""

from __future__ import annotations

import functools
from typing import Any, Iterable, Sequence

from pag_ipu.backend import popxl
from pag_ipu.core.analyses import nbytes
from pag_ipu.core.origin import op, placed
from pag_ipu.core.primitive import Call, Primitive, Tangent, alias, linear, or_zeros
from pag_ipu.core.record import Spec, Value
from pag_ipu.core.tensor import Tensor
from pag_ipu.ops.batching import along, broadcasting
from pag_ipu.ops.collectives import sendable
from pag_ipu.ops.operands import as_tensor, convert, is_tensor, same_dtype, widen
from pag_ipu.ops.placement import as_ipu, ipu_holding, move

# A value of its own, so that each branch has its own gradient. It shares its memory with the others on its IPU.
branch = linear(
    "branch",
    lambda x: x,
    lambda g, x: g,
    passes_rows=True,
    onnx="Identity",
    view=True,
    forwards=True,
    spans_ipus=True,
    batch=broadcasting,
)


def _summed_with_zeros(parts: Sequence[Tangent], like: Tensor, ipus: tuple[int, ...]) -> tuple[Tensor, ...]:
    """The sum of one part on each of `ipus`, on each of them."""
    filled = []
    for part, ipu in zip(parts, ipus):
        with placed(ipu):
            filled.append(or_zeros(part, like))
    return _sum_across(*filled, ipus=ipus)


def _own_transpose(call: Call, derivatives: Sequence[Tangent], needed: Sequence[bool] = ()) -> tuple[Tensor, ...]:
    return _summed_with_zeros(derivatives, call.inputs[0], call.params["ipus"])


def _sum_types(*parts: Value, ipus: tuple[int, ...]) -> list[Spec]:
    for part, ipu in zip(parts, ipus):
        part.settle(ipu)
    return [Spec(part.shape, part.dtype, ipu) for part, ipu in zip(parts, ipus)]


_sum_across = Primitive(
    "ipu_all_reduce",
    lambda *parts, ipus: popxl.ops.collectives.all_reduce(list(parts), list(ipus)),
    _own_transpose,
    _own_transpose,
    costly=True,
    types=_sum_types,
    spans_ipus=True,
    onnx=lambda g, node, *parts, ipus: [functools.reduce(g.Add, parts)] * len(parts),
    moved=lambda node: 2 * nbytes(node.inputs[0]) * (len(node.inputs) - 1),
    batch=along(),
)


def _all_reduce(parts: dict[int, Tensor], receivers: Iterable[int]) -> dict[int, Tensor]:
    """The sum of `parts`, which are keyed by their IPUs, on each receiver."""
    ipus = tuple(sorted({*parts, *receivers}))
    if len(ipus) == 1:
        return parts
    dtype, sent = next(iter(parts.values())).dtype, {}
    for ipu, part in parts.items():
        with placed(ipu):
            sent[ipu] = like = sendable(part)
    totals = {}
    for ipu, total in zip(ipus, _summed_with_zeros([sent.get(ipu) for ipu in ipus], like, ipus)):
        with placed(ipu):
            totals[ipu] = convert(total, dtype)
    return totals


def _is_collective(transport: str) -> bool:
    if transport not in ("p2p", "collective"):
        raise ValueError(f"transport must be 'p2p' or 'collective', but got {transport!r}")
    return transport == "collective"


@op
def fan_out(x: Any, ipus: Sequence[int], transport: str = "p2p") -> list[Tensor]:
    """`x` once for each of `ipus`, on that IPU. Build each branch under `with popxl.ipu(...)`.

    With "p2p", `x` is copied once to each other IPU. Gradients are summed on each IPU, and one copy comes back from
    each. With "collective", each direction is one all-reduce instead, to which the other IPUs add zeros going out.
    """
    if not isinstance(ipus, Iterable):
        raise TypeError(f"ipus lists the IPU of each branch, as in [0, 1, 1], but got {ipus!r}")
    x, ipus = as_tensor(x), [as_ipu(ipu) for ipu in ipus]
    source = ipu_holding(x)
    if _is_collective(transport) and x.size:
        copies = _all_reduce({source: x}, ipus)
    else:
        copies = {ipu: alias(x) if ipu == source else move(x, ipu, source) for ipu in dict.fromkeys(ipus)}
    return [branch(copies[ipu]) for ipu in ipus]


@op
def fan_in(xs: Sequence[Any], ipu: int = 0, transport: str = "p2p") -> Tensor:
    """The sum of `xs` on `ipu`. They have one shape and dtype, and may lie on any IPUs.

    They are summed on each IPU first, so one tensor crosses from each, by a copy or in one all-reduce.
    """
    if is_tensor(xs):
        raise TypeError("xs must be a list of tensors; for one, pass [x]")
    ipu, collective, terms = as_ipu(ipu), _is_collective(transport), same_dtype(*xs)
    if not terms:
        raise ValueError("needs at least one tensor")
    by_ipu: dict[int, list[Tensor]] = {}
    for term in terms:
        if term.shape != terms[0].shape:
            raise ValueError(f"the branches must have one shape, but got {terms[0]._value} and {term._value}")
        by_ipu.setdefault(ipu_holding(term), []).append(term)
    partials = {source: _sum_on(source, local) for source, local in by_ipu.items()}
    if collective and terms[0].size:
        return _all_reduce(partials, [ipu])[ipu]
    return _sum_on(ipu, [move(partial, ipu, source) for source, partial in partials.items()])


def _sum_on(ipu: int, terms: Sequence[Tensor]) -> Tensor:
    with placed(ipu):
        if terms[0].dtype == popxl.bool:
            terms = [convert(term, popxl.int32) for term in terms]
        if len(terms) == 1:
            return terms[0]
        return convert(functools.reduce(Tensor.__add__, map(widen, terms)), terms[0].dtype)
