"""Brings trained weights back to the host when one of them is first touched, and not before."""

from __future__ import annotations

import functools
import weakref
import zlib
from typing import Any, Callable, Iterable, Mapping

import torch
from torch.utils.weak import WeakIdKeyDictionary

_REFRESH = "_pag_refresh"
# For each tensor, how often training has replaced its data.
_generations = WeakIdKeyDictionary()


@functools.lru_cache(maxsize=None)
def _stale_class(base: type) -> type:
    def on_use(cls: type, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        refresh(torch.utils._pytree.tree_flatten((args, kwargs))[0])
        return func(*args, **(kwargs or {}))

    def refreshing(name: str) -> Callable[..., Any]:
        def method(self: Any, *args: Any) -> Any:
            refresh([self])
            return getattr(self, name)(*args)

        return method

    methods = {name: refreshing(name) for name in ("__deepcopy__", "__reduce_ex__", "__repr__")}
    return type(base.__name__, (base,), {"__torch_function__": classmethod(on_use), **methods})


def own_class(kind: type) -> type:
    """The class that a tensor has while it is up to date."""
    return kind.__bases__[0] if kind.__module__ == __name__ else kind


def refresh(leaves: Iterable[Any]) -> bool:
    """Whether any was out of date."""
    found = False
    for leaf in leaves:
        if isinstance(leaf, torch.Tensor) and _REFRESH in vars(leaf):
            vars(leaf)[_REFRESH]()()
            found = True
    return found


def ignored() -> Any:
    """In this block a tensor shows the host's data, even if that is out of date."""
    return torch._C.DisableTorchFunction()


def mark_stale(tensors: Iterable[torch.Tensor], copy_to_host: weakref.WeakMethod[Any]) -> None:
    """`copy_to_host` must begin with `mark_fresh`, and its owner must call it when it is dropped."""
    for t in tensors:
        if _REFRESH not in vars(t):
            t.__class__ = _stale_class(type(t))
        vars(t)[_REFRESH] = copy_to_host


def mark_fresh(tensors: Iterable[torch.Tensor]) -> None:
    for t in tensors:
        if vars(t).pop(_REFRESH, None) is not None:
            t.__class__ = type(t).__bases__[0]
            _generations[t] = _generations.get(t, 0) + 1


def checksums(tensors: Mapping[str, torch.Tensor]) -> dict[str, tuple[int, int]]:
    """For each tensor, what tells whether it has been replaced or written."""
    with ignored():
        return {name: (id(t), zlib.crc32(t.detach().contiguous().numpy().data)) for name, t in tensors.items()}


def generation(tensors: Iterable[torch.Tensor]) -> list[int]:
    tensors = list(tensors)
    refresh(tensors)
    return [_generations.get(t, 0) for t in tensors]
