"""Writes. All but `write_` only point a handle at a new value, so no gradient can be corrupted."""

from __future__ import annotations

from typing import Any, Callable, Hashable

from pag_ipu.backend import popxl
from pag_ipu.core.origin import current_origin, op, placed, restoring
from pag_ipu.core.primitive import Primitive, alias
from pag_ipu.core.record import Spec, Storage, current_record
from pag_ipu.core.scope import current_scope
from pag_ipu.core.tensor import Tensor
from pag_ipu.ops.creation import broadcast_to, cast, identity
from pag_ipu.ops.operands import as_choices, as_tensor, broadcast_shape, same_dtype
from pag_ipu.ops.shape import reshape, sum


def fit(a: Tensor, shape: tuple[int, ...]) -> Tensor:
    """`a` as the source of a write to `shape`: summed along the axes where that has length 1, and then repeated."""
    aligned = ((1,) * a.ndim + shape)[len(shape) :] if a.ndim else ()
    if any(have != want and 1 not in (have, want) for have, want in zip(a.shape, aligned)):
        raise ValueError(f"{a._value} cannot be written to shape {shape}: sizes must be equal, or one of them 1")
    summed = [axis for axis, (have, want) in enumerate(zip(a.shape, aligned)) if want == 1 and have != 1]
    if summed:
        a = cast(sum(a, summed, keepdims=True), a.dtype)
    return broadcast_to(reshape(a, a.shape[max(a.ndim - len(shape), 0) :]), shape)


def destination(b: Any) -> Tensor:
    if not isinstance(b, Tensor):
        raise TypeError(f"the destination must be a Tensor, not a {type(b).__name__}; for a variable use ops.write_")
    return b


def _replace(b: Tensor, result: Tensor) -> Tensor:
    if result.dtype != b.dtype:
        raise TypeError(f"the result is {result._value}, but only assign may change the dtype of {b._value}")
    if result.shape != b.shape:
        raise ValueError(f"the result is {result._value}, which does not fit the destination, {b._value}")
    return b._rebind(result)


@op
def assign(b: Tensor, a: Any) -> Tensor:
    """`b := a`, cast to the dtype of `b`. `a` is summed along the axes where `b` has length 1, and broadcast."""
    b = destination(b)
    source = as_tensor(as_choices(a, b)[0], b.dtype if b.dtype.is_floating_point else None)
    # A value of its own, so that the gradient of `b` is not mixed up with that of other uses of `a`.
    return _replace(b, alias(cast(fit(source, b.shape), b.dtype)))


@op
def add_to(b: Tensor, a: Any, alpha: float = 1, beta: float = 1) -> Tensor:
    """`b := alpha * a + beta * b`, with `a` summed and broadcast as in `assign`. With `beta=0`, `b` is not read."""
    old, source = same_dtype(destination(b), a)
    source = fit(source, b.shape) if source.shape else source
    source = source if alpha == 1 else source * alpha
    if beta == 0:
        return _replace(b, alias(broadcast_to(source, b.shape)))
    return _replace(b, source + (old if beta == 1 else old * beta))


@op
def isub(b: Tensor, a: Any) -> Tensor:
    old, source = same_dtype(b, a)
    return _replace(b, old - (fit(source, b.shape) if source.shape else source))


@op
def imul(b: Tensor, a: Any) -> Tensor:
    return _replace(b, b * a)


@op
def idiv(b: Tensor, a: Any) -> Tensor:
    return _replace(b, b / a)


def in_place(name: str, emit: Callable[..., Any], **traits: Any) -> Primitive:
    """A primitive for `overwrite`, whose one PopXL op overwrites its first input and gives that."""
    return Primitive(name, emit, writes=lambda **params: (0,), **traits)


copy_into = in_place(
    "write",
    popxl.ops.var_updates.copy_var_update_,
    vjp=lambda call, gradients, needed: [None, gradients[0]],
    jvp=lambda call, tangents: tangents[1:],
    constant_inputs=frozenset([0]),
)
_read = Primitive(
    "variable",
    None,
    floats=True,
    types=lambda key, make, spec: spec,
    lower=lambda lowering, node: lowering.passed_in(node.params["key"], node.params["make"]),
)


def resident(key: Hashable, make: Callable[[], Any], shape: tuple[int, ...], dtype: Any) -> Tensor:
    """A tensor that outlasts a step, and can be overwritten. `make` gives it in the main graph, once for each `key`."""
    with restoring(current_record().root.graph):
        return writable(_read(key=key, make=make, spec=Spec(shape, dtype, None)))


def writable(x: Tensor) -> Tensor:
    """`x`, which nothing else has read yet, as the first version of its memory."""
    x._value.storage = Storage(x._value)
    return x


@op
def write_(variable: Any, value: Any) -> Tensor:
    """Overwrite a PopXL variable, after the ops of ours that have read it, and return its new value.

    `variable` is the PopXL tensor or a `Tensor` that wraps it, which then holds the new value. Any later use of the
    old value raises, a backward pass's too.
    """
    old, record = as_tensor(variable)._value, current_record()
    if record.parent is not None:
        raise ValueError("a body cannot write to a tensor from outside it; carry the tensor or return the result")
    _, source = same_dtype(Tensor(old), value)
    if broadcast_shape(Tensor(old), source) != old.shape:
        raise ValueError(f"{source._value} does not broadcast to the variable, {old}")
    source = broadcast_to(source, old.shape)
    if old.storage is not None and source._value.storage is old.storage:
        source = identity(source)
    return overwrite(variable, copy_into, source)


def overwrite(variable: Any, primitive: Primitive, *operands: Tensor) -> Tensor:
    """Apply a primitive that changes its first input, `variable`, in place."""
    old, origin = as_tensor(variable)._value, current_origin("write_")
    if old.storage is None:
        raise TypeError(f"needs a PopXL variable or a Tensor that wraps one, but this {old} is the result of an op")
    first, backups = old.storage.first, current_scope().backups
    # Anywhere else, a stage would overwrite a copy.
    with placed(old.ipu):
        if first.node is not None and first.node.primitive.floats and first not in backups and not origin.is_trainers:
            backups[first] = identity(Tensor(old))._value
        new = primitive(Tensor(old), *operands)._value
    old.storage.overwritten_by = origin
    new.storage = Storage(first, replaced=old)
    new.trackers, new.variable = new.trackers | old.trackers, old.variable
    untracked = current_record().latest[first] = alias(Tensor(new))._value
    untracked.trackers = frozenset()
    return variable._rebind(Tensor(new)) if isinstance(variable, Tensor) else Tensor(new)
