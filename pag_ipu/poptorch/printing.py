"""Printing a tensor from the device."""

from __future__ import annotations

from typing import Any

import torch

from pag_ipu.backend import popxl
from pag_ipu.core.primitive import Primitive
from pag_ipu.poptorch.errors import Error
from pag_ipu.poptorch.stand_ins import blank
from pag_ipu.poptorch.tracer import running


def _gradient(call: Any, gradients: Any, needed: Any) -> Any:
    params = call.params
    return [_print(gradients[0], **{**params, "title": f"{params['title']}_gradient"})] if params["both"] else gradients


_print: Primitive = Primitive(
    "print",
    lambda x, both, **layout: popxl.ops.print_tensor(x, **layout),
    _gradient,
    lambda call, tangents: tangents,
    onnx=lambda g, node, x, **params: x,
)


def ipu_print_tensor(
    tensor: torch.Tensor,
    title: str = "",
    print_gradient: bool = True,
    summarise_threshold: int = 1000,
    edge_items: int = 3,
    max_line_width: int = 80,
    digits: int = 4,
    float_format: str = "auto",
    separator: str = ", ",
    open_bracket: str = "(",
    close_bracket: str = ")",
) -> torch.Tensor:
    """A copy of the tensor, which the device prints each time that it is computed. Use the copy, or it may not be."""
    if not isinstance(tensor, torch.Tensor):
        raise Error(f"ipu_print_tensor must take a torch.tensor argument, not a {type(tensor).__name__}")
    tracer = running()
    if tracer is None:
        return tensor.clone()
    layout = {
        **{"title": title, "summarise_threshold": summarise_threshold, "edge_items": edge_items, "digits": digits},
        **{"max_line_width": max_line_width, "float_format": float_format},
        # PopXL takes one character for each.
        **{"separator": separator[:1], "open_bracket": open_bracket[:1], "close_bracket": close_bracket[:1]},
    }
    like = blank(tensor.shape, tensor.dtype)
    return tracer.substitute("ipu_print_tensor", lambda x: _print(x, both=print_gradient, **layout), like, tensor)
