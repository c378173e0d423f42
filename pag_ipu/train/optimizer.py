"""What all optimisers share: their settings, and their use in a graph of one's own."""

from __future__ import annotations

import abc
import math
from types import SimpleNamespace
from typing import Any, Mapping

import numpy as np
import optree

from pag_ipu.backend import popxl
from pag_ipu.core.origin import op
from pag_ipu.core.tensor import Rows, Tensor
from pag_ipu.core.tracking import no_grad
from pag_ipu.ops.inplace import write_
from pag_ipu.ops.operands import as_tensor, widen
from pag_ipu.runtime.parameters import leaf_names
from pag_ipu.train.rows import RowPiece
from pag_ipu.train.settings import Settings
from pag_ipu.train.update import DensePiece, Piece, Slots, Update


class Optimizer(abc.ABC):
    """Give one to a `Trainer`, or call `init` and `update_` in a graph of your own.

    Besides PyTorch's arguments, each takes:
        lr: a number, or a function from the number of steps taken so far to one.
        max_grad_norm: scale the gradients down until their norm, taken together, is at most this.
        per_parameter: a dict from a name or pattern to the settings that differ for those parameters.
    """

    # Whether each parameter's change is rescaled to the norm of its weights, as LAMB's is.
    _layerwise = False

    def __init__(
        self,
        settings: Mapping[str, Any],
        max_grad_norm: float | None = None,
        per_parameter: Mapping[str, Mapping[str, Any]] | None = None,
    ) -> None:
        clipping = {} if max_grad_norm is None else {"max_grad_norm": max_grad_norm}
        self._settings = Settings({**settings, **clipping}, per_parameter or {})
        for patterns in [(), *[(pattern,) for pattern in self._settings.per_parameter]]:
            self._slots(self._settings.under(patterns))

    @abc.abstractmethod
    def _slots(self, settings: Mapping[str, Any]) -> dict[str, float]:
        """The arrays kept for each parameter, and what each starts from. It raises if the settings conflict."""

    @abc.abstractmethod
    def _coefficients(self, settings: Mapping[str, Any]) -> dict[str, float]:
        """The numbers that `_rule` needs besides `lr`. They are worked out here, in float64."""

    @abc.abstractmethod
    def _rule(self, weight: Tensor, gradient: Tensor, slots: Slots, c: Any, step: Tensor) -> tuple[Tensor, Slots]:
        """What to subtract from `weight`, and the new slots. `c` has the coefficients, and `step` counts from 1."""

    def __repr__(self) -> str:
        shown = dict(self._settings.defaults)
        if self._settings.per_parameter:
            shown["per_parameter"] = self._settings.per_parameter
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in shown.items())})"

    @op
    def init(self, variables: Any) -> dict[str, Any]:
        """The state for a tree of variables, as a tree of new PopXL variables. Call it in the main graph."""
        leaves, structure = optree.tree_flatten(variables)
        owners = {name: _variable(name, leaf) for name, leaf in zip(leaf_names(structure), leaves)}
        patterns = self._settings.patterns_of(list(owners))
        state: dict[str, Any] = {"step": popxl.variable(np.int32(0), name="step"), "slots": {}}
        for name, owner in owners.items():
            state["slots"][name] = {
                slot: popxl.variable(
                    np.full(owner.shape_on_host, first, np.float32), name=slot, replica_grouping=owner.replica_grouping
                )
                for slot, first in self._slots(self._settings.under(patterns[name])).items()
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
        leaves, structure = optree.tree_flatten(variables)
        names = leaf_names(structure)
        if set(names) != set(state["slots"]):
            raise ValueError(f"the state was made for {list(state['slots'])}, but the variables are {names}")
        patterns = self._settings.patterns_of(names)
        with no_grad():
            pieces = [
                _piece(name, leaf, gradient, state["slots"][name])
                for name, leaf, gradient in zip(names, leaves, structure.flatten_up_to(grads))
                if gradient is not None
            ]
            if not pieces:
                raise ValueError("every gradient is None, so there is nothing to update")
            if "copies" in state:
                for piece in pieces:
                    piece.copies = as_tensor(state["copies"])[names.index(piece.name)]
            update = Update(self, pieces)
            if "max_grad_norm" in self._settings.defaults:
                update.clip(update.gradient_norm(), self._settings.defaults["max_grad_norm"])
            step = write_(state["step"], as_tensor(state["step"]) + 1)
            update.apply({piece.name: self._constants(patterns[piece.name], lr) for piece in pieces}, step, None)

    def _constants(self, patterns: tuple[str, ...], lr: Any) -> SimpleNamespace:
        settings = self._settings.under(patterns)
        if lr is None or any("lr" in self._settings.per_parameter[pattern] for pattern in patterns):
            lr = settings["lr"]
        if callable(lr):
            raise TypeError("only a Trainer can follow a schedule; here, load its value from a stream and pass lr=")
        rate = widen(as_tensor(lr, np.float32))
        if rate.shape or not rate.dtype.is_floating_point:
            raise TypeError(f"lr must be a float scalar, but is {rate._value}")
        return SimpleNamespace(lr=rate, **self._coefficients(settings))


def _variable(name: str, leaf: Any) -> Any:
    storage = leaf._value.storage if isinstance(leaf, Tensor) else None
    owner = leaf if storage is None else storage.owner
    if not hasattr(owner, "replica_grouping") or not owner.dtype.is_floating_point:
        raise TypeError(f"{name or 'the variable'} must be a float popxl.variable, or wrap one, but is {leaf!r}")
    return owner


def _piece(name: str, variable: Any, gradient: Any, slots: Mapping[str, Any]) -> Piece:
    weight = as_tensor(variable)
    if isinstance(gradient, Rows):
        needed, values = (math.prod(gradient.indices.shape), *weight.shape[1:]), gradient.values
    else:
        needed, values = weight.shape, as_tensor(gradient)
    if values.shape != needed:
        raise ValueError(f"the gradient of {name or 'the variable'} is {values._value}, but must have shape {needed}")
    if isinstance(gradient, Rows):
        return RowPiece(name, gradient, variable, slots)
    return DensePiece(name, widen(values), variable, slots)
