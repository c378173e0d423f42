"""The zeros that a loop fills row by row. Made by a kernel, a large stack gets huge pages, and so fewer page faults."""

import math

import jax

from ...popxl import dtypes
from ...popxl._program import Op
from .native.code import Code, Pointer, Value
from .native.launch import launch

_SMALLEST, _TASK = 1 << 20, 1 << 19


def _zeros(code: Code, task: Value, out: Pointer, size: int, identity: int) -> int:
    for at, count in code.pieces(size, code.lanes, task * _TASK, task * _TASK + _TASK):
        (out + at).store(0, count)
    return math.ceil(size / _TASK)


def zeros_of(op: Op) -> jax.Array | None:
    """The result of an `init` op that is later overwritten. Its index keeps XLA from merging it with another."""
    (result,) = op.outputs
    if result.dtype is not dtypes.float32 or result.nelms < _SMALLEST or not op.attrs["defined"]:
        return None
    return launch(_zeros, op.graph.ir.replication_factor, [], [result.shape], size=result.nelms, identity=op.index)[0]
