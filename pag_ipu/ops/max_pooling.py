"""Max pooling as a primitive. Nothing in it or its derivatives is much larger than the input.

PopXL's op gives the values but not their places, so the rules find those again, one axis at a time. An axis is folded
into rows of one stride, and every window is then the same few runs of those rows.
"""

from __future__ import annotations

import functools
from typing import Any, Callable, Iterator, NamedTuple, Sequence, Tuple

import numpy as np

from pag_ipu.backend import popxl
from pag_ipu.core.definition import Writer
from pag_ipu.core.primitive import Call, Primitive, Tangent
from pag_ipu.core.record import Node
from pag_ipu.core.tensor import Tensor
from pag_ipu.ops.batching import by_rows
from pag_ipu.ops.convolution import Geometry, onnx_window, pads_after
from pag_ipu.ops.creation import ones, stop_gradient, zeros
from pag_ipu.ops.kernels import fused
from pag_ipu.ops.logic import where
from pag_ipu.ops.operands import as_tensor, convert, widen
from pag_ipu.ops.piecewise import isnan, maximum, minimum
from pag_ipu.ops.reductions import max, min
from pag_ipu.ops.shape import concat, reshape, resized, slice, sum

Ints = Tuple[int, ...]
_WHOLE_IN_FLOAT16 = 2048


def _pad(x: Tensor, before: int, after: int, axis: int) -> Tensor:
    """Unlike a constant, `zeros` can be part of a view, so `x` is not copied."""
    leading, trailing = ([zeros(resized(x.shape, axis, size), x.dtype)] if size else [] for size in (before, after))
    return concat([*leading, x, *trailing], axis)


class _Axis(NamedTuple):
    axis: int
    size: int
    positions: int
    kernel: int
    stride: int
    before: int
    dilation: int

    @property
    def shifts(self) -> list[int]:
        """The rows, counted from a window's first, in which it has taps."""
        return sorted({tap * self.dilation // self.stride for tap in range(self.kernel)})

    @property
    def length(self) -> int:
        return (self.positions + self.shifts[-1]) * self.stride

    def places(self, shift: int, rank: int) -> tuple[np.ndarray, np.ndarray]:
        """How far into its window each element of a run is, and whether it is a tap and no padding."""
        offsets = shift * self.stride + np.arange(self.stride)
        sources = np.arange(self.positions)[:, None] * self.stride + offsets - self.before
        is_tap = (offsets % self.dilation == 0) & (offsets < self.kernel * self.dilation)
        later = (1,) * (rank - self.axis - 1)
        valid = is_tap & (sources >= 0) & (sources < self.size)
        return np.float32(offsets).reshape(-1, *later), valid.reshape(valid.shape + later)

    def runs(self, x: Tensor, fill: float | None) -> Iterator[Tensor]:
        """Each has the axes (positions, stride) in place of this one, and any `fill` for what is not a tap."""
        missing = np.maximum(self.length - self.before - self.size, 0).item()
        padded = slice(_pad(x, self.before, missing, self.axis), 0, self.length, axis=self.axis)
        rows = reshape(padded, (*x.shape[: self.axis], -1, self.stride, *x.shape[self.axis + 1 :]))
        for shift in self.shifts:
            run, valid = slice(rows, shift, shift + self.positions, axis=self.axis), self.places(shift, x.ndim)[1]
            yield run if fill is None or valid.all() else where(valid, run, fill)

    def joined(self, runs: Iterator[Tensor]) -> Tensor:
        """The transpose of `runs`, for those that are zero where they have no tap."""
        padded = (_pad(run, shift, self.shifts[-1] - shift, self.axis) for shift, run in zip(self.shifts, runs))
        rows = functools.reduce(Tensor.__add__, padded)
        flat = reshape(rows, (*rows.shape[: self.axis], self.length, *rows.shape[self.axis + 2 :]))
        kept = slice(flat, self.before, self.before + self.size, axis=self.axis)
        return _pad(kept, 0, self.size - kept.shape[self.axis], self.axis)

    def largest(self, x: Tensor) -> Tensor:
        if self.dilation == 1:
            place, none, unit = self.axis - 2, (0,) * (x.ndim - 2), (1,) * (x.ndim - 2)
            positions = resized(x.shape[2:], place, self.positions)
            kernel, stride = (resized(unit, place, n) for n in (self.kernel, self.stride))
            geometry = Geometry(
                x.shape[2:], positions, kernel, stride, resized(none, place, self.before), none, unit, 1
            )
            return window_maxima(x, geometry, first=False)
        return functools.reduce(maximum, (max(run, self.axis + 1) for run in self.runs(x, -np.inf)))

    def spaced(self, y: Tensor) -> Tensor:
        return reshape(y, (*y.shape[: self.axis + 1], 1, *y.shape[self.axis + 1 :]))

    def chosen(self, x: Tensor, y: Tensor, first: bool) -> Iterator[Tensor]:
        """For each run, which elements are their window's maximum `y`, or the first of those."""
        places, peaks = [self.places(shift, x.ndim) for shift in self.shifts], self.spaced(y)
        hits = (
            (run == peaks) | isnan(run) if valid.all() else ((run == peaks) | isnan(run)) & valid
            for run, (_, valid) in zip(self.runs(x, None), places)
        )
        if not first:
            return hits
        beyond = (self.shifts[-1] + 1) * self.stride
        dtype = x.dtype if beyond <= _WHOLE_IN_FLOAT16 else popxl.float32
        ranks = (where(hit, as_tensor(offsets, dtype), beyond) for hit, (offsets, _) in zip(hits, places))
        earliest = functools.reduce(minimum, (min(rank, self.axis + 1, keepdims=True) for rank in ranks))
        return (earliest == offsets for offsets, _ in places)


def _axes(x: Tensor, positions: Ints, *windows: Ints) -> list[_Axis]:
    """The last comes first, so that the first of tied maxima is the first in memory."""
    return [_Axis(axis, *each) for axis, each in enumerate(zip(x.shape[2:], positions, *windows), 2)][::-1]


def _choices(x: Tensor, axes: Sequence[_Axis], first: bool) -> list[Callable[[], Iterator[Tensor]]]:
    stages = [stop_gradient(x)]
    for axis in axes:
        stages.append(axis.largest(stages[-1]))
    return [functools.partial(axis.chosen, x, y, first) for axis, x, y in zip(axes, stages, stages[1:])]


def _picked(t: Tensor, axes: Sequence[_Axis], choices: Sequence[Any]) -> Tensor:
    """The sum of `t` over each window's chosen places."""
    for axis, choice in zip(axes, choices):
        terms = (sum(where(hit, run, 0), axis.axis + 1) for hit, run in zip(choice(), axis.runs(t, 0)))
        t = functools.reduce(Tensor.__add__, terms)
    return t


def _spread(g: Tensor, x: Tensor, *, kernel: Ints, stride: Ints, before: Ints, dilation: Ints, first: bool) -> Tensor:
    axes = _axes(x, g.shape[2:], kernel, stride, before, dilation)
    choices = _choices(x, axes, first)
    g = widen(g) if first else widen(g) / _picked(ones(x.shape), axes, choices)
    for axis, choice in zip(axes[::-1], choices[::-1]):
        shares = axis.spaced(g)
        g = axis.joined(where(hit, shares, 0) for hit in choice())
    return convert(g, x.dtype)


def _by_runs(x: Tensor, *, positions: Ints, kernel: Ints, stride: Ints, before: Ints, dilation: Ints) -> Tensor:
    return functools.reduce(lambda x, axis: axis.largest(x), _axes(x, positions, kernel, stride, before, dilation), x)


def _options(geometry: Geometry) -> dict[str, Ints]:
    return {name: getattr(geometry, name) for name in ("kernel", "stride", "before", "dilation")}


def _emit(x: Any, geometry: Geometry, first: bool) -> Any:
    if set(geometry.dilation) != {1}:  # PopXL's op takes no dilation.
        return _dilated.emit(x, positions=geometry.positions, **_options(geometry))
    return popxl.ops.max_pool(x, geometry.kernel, geometry.stride, geometry.before + geometry.after)


def _vjp(call: Call, gradients: Sequence[Tensor], needed: Sequence[bool]) -> list[Tangent]:
    return [_grad(gradients[0], call.inputs[0], first=call.params["first"], **_options(call.params["geometry"]))]


def _jvp(call: Call, tangents: Sequence[Any]) -> list[Tangent]:
    (x,), geometry, first = call.inputs, call.params["geometry"], call.params["first"]
    axes = _axes(x, geometry.positions, *_options(geometry).values())
    choices = _choices(x, axes, first)
    total = _picked(widen(tangents[0]), axes, choices)
    return [total if first else total / _picked(ones(x.shape), axes, choices)]


def _write(g: Writer, node: Node, x: str, geometry: Geometry, first: bool) -> str:
    # ONNX Runtime refuses padding as long as the kernel, which a dilated window may have.
    padded = g.Pad(x, [0, 0, *geometry.before, 0, 0, *geometry.after], -np.inf)
    window = {**onnx_window(geometry), "pads": (0, 0) * len(geometry.size), "dilations": geometry.dilation}

    def some(flags: str) -> str:
        return g.Greater(g.MaxPool(g.cast(flags, np.float32), **window), 0.0)

    # Of nothing but -inf, ONNX Runtime gives the lowest finite number, and it may skip a NaN.
    largest = g.Where(some(g.Greater(padded, -np.inf)), g.MaxPool(padded, **window), -np.inf)
    return g.Where(some(g.IsNaN(padded)), np.nan, largest)


_grad = fused("max_pool_grad", _spread, batch=by_rows, constant_inputs=frozenset([1]))
_dilated = fused("dilated_max_pool", _by_runs)
_max_pool = Primitive("max_pool", _emit, _vjp, _jvp, onnx=_write, batch=by_rows)


def window_maxima(x: Tensor, geometry: Geometry, first: bool) -> Tensor:
    """Of `(batch, channels, *space)`. With `first`, the first of tied maxima gets all the gradient, as in torch."""
    after = tuple(np.maximum(pads_after(geometry), 0).tolist())
    return _max_pool(x, geometry=geometry._replace(after=after), first=first)
