"""`pag.optim.from_rule`: an optimiser from a user's function."""

from __future__ import annotations

import inspect
import math
import numbers
from typing import Any, Callable, Mapping

import numpy as np

from pag_ipu.core.tensor import Tensor
from pag_ipu.ops.operands import as_tensor, is_tensor
from pag_ipu.train.optim.optimizer import Optimizer
from pag_ipu.train.optim.schedules import Schedule
from pag_ipu.train.optim.settings import COMMON, checked_setting
from pag_ipu.train.update.dense import EMA, Slots


def from_rule(
    rule: Callable[..., Any],
    slots: Mapping[str, Any] | Callable[[tuple[int, ...]], Mapping[str, Any]],
    *,
    lr: float | Schedule,
    scope: str = "element",
    **settings: Any,
) -> Optimizer:
    """An optimiser whose step is `w, slots = rule(w, g, slots, step, lr=lr, **settings)`, written in `pag.ops`.

    `w`, `g` and the slots are float32. `g` is already averaged, unscaled and clipped. `step` counts from 1.
    It, `lr` and every float among the settings arrive as float32 scalar tensors, so changing them compiles nothing.
    Other settings, such as bools, ints and strings, arrive as they are.

    Args:
        slots: the number that each array of a parameter's state starts from; or a function from the parameter's
            shape to such a dict. With `scope="tensor"`, an array in place of a number starts a slot of its own shape.
        scope: with "element", the rule treats each element alone, and may be given only some of them.
            With "tensor", it is given whole tensors however they are sharded.
        settings: the rule's own, and `max_grad_norm`, `per_parameter` and `ema`, which any optimiser takes.
    """
    shared = {name: settings.pop(name) for name in (*COMMON, "per_parameter") if name in settings}
    return FromRule(rule, slots, scope, {"lr": lr, **settings}, shared)


def _plain(name: str, value: Any) -> Any:
    """As it would come back from a checkpoint, but for tuples in place of lists."""
    if isinstance(value, (tuple, list)):
        return tuple(_plain(name, item) for item in value)
    value = value.item() if isinstance(value, np.generic) else value
    if not (value is None or isinstance(value, (bool, int, float, str)) or callable(value)):
        raise TypeError(f"{name} must be a number, bool, string, function, None or a tuple of those, not {value!r}")
    if isinstance(value, float) and math.isnan(value):
        raise ValueError(f"{name} is NaN")
    return value


class FromRule(Optimizer):
    _keeps_zeros = False

    def __init__(
        self, rule: Callable[..., Any], slots: Any, scope: str, settings: dict[str, Any], shared: dict[str, Any]
    ) -> None:
        if scope not in ("element", "tensor"):
            raise ValueError(f"scope is 'element' or 'tensor', not {scope!r}")
        try:
            inspect.signature(rule).bind(*[None] * 4, **settings)
        except TypeError as error:
            call = f"rule(w, g, slots, step, {', '.join(f'{name}=...' for name in settings)})"
            raise TypeError(f"the rule is called as {call}, which does not fit it: {error}") from None
        self._function, self._first_slots, self._whole = rule, slots, scope == "tensor"
        self._names = [name for name in settings if name != "lr"]
        self._floats = {name for name in self._names if isinstance(_plain(name, settings[name]), float)}
        if not callable(slots):
            self._slots(settings, ())
        super().__init__(settings, **shared)

    @staticmethod
    def _checked(name: str, value: Any) -> Any:
        return checked_setting(name, value) if name in ("lr", *COMMON) else _plain(name, value)

    def _slots(self, settings: Mapping[str, Any], shape: tuple[int, ...]) -> dict[str, Any]:
        slots = self._first_slots(shape) if callable(self._first_slots) else self._first_slots
        if not isinstance(slots, Mapping):
            raise TypeError(f"slots maps names to the numbers that they start from, as {{'m': 0}} does; got {slots!r}")
        for slot, first in slots.items():
            if not isinstance(slot, str) or slot == EMA or "/" in slot:
                raise ValueError(f"a slot's name is a string with no '/', other than {EMA!r}; got {slot!r}")
            if not isinstance(first, numbers.Real) and not (self._whole and isinstance(first, np.ndarray)):
                raise TypeError(f"slot {slot!r} starts from a number, or with scope='tensor' an array; got {first!r}")
        return {slot: first if isinstance(first, np.ndarray) else float(first) for slot, first in slots.items()}

    def _coefficients(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        own = {name: settings[name] for name in self._names}
        # A setting that began as a float stays one, so that changing it to 0 compiles nothing.
        return {"own": {name: float(x) if name in self._floats and type(x) is int else x for name, x in own.items()}}

    def _rule(self, weight: Tensor, gradient: Tensor, slots: Slots, c: Any) -> tuple[Tensor, Slots]:
        # A chunk is flat, but rules tell biases from matrices by their rank.
        shape = weight.shape if weight.ndim == c.ndim else (*[1] * (c.ndim - 1), weight.size)[: c.ndim]

        def shown(x: Tensor) -> Tensor:
            return as_tensor(x) if shape == weight.shape else x.reshape(shape)

        def checked(what: str, new: Any, old: Tensor) -> Tensor:
            expected = shown(old)._value
            if not is_tensor(new) or (new.shape, new.dtype) != (expected.shape, expected.dtype):
                found = as_tensor(new)._value if is_tensor(new) else f"a {type(new).__name__}"
                raise TypeError(f"the rule was given {what} as {expected}, but returned {found}")
            return new if new.shape == old.shape else new.reshape(old.shape)

        if isinstance(c.scale, Tensor) or c.scale != 1:
            gradient = gradient * c.scale
        given = {slot: shown(x) for slot, x in slots.items()}
        result = self._function(shown(weight), shown(gradient), given, c.step, lr=c.lr, **c.own)
        if not isinstance(result, (tuple, list)) or len(result) != 2 or not isinstance(result[1], Mapping):
            raise TypeError(f"the rule must return the new weights and a dict of the new slots, not {result!r}")
        if set(result[1]) != set(slots):
            raise ValueError(f"the rule was given the slots {list(slots)}, but returned {list(result[1])}")
        new = {slot: checked(f"slot {slot!r}", result[1][slot], old) for slot, old in slots.items()}
        return checked("the weights", result[0], weight), new

    def __repr__(self) -> str:
        name = getattr(self._function, "__name__", repr(self._function))
        return super().__repr__().replace("FromRule(", f"from_rule({name}, ", 1)
