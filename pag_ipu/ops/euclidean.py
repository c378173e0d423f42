"""Large L2 distances and their gradients by matrix products, which an IPU does many times faster than differences.

Products cancel for near-equal rows. So the program measures how much was lost, and takes the exact way if it was much.
"""

from __future__ import annotations

import functools
import math
from typing import Any, Callable, Sequence

from pag_ipu.backend import popxl
from pag_ipu.core.lowering import allow_conditionals
from pag_ipu.ops.formulas import above, same
from pag_ipu.ops.products import emit_product

raw = popxl.ops

# Products are tried from this many terms and this width, and kept if no result is that many times below its terms.
_FEWEST_TERMS, _NARROWEST, _MOST_CANCELLED = 1 << 24, 64, 8
_LEAST_SQUARE = 2.0**-100


def suits(graph: Any, a: Any, b: Any) -> bool:
    """Only in the main graph: once a program has a conditional, each of its loops and calls copies all its inputs."""
    shape = (a.shape[0], *b.shape)
    return graph == graph.main_graph and math.prod(shape) >= _FEWEST_TERMS and min(shape) >= _NARROWEST


def _unless_doubted(
    sound: Sequence[Any], quick: Sequence[Any], exact: Callable[..., Sequence[Any]], *operands: Any
) -> list[Any]:
    """`quick` if all of `sound` is true, and otherwise `exact(*operands)`."""
    ir = popxl.gir()
    allow_conditionals()
    doubts = [raw.sum(raw.cast(raw.logical_not(flags), popxl.float32)) for flags in sound]
    branches = []
    for function, given in ((exact, operands), (lambda *xs: map(raw.identity, xs), quick)):
        branches.append(ir.create_empty_graph("branch"))
        with branches[-1]:
            for result in function(*[popxl.graph_input(x.shape, x.dtype) for x in given]):
                popxl.graph_output(result)
    return list(raw.conditional(above(sum(doubts[1:], doubts[0]), 0), *branches, list(operands), list(quick)))


def _squares(x: Any) -> Any:
    return raw.sumsquare(x, [1], keepdims=True)


def distances(exact: Callable[..., Any], a: Any, b: Any) -> Any:
    sizes = _squares(a) + raw.transpose_(_squares(b))
    squared = sizes + emit_product(a * -2, raw.transpose_(b))
    sound = above(squared * _MOST_CANCELLED, sizes)
    return _unless_doubted([sound], [raw.sqrt(squared)], lambda a, b: [exact(a, b)], a, b)[0]


def pulls(exact: Callable[..., Sequence[Any]], w: Any, a: Any, b: Any, wanted: str) -> list[Any]:
    quick, sound = [], []
    for side in [side for side in (0, 1) if wanted[side] == "y"]:
        own, others = (b, a) if side else (a, b)
        totals, energy = (raw.reshape(reduce(w, [1 - side]), (-1, 1)) for reduce in (raw.sum, raw.sumsquare))
        quick.append(totals * own - emit_product(raw.transpose_(w) if side else w, others))
        # The terms that cancel are those of rows close to this one, so its own length stands for theirs.
        weight, length = totals * totals + energy, _squares(own)
        terms = weight * length
        # Squares that underflow or overflow show nothing, unless they are those of zeros.
        in_range = raw.isfinite(terms)
        for square in (terms, weight, length):
            in_range = raw.logical_and(in_range, above(square, _LEAST_SQUARE))
        no_pull, no_row = (same(raw.l1(x, [1], keepdims=True), 0) for x in (quick[-1], own))
        is_zero = raw.logical_or(raw.logical_and(no_pull, same(weight, 0)), no_row)
        is_kept = raw.logical_and(in_range, above(_squares(quick[-1]) * _MOST_CANCELLED**2, terms))
        sound.append(raw.logical_or(is_kept, is_zero))
    return _unless_doubted(sound, quick, functools.partial(exact, wanted=wanted), w, a, b)
