"""PopXL's fused updates, for the rules of our own optimisers. They have no derivatives, and take float32 scalars.

Those that end in `_` overwrite their first tensor if it is a variable, so a rule must not read that again. Unless `go`
is None or true they give it back unchanged, by neutral factors, which needs their other tensors to be finite.
"""

from __future__ import annotations

from typing import Any, Callable

from pag_ipu import ops
from pag_ipu.backend import popxl
from pag_ipu.core.primitive import Primitive
from pag_ipu.core.record import Value
from pag_ipu.core.tensor import Tensor
from pag_ipu.ops.inplace import in_place, overwrite
from pag_ipu.ops.operands import as_tensor

_updates = popxl.ops.var_updates
_IN_PLACE: set[Any] = set()

_blend = Primitive("scaled_add", popxl.ops.scaled_add)
_add = Primitive("scaled_add", lambda x, y, factor: popxl.ops.scaled_add(x, y, b=factor))
_over_root = Primitive(
    "adam_updater",
    lambda x, square, eps, weight=None, decay=0.0: _updates.adam_updater(
        x, square, weight, weight_decay=decay, epsilon=eps
    ),
)
_sum_of_squares = Primitive("sumsquare", lambda x, keepdims: popxl.ops.sumsquare(x, keepdims=keepdims))


def _in_place(emit: Callable[..., Any], otherwise: Callable[..., Tensor]) -> Primitive:
    """It is only ever traced. Whether there is a variable to overwrite is known when it is replayed."""
    writer = in_place(emit.__name__, emit)

    def replay(x: Tensor, *operands: Tensor) -> Any:
        return otherwise(x, *operands) if x._value.storage is None else overwrite(x, writer, *operands)

    traced = Primitive(emit.__name__, lambda x, *operands: popxl.ops.identity(x), rebind=replay)
    _IN_PLACE.add(traced)
    return traced


def _trusted(x: Tensor, y: Tensor, of_x: Tensor, of_y: Tensor, rate: Tensor, most: Tensor) -> Tensor:
    trust = ops.where((of_x == 0) | (of_y == 0), 1, ops.minimum(ops.sqrt(of_x), most) / ops.sqrt(of_y))
    return _add(x, y, -rate * trust)


_blend_ = _in_place(popxl.ops.scaled_add_, _blend)
_add_ = _in_place(_updates.accumulate_, _add)
_add_square_ = _in_place(_updates.accumulate_square_, lambda x, y, factor: _add(x, y * y, factor))
_average_ = _in_place(_updates.accumulate_moving_average_, lambda x, y, kept: _blend(x, y, kept, 1 - kept))
_average_square_ = _in_place(
    _updates.accumulate_moving_average_square_, lambda x, y, kept: _blend(x, y * y, kept, 1 - kept)
)
_descend_ = _in_place(_updates.adam_var_update, _trusted)


def is_in_place(value: Value) -> bool:
    return value.node is not None and value.node.primitive in _IN_PLACE


def gated(go: Tensor | None, x: Any, neutral: float) -> Tensor:
    return as_tensor(x) if go is None else ops.where(go, x, neutral)


def blend(x: Tensor, a: Any, y: Tensor, b: Any) -> Tensor:
    """`a * x + b * y`."""
    return _blend(x, y, as_tensor(a), as_tensor(b))


def over_root(go: Tensor | None, x: Tensor, square: Tensor, eps: Tensor, *decayed: Tensor) -> Tensor:
    """`x / (sqrt(square) + eps)`, plus the product of a `decayed` tensor and scalar. A skipped step has no 0 / 0."""
    return _over_root(x, square, gated(go, eps, 1.0), *decayed)


def sum_of_squares(x: Tensor, keepdims: bool = False) -> Tensor:
    return _sum_of_squares(x, keepdims=keepdims) if x.shape else x * x


def blend_(go: Tensor | None, x: Tensor, a: Any, y: Tensor, b: Any) -> Tensor:
    return _blend_(x, y, gated(go, a, 1.0), gated(go, b, 0.0))


def add_(go: Tensor | None, x: Tensor, y: Tensor, factor: Any) -> Tensor:
    return _add_(x, y, gated(go, factor, 0.0))


def add_square_(go: Tensor | None, x: Tensor, y: Tensor) -> Tensor:
    return _add_square_(x, y, gated(go, 1.0, 0.0))


def average_(go: Tensor | None, x: Tensor, y: Tensor, kept: Tensor) -> Tensor:
    """`kept * x + (1 - kept) * y`."""
    return _average_(x, y, gated(go, kept, 1.0))


def average_square_(go: Tensor | None, x: Tensor, y: Tensor, kept: Tensor) -> Tensor:
    return _average_square_(x, y, gated(go, kept, 1.0))


def descend_(go: Tensor | None, x: Tensor, y: Tensor, of_x: Tensor, of_y: Tensor, rate: Tensor, most: Tensor) -> Tensor:
    """`x - rate * min(|x|, most) / |y| * y`, given the squared norms. If either is 0, `x - rate * y`."""
    return _descend_(x, y, of_x, of_y, gated(go, rate, 0.0), most)
