"""A loop as data, and as PopXL's `repeat`, which has neither a counter nor stacked inputs and outputs."""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple, Sequence

import numpy as np

from pag_ipu.backend import ipu_of, popxl
from pag_ipu.control.emission import distinct, inputs_like, new_graph, ordered, raw_zeros, replay, set_outputs
from pag_ipu.control.tracing import Item, Spec, split
from pag_ipu.core.definition import Writer
from pag_ipu.core.origin import placed
from pag_ipu.core.primitive import nbytes
from pag_ipu.core.program import Program
from pag_ipu.core.record import Node
from pag_ipu.ops.narrow_ints import in_int32, recast, sliceable_dtype
from pag_ipu.ops.placement import current_ipu
from pag_ipu.ops.rearrange import write_flip


class Style(NamedTuple):
    reverse: bool = False
    # For a backward pass: "costly" saves carries and costly results, "carries" those alone, and "remote" is
    # "costly" in remote buffers.
    saves: str = "costly"
    # Whether products may be taken for all steps at once, outside the loop, which needs their operands stacked.
    batches: bool = False


class Swap:
    """A remote buffer with an entry for each step. It is made on first use, since a scratch graph needs none."""

    def __init__(self, spec: Spec, entries: int) -> None:
        self.spec = spec
        self.entries = entries
        self._batched: dict[int, Swap] = {}

    def batched(self, size: int) -> Swap:
        """The buffer that stands for this one under `vmap`, for the loop that stores and for the one that loads."""
        return self._batched.setdefault(size, Swap(self.spec.stacked(size), self.entries))

    @functools.cached_property
    def buffer(self) -> Any:
        return popxl.remote_buffer(self.spec.shape, self.spec.dtype, self.entries)


class Inputs(NamedTuple):
    """What a loop takes. Its body takes a row of each of `xs`."""

    carries: list[Any]
    xs: list[Any]
    constants: list[Any]


class Results(NamedTuple):
    """What a loop gives. Its body gives a term of each of `sums`, and a row of each of `ys`."""

    carries: list[Any]
    sums: list[Any]
    ys: list[Any]


class Loop(NamedTuple):
    """After its `Results`, the body gives a value for each of `swaps`, and the op one token for their order."""

    body: Program
    length: int
    carries: int
    xs: int
    sums: int
    style: Style
    swaps: tuple[Swap, ...] = ()

    def split_inputs(self, items: Sequence[Item]) -> Inputs:
        return Inputs(*split(items, self.carries, self.xs))

    def split_outputs(self, items: Sequence[Item]) -> Results:
        return Results(*split(items[: len(self.body.outputs) - len(self.swaps)], self.carries, self.sums))

    def swapped(self, items: Sequence[Item]) -> Sequence[Item]:
        return items[len(self.body.outputs) - len(self.swaps) :]

    @property
    def specs(self) -> Results:
        """Of one step's results."""
        return self.split_outputs(list(map(Spec.of, self.body.outputs)))

    def without_swaps(self) -> Loop:
        outputs = self.body.outputs[: len(self.body.outputs) - len(self.swaps)]
        return self._replace(body=Program(self.body.inputs, self.body.nodes, outputs), swaps=())


def sketch_loop(*inputs: Any, **params: Any) -> list[Any]:
    loop = Loop(**params)
    carries, sums, ys = loop.specs
    return [*map(raw_zeros, [*carries, *sums, *[y.stacked(loop.length) for y in ys]]), *_token(loop)]


def emit_loop(*inputs: Any, **params: Any) -> list[Any]:
    loop = Loop(**params)
    (init, xs, constants), specs = loop.split_inputs(inputs), loop.specs
    with ordered(loop.body, pinned=bool(loop.swaps)):
        start = popxl.constant(np.array([loop.length - 1 if loop.style.reverse else 0], np.int32), popxl.int32)
        carried = [start, *init, *map(raw_zeros, specs.sums)]
        xs = [recast(x, sliceable_dtype(x.dtype)) for x in xs]
        stacks = [raw_zeros(Spec((loop.length, 1, *y.shape), sliceable_dtype(y.dtype), y.ipu)) for y in specs.ys]
        with new_graph("loop") as graph:
            _emit_step(loop, inputs_like(carried), inputs_like(stacks, by_ref=True), inputs_like([*xs, *constants]))
        final = popxl.ops.repeat(graph, loop.length, *distinct([*carried, *stacks, *xs, *constants]))
        filled = [_filled(stack, y.stacked(loop.length)) for stack, y in zip(stacks, specs.ys)]
        return [*final[1:], *filled, *_token(loop)]


def _emit_step(loop: Loop, carried: list[Any], stacks: list[Any], fixed: list[Any]) -> None:
    (counter,), carries, totals = split(carried, 1, loop.carries)
    home = current_ipu()
    following = popxl.ops.add(counter, popxl.constant(np.array([-1 if loop.style.reverse else 1]), popxl.int32))

    @functools.lru_cache(maxsize=None)
    def counter_on(ipu: int | None) -> Any:
        return counter if ipu in (None, home) else popxl.ops.ipu_copy(counter, ipu, home)

    xs, constants = split(fixed, loop.xs)
    rows = [_row(x, counter_on(value.ipu), Spec.of(value)) for x, value in zip(xs, loop.body.inputs[loop.carries :])]
    outputs = replay(loop.body, [*carries, *rows, *constants])
    step, ipus = loop.split_outputs(outputs), loop.split_outputs([value.ipu for value in loop.body.outputs])
    for place, (term, ipu) in enumerate(zip(step.sums, ipus.sums)):
        with placed(ipu):
            totals[place] = in_int32(popxl.ops.add)(totals[place], term)
    for stack, y, ipu in zip(stacks, step.ys, ipus.ys):
        if math.prod(y.shape):
            index = counter_on(ipu)
            with placed(ipu):
                row = popxl.ops.reshape(recast(y, stack.dtype), (1, 1, *y.shape))
                popxl.ops.dynamic_update_(stack, index, row, [0], [1], True)
    for swap, value in zip(loop.swaps, loop.swapped(outputs)):
        if math.prod(value.shape):
            index = counter_on(ipu_of(value))
            with placed(ipu_of(value)):
                popxl.ops.remote_store(swap.buffer, popxl.ops.reshape(index, ()), value)
    set_outputs([following, *step.carries, *totals])


def _row(x: Any, index: Any, spec: Spec) -> Any:
    if not math.prod(spec.shape):
        return raw_zeros(spec)
    with placed(spec.ipu):
        return recast(popxl.ops.reshape(popxl.ops.dynamic_slice(x, index, [0], [1], True), spec.shape), spec.dtype)


def _filled(stack: Any, spec: Spec) -> Any:
    if not math.prod(spec.shape):
        return raw_zeros(spec)
    # A view that is made after the loop, so that whatever reads it is ordered after the writes at no cost.
    with placed(spec.ipu):
        return recast(popxl.ops.reshape_(stack, spec.shape), spec.dtype)


def write_loop(g: Writer, node: Node, *inputs: str, **params: Any) -> list[str]:
    loop = Loop(**params)
    if loop.swaps:
        raise NotImplementedError("swap_interval needs remote buffers, which have no ONNX form; use checkpoint_every")
    given, specs = loop.split_inputs(inputs), loop.specs

    def step(inner: Writer, counter: str, going: str, *carried: str) -> list[str]:
        index = inner.Sub(loop.length - 1, counter) if loop.style.reverse else counter
        carries, totals = split(carried, loop.carries)
        rows = [inner.Gather(x, index) for x in given.xs]
        results = loop.split_outputs(inner.run(loop.body, [*carries, *rows, *given.constants]))
        return [going, *results.carries, *map(inner.Add, totals, results.sums), *results.ys]

    counter, going = np.int64(0), np.array(True)
    body = g.body([counter, going, *specs.carries, *specs.sums], step, [going, *loop.body.outputs])
    start = [loop.length, going, *given.carries, *[g.zeros(spec.shape, spec.dtype) for spec in specs.sums]]
    carries, sums, ys = loop.split_outputs(g.node("Loop", start, len(loop.body.outputs), body=body))
    return [*carries, *sums, *[write_flip(g, node, y, (0,)) if loop.style.reverse else y for y in ys]]


def swapped_bytes(node: Node) -> int:
    loop = Loop(**node.params)
    return loop.length * sum(map(nbytes, loop.swapped(loop.body.outputs)))


def _token(loop: Loop) -> list[Any]:
    return [popxl.ops.init((), popxl.int32)] if loop.swaps else []
