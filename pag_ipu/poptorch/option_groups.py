"""How a group of PopTorch's options is declared."""

from __future__ import annotations

import copy
import inspect
from typing import Any, Callable

from pag_ipu.poptorch.errors import Error


def signature_of(*names: str, **defaults: Any) -> inspect.Signature:
    """That of a method whose parameters are all optional. Those in `names` are None by default."""
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    optional = [inspect.Parameter(name, kind, default=x) for name, x in {**dict.fromkeys(names), **defaults}.items()]
    return inspect.Signature([inspect.Parameter("self", kind), *optional])


def no_effect(*names: str, **defaults: Any) -> Callable[..., Any]:
    """A chainable method that takes these arguments."""
    signature = signature_of(*names, **defaults)

    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        """It only tunes hardware or logging, and has no effect here."""
        signature.bind(self, *args, **kwargs)
        return self

    vars(method)["__signature__"] = signature
    return method


def setter(name: str, convert: Callable[[Any], Any]) -> Callable[..., Any]:
    def method(self: Any, value: Any = True, **by_keyword: Any) -> Any:
        setattr(self, name, convert(*by_keyword.values() or [value]))
        return self

    return method


def count(value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or value < 1:
        raise Error(f"the option must be a positive integer, not {value!r}")
    return value


class Group:
    """Options that exist from the start, and that cannot change once a model or a loader has them. A copy can."""

    _frozen = False

    def __init__(self, **defaults: Any) -> None:
        vars(self).update(defaults)

    def __setattr__(self, name: str, value: Any) -> None:
        if self._frozen:
            raise AttributeError(f"Can't modify frozen Options: {name} is in use; change a clone() instead")
        if name not in vars(self) and not hasattr(type(self), name) and name != "random_seed" and name[0] != "_":
            raise AttributeError(f"there is no option {name!r}")
        vars(self)[name] = value

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        twin = memo[id(self)] = object.__new__(type(self))
        vars(twin).update(copy.deepcopy(vars(self), memo), _frozen=False)
        return twin

    def __repr__(self) -> str:
        listed = [f"{name}={value!r}" for name, value in vars(self).items() if not name.startswith("_")]
        return f"{type(self).__name__}({', '.join(listed)})"

    def _values(self) -> dict[str, Any]:
        return {name: x for name, x in vars(self).items() if not name.startswith("_") and not isinstance(x, Group)}

    def set(self, **values: Any) -> None:
        for name, value in values.items():
            setattr(self, name, value)

    createOrSet = set

    def exists(self, name: str) -> bool:
        return name in vars(self)

    def _freeze(self) -> None:
        vars(self)["_frozen"] = True
        for part in vars(self).values():
            if isinstance(part, Group):
                part._freeze()
