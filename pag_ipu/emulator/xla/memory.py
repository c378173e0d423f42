"""The values of a graph's tensors while it is traced: storages, read and written through views."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..popxl._program import Op
from ..popxl.tensor import Constant, Tensor
from .kernels import layouts
from .rules import RULES


def _constant(data: np.ndarray) -> Array:
    # A large literal is slow to compile and to read, and most large constants are all zeros or all ones.
    bits = data.reshape(-1).view(f"u{data.itemsize}")
    if data.size > 1 and (bits == bits[0]).all():
        return lax.full(data.shape, data.flat[0])
    return jnp.asarray(data)


def _view_op(home: Tensor) -> Op | None:
    op = home._producer
    return op if op is not None and op.is_view else None


class Memory:
    def __init__(self, values: dict[Tensor, Any], keeps_layouts: bool) -> None:
        self._keeps_layouts = keeps_layouts
        self._values = dict(values)
        # The views whose remembered values a write to each storage makes stale.
        self._shown_by: dict[Tensor, list[Tensor]] = {}

    def read(self, t: Tensor) -> Array:
        return layouts.plain(self.read_as_laid(t))

    def read_as_laid(self, t: Tensor) -> layouts.Value:
        pending = [t._home]
        while pending:
            home = pending.pop()
            if home in self._values:
                continue
            if isinstance(home, Constant):
                self._values[home] = _constant(home._data)
                continue
            op = _view_op(home)
            assert op is not None, f"{home} is read before it has a value"
            unknown = [x._home for x in op.inputs if x._home not in self._values]
            if unknown:
                pending += [home, *unknown]
                continue
            inputs, compute = [self._values[x._home] for x in op.inputs], RULES[op.kind].compute
            laid = layouts.in_place(op.kind, compute, inputs, op.attrs) if self._keeps_layouts else None
            self._values[home] = compute(*map(layouts.plain, inputs), **op.attrs) if laid is None else laid
            for storage in home._storages:
                self._shown_by.setdefault(storage, []).append(home)
        return self._values[t._home]

    def write(self, t: Tensor, value: layouts.Value) -> None:
        pending = [(t._home, value)]
        while pending:
            home, value = pending.pop()
            op = _view_op(home)
            if op is None:
                self._values[home] = value
                for view in self._shown_by.pop(home, ()):
                    self._values.pop(view, None)
            else:
                pending += zip((x._home for x in op.inputs), self._undo(op, layouts.plain(value)))

    def _undo(self, op: Op, value: Array) -> list[Array]:
        """The values of a view's inputs that make it show `value`."""
        source = op.inputs[0]
        if op.kind == "concat":
            axis = op.attrs["axis"]
            return list(lax.split(value, [x.shape[axis] for x in op.inputs], axis))
        if op.kind == "transpose":
            return [lax.transpose(value, np.argsort(op.attrs["permutation"]).tolist())]
        if op.kind == "slice":
            return [lax.dynamic_update_slice(self.read(source), lax.rev(value, op.attrs["flipped"]), op.attrs["lower"])]
        return [lax.reshape(value, source.shape)]
