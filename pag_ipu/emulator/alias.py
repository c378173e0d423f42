"""Serves our modules under the Poplar SDK's names."""

from __future__ import annotations

import importlib
import pkgutil
import sys
from types import ModuleType
from typing import Any, NoReturn

from .popxl.errors import popart_exception


def alias_package(alias: str, package: ModuleType) -> None:
    """Register a package and its submodules under another top-level name, as the same objects."""
    prefix = f"{package.__name__}."
    # A submodule first imported through the alias would be a second copy.
    for submodule in pkgutil.iter_modules(getattr(package, "__path__", []), prefix):
        importlib.import_module(submodule.name)
    for name, module in list(sys.modules.items()):
        if f"{name}.".startswith(prefix):
            sys.modules[alias + name[len(package.__name__) :]] = module


class _Unusable(type):
    """A name of PopART. It may be mentioned, in an annotation or a default say, so that a module still imports."""

    def __getattr__(cls, name: str) -> Any:
        return _mention(cls.__name__, name)

    def _refuse(cls, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(
            f"{cls.__name__} is not available: the emulator has only PopXL's public API. "
            "Code that needs PopART's internals, as popxl-addons does, runs only on the Poplar SDK."
        )

    __call__ = __instancecheck__ = __subclasscheck__ = __setattr__ = __bool__ = __iter__ = __getitem__ = _refuse


def _mention(owner: str, name: str) -> type:
    # Python and pytest probe objects for such attributes.
    if name.startswith(("_", "pytest", "setUp", "tearDown")):
        raise AttributeError(f"{owner}.{name} is not available: the emulator has only PopXL's public API.")
    return _Unusable(f"{owner}.{name}", (), {})


class _StandIn(ModuleType):
    def __getattr__(self, name: str) -> Any:
        return _mention(self.__name__, name)


def install_popart() -> None:
    """Serve a stand-in `popart` and `popart._internal.ir`."""
    popart, internal, ir = map(_StandIn, ("popart", "popart._internal", "popart._internal.ir"))
    vars(popart).update(__path__=[], _internal=internal, popart_exception=popart_exception)
    vars(internal).update(__path__=[], ir=ir)
    sys.modules.update({module.__name__: module for module in (popart, internal, ir)})
