"""Pairwise distances. Neither they nor their derivatives, of any order, hold an M x N x K tensor.

With `f` the sign for L1 and the identity for L2, every derivative is made of two sums that transpose to each other:

    pull(w, a, b)      = sum_j w[i, j] f(a[i] - b[j])  and  -sum_i w[i, j] f(a[i] - b[j])
    push(s, t, a, b)   = sum_k (s[i, k] - t[j, k]) f(a[i, k] - b[j, k])

The portable bodies loop over k. They subtract before they multiply, so near-equal rows lose no accuracy.
Large L2 distances first try the products of `euclidean`.
"""

from __future__ import annotations

import functools
from typing import Any, Callable, Sequence

from pag_ipu.backend import popxl
from pag_ipu.core.analyses import size
from pag_ipu.core.lowering import in_sequence, inputs_like, new_graph
from pag_ipu.core.origin import op
from pag_ipu.core.primitive import Call, Primitive, Tangent, or_zeros
from pag_ipu.core.record import Node
from pag_ipu.core.tensor import Tensor
from pag_ipu.ops import euclidean
from pag_ipu.ops.batching import Batch, by_rows, merged
from pag_ipu.ops.buffers import emit_sliceable
from pag_ipu.ops.creation import zeros
from pag_ipu.ops.elementwise import chain
from pag_ipu.ops.formulas import above, choose
from pag_ipu.ops.kernels import kernel, spell_wanted, spread
from pag_ipu.ops.logic import where
from pag_ipu.ops.operands import as_float, convert, same_dtype, widen
from pag_ipu.ops.powers import sqrt
from pag_ipu.ops.shape import reshape

raw = popxl.ops


def _over_columns(
    step: Callable[..., list[Any]],
    carry: Sequence[Any],
    matrices: Sequence[Any],
    fixed: Sequence[Any] = (),
    written: int = 0,
) -> list[Any]:
    """Take `carry` through `step(k, carry, differences, *fixed)` for each column k. It writes the last of `fixed`.

    `matrices` are pairs of (M, K) and (N, K), and `differences` has each pair's (M, N) differences in that column.
    """
    with in_sequence():
        inputs = [raw.init((1,), popxl.int32), *carry, *[emit_sliceable(raw.transpose_(x)) for x in matrices], *fixed]
        with new_graph("distance_column") as body:
            k, *rest = inputs_like(inputs, by_ref=range(len(inputs) - written, len(inputs)))
            carried, transposed = rest[: len(carry)], rest[len(carry) : len(carry) + len(matrices)]
            columns = [raw.dynamic_slice(t, k, [0], [1], False) for t in transposed]
            differences = [raw.sub(raw.transpose_(left), right) for left, right in zip(columns[::2], columns[1::2])]
            for result in (k + 1, *step(k, carried, differences, *rest[len(carry) + len(matrices) :])):
                popxl.graph_output(result)
        return list(raw.repeat(body.graph, matrices[0].shape[1], *inputs))[1:]


def _zeros(a: Any, b: Any) -> list[Any]:
    return [raw.init((a.shape[0], b.shape[0]), popxl.float32)]


def _weighted(weight: Any, difference: Any, p: int) -> Any:
    if p == 2:
        return weight * difference
    return choose(above(difference, 0), weight, choose(above(0, difference), -weight, 0))


def _emit_distance(a: Any, b: Any, p: int) -> Any:
    def step(k: Any, carry: list[Any], differences: list[Any]) -> list[Any]:
        (difference,) = differences
        return [carry[0] + (raw.abs(difference) if p == 1 else difference * difference)]

    (total,) = _over_columns(step, _zeros(a, b), [a, b])
    return total if p == 1 else raw.sqrt(total)


def _emit_push(s: Any, t: Any, a: Any, b: Any, p: int) -> Any:
    def step(k: Any, carry: list[Any], differences: list[Any]) -> list[Any]:
        return [carry[0] + _weighted(differences[0], differences[1], p)]

    return _over_columns(step, _zeros(a, b), [s, t, a, b])[0]


def _emit_pull(w: Any, a: Any, b: Any, p: int, wanted: str) -> list[Any]:
    sides = [side for side in (0, 1) if wanted[side] == "y"]

    def step(k: Any, carry: list[Any], differences: list[Any], w: Any, *stacks: Any) -> list[Any]:
        terms = _weighted(w, differences[0], p)
        for side, stack in zip(sides, stacks):
            row = raw.reshape_(-raw.sum(terms, [0]) if side else raw.sum(terms, [1]), (1, -1))
            raw.dynamic_update_(stack, k, row, [0], [1], False)
        return []

    with in_sequence():
        stacks = [raw.init((a.shape[1], w.shape[side]), popxl.float32) for side in sides]
        _over_columns(step, [], [a, b], [w, *stacks], written=len(stacks))
        return [raw.transpose_(stack) for stack in stacks]


_exact, _exact_pull = kernel("distance", _emit_distance), kernel("distance_pull", _emit_pull)
_by_products = kernel("l2", functools.partial(euclidean.distances, functools.partial(_exact, p=2)))
_pull_by_products = kernel("l2_pull", functools.partial(euclidean.pulls, functools.partial(_exact_pull, p=2)))


def _emit_any_pull(w: Any, a: Any, b: Any, p: int, wanted: str) -> Any:
    if p == 2 and euclidean.suits(popxl.gcg(), a, b):
        return _pull_by_products(w, a, b, wanted=wanted)
    return _exact_pull(w, a, b, p=p, wanted=wanted)


def _pull(w: Tensor, a: Tensor, b: Tensor, p: int, needed: Sequence[bool]) -> list[Tangent]:
    wanted = spell_wanted(needed)
    return spread(_pull_sums(w, a, b, p=p, wanted=wanted) if any(needed) else (), wanted)


def _filled(pair: Sequence[Tangent], like: Sequence[Tensor]) -> list[Tensor]:
    return [or_zeros(derivative, x) for derivative, x in zip(pair, like)]


def _given(derivatives: Sequence[Tangent]) -> bool:
    return any(derivative is not None for derivative in derivatives)


def _over(derivative: Tensor, distance: Tensor) -> Tensor:
    """`derivative / distance`, and zero where two rows are equal."""
    return chain(derivative, where(distance == 0, 0, 1 / distance))


def _distance_vjp(call: Call, gradients: Sequence[Tensor], needed: Sequence[bool]) -> list[Tangent]:
    (a, b), p = call.inputs, call.params["p"]
    return _pull(gradients[0] if p == 1 else _over(gradients[0], call.outputs[0]), a, b, p, needed)


def _distance_jvp(call: Call, tangents: Sequence[Tangent]) -> list[Tangent]:
    pushed = _push(*_filled(tangents, call.inputs), *call.inputs, **call.params)
    return [pushed if call.params["p"] == 1 else _over(pushed, call.outputs[0])]


def _pull_vjp(call: Call, gradients: Sequence[Tensor], needed: Sequence[bool]) -> list[Tangent]:
    (w, a, b), p = call.inputs, call.params["p"]
    s, t = _filled(spread(gradients, call.params["wanted"]), (a, b))
    return [_push(s, t, a, b, p=p) if needed[0] else None, *_pull(w, s, t, p, [p == 2 and need for need in needed[1:]])]


def _pull_jvp(call: Call, tangents: Sequence[Tangent]) -> list[Tangent]:
    w, a, b = call.inputs
    terms = [] if tangents[0] is None else [_pull_sums(tangents[0], a, b, **call.params)]
    if call.params["p"] == 2 and _given(tangents[1:]):
        terms.append(_pull_sums(w, *_filled(tangents[1:], (a, b)), **call.params))
    return [sum(parts[1:], parts[0]) for parts in zip(*terms)]


def _push_vjp(call: Call, gradients: Sequence[Tensor], needed: Sequence[bool]) -> list[Tangent]:
    (s, t, a, b), p = call.inputs, call.params["p"]
    through_f = [p == 2 and need for need in needed[2:]]
    return _pull(gradients[0], a, b, p, needed[:2]) + _pull(gradients[0], s, t, p, through_f)


def _push_jvp(call: Call, tangents: Sequence[Tangent]) -> list[Tangent]:
    s, t, a, b = call.inputs
    terms = [_push(*_filled(tangents[:2], (s, t)), a, b, **call.params)] if _given(tangents[:2]) else []
    if call.params["p"] == 2 and _given(tangents[2:]):
        terms.append(_push(s, t, *_filled(tangents[2:], (a, b)), **call.params))
    return [sum(terms[1:], terms[0]) if terms else None]


# For export, which does hold M x N x K tensors.
def _differences(a: Tensor, b: Tensor) -> Tensor:
    return reshape(a, (len(a), 1, -1)) - b


def _whole_distance(a: Tensor, b: Tensor, p: int) -> Tensor:
    differences = _differences(a, b)
    return abs(differences).sum(2) if p == 1 else sqrt((differences * differences).sum(2))


def _whole_pull(w: Tensor, a: Tensor, b: Tensor, p: int, wanted: str) -> list[Tensor]:
    terms = _weighted(reshape(w, (*w.shape, 1)), _differences(a, b), p)
    return [total for total, letter in zip([terms.sum(1), -terms.sum(0)], wanted) if letter == "y"]


def _whole_push(s: Tensor, t: Tensor, a: Tensor, b: Tensor, p: int) -> Tensor:
    return _weighted(_differences(s, t), _differences(a, b), p).sum(2)


def _batch_pairs(batch: Batch, *matrices: Tensor, p: int) -> Tensor | None:
    """Against shared rows, the elements' rows are just more rows. Otherwise a loop bounds the memory."""
    sides = {place % 2 for place, mapped in enumerate(batch.mapped) if mapped}
    if len(sides) > 1:
        return None
    (side,) = sides
    operands = [merged(batch.whole(place)) if place % 2 == side else x for place, x in enumerate(matrices)]
    return batch.unmerged(batch.apply(*operands), side)


def _batch_pull(batch: Batch, w: Tensor, a: Tensor, b: Tensor, p: int, wanted: str) -> list[Tensor] | None:
    if wanted == "yn" and not batch.mapped[2]:
        return by_rows(batch, w, a, b, rows=2)
    if wanted == "ny" and not batch.mapped[1]:
        return [batch.unmerged(*batch.apply(merged(batch.whole(0), 1), a, merged(batch.whole(2))))]
    return None


def _multiplies(node: Node) -> bool:
    return node.params["p"] == 2 and euclidean.suits(node.outputs[0].record.graph, *node.inputs[-2:])


def _pairs(node: Node) -> int:
    a, b = node.inputs[-2:]
    return size(a) * b.shape[0]


_distance = Primitive(
    "distance",
    lambda a, b, p: _by_products(a, b) if p == 2 and euclidean.suits(popxl.gcg(), a, b) else _exact(a, b, p=p),
    _distance_vjp,
    _distance_jvp,
    costly=True,
    composite=_whole_distance,
    flops=lambda node: (3 - _multiplies(node)) * _pairs(node),
    batch=_batch_pairs,
)
_pull_sums = Primitive(
    "distance_pull",
    _emit_any_pull,
    _pull_vjp,
    _pull_jvp,
    costly=True,
    composite=_whole_pull,
    flops=lambda node: ((len(node.outputs) if _multiplies(node) else 2) + len(node.outputs)) * _pairs(node),
    batch=_batch_pull,
)
_push = Primitive(
    "distance_push",
    kernel("distance_push", _emit_push),
    _push_vjp,
    _push_jvp,
    costly=True,
    composite=_whole_push,
    flops=lambda node: 4 * _pairs(node),
    batch=_batch_pairs,
)


def _pairwise(a: Any, b: Any, p: int) -> Tensor:
    a, b = map(as_float, same_dtype(a, b))
    if a.ndim != 2 or b.ndim != 2 or a.shape[1] != b.shape[1]:
        raise ValueError(f"needs shapes (M, K) and (N, K), but got {a._value} and {b._value}")
    if not a.size or not b.size:
        return zeros((a.shape[0], b.shape[0]), a.dtype)
    return convert(_distance(widen(a), widen(b), p=p), a.dtype)


@op
def l1_distance(a: Any, b: Any) -> Tensor:
    """`sum(abs(a[i] - b[j]))` for every pair of rows: `(M, K), (N, K) -> (M, N)`."""
    return _pairwise(a, b, 1)


@op
def l2_distance(a: Any, b: Any) -> Tensor:
    """The Euclidean distance of every pair of rows: `(M, K), (N, K) -> (M, N)`. Equal rows get gradient 0."""
    return _pairwise(a, b, 2)
