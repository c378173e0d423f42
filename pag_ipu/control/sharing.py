"""Finds out when two traces are the same program, so that they can share one PopXL graph."""

from __future__ import annotations

from typing import Any, Hashable

import numpy as np

from pag_ipu.core.program import Program
from pag_ipu.core.scope import current_scope


def shared(program: Program) -> Program:
    """The first program of this graph that does the same."""
    return current_scope().bodies.setdefault(_signature(program), program)


def _signature(program: Program) -> Hashable:
    if program.signature is None:
        numbers = {value: number for number, value in enumerate(program.inputs)}
        steps: list[Hashable] = [(value.shape, value.dtype.name, value.ipu, value.hooks) for value in program.inputs]
        for number, node in enumerate(program.nodes, len(steps)):
            sources = tuple([numbers[value] for value in node.inputs])
            hooks = tuple([output.hooks for output in node.outputs])
            steps.append((node.primitive, sources, _key(node.params), node.ipu, node.detached, hooks, node.origin[:2]))
            for place, output in enumerate(node.outputs):
                numbers.setdefault(output, (number, place))  # type: ignore[arg-type]
        program.signature = (tuple(steps), tuple([numbers[value] for value in program.outputs]))
    return program.signature


def _key(param: Any) -> Any:
    if isinstance(param, Program):
        return _signature(param)
    if isinstance(param, (np.ndarray, np.generic, float)):
        array = np.asarray(param)
        return type(param), array.shape, array.dtype, array.tobytes()
    if isinstance(param, dict):
        return _key(list(param.items()))
    if isinstance(param, (tuple, list)):
        return (type(param), *map(_key, param))
    try:
        hash(param)
    except TypeError:
        return object()  # It may have changed since the last call, so it equals nothing.
    return type(param), param
