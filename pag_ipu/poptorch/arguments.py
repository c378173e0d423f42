"""What `forward` puts into the containers and objects that it is given, such as a cache, shows in the caller's own."""

from __future__ import annotations

from typing import Any, Sequence

import torch

from pag_ipu.poptorch.structures import Holder, Path, contents, rebuilt, tensors_of


def _holders(arguments: Any) -> dict[Path, Holder]:
    """Each container once, by the first way to it."""
    first: dict[int, tuple[Path, Holder]] = {}
    for path, each in contents(arguments):
        if isinstance(each, Holder):
            first.setdefault(id(each.container), (path, each))
    return dict(first.values())


class Changes:
    """Made before `forward` runs on `arguments`, whose tensors are the stand-ins `given`.

    Attributes:
        made: after `collect`, the new tensors in the arguments, which the device must return.
    """

    def __init__(self, arguments: Any, given: Sequence[torch.Tensor]) -> None:
        self._arguments, self._before, self._given = arguments, _holders(arguments), list(given)
        self._after: Any = None
        self._paths: list[Path] = []
        self.made: list[torch.Tensor] = []

    def __bool__(self) -> bool:
        return bool(self._paths)

    def collect(self, result: Any) -> Any:
        """Note what has changed, and give the result in a form that `undo` leaves alone."""
        self._paths = [path for path, each in self._before.items() if each.has_changed]
        if not self._paths:
            return result
        both = result, self._arguments
        result, self._after = rebuilt(both, tensors_of(both), copies_all=True)
        given = set(map(id, self._given))
        self.made = list({id(t): t for t in tensors_of(self._after) if id(t) not in given}.values())
        return result

    def undo(self) -> None:
        """An object with no tensor in it is the caller's own, and must not be left with stand-ins."""
        for each in self._before.values():
            if each.has_changed:
                each.refill(each.children)

    def apply(self, arguments: Any, made: Sequence[torch.Tensor]) -> None:
        """Do the same to the arguments of a call, with the values that the device gave for `made`."""
        values = dict(zip(map(id, [*self._given, *self.made]), [*tensors_of(arguments), *made]))
        after = rebuilt(self._after, [values[id(t)] for t in tensors_of(self._after)], copies_all=True)
        theirs, ours = _holders(arguments), _holders(after)
        pairs = [(theirs[path], new) for path, new in ours.items() if path in theirs]
        pairs = [(old, new) for old, new in pairs if type(old.container) is type(new.container)]
        # The caller's containers stay the same objects, wherever those can be refilled.
        kept = {id(new.container): old.container for old, new in pairs if not isinstance(old.container, tuple)}
        changed = {path[:length] for path in self._paths for length in range(len(path) + 1)}
        for path, new in ours.items():
            is_inside = any(path[:length] in self._paths for length in range(len(path)))
            if id(new.container) in kept and (path in changed or is_inside):
                theirs[path].refill([(key, kept.get(id(child), child)) for key, child in new.children])
