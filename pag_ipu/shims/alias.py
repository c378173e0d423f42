"""Serves our modules under other names, and words what they lack."""

from __future__ import annotations

import importlib
import pkgutil
import sys
from types import ModuleType
from typing import Any, Mapping, NoReturn


def alias_package(alias: str, package: ModuleType) -> None:
    """Register a package and its submodules under another top-level name, as the same objects."""
    prefix = f"{package.__name__}."
    # A submodule first imported through the alias would be a second copy.
    for submodule in pkgutil.iter_modules(getattr(package, "__path__", []), prefix):
        importlib.import_module(submodule.name)
    for name, module in list(sys.modules.items()):
        if f"{name}.".startswith(prefix):
            sys.modules[alias + name[len(package.__name__) :]] = module


def lacking(name: str, error: type[Exception] = AttributeError) -> Exception:
    return error(
        f"{name} is not available: `pag-ipu run` stands in for only a part of the Poplar SDK and its companions. "
        "Do without it here, or run this code on the SDK; docs/ipu-code-in-ci.md lists what there is."
    )


def serve(name: str, contents: Mapping[str, Any], kind: type[ModuleType] = ModuleType) -> ModuleType:
    """Register a package with these contents. Asking it for anything else raises with the name."""

    def missing(attribute: str) -> NoReturn:
        raise lacking(f"{name}.{attribute}")

    module = sys.modules[name] = kind(name)
    vars(module).update({"__getattr__": missing, **contents, "__path__": []})
    parent, _, child = name.rpartition(".")
    if parent in sys.modules:
        vars(sys.modules[parent])[child] = module
    return module


def exported(module: ModuleType) -> dict[str, Any]:
    return {name: getattr(module, name) for name in module.__all__}


class Unusable(type):
    """A name that may be mentioned, in an annotation or a default say, so that a module still imports."""

    def __getattr__(cls, name: str) -> Any:
        return mention(cls.__name__, name)

    def _refuse(cls, *args: Any, **kwargs: Any) -> NoReturn:
        raise lacking(cls.__name__, NotImplementedError)

    __call__ = __instancecheck__ = __subclasscheck__ = __setattr__ = __bool__ = __iter__ = __getitem__ = _refuse
    __int__ = __index__ = _refuse


def mention(owner: str, name: str) -> type:
    # Python and pytest probe objects for such attributes.
    if name.startswith(("_", "pytest", "setUp", "tearDown")):
        raise lacking(f"{owner}.{name}")
    return Unusable(f"{owner}.{name}", (), {})


class Mentionable(ModuleType):
    """A module in which every other name is `Unusable`."""

    def __getattr__(self, name: str) -> Any:
        return mention(self.__name__, name)
