"""An optimiser's settings: what each may be, and which parameters have their own."""

from __future__ import annotations

import math
import numbers
from typing import Any, Callable, Mapping, Sequence

import numpy as np

from pag_ipu.runtime.parameters import matching

_FLAGS = ("amsgrad", "bias_correction", "centered", "decoupled_weight_decay", "maximize", "nesterov")
# What any optimiser may be given, and no rule sees.
COMMON = ("max_grad_norm", "ema")
_LIMITS = ("max_grad_norm", "max_weight_norm")


def checked_number(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {value!r}")
    if not float(value) >= 0 or (math.isinf(value) and name not in _LIMITS):
        raise ValueError(f"{name} must be finite and not negative, but is {value!r}")
    return float(value)


def checked_setting(name: str, value: Any) -> Any:
    if name in _FLAGS:
        if not isinstance(value, (bool, np.bool_)):
            raise TypeError(f"{name} must be True or False, not {value!r}")
        return bool(value)
    if name == "betas":
        if not isinstance(value, Sequence) or len(value) != 2 or max(checked_number(name, b) for b in value) >= 1:
            raise ValueError(f"betas must be two numbers from 0 up to, but not including, 1; got {value!r}")
        return tuple(map(float, value))
    if name == "lr" and callable(value):
        return value
    if name == "lr" and not isinstance(value, numbers.Real):
        raise TypeError(
            f"lr must be a number or a function of the step, not a {type(value).__name__}; "
            "unlike PyTorch's, these optimisers take no parameters"
        )
    if name == "ema" and checked_number(name, value) >= 1:
        raise ValueError(f"ema is the share of the average that a step keeps, which is below 1, but is {value!r}")
    if name in _LIMITS and checked_number(name, value) == 0:
        raise ValueError(f"{name} must be above 0")
    return checked_number(name, value)


class Settings:
    """The defaults, and for each pattern of names the settings that differ. A later pattern overrides an earlier.

    `check(name, value)` gives a value as it is kept, or raises. A pattern in `others` has another optimiser, and
    starts again from that one's defaults.
    """

    def __init__(
        self,
        defaults: Mapping[str, Any],
        per_parameter: Mapping[str, Mapping[str, Any]],
        check: Callable[[str, Any], Any],
        others: Mapping[Any, Settings],
    ) -> None:
        self._check, self._others = check, others
        self.defaults = {name: check(name, value) for name, value in defaults.items()}
        self.per_parameter = {pattern: self._overrides(given, pattern) for pattern, given in per_parameter.items()}

    def _defaults_of(self, pattern: str | None) -> dict[str, Any]:
        if pattern not in self._others:
            return dict(self.defaults)
        return {**{name: x for name, x in self.defaults.items() if name in COMMON}, **self._others[pattern].defaults}

    def _overrides(self, given: Mapping[str, Any], pattern: str | None) -> dict[str, Any]:
        if not isinstance(given, Mapping):
            raise TypeError(f"per_parameter[{pattern!r}] must be a dict of settings or an optimiser, not {given!r}")
        known = self._defaults_of(pattern)
        for name in given:
            if name not in known:
                raise ValueError(f"there is no setting {name!r}; this optimiser has {', '.join(known)}")
            if name == "max_grad_norm" and pattern is not None:
                raise ValueError("max_grad_norm limits the norm of all the gradients together, so it has one value")
        check = self._others[pattern]._check if pattern in self._others else self._check
        return {name: check(name, value) for name, value in given.items()}

    def changed(self, pattern: str | None, given: Mapping[str, Any]) -> Settings:
        """A copy with new values for the defaults, or for one of the patterns."""
        overrides, defaults, per_parameter = self._overrides(given, pattern), self.defaults, self.per_parameter
        if pattern is None:
            defaults = {**defaults, **overrides}
        elif pattern in per_parameter:
            per_parameter = {**per_parameter, pattern: {**per_parameter[pattern], **overrides}}
        else:
            raise ValueError(
                f"{pattern!r} has no settings of its own; give the optimiser per_parameter={{{pattern!r}: {{}}}}"
            )
        return Settings(defaults, per_parameter, self._check, self._others)

    def patterns_of(self, names: Sequence[str]) -> dict[str, tuple[str, ...]]:
        """The patterns that each name matches."""
        matches = {pattern: set(matching("per_parameter", pattern, names)) for pattern in self.per_parameter}
        return {name: tuple(pattern for pattern in matches if name in matches[pattern]) for name in names}

    def under(self, patterns: Sequence[str]) -> dict[str, Any]:
        """The settings of a parameter that matches these patterns."""
        settings = dict(self.defaults)
        for pattern in patterns:
            settings = self._defaults_of(pattern) if pattern in self._others else settings
            settings.update(self.per_parameter[pattern])
        return settings
