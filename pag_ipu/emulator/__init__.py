"""A strict implementation of PopXL's public API, compiled by XLA."""

from __future__ import annotations

import importlib.util
from typing import Any

from .popxl import _device


def _compile(ir: Any, summaries: Any) -> _device.Executable:
    if importlib.util.find_spec("jax") is None:
        raise ModuleNotFoundError("The emulator runs graphs with JAX, which needs Python 3.11 or later.")
    from .xla.executable import Executable

    return Executable(ir, summaries)


_device.compile = _compile
