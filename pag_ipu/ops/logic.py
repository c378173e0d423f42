"""Comparisons, logic and selection."""

from __future__ import annotations

from typing import Any

import numpy as np

from pag_ipu.backend import popxl
from pag_ipu.core.definition import Role, Writer
from pag_ipu.core.origin import op
from pag_ipu.core.primitive import Primitive, jointly_linear
from pag_ipu.core.record import Node, Value
from pag_ipu.core.tensor import Tensor
from pag_ipu.ops.batching import broadcasting
from pag_ipu.ops.creation import cast
from pag_ipu.ops.float32_sums import keeps_totals
from pag_ipu.ops.narrow_ints import in_int32
from pag_ipu.ops.operands import (
    as_choices,
    as_tensor,
    broadcast_shape,
    broadcastable,
    known_data,
    overflows_float16,
    same_dtype,
    widened,
)


def _write_where(g: Writer, node: Node, condition: str, a: str, b: str) -> str:
    if node.outputs[0].dtype == popxl.bool:  # ONNX Runtime selects no bools.
        return g.Or(g.And(condition, a), g.And(g.Not(condition), b))
    if not _may_be_minus_zero(node.inputs[1]):
        return g.Where(condition, a, b)
    # It turns -0.0 into 0.0 on the first side alone, and would swap the sides back after a Not.
    opposite = g.Xor(condition, np.array(True))
    if not _may_be_minus_zero(node.inputs[2]):
        return g.Where(opposite, b, a)
    return g.Mul(g.Where(opposite, 1.0, a), g.Where(condition, 1.0, b))


def _may_be_minus_zero(value: Value) -> bool:
    data = known_data(Tensor(value))
    return value.dtype.is_floating_point and (data is None or bool(np.signbit(data[data == 0]).any()))


_equal = Primitive("equal", in_int32(popxl.ops.equal), onnx="Equal", on_host=np.equal, batch=broadcasting)
_greater = Primitive("greater", in_int32(popxl.ops.greater), onnx="Greater", on_host=np.greater, batch=broadcasting)
_and = Primitive("logical_and", popxl.ops.logical_and, onnx="And", on_host=np.logical_and, batch=broadcasting)
_or = Primitive("logical_or", popxl.ops.logical_or, onnx="Or", on_host=np.logical_or, batch=broadcasting)
_not = Primitive("logical_not", popxl.ops.logical_not, onnx="Not", on_host=np.logical_not, batch=broadcasting)
_where = jointly_linear(
    "where",
    in_int32(popxl.ops.where),
    lambda g, position, condition, a, b: where(condition, g, 0) if position == 1 else where(condition, 0, g),
    onnx=_write_where,
    linear_in=[(1, 2)],
    role=Role.CHOICE,
    on_host=np.where,
    batch=broadcasting,
)


@op
@keeps_totals
def where(condition: Any, a: Any, b: Any) -> Tensor:
    """`a` where `condition` holds and `b` elsewhere. A NaN that is not chosen reaches neither result nor gradient."""
    operands = [cast(condition, bool), *same_dtype(*as_choices(a, b))]
    broadcast_shape(*operands)
    return _where(*operands)


def _compared(a: Any, b: Any) -> list[Tensor]:
    return broadcastable(*widened(a, b)) if overflows_float16(a, b) else broadcastable(a, b)


@op
def equal(a: Any, b: Any) -> Tensor:
    """`a == b` as bools, broadcast. NaN equals nothing, and -0.0 equals 0.0."""
    return _equal(*_compared(a, b))


@op
def not_equal(a: Any, b: Any) -> Tensor:
    """`a != b` as bools, broadcast. It is true if either is NaN."""
    return _not(equal(a, b))


@op
def greater(a: Any, b: Any) -> Tensor:
    """`a > b` as bools, broadcast. It is false if either is NaN."""
    a, b = _compared(a, b)
    return _and(a, _not(b)) if a.dtype == popxl.bool else _greater(a, b)


@op
def less(a: Any, b: Any) -> Tensor:
    """`a < b` as bools, broadcast. It is false if either is NaN."""
    return greater(*_compared(a, b)[::-1])


@op
def greater_equal(a: Any, b: Any) -> Tensor:
    """`a >= b` as bools, broadcast. It is false if either is NaN."""
    a, b = _compared(a, b)
    # NaN is neither less than anything nor at least it.
    return _or(_greater(a, b), _equal(a, b)) if a.dtype.is_floating_point else _not(greater(b, a))


@op
def less_equal(a: Any, b: Any) -> Tensor:
    """`a <= b` as bools, broadcast. It is false if either is NaN."""
    return greater_equal(*_compared(a, b)[::-1])


@op
def logical_and(a: Any, b: Any) -> Tensor:
    """Where both are nonzero, broadcast. Unlike `&`, it takes any dtypes."""
    return _and(*broadcastable(cast(a, bool), cast(b, bool)))


@op
def logical_or(a: Any, b: Any) -> Tensor:
    """Where either is nonzero, broadcast. Unlike `|`, it takes any dtypes."""
    return _or(*broadcastable(cast(a, bool), cast(b, bool)))


@op
def logical_xor(a: Any, b: Any) -> Tensor:
    """Where just one is nonzero, broadcast. Unlike `^`, it takes any dtypes."""
    return not_equal(cast(a, bool), cast(b, bool))


@op
def logical_not(x: Any) -> Tensor:
    """Where `x` is zero. Unlike `~`, it takes any dtype."""
    return _not(cast(x, bool))


def _bools(*operands: Any) -> list[Tensor]:
    tensors = [as_tensor(x) for x in operands]
    for x in tensors:
        if x.dtype != popxl.bool:
            raise TypeError(f"& | ^ and ~ need bool operands, since PopXL has no bitwise ops, but got {x._value}")
    return tensors


@op
def bool_and(a: Any, b: Any) -> Tensor:
    return logical_and(*_bools(a, b))


@op
def bool_or(a: Any, b: Any) -> Tensor:
    return logical_or(*_bools(a, b))


@op
def bool_xor(a: Any, b: Any) -> Tensor:
    return logical_xor(*_bools(a, b))


@op
def bool_not(x: Any) -> Tensor:
    return logical_not(*_bools(x))
