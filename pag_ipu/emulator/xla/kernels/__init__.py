"""Tuned implementations of subgraphs with reserved names.

A graph named `pag_kernel_<kernel>`, or `pag_kernel_<kernel>.<options>`, may be replaced by the function registered
for `<kernel>`. `PAG_IPU_KERNELS=0` runs the graph's own ops instead. Every module of this package is imported when
the first such graph is met, so adding a kernel means adding a file:

    @register("double")
    def double(x: jax.Array) -> list[jax.Array] | None:
        return [x + x]

A kernel gets one replica's inputs, and the options as keywords. It returns the graph's outputs followed by the new
value of each input that the graph overwrites. It returns `None` to leave a case to the graph's own ops.
An option that is a tuple is spelled with `_` after each number.
"""

from __future__ import annotations

import ast
import functools
import importlib
import os
import pkgutil
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ...popxl.graph import Graph

Function = Callable[..., "Sequence[Any] | None"]

_RESERVED = re.compile(r"pag_kernel_(?P<kernel>\w+?)(?:\.(?P<options>.*))?_subgraph\(\d+\)")


class Kernel(NamedTuple):
    name: str
    compute: Function
    # Its inputs are `layouts.Laid`, and not arrays.
    laid: bool
    on_gpu: bool


_KERNELS: dict[str, Kernel] = {}


def register(name: str, laid: bool = False, on_gpu: bool = False) -> Callable[[Function], Function]:
    def add(compute: Function) -> Function:
        _KERNELS[name] = Kernel(name, compute, laid, on_gpu)
        return compute

    return add


def enabled() -> bool:
    return os.environ.get("PAG_IPU_KERNELS") != "0"


def _option(text: str) -> Any:
    if text.endswith("_"):
        return tuple(map(int, text.split("_")[:-1]))
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text


def find(graph: Graph) -> Kernel | None:
    """A graph's kernel, given the options in the graph's name, if there is one and kernels are on."""
    match = _RESERVED.fullmatch(graph.name)
    if match is None or not enabled():
        return None
    for module in pkgutil.iter_modules(__path__):
        importlib.import_module(f"{__name__}.{module.name}")
    kernel = _KERNELS.get(match["kernel"])
    options = {key: _option(text) for key, text in re.findall(r"(\w+)=([^,]*)", match["options"] or "")}
    return None if kernel is None else kernel._replace(compute=functools.partial(kernel.compute, **options))
