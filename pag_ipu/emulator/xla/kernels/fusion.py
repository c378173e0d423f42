"""Runs of elementwise ops with several results, such as an optimiser's update or a recurrent cell, as one loop.

XLA's CPU fusions have one result each, so it repeats their shared work, and copies what they overwrite.
"""

import math
import operator
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from ...popxl import dtypes
from ...popxl._program import Op
from ...popxl.graph import Graph
from ...popxl.tensor import Constant, Tensor
from . import layouts
from .native import vectors
from .native.code import Code, Pointer, Value
from .native.launch import launch

# Elements and ops. With fewer, compiling a kernel takes longer than it could save; with more ops, registers spill.
# An update is fused at any size, since one kernel serves every parameter.
_SMALLEST, _FEWEST_OPS, _MOST_OPS = 4096, 12, 400
_TASK = 1 << 15

_FORMULAS: dict[str, Callable[..., Value]] = {
    "add": Value.__add__,
    "sub": Value.__sub__,
    "mul": Value.__mul__,
    "div": Value.__truediv__,
    "negate": Value.__neg__,
    "abs": Value.__abs__,
    "sqrt": lambda x: x.code.intrinsic("sqrt", x),
    "exp": vectors.exp,
    "tanh": vectors.tanh,
    "sign": lambda x: x.code.select(x > 0, 1.0, x.code.select(-x > 0, -1.0, x)),
    "equal": Value.equals,
    "greater": Value.__gt__,
    "logical_and": operator.and_,
    "logical_or": operator.or_,
    "where": lambda condition, a, b: a.code.select(condition, a, b),
    "identity": lambda x: x,
    "copy_var_update": lambda variable, x: x,
}
# PopXL's fused updates: the attributes that follow the positional inputs, and how many ops each stands for.
_UPDATES: dict[str, tuple[tuple[str, ...], int, Callable[..., Value]]] = {
    "scaled_add": (("a", "b"), 4, lambda x, y, a, b: a * x + b * y),
    "accumulate": (("f",), 4, lambda t, x, f: t + f * x),
    "accumulate_square": (("f",), 4, lambda t, x, f: t + f * (x * x)),
    "accumulate_moving_average": (("f",), 4, lambda t, x, f: f * t + (t.code.lift(1.0) - f) * x),
    "accumulate_moving_average_square": (("f",), 5, lambda t, x, f: f * t + (t.code.lift(1.0) - f) * (x * x)),
    "adam_updater": (
        ("epsilon", "weight", "weight_decay"),
        4,
        lambda m, v, eps, *decayed: sum(
            [decayed[0] * decayed[1]] if decayed else [], m / (v.code.intrinsic("sqrt", v) + eps)
        ),
    ),
}
_FORMULAS.update({kind: formula for kind, (_, _, formula) in _UPDATES.items()})
# A step is an op's kind and the numbers of earlier steps, or else "array", "scalar" or "constant" and its source.
Step = tuple[Any, ...]


class Run(NamedTuple):
    """`overwritten` says which input each of the `results` replaces, by their positions."""

    steps: tuple[Step, ...]
    inputs: list[Tensor]
    results: dict[Tensor, int]
    overwritten: dict[int, int]


def _operands(op: Op) -> list[Tensor | float]:
    named = [op.attrs[name] for name in (_UPDATES[op.kind][0] if op.kind in _UPDATES else ())]
    if op.kind == "adam_updater" and op.attrs["weight"] is None:
        named = named[:1]
    return [*op.inputs[: op.positional], *[1.0 if x is None else x for x in named]]


def _is_eligible(op: Op) -> bool:
    if op.kind == "adam_updater" and (op.writes or not op.attrs["root"]):
        return False
    if op.kind not in _FORMULAS or not 1 < op.outputs[0].nelms < 2**31 or (op.writes and op.inputs[0]._home._producer):
        return False
    flags = {"where": 1, "logical_and": 2, "logical_or": 2}.get(op.kind, 0)
    return all(
        t.dtype is (dtypes.bool if place < flags else dtypes.float32)
        and (t.shape == op.outputs[0].shape or t.nelms == 1)
        for place, t in enumerate(op.inputs)
    )


def _written(op: Op) -> set[Tensor]:
    return {storage for place in op.writes for storage in op.inputs[place]._storages}


def schedule(graph: Graph, ops: Sequence[Op]) -> Iterator[Op | Run]:
    """The ops, with runs in place of some. An op that has nothing to do with an open run goes ahead of it."""
    readers = Counter(storage for op in ops for t in op.inputs for storage in t._storages)
    readers.update(storage for t in graph._outputs for storage in t._storages)
    pending: list[Op] = []
    changed: set[Tensor] = set()
    read: set[Tensor] = set()
    for op in ops:
        eligible, touched = _is_eligible(op), {storage for t in op.inputs for storage in t._storages}
        if eligible:
            # What follows a write and reads nothing of the run is the next parameter's update.
            unrelated = pending and pending[-1].writes and changed.isdisjoint(touched)
            # A view is read before the run, so it cannot show what the run makes.
            is_early = any(t._storages != (t._home,) and not changed.isdisjoint(t._storages) for t in op.inputs)
            is_full = len(pending) >= _MOST_OPS
            closes = pending and (
                op.outputs[0].shape != pending[0].outputs[0].shape or unrelated or is_early or is_full
            )
        else:
            closes = not changed.isdisjoint(touched) or not read.isdisjoint(_written(op))
        if closes:
            yield from _fused(pending, readers)
            pending, changed, read = [], set(), set()
        if eligible:
            pending.append(op)
            changed.add(op.outputs[0]._home)
            read |= touched
        else:
            yield op
    yield from _fused(pending, readers)


def _fused(ops: list[Op], readers: Counter[Tensor]) -> Sequence[Op | Run]:
    if sum(_UPDATES[op.kind][1] if op.kind in _UPDATES else 1 for op in ops) < _FEWEST_OPS:
        return ops
    if ops[0].outputs[0].nelms < _SMALLEST and not any(op.writes for op in ops):
        return ops
    steps: list[Step] = []
    inputs: list[Tensor] = []
    latest: dict[Tensor, int] = {}
    for op in ops:
        for home in [t._home for t in op.inputs if t._home not in latest]:
            latest[home] = len(steps)
            if isinstance(home, Constant) and home.nelms == 1 and home.dtype is dtypes.float32:
                steps.append(("constant", home._data.tobytes()))
            else:
                steps.append(("scalar" if home.nelms == 1 else "array", len(inputs), home.dtype is dtypes.bool))
                inputs.append(home)
        numbers = []
        for x in _operands(op):
            if not isinstance(x, Tensor):
                steps.append(("constant", np.float32(x).tobytes()))
            numbers.append(latest[x._home] if isinstance(x, Tensor) else len(steps) - 1)
        steps.append((op.kind, *numbers))
        latest[op.outputs[0]._home] = len(steps) - 1
    inside = Counter(t._home for op in ops for t in op.inputs)
    homes = [op.outputs[0]._home for op in ops if op.writes or readers[op.outputs[0]] > inside[op.outputs[0]]]
    results = {home: latest[home] for home in homes}
    overwritten = {inputs.index(home): place for place, home in enumerate(results) if home in inputs}
    return [Run(tuple(steps), inputs, results, overwritten)] if len(results) > 1 else ops


def _elementwise(
    code: Code, task: Value, *buffers: Pointer, sizes: Value, steps: tuple[Step, ...], results: tuple[int, ...]
) -> None:
    scalars = {step[1]: buffers[step[1]].broadcast() for step in steps if step[0] == "scalar"}
    for at, count in code.pieces(sizes, code.lanes, task * _TASK, task * _TASK + _TASK):
        values: list[Value] = []
        for kind, *operands in steps:
            if kind == "constant":
                values.append(code.lift(np.frombuffer(operands[0], np.float32).item()))
            elif kind in ("array", "scalar"):
                value = scalars[operands[0]] if kind == "scalar" else (buffers[operands[0]] + at).load(count)
                values.append(value > 0 if operands[1] else value)
            else:
                values.append(_FORMULAS[kind](*[values[number] for number in operands]))
        for buffer, number in zip(buffers[-len(results) :], results):
            is_flag = values[number].type == code.flags
            (buffer + at).store(code.select(values[number], 1.0, 0.0) if is_flag else values[number], count)


def compute(run: Run, inputs: Sequence[layouts.Value], after: Sequence[jax.Array]) -> list[layouts.Value]:
    """`after` is not read. Waiting for it shows XLA that what is overwritten has been read, so need not be copied."""
    shape = next(iter(run.results)).shape
    laid = [x for x in inputs if isinstance(x, layouts.Laid) and not run.overwritten]
    arrays = [(laid[0].like(x) if laid and x.shape == shape else layouts.plain(x)).astype(np.float32) for x in inputs]
    params: dict[str, Any] = {
        "sizes": math.prod(shape),
        "tasks": math.ceil(math.prod(shape) / _TASK),
        "steps": run.steps,
        "results": tuple(run.results.values()),
    }
    operands = [*arrays, *(after if run.overwritten else ())]
    results = launch(_elementwise, operands, [shape] * len(run.results), run.overwritten, **params)
    return [layouts.Laid(x, laid[0].axes) if laid else x for x in results]
