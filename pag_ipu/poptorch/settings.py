"""A torch optimiser's settings as those of one of ours. Parameter group k is the pattern `group<k>.*`."""

from __future__ import annotations

import inspect
import math
from typing import Any, Mapping

import torch

from pag_ipu import ops
from pag_ipu.core.tensor import Tensor
from pag_ipu.poptorch import optim as theirs
from pag_ipu.poptorch.errors import Error
from pag_ipu.train import optim as ours
from pag_ipu.train.update.dense import Slots

# AdamW comes before Adam, of which later versions of torch make it a subclass.
_KINDS = {
    theirs.LAMB: ours.LAMB,
    torch.optim.SGD: ours.SGD,
    torch.optim.AdamW: ours.AdamW,
    torch.optim.Adam: ours.Adam,
    torch.optim.Adagrad: ours.Adagrad,
    torch.optim.RMSprop: ours.RMSprop,
}


class _TensorFlowRMSprop(ours.RMSprop):
    """Its average starts at 1, its `eps` is under the root, and its momentum holds the learning rate."""

    def _slots(self, settings: Mapping[str, Any], shape: tuple[int, ...]) -> dict[str, Any]:
        return {**super()._slots(settings, shape), "square_avg": 1.0}

    def _descended(self, weight: Tensor, gradient: Tensor, spread: Tensor, slots: Slots, c: Any) -> tuple[Tensor, Any]:
        change = gradient * (c.lr * c.shrink) / ops.sqrt(spread + c.eps)
        change = change + slots["momentum_buffer"] * c.momentum if "momentum_buffer" in slots else change
        return weight - change, change


def kind_of(optimizer: Any) -> Any:
    if getattr(optimizer, "use_tf_variant", False):
        return _TensorFlowRMSprop
    for their_kind, kind in _KINDS.items():
        if isinstance(optimizer, their_kind):
            return kind
    raise Error(f"{type(optimizer).__name__} is not supported; use SGD, Adam, AdamW, Adagrad, RMSprop or LAMB")


def _only_passes_on(kind: Any) -> bool:
    """Torch gives each subclass a `step` that wraps the inherited one."""
    return inspect.unwrap(kind.step) in [inspect.unwrap(base.step) for base in kind.__bases__ if hasattr(base, "step")]


def settings_of(optimizer: Any) -> dict[str | None, dict[str, Any]]:
    """Each group's settings by its pattern, and under None those of the whole optimiser."""
    steps = next(kind for kind in type(optimizer).__mro__ if "step" in vars(kind) and not _only_passes_on(kind))
    if not steps.__module__.startswith(("torch.optim.", theirs.__name__)):
        raise Error(
            f"{steps.__name__} has a step of its own, which the device would not run; "
            "give the wrapper the optimiser that it is derived from"
        )
    known = kind_of(optimizer)()._settings.defaults
    limit = getattr(optimizer, "max_grad_norm", math.inf)
    found: dict[str | None, dict[str, Any]] = {None: {} if limit == math.inf else {"max_grad_norm": limit}}
    for number, group in enumerate(optimizer.param_groups):
        given = {**group, "bias_correction": getattr(optimizer, "bias_correction", True)}
        values = {name: x.item() if isinstance(x, torch.Tensor) else x for name, x in given.items() if name in known}
        if values.get("max_weight_norm") == 0:
            raise Error("a max_weight_norm of 0 turns LAMB into AdamW; use that")
        if group["params"]:
            found[f"group{number}.*"] = values
    return found


def converted(optimizer: Any, settings: dict[str | None, dict[str, Any]]) -> ours.Optimizer:
    per_group = {pattern: values for pattern, values in settings.items() if pattern is not None}
    return kind_of(optimizer)(**settings[None], per_parameter=per_group)
