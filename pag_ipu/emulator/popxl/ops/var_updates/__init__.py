"""Optimiser steps. All but the three updaters overwrite their first argument."""

from __future__ import annotations

from typing import Any

from ... import dtypes
from ..._program import Op
from ...tensor import Tensor
from ..utils import (
    _axis,
    _dtype_problem,
    _factor_problem,
    _float_problem,
    _index_problem,
    _number_problem,
    _operands,
    _shape_problem,
    _tensors_among,
)

__all__ = [
    "accumulate_",
    "accumulate_mean_",
    "accumulate_moving_average_",
    "accumulate_moving_average_square_",
    "accumulate_square_",
    "accumulator_scale_",
    "accumulator_zero_",
    "adam_updater",
    "adam_var_update",
    "adamax_updater",
    "copy_var_update_",
    "lamb_updater",
    "sparse_accumulate_",
]


def _zero_factor_problem(f: object) -> str | None:
    return "a constant factor of 0 does not compile." if not isinstance(f, Tensor) and f == 0 else None


def _accumulate(name: str, t: Tensor, X: Tensor, problem: str | None = None, **factors: Any) -> Tensor:
    _operands(t=t, X=X, **_tensors_among(**factors))
    problem = problem or _shape_problem("`X`", X, t.shape) or _factor_problem(**factors) or _number_problem(t)
    if _float_problem(t):
        problem = problem or _dtype_problem(t, X)
    return Op(name.rstrip("_"), [t, X], factors, name=name, problem=problem).output_in_place()


def accumulate_(t: Tensor, X: Tensor, f: float | Tensor | None = None) -> Tensor:
    """`t += f * X`, without broadcasting."""
    return _accumulate("accumulate_", t, X, _zero_factor_problem(f), f=f)


def accumulate_square_(t: Tensor, X: Tensor, f: float | Tensor = 1.0) -> Tensor:
    """`t += f * X**2`."""
    return _accumulate("accumulate_square_", t, X, _zero_factor_problem(f), f=f)


def accumulate_mean_(t: Tensor, X: Tensor, step: float | Tensor) -> Tensor:
    """Turn `t` from the mean of `step` values into the mean of those and `X`."""
    return _accumulate("accumulate_mean_", t, X, step=step)


def accumulate_moving_average_(t: Tensor, X: Tensor, f: float | Tensor) -> Tensor:
    """`t = f * t + (1 - f) * X`."""
    return _accumulate("accumulate_moving_average_", t, X, f=f)


def accumulate_moving_average_square_(t: Tensor, X: Tensor, f: float | Tensor) -> Tensor:
    """`t = f * t + (1 - f) * X**2`."""
    return _accumulate("accumulate_moving_average_square_", t, X, f=f)


def accumulator_scale_(t: Tensor, f: float | Tensor) -> Tensor:
    """`t *= f`. The number 0 clears `t`, even of NaN."""
    _operands(t=t, **_tensors_among(f=f))
    op = Op("accumulator_scale", [t], {"f": f}, name="accumulator_scale_", problem=_factor_problem(f=f))
    return op.output_in_place()


def accumulator_zero_(t: Tensor) -> Tensor:
    return accumulator_scale_(t, 0.0)


def sparse_accumulate_(
    t: Tensor, X: Tensor, indices: Tensor, axis: int = 0, f: float | Tensor | None = None, W: Tensor | None = None
) -> Tensor:
    """Add `f * X` to the indexed slices of `t`. `X` has the shape and dtype that `gather` would return."""
    name = "sparse_accumulate_"
    _operands(t=t, X=X, indices=indices, **_tensors_among(f=f, W=W))
    axis = _axis(name, t, axis, negative=False)
    problem = (
        _index_problem(indices)
        or _number_problem(t)
        or _dtype_problem(t, X)
        or _shape_problem("`X`", X, (*t.shape[:axis], *indices.shape, *t.shape[axis + 1 :]))
        or _zero_factor_problem(f)
    )
    if isinstance(f, Tensor):
        problem = problem or _shape_problem("`f`", f, ())
        if (t.dtype, f.dtype) != (dtypes.float16, dtypes.float32):
            problem = problem or _dtype_problem(t, f)
    op = Op("sparse_accumulate", [t, X, indices], {"axis": axis, "f": f, "layout": W}, name=name, problem=problem)
    return op.output_in_place()


def copy_var_update_(t: Tensor, X: Tensor) -> Tensor:
    """`t = X`."""
    _operands(t=t, X=X)
    problem = _shape_problem("`X`", X, t.shape) or _dtype_problem(t, X)
    return Op("copy_var_update", [t, X], name="copy_var_update_", problem=problem).output_in_place()


def _updater(
    name: str, first: Tensor, second: Tensor, weight: Tensor | None, step: Tensor | None, **rates: Any
) -> Tensor:
    decay = rates["weight_decay"]
    if not isinstance(decay, Tensor) and not decay:
        weight = None
    elif weight is None:
        raise ValueError("Weight decay requires weight to not be None.")
    if name == "adamax_updater":
        if step is None:
            raise ValueError("AdaMax requires time_step to not be None.")
    elif step is not None and (rates["beta1"] is None or rates["beta2"] is None):
        raise ValueError("Bias correction requires both beta1 and beta2 to not be None.")
    _operands(acc_first_order=first, acc_second_order=second, **_tensors_among(weight=weight, time_step=step, **rates))
    result = first if weight is None else weight
    problem = (
        _float_problem(first, second)
        or _shape_problem("`acc_first_order`", first, result.shape)
        or _shape_problem("`acc_second_order`", second, result.shape)
        or _factor_problem(time_step=step, **rates)
    )
    inputs = [first, second] if step is None else [first, second, step]
    attrs = {"weight": weight, "root": name != "adamax_updater", **rates}
    op = Op("adam_updater", inputs, attrs, name=name, writes=() if step is None else (2,), problem=problem)
    return op.output_like(result, "Updater")


def adam_updater(
    acc_first_order: Tensor,
    acc_second_order: Tensor,
    weight: Tensor | None = None,
    time_step: Tensor | None = None,
    weight_decay: float | Tensor | None = None,
    beta1: float | Tensor | None = None,
    beta2: float | Tensor | None = None,
    epsilon: float | Tensor = 1e-07,
) -> Tensor:
    """Adam's direction. A `time_step` is incremented in place, and then corrects the moments' bias."""
    rates = {"weight_decay": weight_decay, "beta1": beta1, "beta2": beta2, "epsilon": epsilon}
    return _updater("adam_updater", acc_first_order, acc_second_order, weight, time_step, **rates)


def lamb_updater(
    acc_first_order: Tensor,
    acc_second_order: Tensor,
    weight: Tensor | None = None,
    time_step: Tensor | None = None,
    weight_decay: float | Tensor | None = None,
    beta1: float | Tensor | None = None,
    beta2: float | Tensor | None = None,
    epsilon: float | Tensor = 1e-07,
) -> Tensor:
    """The same direction as `adam_updater`; `adam_var_update` applies the trust ratio."""
    rates = {"weight_decay": weight_decay, "beta1": beta1, "beta2": beta2, "epsilon": epsilon}
    return _updater("lamb_updater", acc_first_order, acc_second_order, weight, time_step, **rates)


def adamax_updater(
    acc_first_order: Tensor,
    acc_second_order: Tensor,
    weight: Tensor | None = None,
    time_step: Tensor | None = None,
    weight_decay: float | Tensor | None = None,
    beta1: float | Tensor = 0.9,
    epsilon: float | Tensor = 1e-07,
) -> Tensor:
    """Like `adam_updater`, but the second moment is used as it is."""
    rates = {"weight_decay": weight_decay, "beta1": beta1, "beta2": None, "epsilon": epsilon}
    return _updater("adamax_updater", acc_first_order, acc_second_order, weight, time_step, **rates)


def adam_var_update(
    t: Tensor,
    x: Tensor,
    r1: Tensor,
    r2: Tensor,
    learning_rate: float | Tensor | None = None,
    max_weight_norm: float | Tensor | None = None,
) -> Tensor:
    """`t -= learning_rate * min(sqrt(r1), max_weight_norm) / sqrt(r2) * x`, the ratio being 1 if any term is 0."""
    _operands(r1=r1, r2=r2)
    problem = None
    if not isinstance(max_weight_norm, Tensor) and not max_weight_norm:
        problem = "the SDK needs a `max_weight_norm` that is not a constant 0."
    rate = 0.0 if learning_rate is None else learning_rate
    return _accumulate("adam_var_update", t, x, problem, r1=r1, r2=r2, rate=rate, max_norm=max_weight_norm)
