"""A plain function, or a model with a cache of transformers, as a module whose parameters and buffers say all."""

from __future__ import annotations

import contextlib
import functools
import inspect
from typing import Any, Callable, Iterator, Mapping

import torch

from pag_ipu.poptorch.errors import Error

# Under this name is the module whose own names `params` has.
ROOT = "root"


def is_cache(x: Any) -> bool:
    return any(kind.__name__ == "Cache" and kind.__module__.startswith("transformers.") for kind in type(x).__mro__)


def _named_by(function: Any) -> dict[str, Any]:
    """What a function refers to: its enclosed and global variables, and the object or arguments that it is bound to."""
    if isinstance(function, functools.partial):
        return {**_named_by(function.func), **{f"arg{i}": x for i, x in enumerate(function.args)}, **function.keywords}
    owner = getattr(function, "__self__", function)
    if isinstance(owner, torch.nn.Module):
        return {ROOT: owner}
    if not inspect.isfunction(function):
        return {}
    variables = inspect.getclosurevars(function)
    return {**variables.globals, **variables.nonlocals}


def caches_of(function: Any, kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The caches among a call's keywords, a function's variables and its modules' attributes."""
    named = {**_named_by(function), **kwargs}
    for module in [x for x in named.values() if isinstance(x, torch.nn.Module)]:
        for path, part in module.named_modules():
            named.update({f"{path}.{name}".strip("."): x for name, x in vars(part).items() if is_cache(x)})
    return dict({id(x): (name, x) for name, x in named.items() if is_cache(x)}.values())


def _check_is_static(name: str, cache: Any) -> None:
    for layer in cache.layers:
        if not getattr(layer, "is_compileable", False):
            raise Error(f"{name} has a {type(layer).__name__}, whose shape grows; use transformers.StaticCache")


class Holder(torch.nn.Module):
    """Calls `function`, with the caches among the example's keywords. Their tensors are its buffers."""

    def __init__(self, function: Callable[..., Any], args: Any, kwargs: Mapping[str, Any]) -> None:
        super().__init__()
        caches = caches_of(function, kwargs)
        bound = {name: x for name, x in kwargs.items() if is_cache(x)}
        vars(self).update(_function=function, _bound=bound, _caches=caches)
        for name, x in _named_by(function).items():
            if isinstance(x, torch.nn.Module):
                self._modules[name] = x
            elif isinstance(x, torch.nn.Parameter):
                self._parameters[name] = x
        for name, cache in caches.items():
            _check_is_static(name, cache)
        empty = [cache for cache in caches.values() if not cache.is_initialized]
        if empty:
            # A cache learns its shapes from its first use.
            with torch.no_grad():
                function(*args, **kwargs)
            for cache in empty:
                cache.reset()
        held = set(map(id, self.buffers()))
        for name, number, layer in self._layers():
            for attribute, t in vars(layer).items():
                if isinstance(t, torch.Tensor) and id(t) not in held:
                    self.register_buffer(f"{name.replace('.', '_')}_{attribute}_{number}", t)

    def _layers(self) -> list[tuple[str, int, Any]]:
        return [(name, *each) for name, cache in vars(self)["_caches"].items() for each in enumerate(cache.layers)]

    @property
    def cached(self) -> set[int]:
        """The ids of the caches' tensors."""
        return {id(t) for _, _, layer in self._layers() for t in vars(layer).values() if isinstance(t, torch.Tensor)}

    @contextlib.contextmanager
    def _unchanged_in_python(self) -> Iterator[None]:
        before = [(name, layer, dict(vars(layer))) for name, _, layer in self._layers()]
        changed = []
        try:
            yield
        finally:
            for name, layer, old in before:
                keys = [key for key, x in vars(layer).items() if x is not old.get(key)]
                changed += [f"{name} has a {type(layer).__name__}, which keeps {key} in Python" for key in keys]
                vars(layer).update(old)
        if changed:
            raise Error(f"{changed[0]}, where the device cannot move it on; give the cache StaticLayers in its place")

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        with self._unchanged_in_python():
            result = vars(self)["_function"](*args, **{**kwargs, **vars(self)["_bound"]})
        if isinstance(result, Mapping) and any(map(is_cache, result.values())):
            return {name: x for name, x in result.items() if not is_cache(x)}
        return tuple(x for x in result if not is_cache(x)) if type(result) is tuple else result
