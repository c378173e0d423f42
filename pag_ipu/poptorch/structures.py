"""The tensors inside a model's arguments and results, whatever holds them."""

from __future__ import annotations

import abc
import copy
import enum
import functools
import logging
import os
import types
from collections import deque
from collections.abc import Mapping, MutableMapping
from typing import Any, Iterable, Iterator, NamedTuple, Tuple

import numpy as np
import torch

from pag_ipu.poptorch.errors import Error
from pag_ipu.poptorch.subclasses import is_data


class ICustomArgParser(abc.ABC):
    """Lets a type of your own hold a model's arguments or results. Pass it to `registerCustomArgParser`."""

    @abc.abstractmethod
    def yieldTensors(self, struct: Any) -> Iterator[torch.Tensor]:
        """The tensors in `struct`, always in the same order."""

    @abc.abstractmethod
    def reconstruct(self, original_structure: Any, tensor_iterator: Iterator[torch.Tensor]) -> Any:
        """A copy that takes the next tensors of the iterator in place of its own."""


PARSERS: dict[type, ICustomArgParser] = {}


def registerCustomArgParser(arg_data_type: type, arg_parser: ICustomArgParser | None) -> None:
    """Use the parser for that type and its subclasses. None removes it."""
    if arg_parser is None:
        PARSERS.pop(arg_data_type, None)
    elif isinstance(arg_parser, ICustomArgParser):
        PARSERS[arg_data_type] = arg_parser
    else:
        raise Error(f"arg_parser must inherit from ICustomArgParser, but is a {type(arg_parser).__name__}")


def _parser(x: Any) -> ICustomArgParser | None:
    return PARSERS.get(type(x)) or next((PARSERS[kind] for kind in PARSERS if isinstance(x, kind)), None)


class Attribute(NamedTuple):
    """The key of an object's attribute, as against that of an item."""

    name: str


Path = Tuple[Any, ...]
_ROUTINES = (types.FunctionType, types.MethodType, types.BuiltinFunctionType, functools.partial)
# Their attributes are not what they mean.
_ATOMS: Any = (type, types.ModuleType, enum.Enum, logging.Logger, os.PathLike, torch.Tensor, np.ndarray, *_ROUTINES)
_ATOMS += (str, int, float, set)
_SEQUENCES = (tuple, list, deque)


@functools.lru_cache(maxsize=256)
def _slots(kind: type) -> list[str]:
    classes = [each for each in kind.__mro__ if "__slots__" in vars(each)]
    return [name for each in classes for name, x in vars(each).items() if isinstance(x, types.MemberDescriptorType)]


def has_attributes(x: Any) -> bool:
    """Whether it is an object whose state is in its attributes."""
    kind: type = type(x)
    return not isinstance(x, _ATOMS) and bool(kind.__dictoffset__ or _slots(kind))


def _is_mapping(x: Any) -> bool:
    """One whose copy has items of its own. Any other is an object with attributes."""
    return isinstance(x, dict) or (isinstance(x, Mapping) and (hasattr(type(x), "__copy__") or not has_attributes(x)))


def _has_items(x: Any) -> bool:
    return isinstance(x, _SEQUENCES) or _is_mapping(x)


def _attributes(x: Any) -> list[tuple[Any, Any]]:
    kind: type = type(x)
    slots = {name: getattr(x, name) for name in _slots(kind) if hasattr(x, name)}
    return [(Attribute(name), value) for name, value in {**(vars(x) if kind.__dictoffset__ else {}), **slots}.items()]


def _children(x: Any) -> list[tuple[Any, Any]] | None:
    parser = _parser(x)
    if parser is not None:
        return list(enumerate(parser.yieldTensors(x)))
    if isinstance(x, _ATOMS):
        return None
    if not _has_items(x):
        return _attributes(x) if has_attributes(x) else None
    items = list(x.items() if isinstance(x, Mapping) else enumerate(x))
    if isinstance(x, (dict, *_SEQUENCES)) and has_attributes(x) and getattr(x, "__dict__", None) is not x:
        # Some classes keep each item as an attribute too.
        held = {id(value) for _, value in items}
        items += [(key, value) for key, value in _attributes(x) if id(value) not in held and value is not None]
    return items


class Holder:
    """In `contents`, a container."""

    def __init__(self, container: Any, children: list[tuple[Any, Any]]) -> None:
        self.container, self.children = container, children

    def refill(self, children: list[tuple[Any, Any]]) -> None:
        """Give the container these in place of what it has."""
        x, had = self.container, dict(_children(self.container) or ())
        items = [(key, child) for key, child in children if not isinstance(key, Attribute)]
        if isinstance(x, (list, deque)):
            x.clear()
            x.extend(child for _, child in items)
        for key in had.keys() - dict(children).keys():
            if isinstance(key, Attribute):
                object.__delattr__(x, key.name)
            elif isinstance(x, MutableMapping):
                del x[key]
        for key, child in children:
            if key in had and had[key] is child:
                continue
            if isinstance(key, Attribute) and key.name in getattr(x, "__dict__", ()):
                vars(x)[key.name] = child
            elif isinstance(key, Attribute):
                object.__setattr__(x, key.name, child)
            elif isinstance(x, MutableMapping):
                x[key] = child

    @property
    def has_changed(self) -> bool:
        """Whether it has gained or replaced anything. A registered parser speaks for its own type."""
        had = dict(self.children)
        now = () if _parser(self.container) else _children(self.container) or ()
        return any(key not in had or had[key] is not child for key, child in now)


def label(path: Path) -> str:
    """As Python spells it. The first key is a name."""
    return path[0] + "".join(f".{key.name}" if isinstance(key, Attribute) else f"[{key!r}]" for key in path[1:])


def contents(x: Any, path: Path = (), outer: tuple[int, ...] = ()) -> Iterator[tuple[Path, Any]]:
    """Each container and each leaf, with the keys that lead to it. A way back to an outer container ends there."""
    children = None if id(x) in outer else _children(x)
    yield path, x if children is None and id(x) not in outer else Holder(x, children or [])
    for key, child in children or ():
        yield from contents(child, (*path, key), (*outer, id(x)))


def tensors_of(x: Any) -> list[torch.Tensor]:
    return [leaf for _, leaf in contents(x) if is_data(leaf)]


def rebuilt(x: Any, tensors: Iterable[Any], copies_all: bool = False) -> Any:
    """A copy of `x`, of the same types, with these in place of its tensors.

    An object with no tensor in it keeps its identity, unless `copies_all`.
    """
    remaining = iter(tensors)
    twins: dict[int, Any] = {}

    def build(x: Any, outer: tuple[int, ...]) -> Any:
        parser = _parser(x)
        if parser is not None:
            return parser.reconstruct(x, remaining)
        if is_data(x):
            return next(remaining)
        if id(x) in outer:
            return twins.get(id(x), x)
        children = _children(x)
        if children is None or not (copies_all or _has_items(x) or tensors_of(x)):
            return x
        if not isinstance(x, tuple) and id(x) not in twins:
            twins[id(x)] = dict(x) if _is_mapping(x) and not isinstance(x, MutableMapping) else copy.copy(x)
        new = [(key, build(child, (*outer, id(x)))) for key, child in children]
        if isinstance(x, tuple):
            items = [child for key, child in new if not isinstance(key, Attribute)]
            twins[id(x)] = type(x)(*items) if hasattr(x, "_make") else type(x)(items)
        Holder(twins[id(x)], []).refill(new)
        return twins[id(x)]

    return build(x, ())


def joined(batches: Iterable[Iterable[torch.Tensor]]) -> Iterator[torch.Tensor]:
    """The first tensors of all the batches end to end, then the second ones, and so on."""
    return map(torch.cat, zip(*batches))
