"""A restricted unpickler, for model files that are not trusted. It imports nothing, and calls only what builds data.

torch's `weights_only` will not do: it needs every class listed in advance, and torch 2.0 takes no list.
"""

from __future__ import annotations

import _compat_pickle
import collections
import dataclasses
import enum
import inspect
import pickle
import sys
import types
from typing import Any, Callable

import numpy as np
import torch
import torch.fx
from torch._tensor import _rebuild_from_type_v2

_CONTAINERS = (dict, list, tuple, set, frozenset, slice, range, int, float, complex, types.SimpleNamespace)
_COLLECTIONS = (collections.OrderedDict, collections.defaultdict, collections.Counter, collections.deque)
_REBUILT = "tensor_v2 tensor_v3 parameter parameter_with_state sparse_tensor qtensor meta_tensor_no_storage"
_REBUILDERS = [getattr(torch._utils, f"_rebuild_{kind}", None) for kind in _REBUILT.split()]
# Where options, strategies, optimisers' marks and the hooks of modules are defined.
_HOMES = {
    *(f"pag_ipu.poptorch.{name}" for name in ("blocks", "ops", "optim", "option_groups", "options", "strategies")),
    *(f"torch.nn.{name}" for name in ("modules.module", "utils.prune", "utils.spectral_norm", "utils.weight_norm")),
}
# Pickles name torch's builtin functions as attributes of these.
_NAMESPACES = (type(torch._C._VariableFunctions), torch.Tensor.__base__)
# These modules hold source code or bytecode.
_PROGRAMS = (torch.fx.GraphModule, torch.jit.ScriptModule)
_INSTRUCTIONS: dict[int, Callable[[Any], None]] = pickle._Unpickler.dispatch


class Refused(pickle.UnpicklingError):
    """The file needs something that is not allowed. `entries` are those of its outermost dict that came before."""

    entries: dict[Any, Any] = {}


def _among(x: Any, choices: Any) -> bool:
    return any(x is choice for choice in choices)


def _is_record(kind: type) -> bool:
    """Whether a class is a named tuple or a dataclass that only holds values."""
    is_tuple = issubclass(kind, tuple) and hasattr(kind, "_fields")
    members = {name: x for base in kind.__mro__ if base not in (object, tuple) for name, x in vars(base).items()}
    methods = {name for name, x in members.items() if inspect.isfunction(x)} - {"_asdict", "_replace"}
    acts = any(not name.startswith("__") or name in ("__call__", "__del__") for name in methods)
    return (is_tuple or dataclasses.is_dataclass(kind)) and not acts


def _is_tensor_function(x: Any) -> bool:
    """Such as the `F.relu` or `torch.tanh` that a module keeps as its activation."""
    name = getattr(x, "__name__", "_")
    if not inspect.isroutine(x) or name.startswith("_"):
        return False
    if x is getattr(torch.nn.functional, name, None):
        return inspect.isbuiltin(x) or x.__module__ == "torch.nn.functional"
    return x is getattr(torch._C._VariableFunctions, name, None) and hasattr(torch.Tensor, name)


def _may_name(x: Any) -> bool:
    if not isinstance(x, type):
        return isinstance(x, (torch.dtype, torch.qscheme, torch.memory_format)) or _is_tensor_function(x)
    if issubclass(x, (torch.nn.Module, torch.optim.Optimizer, torch.Tensor, enum.Enum)):
        return not issubclass(x, _PROGRAMS)
    return x.__module__ in _HOMES or _among(x, _NAMESPACES) or _is_record(x)


def _attribute(owner: Any, name: str) -> Any:
    if owner is torch.Tensor.__base__ and name == "to":
        return torch.Tensor.to
    if not isinstance(owner, type) or not _may_name(getattr(owner, name)):
        raise Refused(f"the attribute {name} of {owner if isinstance(owner, type) else type(owner)}")
    return getattr(owner, name)


def _tensor_of_class(rebuild: Any, *arguments: Any) -> Any:
    if not _among(rebuild, _REBUILDERS):
        raise Refused(f"a call of {rebuild}")
    return _rebuild_from_type_v2(rebuild, *arguments)


def _numeric_dtype(name: str, *_: Any) -> np.dtype:
    if np.dtype(name).kind not in "biufc":
        raise Refused(f"a NumPy array of {np.dtype(name)}")
    return np.dtype(name, False, True)


def _empty_array(*_: Any) -> np.ndarray:
    return np.empty(0)


# What a file may call, by its name there. Some stand in for functions that could do more.
_BUILDERS: dict[tuple[str, str], Any] = {
    **{(x.__module__, x.__name__): x for x in (*_CONTAINERS, *_COLLECTIONS, *filter(None, _REBUILDERS))},
    ("builtins", "getattr"): _attribute,
    ("builtins", "type"): lambda _: type(None),
    ("builtins", "bytes"): lambda: b"",
    ("_codecs", "encode"): lambda text, _: text.encode("latin1"),
    ("torch", "Size"): torch.Size,
    ("torch", "device"): torch.device,
    ("torch.serialization", "_get_layout"): torch.serialization._get_layout,
    ("torch._tensor", "_rebuild_from_type_v2"): _tensor_of_class,
    ("numpy", "dtype"): _numeric_dtype,
    ("numpy", "ndarray"): _empty_array,
    **{(f"numpy.{core}.multiarray", "_reconstruct"): _empty_array for core in ("core", "_core")},
    **{
        (f"numpy.{core}.multiarray", "scalar"): lambda dtype, data: np.frombuffer(data, dtype)[0]
        for core in ("core", "_core")
    },
}


class Unpickler(pickle._Unpickler):
    """Python's own, not the C one, since only its instructions can be overridden."""

    stack: list[Any]
    metastack: list[list[Any]]

    def load(self) -> Any:
        try:
            return super().load()
        except Refused as refusal:
            # Below the first mark is the outermost dict, and above it are its keys and values so far.
            items = [*self.metastack, self.stack, []][1]
            refusal.entries = {key: x for key, x in zip(items[::2], items[1::2]) if isinstance(key, str)}
            raise

    def find_class(self, module: str, name: str) -> Any:
        renamed = _compat_pickle.IMPORT_MAPPING.get(module, module), name
        module, name = _compat_pickle.NAME_MAPPING.get((module, name), renamed)
        if (module, name) in _BUILDERS:
            return _BUILDERS[module, name]
        # Not by `getattr`, with which a module may import more.
        found = getattr(sys.modules.get(module), "__dict__", {}).get(name)
        if found is None:
            raise Refused(f"{module}.{name}, which has not been imported")
        if not _may_name(found):
            raise Refused(f"{module}.{name}")
        return found

    def _call(self) -> None:
        arguments, function = self.stack.pop(), self.stack.pop()
        is_enum = isinstance(function, enum.EnumMeta)
        if not is_enum and not _among(function, [*_BUILDERS.values(), type(None), torch.Tensor.to]):
            raise Refused(f"a call of {getattr(function, '__qualname__', type(function))}")
        self.stack.append(function(*arguments))

    def _set_state(self) -> None:
        target, state = self.stack[-2:]
        is_shared = isinstance(target, (type, enum.Enum)) or inspect.isroutine(target)
        if is_shared or (isinstance(target, np.dtype) and tuple(state[2:]) != (None, None, None, -1, -1, 0)):
            raise Refused(f"a change to {target}")
        _INSTRUCTIONS[pickle.BUILD[0]](self)

    def _obsolete(self) -> None:
        raise Refused("an instruction that torch.save does not write")

    dispatch = {
        **_INSTRUCTIONS,
        **dict.fromkeys(pickle.INST + pickle.OBJ + pickle.EXT1 + pickle.EXT2 + pickle.EXT4, _obsolete),
        pickle.REDUCE[0]: _call,
        pickle.BUILD[0]: _set_state,
    }
