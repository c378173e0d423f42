"""Tuned implementations of subgraphs with reserved names.

A graph named `pag_kernel_<kernel>`, or `pag_kernel_<kernel>.<options>`, may be replaced by the function registered
for `<kernel>`. `PAG_IPU_KERNELS=0` runs the graph's own ops instead. Every module of this package is imported when
the first such graph is met, so adding a kernel means adding a file:

    @register("double")
    def double(site: KernelSite, x: jax.Array) -> list[jax.Array] | None:
        return [x + x]

A kernel gets one replica's inputs, and the options as keywords. It returns the graph's outputs followed by the new
value of each input that the graph overwrites. It returns `None` to leave a case to the graph's own ops.
"""

from __future__ import annotations

import ast
import functools
import importlib
import os
import pkgutil
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax

from ...popxl.graph import Graph

Kernel = Callable[..., "Sequence[jax.Array] | None"]

_RESERVED = re.compile(r"pag_kernel_(?P<kernel>\w+?)(?:\.(?P<options>.*))?_subgraph\(\d+\)")
_KERNELS: dict[str, Kernel] = {}


@dataclass(frozen=True)
class KernelSite:
    """What a kernel may know about the graph that it replaces."""

    graph: Graph
    # "cpu" or "gpu".
    platform: str

    @property
    def replicas(self) -> int:
        return self.graph.ir.replication_factor


def register(name: str) -> Callable[[Kernel], Kernel]:
    def add(kernel: Kernel) -> Kernel:
        _KERNELS[name] = kernel
        return kernel

    return add


def enabled() -> bool:
    return os.environ.get("PAG_IPU_KERNELS") != "0"


def _option(text: str) -> Any:
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text


def find(graph: Graph) -> tuple[str, Kernel] | None:
    """A graph's kernel by name, given the options in the graph's name, if there is one and kernels are on."""
    match = _RESERVED.fullmatch(graph.name)
    if match is None or not enabled():
        return None
    for module in pkgutil.iter_modules(__path__):
        importlib.import_module(f"{__name__}.{module.name}")
    kernel = _KERNELS.get(match["kernel"])
    options = {key: _option(text) for key, text in re.findall(r"(\w+)=([^,]*)", match["options"] or "")}
    return None if kernel is None else (match["kernel"], functools.partial(kernel, **options))
