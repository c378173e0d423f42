"""Tensors that a loop changes in place: sums, stacks and counters. They have no derivatives.

A write here gives no new value. The buffer goes on under its name, and the order of the nodes says what a read sees,
so these are used only once nothing will cut or reorder the program any more.
"""

from __future__ import annotations

from typing import Any, Callable

from pag_ipu.backend import popxl
from pag_ipu.core.analyses import size
from pag_ipu.core.lowering import beside_sequence
from pag_ipu.core.origin import placed
from pag_ipu.core.primitive import Primitive
from pag_ipu.core.record import Spec, Value
from pag_ipu.core.tensor import Tensor
from pag_ipu.ops.creation import zeros_of
from pag_ipu.ops.narrow_ints import in_int32, sliceable_dtype
from pag_ipu.ops.operands import convert

_updates = popxl.ops.var_updates


def _changing(name: str, change: Callable[..., Any]) -> Primitive:
    def emit(*tensors: Any, **params: Any) -> None:
        change(*tensors, **params)

    return Primitive(name, emit, writes=lambda **params: (0,), types=lambda *values, **params: ())


def _add(total: Any, term: Any, f: Any = None) -> None:
    if total.dtype.is_floating_point:
        _updates.accumulate_(total, term, f)
    else:
        _updates.copy_var_update_(total, in_int32(popxl.ops.add)(total, term))


def emit_sliceable(x: Any) -> Any:
    """A copy for a loop to slice. PopART lays a tensor out for that only if no op has made it. It needs a sequence."""
    stack = popxl.ops.init(x.shape, x.dtype, init_type="undef")
    _updates.copy_var_update_(stack, x)
    return popxl.ops.reshape_(stack, x.shape)


def _emit_set_row(stack: Any, index: Any, row: Any) -> None:
    with beside_sequence():
        row = popxl.ops.reshape_(row, (1, *stack.shape[1:]))
    popxl.ops.dynamic_update_(stack, index, row, [0], [1], True)


def _emit_get_row(stack: Any, index: Any, shape: tuple[int, ...]) -> Any:
    return popxl.ops.reshape_(popxl.ops.dynamic_slice(stack, index, [0], [1], True), shape)


accumulate = _changing("accumulate", _add)
accumulate_rows = _changing("accumulate_rows", _updates.sparse_accumulate_)
replace = _changing("replace", _updates.copy_var_update_)
advance = _changing("advance", lambda counter, modulus: popxl.ops.increment_mod_(counter, 1, modulus))
_set_row = _changing("set_row", _emit_set_row)
_get_row = Primitive("get_row", _emit_get_row)
restack = Primitive("restack", emit_sliceable)
# Made after a loop, it orders whatever reads it after the loop's writes, at no cost.
_view = Primitive("view", popxl.ops.reshape_, view=True)


def new_stack(row: Value, length: int) -> Tensor:
    return zeros_of(Spec((length, 1, *row.shape), sliceable_dtype(row.dtype), row.ipu or 0))


def set_row(stack: Tensor, index: Tensor, x: Tensor) -> None:
    with placed(stack._value.ipu):
        _set_row(stack, index, convert(x, stack.dtype))


def get_row(stack: Tensor, index: Tensor, like: Value) -> Tensor:
    with placed(stack._value.ipu):
        return convert(_get_row(stack, index, shape=like.shape), like.dtype)


def finished(buffer: Tensor, spec: Spec) -> Tensor:
    """What a loop has left in a buffer."""
    if not size(spec):
        return zeros_of(spec)
    with placed(buffer._value.ipu):
        return convert(_view(buffer, shape=spec.shape), spec.dtype)
