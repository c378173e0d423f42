"""Collectives within groups of replicas.

The objective is the sum of every replica's root, so each gradient here is the exact transpose. Costs are given as
the elements that one replica receives, for N elements in `x` and G replicas in the group.
"""

from __future__ import annotations

import dataclasses
import math
import operator
from typing import Any, Callable, Sequence

from pag_ipu.backend import popxl
from pag_ipu.core.analyses import nbytes
from pag_ipu.core.origin import op
from pag_ipu.core.primitive import Call, Primitive, Tangent, linear
from pag_ipu.core.record import Node
from pag_ipu.core.tensor import Tensor
from pag_ipu.ops.batching import Batch, merged
from pag_ipu.ops.creation import zeros
from pag_ipu.ops.exchange import Rounds, as_rounds, emit_exchange, received_share
from pag_ipu.ops.float32_sums import as_total, is_total, unrounded
from pag_ipu.ops.logic import where
from pag_ipu.ops.operands import as_axis, as_float, as_tensor, convert
from pag_ipu.ops.replicas import Grouping, as_grouping, per_replica
from pag_ipu.ops.shape import concat, moveaxis, reshape, resized

_REDUCTIONS = ("add", "mean", "max", "min")


# The primitives work on one vector, or on a matrix with a row for each rank.
def _emit_gather(x: Any, group: Grouping) -> Any:
    return popxl.ops.collectives.replicated_all_gather(x, group=group.to_popxl(), output_shape="new_axis")


def _emit_reduce(x: Any, reduction: str, group: Grouping) -> Any:
    return popxl.ops.collectives.replicated_all_reduce(x, reduction, group.to_popxl())


def _emit_scatter(rows: Any, reduction: str, group: Grouping) -> Any:
    return popxl.ops.collectives.replicated_reduce_scatter(rows, reduction, group.to_popxl())


def _collective(name: str, emit: Callable[..., Any], transpose: Callable[..., Tensor], **traits: Any) -> Primitive:
    return linear(name, emit, transpose, costly=True, collective=True, batch=_batch_rows, **traits)


def _batch_rows(batch: Batch, rows: Tensor, *ranks: Tensor, **params: Any) -> Tensor:
    """One collective for the whole batch: what the elements have for one rank travels side by side."""
    rows = batch.whole(0)
    result = batch.apply(merged(rows, rows.ndim - 2), *map(batch.first, range(1, len(batch.inputs))))
    return batch.unmerged(result, result.ndim - 1)


def _ring(node: Node) -> float:
    return nbytes(node.inputs[0]) * (1 - 1 / node.params["group"].size)


_gather: Primitive = _collective(
    "all_gather",
    _emit_gather,
    lambda g, x, group: _scatter(g, reduction="add", group=group),
    moved=lambda node: nbytes(node.outputs[0]) - nbytes(node.inputs[0]),
)
_reduce: Primitive = _collective(
    "all_reduce", _emit_reduce, lambda g, x, **params: _reduce(g, **params), moved=lambda node: 2 * _ring(node)
)
_scatter: Primitive = _collective(
    "reduce_scatter",
    _emit_scatter,
    lambda g, rows, reduction, group: _gather(g / group.size if reduction == "mean" else g, group=group),
    moved=_ring,
)
_exchange: Primitive = _collective(
    "all_to_all",
    emit_exchange,
    lambda g, rows, replica, **params: _exchange(g, replica, **params),
    moved=lambda node: nbytes(node.inputs[0]) * received_share(**node.params),
)


def _extreme(summing: Primitive) -> Primitive:
    """The maximum or minimum laid out as `summing` lays out its sum. Tied replicas share the derivative."""

    def winners(call: Call) -> tuple[Tensor, Tensor]:
        (x,), (out,), group = call.inputs, call.outputs, call.params["group"]
        won = x == (_gather(out, group=group) if summing is _scatter else out)
        return won, summing(convert(won, x.dtype), reduction="add", group=group)

    def vjp(call: Call, gradients: Sequence[Tensor], needed: Sequence[bool]) -> list[Tangent]:
        (won, ties), group = winners(call), call.params["group"]
        share = gradients[0] / ties
        total = _gather(share, group=group) if summing is _scatter else _reduce(share, reduction="add", group=group)
        return [where(won, total, 0)]

    def jvp(call: Call, tangents: Sequence[Tangent]) -> list[Tangent]:
        won, ties = winners(call)
        return [summing(where(won, tangents[0], 0), reduction="add", group=call.params["group"]) / ties]

    return dataclasses.replace(summing, vjp=vjp, jvp=jvp)


_extremes = {summing: _extreme(summing) for summing in (_reduce, _scatter)}


def sendable(x: Tensor) -> Tensor:
    """`x` in a dtype that PopXL's collectives take: a float or a 32-bit integer."""
    return x if x.dtype.is_floating_point or x.dtype == popxl.uint32 else convert(x, popxl.int32)


def _reduced(summing: Primitive, x: Tensor, reduction: str, group: Grouping) -> Tensor:
    if reduction not in _REDUCTIONS:
        raise ValueError(f"op must be one of {', '.join(_REDUCTIONS)}, but got {reduction!r}")
    picks = reduction in ("max", "min")
    result = as_float(x) if reduction == "mean" else sendable(x)
    if group.size > 1 and x.size:
        result = (_extremes[summing] if picks else summing)(result, reduction=reduction, group=group)
    return convert(result, x.dtype) if picks else result


def _as_rows(x: Tensor, axis: int, count: int) -> tuple[Tensor, tuple[int, ...]]:
    """A row for each of `count` blocks of `axis`, and the shape of one block."""
    if x.shape[axis] % count:
        raise ValueError(f"axis {axis} of {x._value} does not divide among the group's {count} replicas; pad it")
    block = resized(x.shape, axis, x.shape[axis] // count)
    blocks = moveaxis(reshape(x, (*block[:axis], count, *block[axis:])), axis, 0)
    return reshape(blocks, (count, math.prod(block))), block


def _joined(rows: Tensor, block: tuple[int, ...], axis: int) -> Tensor:
    blocks = moveaxis(reshape(rows, (len(rows), *block)), 0, axis)
    return reshape(blocks, resized(block, axis, len(rows) * block[axis]))


@op
def all_gather(x: Any, *, group: Any = None, axis: int | None = None) -> Tensor:
    """Every member's `x` in rank order: `(G, *x.shape)`, or concatenated on `axis`. Receives N(G-1)."""
    x, group = as_tensor(x), as_grouping(group)
    if group.size > 1 and x.size:
        rows = convert(_gather(sendable(reshape(x, -1)), group=group), x.dtype)
    else:
        rows = reshape(x, (group.size, x.size))
    return reshape(rows, (group.size, *x.shape)) if axis is None else _joined(rows, x.shape, as_axis(axis, x.ndim))


@op
def all_reduce(x: Any, op: str = "add", *, group: Any = None) -> Tensor:
    """The group's "add", "mean", "max" or "min" of `x`, on every member. Receives 2N(G-1)/G.

    bool and small integers are added as int32. Replicas that tie for an extreme share its gradient equally.
    """
    x = as_tensor(x)
    if is_total(x) and x.size == 1:
        return as_total(all_reduce(unrounded(x), op, group=group), x.dtype)
    return reshape(_reduced(_reduce, reshape(x, x.shape or 1), op, as_grouping(group)), x.shape)


@op
def reduce_scatter(x: Any, op: str = "add", *, group: Any = None, axis: int | None = None) -> Tensor:
    """Block k of `all_reduce(x, op)`, on rank k. Receives N(G-1)/G.

    With no `axis`, `x` is flattened and padded with zeros, and a block has `ceil(N/G)` elements.
    """
    x, group = as_tensor(x), as_grouping(group)
    if axis is None:
        x, axis, padding = reshape(x, x.size), 0, -x.size % group.size
        x = concat([x, zeros(padding, x.dtype)]) if padding else x
    rows, block = _as_rows(x, as_axis(axis, x.ndim), group.size)
    return reshape(_reduced(_scatter, rows, op, group), block)


@op
def all_to_all(
    x: Any, *, group: Any = None, split_axis: int = 0, concat_axis: int = 0, rounds: Rounds = None
) -> Tensor:
    """Send block j of `split_axis` to rank j, and join what arrives on `concat_axis`, in rank order.

    PopXL has no all-to-all, so this is made of all-gathers, by default in the groupings that PopXL's guide allows:
    4, 16 and 64 replicas then receive N, 3.5N and 8.75N.

    `rounds` instead lists factors of G, and so many replicas meet in each round, whatever their stride. A round among
    p receives N(p-1)²/p. `"butterfly"` takes the prime factors, so that a power of two receives (N/2)·log2(G) in
    all. The ideal is N(G-1)/G.
    """
    x, group = as_tensor(x), as_grouping(group)
    concat_axis, rounds = as_axis(concat_axis, x.ndim), as_rounds(rounds, group.size)
    rows, block = _as_rows(x, as_axis(split_axis, x.ndim), group.size)
    if group.size > 1 and x.size:
        replica = per_replica(range(group.replicas))
        rows = convert(_exchange(sendable(rows), replica, group=group, rounds=rounds), x.dtype)
    return _joined(rows, block, concat_axis)


@op
def broadcast(x: Any, root: int = 0, *, group: Any = None) -> Tensor:
    """The `x` of rank `root`, on every member. It is an all-reduce with zeros, which receives 2N(G-1)/G."""
    x, group = as_tensor(x), as_grouping(group)
    if not 0 <= operator.index(root) < group.size:
        raise ValueError(f"root is a rank within the group, from 0 to {group.size - 1}, but got {root}")
    if group.size == 1:
        return x
    return convert(all_reduce(where(per_replica(group.ranks) == root, sendable(x), 0), group=group), x.dtype)
