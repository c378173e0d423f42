"""What all optimisers share: their settings, and their use in a graph of one's own."""

from __future__ import annotations

import abc
import math
from typing import Any, Mapping, Sequence

import numpy as np

from pag_ipu.backend import popxl
from pag_ipu.core import trees
from pag_ipu.core.lowering import tensor_of
from pag_ipu.core.origin import op, placed
from pag_ipu.core.tensor import Rows, Tensor
from pag_ipu.core.tracking import no_grad
from pag_ipu.ops.inplace import write_
from pag_ipu.ops.logic import where
from pag_ipu.ops.operands import as_tensor, widen
from pag_ipu.ops.placement import current_ipu, ipu_holding, on_ipu
from pag_ipu.runtime.parameters import leaf_names
from pag_ipu.train.optim.settings import COMMON, Settings, checked_setting
from pag_ipu.train.update.apply import ParameterGroup, Update
from pag_ipu.train.update.dense import EMA, Part, Slots, dense_part
from pag_ipu.train.update.sparse import sparse_part


class Optimizer(abc.ABC):
    """Give one to a `Trainer`, or call `init` and `update_` in a graph of your own.

    Besides PyTorch's arguments, each takes:
        lr: a number, or a function from the number of steps taken so far to one.
        max_grad_norm: scale the gradients down until their norm, taken together, is at most this.
        per_parameter: a dict from a name or pattern to the settings that differ for those parameters, or to another
            optimiser for them.
        ema: keep a moving average of the weights, of which each step keeps this share, as `Trainer.ema_params`.
    """

    # Whether the rule gives a direction, to be rescaled to the norm of the parameter's weights, as LAMB's is.
    _layerwise = False
    # Whether the rule must see whole tensors.
    _whole = False
    # Whether a weight of 0 with a gradient of 0 stays 0, as the padding of a shard must.
    _keeps_zeros = True
    _settings: Settings

    def __init__(
        self,
        settings: Mapping[str, Any],
        max_grad_norm: float | None = None,
        per_parameter: Mapping[str, Mapping[str, Any] | Optimizer] | None = None,
        ema: float | None = None,
    ) -> None:
        common = {name: x for name, x in {"max_grad_norm": max_grad_norm, "ema": ema}.items() if x is not None}
        given = dict(per_parameter or {})
        self._others = {pattern: x for pattern, x in given.items() if isinstance(x, Optimizer)}
        for pattern, other in self._others.items():
            if other._settings.per_parameter or not other._settings.defaults.keys().isdisjoint(COMMON):
                raise ValueError(
                    f"the optimiser for {pattern!r} has max_grad_norm, ema or per_parameter; give them to the outer one"
                )
        self._settings = Settings(
            {**settings, **common},
            {pattern: {} if isinstance(x, Optimizer) else x for pattern, x in given.items()},
            self._checked,
            {pattern: other._settings for pattern, other in self._others.items()},
        )
        for patterns in [(), *[(pattern,) for pattern in given]]:
            self._for(patterns)._coefficients(self._settings.under(patterns))

    @staticmethod
    def _checked(name: str, value: Any) -> Any:
        """A setting as it is kept."""
        return checked_setting(name, value)

    @abc.abstractmethod
    def _slots(self, settings: Mapping[str, Any], shape: tuple[int, ...]) -> dict[str, Any]:
        """What is kept for a parameter: for each slot a number that fills the parameter's shape, or an array."""

    @abc.abstractmethod
    def _coefficients(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """What `_rule` needs besides `lr`, worked out in float64. It raises if the settings conflict.

        Floats reach the rule as scalar tensors. Anything else is built into the program.
        """

    @abc.abstractmethod
    def _rule(self, weight: Tensor, gradient: Tensor, slots: Slots, c: Any) -> tuple[Tensor, Slots]:
        """The new weights and slots. The true gradient is `gradient * c.scale`.

        `c` also has the coefficients, `lr`, `step` from 1, the parameter's `ndim`, and `go` for the ops of `fused`.
        """

    def _for(self, patterns: Sequence[str]) -> Optimizer:
        """The optimiser of a parameter that matches these patterns."""
        return next((self._others[pattern] for pattern in reversed(patterns) if pattern in self._others), self)

    def _all_slots(self, name: str, patterns: Sequence[str], settings: Settings, shape: Any) -> dict[str, Any]:
        own = settings.under(patterns)
        try:
            slots = self._for(patterns)._slots(own, tuple(shape))
        except ValueError as error:
            raise ValueError(f"parameter {name!r}: {error}") from None
        return {**slots, EMA: 0.0} if own.get("ema") else slots

    def _all_coefficients(self, patterns: Sequence[str], settings: Settings) -> dict[str, Any]:
        own = settings.under(patterns)
        coefficients = self._for(patterns)._coefficients(own)
        return {**coefficients, "ema": own["ema"]} if "ema" in own else coefficients

    def __repr__(self) -> str:
        shown = dict(self._settings.defaults)
        if self._settings.per_parameter:
            shown["per_parameter"] = {**self._settings.per_parameter, **self._others}
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in shown.items())})"

    @op
    def init(self, variables: Any) -> dict[str, Any]:
        """The state for a tree of variables, as a tree of new PopXL variables. Call it in the main graph."""
        leaves, structure = trees.split(variables)
        owners = {name: _variable(name, leaf) for name, leaf in zip(leaf_names(structure), leaves)}
        patterns = self._settings.patterns_of(list(owners))
        state: dict[str, Any] = {"step": popxl.variable(np.int32(0), name="step"), "slots": {}}
        for name, owner in owners.items():
            groups = owner.shape_on_host[: len(owner.shape_on_host) - len(owner.shape)]
            state["slots"][name] = {
                slot: popxl.variable(
                    np.full((*groups, *getattr(first, "shape", owner.shape)), first, np.float32),
                    name=slot,
                    replica_grouping=owner.replica_grouping,
                )
                for slot, first in self._all_slots(name, patterns[name], self._settings, owner.shape).items()
            }
        if any(owner.replica_grouping.num_groups > 1 for owner in owners.values()):
            copies = np.array([owner.replica_grouping.group_size for owner in owners.values()], np.float32)
            state["copies"] = popxl.variable(copies, name="copies")
        return state

    @op
    def update_(self, variables: Any, grads: Any, state: Mapping[str, Any], *, lr: Any = None) -> None:
        """Emit one step, which overwrites `variables` and `state`.

        `grads` has the structure of `variables`, with `pag.Rows` to update only those rows, or None to leave a
        variable alone. They are used as they are, so reduce them across replicas first. `lr`, a number or a float32
        scalar tensor, stands in for the optimiser's default.
        """
        leaves, structure = trees.split(variables)
        names = leaf_names(structure)
        if set(names) != set(state["slots"]):
            raise ValueError(f"the state was made for {list(state['slots'])}, but the variables are {names}")
        patterns = self._settings.patterns_of(names)
        with no_grad():
            parts = [
                _part(name, leaf, gradient, state["slots"][name])
                for name, leaf, gradient in zip(names, leaves, structure.flatten_up_to(grads))
                if gradient is not None
            ]
            if not parts:
                raise ValueError("every gradient is None, so there is nothing to update")
            if "copies" in state:
                for part in parts:
                    part.copies = as_tensor(state["copies"])[names.index(part.name)]
            rows = {each: self._row(each, lr) for each in dict.fromkeys(patterns[part.name] for part in parts)}
            for part in parts:
                if not part.is_whole and self._for(patterns[part.name])._whole:
                    raise ValueError(f"the optimiser works on whole tensors, but the gradient of {part.name} is Rows")
            update = Update(parts, {part.name: rows[patterns[part.name]] for part in parts})
            if "max_grad_norm" in self._settings.defaults:
                update.clip(update.gradient_norm(), self._settings.defaults["max_grad_norm"])
            step = write_(state["step"], as_tensor(state["step"]) + 1)
            for name, leaf in zip(names, leaves):
                if EMA in state["slots"][name]:
                    # The host cannot read a variable's first value here, so the first step copies it.
                    average = state["slots"][name][EMA]
                    with placed(ipu_holding(as_tensor(leaf))):
                        write_(average, where(on_ipu(current_ipu(), step) == 1, widen(as_tensor(leaf)), average))
            update.begin(step, None)
            update.apply(parts)

    def _row(self, patterns: tuple[str, ...], lr: Any) -> ParameterGroup:
        own = self._settings.per_parameter
        if lr is None or any("lr" in own[pattern] or pattern in self._others for pattern in patterns):
            lr = self._settings.under(patterns)["lr"]
        if callable(lr):
            raise TypeError("only a Trainer can follow a schedule; here, load its value from a stream and pass lr=")
        rate = widen(as_tensor(lr, np.float32))
        if rate.shape or not rate.dtype.is_floating_point:
            raise TypeError(f"lr must be a float scalar, but is {rate._value}")
        coefficients = trees.mapped(
            lambda x: as_tensor(x) if isinstance(x, float) else x, self._all_coefficients(patterns, self._settings)
        )
        return ParameterGroup(self._for(patterns), {**coefficients, "lr": rate})


def _variable(name: str, leaf: Any) -> Any:
    storage = leaf._value.storage if isinstance(leaf, Tensor) else None
    owner = leaf if storage is None else tensor_of(storage.first)
    if not hasattr(owner, "replica_grouping") or not owner.dtype.is_floating_point:
        raise TypeError(f"{name or 'the variable'} must be a float popxl.variable, or wrap one, but is {leaf!r}")
    return owner


def _part(name: str, variable: Any, gradient: Any, slots: Mapping[str, Any]) -> Part:
    weight = as_tensor(variable)
    if isinstance(gradient, Rows):
        needed, values = (math.prod(gradient.indices.shape), *weight.shape[1:]), gradient.values
    else:
        needed, values = weight.shape, as_tensor(gradient)
    if values.shape != needed:
        raise ValueError(f"the gradient of {name or 'the variable'} is {values._value}, but must have shape {needed}")
    if isinstance(gradient, Rows):
        with placed(ipu_holding(values)):
            return sparse_part(name, gradient, variable, slots)
    return dense_part(name, widen(values), variable, slots)
