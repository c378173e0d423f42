"""`pag.associative_scan`: all the running results of an associative function, in parallel."""

from __future__ import annotations

from typing import Any, Callable

from pag_ipu import ops
from pag_ipu.control.scan.api import next_carry
from pag_ipu.core import trees
from pag_ipu.core.origin import attributed, op
from pag_ipu.core.tensor import Tensor
from pag_ipu.ops.operands import as_axis


@op
def associative_scan(fn: Callable[[Any, Any], Any], xs: Any, axis: int = 0, *, reverse: bool = False) -> Any:
    """`x0, fn(x0, x1), fn(fn(x0, x1), x2), ...` along `axis` of a tree, as in JAX; with `reverse`, from the end.

    `fn(earlier, later)` must be associative, and works on many places along `axis` at once. It is traced 2 log2(n)
    times, on 2 n elements in all.
    """
    leaves, structure = trees.flatten(xs)
    axes = [as_axis(axis, x.ndim) for x in leaves]
    lengths = {name: x.shape[own] for name, x, own in zip(trees.leaf_names("xs", structure), leaves, axes)}
    if len(set(lengths.values())) != 1:
        raise ValueError(f"needs tensors of one length on axis {axis}, but got {lengths}")

    def part(parts: list[Tensor], *bounds: int | None) -> list[Tensor]:
        return [x[(slice(None),) * own + (slice(*bounds),)] for x, own in zip(parts, axes)]

    def joined(*pieces: list[Tensor]) -> list[Tensor]:
        return [ops.concat(each, own) for *each, own in zip(*pieces, axes)]

    def combined(earlier: list[Tensor], later: list[Tensor]) -> list[Tensor]:
        with attributed(None):
            result = fn(structure.unflatten(earlier), structure.unflatten(later))
        return next_carry(result, structure, later)

    def scanned(parts: list[Tensor], length: int) -> list[Tensor]:
        if length < 2:
            return parts
        half = length // 2
        odd = scanned(combined(part(parts, 0, -1, 2), part(parts, 1, None, 2)), half)
        even = part(parts, 1)
        if length > 2:
            even = joined(even, combined(part(odd, (length - 1) // 2), part(parts, 2, None, 2)))
        woven = [
            ops.stack([a, b], own + 1).reshape(*a.shape[:own], 2 * half, *a.shape[own + 1 :])
            for a, b, own in zip(part(even, half), odd, axes)
        ]
        return joined(woven, part(even, half, None)) if length % 2 else woven

    def turned(parts: list[Tensor]) -> list[Tensor]:
        return list(map(ops.flip, parts, axes)) if reverse else parts

    return structure.unflatten(turned(scanned(turned(leaves), leaves[0].shape[axes[0]])))
