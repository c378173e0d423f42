"""Subclasses of `torch.Tensor`. The device has plain tensors only, so one that means more is refused."""

from __future__ import annotations

import contextlib
import sys
from typing import Any, Iterator
from unittest import mock

import torch
from torch.utils._mode_utils import no_dispatch

from pag_ipu.poptorch import staleness
from pag_ipu.poptorch.errors import Error, module_line
from pag_ipu.poptorch.stand_ins import StandIn


def _causal_bias() -> Any:
    """Torch's class for attention's causal masks, if it is in use. Its attributes say all, and its data nothing."""
    return getattr(sys.modules.get("torch.nn.attention.bias"), "CausalBias", None)


def is_data(x: Any) -> bool:
    """Whether it is a tensor that goes to the device."""
    return isinstance(x, torch.Tensor) and type(x) is not _causal_bias()


def require_plain(kind: type, what: str) -> None:
    kind = staleness.own_class(kind)
    protocols = ("__torch_function__", "__torch_dispatch__")
    if issubclass(kind, torch.nn.Parameter):
        is_plain = all(getattr(kind, name) == getattr(torch.nn.Parameter, name) for name in protocols)
    else:
        is_plain = kind in (torch.Tensor, StandIn, _causal_bias()) or not issubclass(kind, torch.Tensor)
    if not is_plain:
        raise Error(
            f"{what} is a {kind.__name__}, a subclass of torch.Tensor whose meaning the device would drop; "
            "use a plain tensor, as .as_subclass(torch.Tensor) gives outside forward"
        )


@contextlib.contextmanager
def making_subclasses() -> Iterator[None]:
    """Torch cannot give another class to a tensor that a tracer has seen."""

    def new_bias(cls: Any, *args: Any, **kwargs: Any) -> Any:
        with no_dispatch():
            return torch.Tensor.__new__(cls)

    def as_subclass(t: torch.Tensor, cls: type) -> torch.Tensor:
        require_plain(cls, f"the tensor made at {module_line()}")
        return t.view_as(t)

    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(torch.Tensor, "as_subclass", as_subclass))
        if _causal_bias() is not None:
            stack.enter_context(mock.patch.object(_causal_bias(), "__new__", new_bias))
        try:
            yield
        except RuntimeError as error:
            if not str(error).startswith("Creating a new Tensor subclass"):
                raise
            name = str(error).split()[5]
            raise Error(f"forward makes a {name}, and the device has no subclass of torch.Tensor") from error
