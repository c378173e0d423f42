"""Walks a program, with its loops, branches and calls, and writes the ONNX model."""

from __future__ import annotations

import os
from typing import Any, Sequence

import numpy as np
import onnx
import optree

from pag_ipu.backend import popxl
from pag_ipu.control.repeat import Loop
from pag_ipu.control.tracing import Spec, split, trace
from pag_ipu.core.origin import attributed
from pag_ipu.core.program import Program
from pag_ipu.core.record import Node, Value
from pag_ipu.ops.kernels import COMPOSITES
from pag_ipu.runtime.export.forms import FORMS
from pag_ipu.runtime.export.graph import Graph

OPSET = 18
_IR_VERSION = 8
_EXACT_IN_FLOAT16 = frozenset(["constant", "zeros", "cast", "identity", "branch", "reshape", "transpose", "slice"])


def save(program: Program, inputs: Sequence[str], outputs: Sequence[str], path: str | os.PathLike[str]) -> None:
    graph = Graph()
    results = _emit(graph, program, inputs)
    proto = graph.finish(_typed(inputs, program.inputs), _typed(results, program.outputs), outputs)
    opsets = [onnx.helper.make_opsetid("", OPSET)]
    model = onnx.helper.make_model(proto, producer_name="pag_ipu", opset_imports=opsets, ir_version=_IR_VERSION)
    onnx.checker.check_model(model)
    onnx.save(model, os.fspath(path), format="protobuf")


def _typed(names: Sequence[str], values: Sequence[Value]) -> list[tuple[str, Spec]]:
    return list(zip(names, map(Spec.of, values)))


def _emit(graph: Graph, program: Program, arguments: Sequence[str]) -> list[str]:
    names = dict(zip(program.inputs, arguments))
    for node in program.nodes:
        with attributed(node.origin):
            results = _results(graph, node, [names[value] for value in node.inputs])
        for value, name in zip(node.outputs, results):
            names.setdefault(value, name)
    return [names[value] for value in program.outputs]


def _results(graph: Graph, node: Node, inputs: list[str]) -> Sequence[str]:
    name, params = node.primitive.name, node.params
    passed_on = {id(value.raw): given for value, given in zip(node.inputs, inputs)}
    if name != "branch" and all(id(output.raw) in passed_on for output in node.outputs):
        return [passed_on[id(output.raw)] for output in node.outputs]
    if name == "scan":
        return _scan(graph, Loop(**params), inputs)
    if name == "cond":
        return _cond(graph, inputs, **params)
    if name == "call":
        return _emit(graph, params["body"], inputs)
    if name in COMPOSITES:
        body = trace(lambda xs: optree.tree_leaves(COMPOSITES[name](*xs, **params)), map(Spec.of, node.inputs))
        return _emit(graph, body.program, inputs)
    if name not in FORMS:
        raise NotImplementedError(f"'{name}' has no ONNX form")
    # Runtimes have few float16 kernels, and our own ops also round only their results.
    widens = name not in _EXACT_IN_FLOAT16 and any(value.dtype == popxl.float16 for value in node.inputs)
    if widens:
        inputs = [graph.cast(x, np.float32) if v.dtype == popxl.float16 else x for x, v in zip(inputs, node.inputs)]
    results = optree.tree_leaves(FORMS[name](graph, node, *inputs, **params))
    return [graph.cast(x, value.dtype) for x, value in zip(results, node.outputs)] if widens else results


def _cond(graph: Graph, inputs: list[str], then: Program, otherwise: Program) -> list[str]:
    branches = []
    for program, arguments in zip((then, otherwise), split(inputs[1:], len(then.inputs))):
        inner = graph.inner()
        branches.append(inner.finish([], _typed(_emit(inner, program, arguments), program.outputs)))
    return graph.node("If", inputs[:1], len(then.outputs), then_branch=branches[0], else_branch=branches[1])


def _scan(graph: Graph, loop: Loop, inputs: list[str]) -> list[str]:
    if loop.swaps:
        raise NotImplementedError("swap_interval needs remote buffers, which have no ONNX form; use checkpoint_every")
    init, xs, constants = loop.split_inputs(inputs)
    carry_values, sum_values, _, _ = loop.split_outputs(loop.body.outputs)
    inner = graph.inner()
    counter, going, *carried = (inner.fresh() for _ in range(2 + loop.carries + loop.sums))
    index = inner.Sub(loop.length - 1, counter) if loop.style.reverse else counter
    arguments = [*carried[: loop.carries], *[inner.Gather(x, index) for x in xs], *constants]
    carries, terms, ys, _ = loop.split_outputs(_emit(inner, loop.body, arguments))
    totals = list(map(inner.Add, carried[loop.carries :], terms))
    flag: tuple[str, Any] = (going, Spec((), np.dtype(bool), 0))
    body = inner.finish(
        [(counter, Spec((), np.dtype(np.int64), 0)), flag, *_typed(carried, carry_values + sum_values)],
        [flag, *_typed(carries + totals + ys, loop.body.outputs)],
    )
    start = [loop.length, np.array(True), *init, *[graph.zeros(value.shape, value.dtype) for value in sum_values]]
    final, stacks = split(graph.node("Loop", start, len(loop.body.outputs), body=body), len(carried))
    return final + [graph.Slice(y, [-1], [-(2**62)], [0], [-1]) if loop.style.reverse else y for y in stacks]
