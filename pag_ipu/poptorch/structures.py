"""The tensors inside a model's arguments and results, whatever holds them."""

from __future__ import annotations

import abc
import copy
import dataclasses
from collections.abc import Mapping, MutableMapping
from typing import Any, Iterable, Iterator

import torch

from pag_ipu.poptorch.errors import Error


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


def _children(x: Any) -> list[tuple[Any, Any]] | None:
    parser = _parser(x)
    if parser is not None:
        return list(enumerate(parser.yieldTensors(x)))
    if isinstance(x, Mapping):
        return list(x.items())
    if isinstance(x, (tuple, list)):
        return list(enumerate(x))
    if dataclasses.is_dataclass(x) and not isinstance(x, type):
        return [(field.name, getattr(x, field.name)) for field in dataclasses.fields(x)]
    return None


class Holder:
    """In `contents`, a container."""

    def __init__(self, kind: type) -> None:
        self.kind = kind


def contents(x: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """Each container and each leaf, with the keys that lead to it."""
    children = _children(x)
    yield path, x if children is None else Holder(type(x))
    for key, child in children or ():
        yield from contents(child, (*path, key))


def tensors_of(x: Any) -> list[torch.Tensor]:
    return [leaf for _, leaf in contents(x) if isinstance(leaf, torch.Tensor)]


def rebuilt(x: Any, tensors: Iterable[Any]) -> Any:
    """A copy of `x`, of the same types, with these in place of its tensors."""
    remaining, parser = iter(tensors), _parser(x)
    if parser is not None:
        return parser.reconstruct(x, remaining)
    if isinstance(x, torch.Tensor):
        return next(remaining)
    children = _children(x)
    if children is None:
        return x
    new = {key: rebuilt(child, remaining) for key, child in children}
    if isinstance(x, (tuple, list)):
        return type(x)(*new.values()) if hasattr(x, "_make") else type(x)(list(new.values()))
    if isinstance(x, Mapping) and not isinstance(x, MutableMapping):
        return new
    twin = copy.copy(x)
    for key, child in new.items():
        twin.__setitem__(key, child) if isinstance(x, Mapping) else object.__setattr__(twin, key, child)
    return twin


def joined(batches: Iterable[Iterable[torch.Tensor]]) -> Iterator[torch.Tensor]:
    """The first tensors of all the batches end to end, then the second ones, and so on."""
    return map(torch.cat, zip(*batches))
