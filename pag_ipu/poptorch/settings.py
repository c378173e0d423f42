"""A torch optimiser's settings as those of one of ours. Parameter group k is the pattern `group<k>.*`."""

from __future__ import annotations

import math
from typing import Any

import torch

from pag_ipu.poptorch import optim as theirs
from pag_ipu.poptorch.errors import Error
from pag_ipu.train import optim as ours

# AdamW comes before Adam, of which later versions of torch make it a subclass.
_KINDS = {
    theirs.LAMB: ours.LAMB,
    torch.optim.SGD: ours.SGD,
    torch.optim.AdamW: ours.AdamW,
    torch.optim.Adam: ours.Adam,
    torch.optim.Adagrad: ours.Adagrad,
    torch.optim.RMSprop: ours.RMSprop,
}


def kind_of(optimizer: Any) -> Any:
    for their_kind, kind in _KINDS.items():
        if isinstance(optimizer, their_kind):
            return kind
    raise Error(f"{type(optimizer).__name__} is not supported; use SGD, Adam, AdamW, Adagrad, RMSprop or LAMB")


def settings_of(optimizer: Any) -> dict[str | None, dict[str, Any]]:
    """Each group's settings by its pattern, and under None those of the whole optimiser."""
    if getattr(optimizer, "use_tf_variant", False):
        raise Error("use_tf_variant would change the results, and is not supported")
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
