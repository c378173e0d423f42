"""A loop as data: the params of its primitive, its types and its ONNX form."""

from __future__ import annotations

from typing import Any, NamedTuple, Sequence

import numpy as np

from pag_ipu.backend import popxl
from pag_ipu.control.tracing import Item, result_types, split
from pag_ipu.core.definition import Writer
from pag_ipu.core.program import Program
from pag_ipu.core.record import Node, Spec, Value
from pag_ipu.ops.rearrange import write_flip
from pag_ipu.ops.remote import RemoteBuffer


class Style(NamedTuple):
    reverse: bool = False
    # For a backward pass: "costly" saves carries and costly results, "carries" those alone, and "remote" is
    # "costly" in remote buffers.
    saves: str = "costly"
    # Whether products may be taken for all steps at once, outside the loop, which needs their operands stacked.
    batches: bool = False
    # Whether each IPU may work on a different step at once.
    pipelined: bool = False
    # Whether float16 terms stay so. Their mean is then given, since their sum might overflow.
    averages_halves: bool = False


class Swap(RemoteBuffer):
    """A remote buffer with an entry for each step of a loop."""

    def batched(self, size: int) -> Swap:
        """The buffer that stands for this one under `vmap`, for the loop that stores and for the one that loads."""
        return vars(self).setdefault(f"for {size}", Swap(self.spec.stacked(size), self.entries))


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


def loop_types(*inputs: Value, **params: Any) -> list[Spec]:
    loop = Loop(**params)
    carries, sums, ys = loop.split_outputs(result_types(inputs, loop.body))
    return [*carries, *sums, *[y.stacked(loop.length) for y in ys], *[Spec((), popxl.int32, None)] * bool(loop.swaps)]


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
