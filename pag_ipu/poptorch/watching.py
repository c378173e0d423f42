"""Lends a module stand-ins for one run of `forward`, and finds what that run did to it."""

from __future__ import annotations

import contextlib
import numbers
from collections import Counter, OrderedDict
from typing import Any, Callable, Iterator, Mapping, NamedTuple
from unittest import mock

import torch
from torch.nn.modules import module as torch_modules

from pag_ipu.poptorch.errors import Error, module_line
from pag_ipu.poptorch.gradients import module_hook_reason, refuse_gradient
from pag_ipu.poptorch.stand_ins import is_stand_in, tensors_in
from pag_ipu.poptorch.structures import tensors_of
from pag_ipu.poptorch.tracer import Tracer

_TABLES = ("_parameters", "_buffers", "_modules")
# A library may add hooks in its first call, and note that in an attribute. Both stay, or both go.
_FORWARD_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
_BACKWARD_HOOKS = ("_backward_hooks", "_backward_pre_hooks")


class _Before(NamedTuple):
    name: str
    attributes: dict[str, Any]
    tables: dict[str, dict[str, Any]]


class Watch:
    """`stand_ins` has, by the id of each parameter and buffer, what takes its place."""

    def __init__(self, module: torch.nn.Module, tracer: Tracer, stand_ins: Mapping[int, torch.Tensor]) -> None:
        self._tracer, self._stand_ins = tracer, stand_ins
        tables = _TABLES + _FORWARD_HOOKS
        self._before = {
            part: _Before(name, dict(vars(part)), {table: dict(vars(part)[table]) for table in tables})
            for name, part in module.named_modules()
        }
        # For each attribute, by its module's id and its name: whether it was read before it was set, and where set.
        self._read_first: dict[tuple[int, str], bool] = {}
        self._lines: dict[tuple[int, str], str] = {}
        self._kept: list[tuple[torch.nn.Module, str, Any]] = []

    @contextlib.contextmanager
    def lending(self, modes: Mapping[torch.nn.Module, bool], keeps_changes: bool) -> Iterator[None]:
        """Afterwards the module is as it was, but with `keeps_changes` for what was done to plain attributes."""
        try:
            with contextlib.ExitStack() as stack:
                for part, before in self._before.items():
                    vars(part)["training"] = modes.get(part, part.training)
                    for table in ("_parameters", "_buffers"):
                        vars(part)[table].update(self._lent(before.tables[table]))
                    self._refuse_backward_hooks(part, stack)
                for table in _BACKWARD_HOOKS:
                    stack.enter_context(mock.patch.object(torch_modules, f"_global{table}", {}, create=True))
                self._listen(stack)
                yield
        except BaseException:
            keeps_changes = False
            raise
        finally:
            for part, before in self._before.items():
                vars(part).clear()
                vars(part).update(before.attributes)
                for table in _TABLES if keeps_changes else before.tables:
                    vars(part)[table].clear()
                    vars(part)[table].update(before.tables[table])
            for part, name, value in self._kept if keeps_changes else ():
                vars(part)[name] = value
            for t, data in () if keeps_changes else reversed(self._tracer.overwritten):
                t.data.resize_as_(data).copy_(data)

    def _lent(self, entries: Mapping[str, Any]) -> dict[str, Any]:
        return {name: self._stand_ins.get(id(t), t) for name, t in entries.items()}

    def _refuse_backward_hooks(self, part: torch.nn.Module, stack: contextlib.ExitStack) -> None:
        """They are set aside, and are an error only if a gradient would have reached them."""
        tables = [vars(part).get(name, {}) for name in _BACKWARD_HOOKS]
        tables += [getattr(torch_modules, f"_global{name}", {}) for name in _BACKWARD_HOOKS]
        hooks = [hook for table in tables for hook in table.values()]

        def refuse(module: Any, args: Any, result: Any) -> None:
            for t in tensors_of(result):
                if t.requires_grad:
                    refuse_gradient(self._tracer.read(t), module_hook_reason(hooks[0]))

        if hooks:
            vars(part).update({name: OrderedDict() for name in _BACKWARD_HOOKS})
            stack.enter_context(part.register_forward_hook(refuse))

    def _listen(self, stack: contextlib.ExitStack) -> None:
        read = torch.nn.Module.__getattribute__

        def __getattribute__(part: Any, name: str) -> Any:
            self._read_first.setdefault((id(part), name), True)
            return read(part, name)

        def noting(method: Callable[..., Any]) -> Callable[..., Any]:
            def __setattr__(part: Any, name: str, *args: Any, **kwargs: Any) -> Any:
                self._read_first.setdefault((id(part), name), False)
                self._lines[id(part), name] = module_line()
                return method(part, name, *args, **kwargs)

            __setattr__.__wrapped__ = method  # type: ignore[attr-defined]
            return __setattr__

        stack.enter_context(mock.patch.object(torch.nn.Module, "__getattribute__", __getattribute__))
        for name in ("__setattr__", "__delattr__", "register_buffer", "register_parameter", "add_module"):
            stack.enter_context(mock.patch.object(torch.nn.Module, name, noting(getattr(torch.nn.Module, name))))

    def check(self) -> dict[int, torch.Tensor]:
        """Call it when `forward` has returned. It gives, by the id of each buffer, the tensor that is there now."""
        buffers = {}
        holders = Counter(id(t) for before in self._before.values() for t in before.tables["_buffers"].values())
        for part, before in self._before.items():
            self._check_parameters(part, before)
            for name, old in before.tables["_buffers"].items():
                if old is not None:
                    buffers[id(old)] = self._buffer(part, name, old, holders[id(old)] > 1)
            for name, new in part._buffers.items():
                if before.tables["_buffers"].get(name) is None and self._tracer.bindings.is_traced(new):
                    raise self._error("Buffer", part, name, "is made", "Register it before, with its shape.")
            for name, new in vars(part).items():
                if name not in ("training", *_BACKWARD_HOOKS) and new is not before.attributes.get(name):
                    self._check_attribute(part, name, before.attributes.get(name), new)
            for name in _BACKWARD_HOOKS:
                if vars(part).get(name):
                    raise Error(module_hook_reason(next(iter(vars(part)[name].values()))))
        return buffers

    def _error(self, kind: str, part: torch.nn.Module, name: str, what: str, advice: str = "") -> Error:
        path = ".".join(filter(None, [self._before[part].name, name]))
        line = self._lines.get((id(part), name))
        # Programs match PopTorch's words.
        return Error(f"{kind} {path} {what} when calling the forward method. {advice}" + f" (at {line})" * bool(line))

    def _check_parameters(self, part: torch.nn.Module, before: _Before) -> None:
        lent = self._lent(before.tables["_parameters"])
        for name in {**lent, **part._parameters}:
            if part._parameters.get(name) is not lent.get(name):
                what = "is reassigned within" if part._parameters.get(name) is not None else "is removed from"
                raise self._error("Parameter", part, name, f"{what} the model", "Only the optimiser may change it.")
        for name, child in part._modules.items():
            if child is not None and child not in self._before and any(not is_stand_in(t) for t in child.parameters()):
                raise self._error("Module", part, name, "is made", "Its parameters would not be trained.")

    def _buffer(self, part: torch.nn.Module, name: str, old: torch.Tensor, is_shared: bool) -> torch.Tensor:
        new, lent = part._buffers.get(name), self._stand_ins[id(old)]
        if new is None:
            raise self._error("Buffer", part, name, "is removed from the model")
        if new is not lent and (is_shared or (new.shape, new.dtype) != (lent.shape, lent.dtype)):
            advice = f"It must keep its shape and dtype, and be in one module only; use self.{name}.copy_(src)."
            raise self._error("Buffer", part, name, "is reassigned within the model", advice)
        return new

    def _check_attribute(self, part: torch.nn.Module, name: str, old: Any, new: Any) -> None:
        """As in PopTorch, `forward` runs once, so a plain attribute cannot carry the device's data between calls."""
        bindings, lent = self._tracer.bindings, set(map(id, self._stand_ins.values()))
        traced = [t for t in tensors_in(new) if is_stand_in(t) or bindings.is_traced(t)]
        if traced and all(id(t) in lent for t in traced):
            return
        was_read = self._read_first.get((id(part), name), False)
        if traced and was_read:
            advice = "The next call would not see it; keep it in a buffer, or return it."
            error = self._error("Attribute", part, name, "is read, and then given a tensor of the device,", advice)
            # One that is made from the weights alone is a cache, and each call makes it again.
            is_state = old is None and any(map(self._tracer.follows_arguments, traced))
            if is_state or isinstance(old, numbers.Number) or any(map(bindings.has_seen, tensors_in(old))):
                raise error
            return
        # One that has been written in place has only its old data.
        dead = {id(t): self._tracer.new(t, self._lines.get((id(part), name), "")) for t in traced if not is_stand_in(t)}
        self._kept.append((part, name, dead.get(id(new), new)))
