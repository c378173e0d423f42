"""Makes `import popxl` give the emulator, for the rest of the process."""

from __future__ import annotations

import importlib
import sys
from types import ModuleType
from typing import Any

from . import popxl
from .popxl.errors import popart_exception


class _StandIn(ModuleType):
    """A module of PopART that can be imported but not used."""

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"{self.__name__}.{name} is not available: the emulator has only PopXL's public API. "
            "Code that needs PopART's internals, as popxl-addons does, runs only on the Poplar SDK."
        )


def alias_package(alias: str, package: ModuleType) -> None:
    """Register a package and its imported submodules under another top-level name, as the same objects."""
    for name, module in list(sys.modules.items()):
        if name == package.__name__ or name.startswith(f"{package.__name__}."):
            sys.modules[alias + name[len(package.__name__) :]] = module


def install() -> None:
    """Serve `popxl` and a stand-in `popart`."""
    importlib.import_module(f"{popxl.__name__}.testing")
    alias_package("popxl", popxl)
    popart, internal, ir = map(_StandIn, ("popart", "popart._internal", "popart._internal.ir"))
    vars(popart).update(__path__=[], _internal=internal, popart_exception=popart_exception)
    vars(internal).update(__path__=[], ir=ir)
    sys.modules.update({module.__name__: module for module in (popart, internal, ir)})
