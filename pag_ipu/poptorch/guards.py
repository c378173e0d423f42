"""Guards: the Python values that a trace read, so that a call can tell in microseconds whether any has changed."""

from __future__ import annotations

import contextlib
import functools
import operator
import sys
import sysconfig
import threading
import types
from collections import deque
from typing import Any, Callable, Iterator, NamedTuple

import numpy as np
import torch

from pag_ipu.poptorch import staleness
from pag_ipu.poptorch.errors import Error, instructions_of, is_library
from pag_ipu.poptorch.host_draws import HostDraws
from pag_ipu.poptorch.stand_ins import is_stand_in, tensors_in
from pag_ipu.poptorch.structures import has_attributes
from pag_ipu.poptorch.tracer import Tracer

_ABSENT = object()
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
# Torch's own state. The trace changes it for a while, so `Reads` looks at it afterwards.
_OF_TORCH = frozenset(["_parameters", "_buffers", "_modules", "training", *_HOOKS])
_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8


class Guard(NamedTuple):
    """`read(owner, key)` gave `value`."""

    read: Callable[[Any, Any], Any]
    owner: Any
    key: Any
    value: Any
    name: str

    def now(self) -> Any:
        try:
            return self.read(self.owner, self.key)
        except (LookupError, AttributeError, ValueError):
            return _ABSENT

    def holds(self) -> bool:
        new = self.now()
        is_simple = isinstance(new, (int, float, str, bytes, frozenset, np.generic))
        return new is self.value or (is_simple and type(new) is type(self.value) and bool(new == self.value))


def _length(container: Any, key: None) -> int:
    return len(container)


def _members(container: Any, key: None) -> frozenset[Any]:
    return frozenset(container)


def _data(array: Any, key: None) -> bytes:
    if isinstance(array, torch.Tensor):
        with staleness.ignored():
            array = array.detach().resolve_conj().resolve_neg().contiguous().reshape(-1).view(torch.uint8).numpy()
    return np.asarray(array).tobytes()


class Guards:
    """Nearly all guards are settled by a few loops in C, which compare identities and lengths."""

    def __init__(self, guards: list[Guard]) -> None:
        self._guards = guards
        self._sort()

    def _sort(self) -> None:
        lengths = [each for each in self._guards if each.read is _length and each.value]
        self._empty = [each.owner for each in self._guards if each.read is _length and not each.value]
        self._containers, self._lengths = [each.owner for each in lengths], [each.value for each in lengths]
        items = [each for each in self._guards if each.read is operator.getitem and each.value is not _ABSENT]
        self._owners, self._keys = [each.owner for each in items], [each.key for each in items]
        self._values = [each.value for each in items]
        absent = [each for each in self._guards if each.read is operator.getitem and each.value is _ABSENT]
        self._lacking, self._lacked = [each.owner for each in absent], [each.key for each in absent]
        self._others = [each for each in self._guards if each.read not in (_length, operator.getitem)]

    def broken(self) -> str | None:
        """The name of something that has changed."""
        try:
            if (
                not any(self._empty)
                and list(map(len, self._containers)) == self._lengths
                and all(map(operator.is_, map(operator.getitem, self._owners, self._keys), self._values))
                and not any(map(operator.contains, self._lacking, self._lacked))
                and all(map(Guard.holds, self._others))
            ):
                return None
        except LookupError:
            pass
        name = next((each.name for each in self._guards if not each.holds()), None)
        if name is None:
            # An equal number has been assigned, which is another object.
            self._guards = [each._replace(value=each.now()) for each in self._guards]
            self._sort()
        return name


ALWAYS_BROKEN = Guards([Guard(_length, (), None, 1, "anything")])


def mode_guards(module: torch.nn.Module) -> Guards:
    return Guards([_guard(operator.getitem, vars(part), "training", "training") for part in module.modules()])


def _only_appends(frame: types.FrameType) -> bool:
    """Whether the value that the frame is loading is only added to, as a log is."""
    following = next((each for each in instructions_of(frame.f_code) if each.offset > frame.f_lasti), None)
    return following is not None and following.opname in ("LOAD_METHOD", "LOAD_ATTR") and following.argval == "append"


def _caller() -> types.FrameType:
    frame = sys._getframe(2)
    while frame.f_back and frame.f_code.co_name in ("__getattribute__", "__setattr__"):
        frame = frame.f_back
    return frame


class Reads:
    """Listens while a module is traced, to it and to each object that the trace reaches from it."""

    def __init__(self, module: torch.nn.Module) -> None:
        self._module, self._thread = module, threading.get_ident()
        self._stack = contextlib.ExitStack()
        self._classes: set[type] = set()
        # By id, with the object, so that no other takes its identity.
        self._known: dict[int, tuple[Any, str]] = {}
        self._guards: dict[tuple[Any, int, Any], Guard] = {}
        # For each attribute, the lines that read it. One that is set before it is read has None.
        self._lines: dict[tuple[int, str], set[tuple[Any, int]] | None] = {}
        self._of_attribute: dict[tuple[int, str], list[Guard]] = {}
        self._is_busy = False
        self._draws = HostDraws()

    @contextlib.contextmanager
    def listening(self, arguments: Any) -> Iterator[None]:
        with self._stack, self._draws.listening():
            self._patch(torch.nn.Module)
            self._known.update({id(part): (part, name or "self") for name, part in self._module.named_modules()})
            for routine in arguments:
                self._follow(routine, "an argument")
            yield

    def _patch(self, kind: type) -> None:
        if issubclass(kind, torch.nn.Module):
            kind = torch.nn.Module
        if kind in self._classes:
            return
        self._classes.add(kind)
        get, put = kind.__getattribute__, kind.__setattr__

        def __getattribute__(owner: Any, name: str) -> Any:
            self._note(self._read, owner, name)
            return get(owner, name)

        def __setattr__(owner: Any, name: str, value: Any) -> None:
            self._note(self._written, owner, name)
            put(owner, name, value)

        for method in (__getattribute__, __setattr__):
            name = method.__name__
            self._stack.callback(_restore, kind, name, vars(kind).get(name))
            type.__setattr__(kind, name, method)

    def _note(self, handle: Callable[..., None], owner: Any, name: str) -> None:
        if id(owner) not in self._known or self._is_busy or name[:2] == "__" or threading.get_ident() != self._thread:
            return
        self._is_busy = True
        try:
            if name not in _OF_TORCH or not isinstance(owner, torch.nn.Module):
                handle(owner, name, _caller())
        finally:
            self._is_busy = False

    def _written(self, owner: Any, name: str, frame: types.FrameType) -> None:
        lines = self._lines.setdefault((id(owner), name), None)
        # `self.calls += 1` is no use of the value.
        if lines:
            lines.discard((frame.f_code, frame.f_lineno))

    def _read(self, owner: Any, name: str, frame: types.FrameType) -> None:
        key = id(owner), name
        lines = self._lines.setdefault(key, set())
        if lines is None or _only_appends(frame):
            return
        lines.add((frame.f_code, frame.f_lineno))
        if key in self._of_attribute:
            return
        path, own = f"{self._known[id(owner)][1]}.{name}", getattr(owner, "__dict__", {})
        home = next((kind for kind in type(owner).__mro__ if name in vars(kind)), None)
        shared = _ABSENT if home is None else vars(home)[name]
        if isinstance(shared, types.MemberDescriptorType):
            places: list[Any] = [(getattr, owner)]
        elif name in own:
            places = [(operator.getitem, own)]
        elif isinstance(owner, torch.nn.Module) and any(
            name in own.get(table, ()) for table in _OF_TORCH - {"training"}
        ):
            places = []
        elif hasattr(type(shared), "__get__"):
            self._follow(getattr(shared, "fget", shared), path)
            # A method may be replaced on the object, as libraries do with `forward`.
            places = [(operator.getitem, own)] * (name == "forward" or not is_library(frame.f_code))
        else:
            places = [(operator.getitem, own)]
            if home is not None and home is not torch.nn.Module:
                places.append((operator.getitem, vars(home)))
        self._of_attribute[key] = [_guard(read, holder, name, path) for read, holder in places]
        for each in self._of_attribute[key]:
            self._follow(each.value, path)

    def _add(self, read: Any, owner: Any, key: Any, name: str) -> Any:
        return self._guards.setdefault((read, id(owner), key), _guard(read, owner, key, name)).value

    def _follow(self, value: Any, name: str) -> None:
        """Guard what can change inside a value."""
        if id(value) in self._known or value is _ABSENT or isinstance(value, (int, float, str, type(None))):
            return
        self._known[id(value)] = value, name
        self._draws.follow(value, name)
        kind = type(value)
        if isinstance(value, (dict, list, deque)):
            self._add(_length, value, None, name)
            for key in list(value) if isinstance(value, dict) else range(len(value)):
                self._follow(self._add(operator.getitem, value, key, f"{name}[{key!r}]"), f"{name}[{key!r}]")
        elif isinstance(value, tuple):
            for place, item in enumerate(value):
                self._follow(item, f"{name}[{place}]")
        elif isinstance(value, set):
            self._add(_members, value, None, name)
        elif isinstance(value, (np.ndarray, bytearray)):
            self._add(_data, value, None, name)
        elif isinstance(value, functools.partial):
            self._follow((value.func, value.args, value.keywords), name)
        elif isinstance(value, types.MethodType):
            self._follow((value.__self__, value.__func__), name)
        elif isinstance(value, types.FunctionType):
            self._follow_function(value)
        if has_attributes(value) and not kind.__module__.startswith("pag_ipu."):
            if kind.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE:
                self._patch(kind)
            else:
                self._follow(vars(value), name)

    def _follow_function(self, function: Any) -> None:
        """The global and enclosed variables of the user's own function."""
        code = function.__code__
        if hasattr(function, "__wrapped__"):
            self._follow(function.__wrapped__, code.co_name)
        if code.co_filename.startswith(_INSTALLED) or is_library(code):
            return
        instructions = instructions_of(code)
        stored = {each.argval for each in instructions if each.opname in ("STORE_GLOBAL", "STORE_DEREF")}
        cells = dict(zip(code.co_freevars, function.__closure__ or ()))
        for each, following in zip(instructions, instructions[1:]):
            name = each.argval
            if each.opname not in ("LOAD_GLOBAL", "LOAD_DEREF") or name in stored or following.argval == "append":
                continue
            if each.opname == "LOAD_DEREF" and name in cells:
                self._follow(self._add(getattr, cells[name], "cell_contents", name), name)
            elif not isinstance(function.__globals__.get(name, sys), (types.ModuleType, type)):
                self._follow(self._add(operator.getitem, function.__globals__, name, name), name)

    def guards(self, tracer: Tracer) -> tuple[Guards, str | None]:
        """Those for the values as they are now, and the name of one that `forward` has both used and changed."""
        used = [each for key, found in self._of_attribute.items() if self._lines[key] for each in found]
        read = [*used, *self._guards.values()]
        changed = [each.name for each in read if not each.holds() and _matters(each, tracer)]
        for t in tracer.bindings.outsiders():
            self._add(_data, t, None, self._known.get(id(t), (t, "a tensor from outside the model"))[1])
        changed += [name for t, name in self._known.values() if _was_advanced(t, tracer)]
        for name, part in self._module.named_modules():
            for table in _OF_TORCH - {"training"}:
                entries = vars(part).get(table, {})
                self._add(_length, entries, None, f"{name or 'self'}.{table}")
                # The values of weights reach the device as PopTorch has it, by `copyWeightsToDevice`.
                for key in entries if table != "_buffers" else ():
                    self._add(operator.getitem, entries, key, f"{name or 'self'}.{table}[{key!r}]")
        now = [each._replace(value=each.now()) for each in [*used, *self._guards.values()]]
        return Guards(now), next(iter(changed), self._draws.found)


def _guard(read: Any, owner: Any, key: Any, name: str) -> Guard:
    guard = Guard(read, owner, key, None, name)
    return guard._replace(value=guard.now())


def _restore(kind: type, name: str, method: Any) -> None:
    type.__delattr__(kind, name) if method is None else type.__setattr__(kind, name, method)


def _was_advanced(t: Any, tracer: Tracer) -> bool:
    """Whether it is a tensor on the host that `forward` wrote, and also used."""
    return any(t is written for written, _ in tracer.overwritten) and tracer.bindings.was_read(t)


def _matters(guard: Guard, tracer: Tracer) -> bool:
    """Whether the next call could differ, now that `forward` has made this change."""
    new = guard.owner if guard.read is _length else guard.now()
    tensors = [t for t in tensors_in(new) if is_stand_in(t)]
    if not tensors:
        return True
    olds = [t for t in tensors_in(guard.value) if not is_stand_in(t) or tracer.bindings.has_seen(t)]
    if any(map(tracer.bindings.has_seen, olds)):
        raise Error(
            f"{guard.name} is read, and then given a tensor of the device, when calling the forward method. "
            "The next call would not see it; keep it in a buffer, or return it."
        )
    # A second trace shows whether it is state, which raises when it is used, or only a record of the last call.
    was_kept = any(is_stand_in(t) and not tracer.bindings.has_seen(t) for t in tensors_in([guard.value, new]))
    return not was_kept and any(map(tracer.follows_arguments, tensors))
