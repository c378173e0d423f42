"""Runs torch code on example tensors, and emits our op for each ATen op that depends on an input."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from typing import Any, Callable, Iterator

import numpy as np
import optree
import torch
from torch._decomp import decomposition_table
from torch.utils._python_dispatch import TorchDispatchMode

from pag_ipu import ops
from pag_ipu.core.origin import Origin, attributed, placed
from pag_ipu.core.primitive import alias
from pag_ipu.core.record import Tracker, Value, current_record
from pag_ipu.core.tensor import Tensor
from pag_ipu.core.tracking import no_grad
from pag_ipu.ops.operands import as_tensor
from pag_ipu.ops.placement import move
from pag_ipu.poptorch.bindings import Bindings, dtype_of
from pag_ipu.poptorch.errors import Error
from pag_ipu.poptorch.rules import RULES, Rule

_OURS, _TORCH = os.path.dirname(os.path.dirname(__file__)) + os.sep, os.path.dirname(torch.__file__) + os.sep
_PLACEMENT = frozenset(["layout", "device", "pin_memory", "memory_format", "non_blocking", "generator", "out"])
_READS_DATA = frozenset(
    ["_local_scalar_dense", "item", "equal", "is_nonzero", "allclose", "nonzero", "masked_select", "_unique2"]
)
# Their results depend on their argument's shape alone.
_LIKE = frozenset(
    ["empty_like", "zeros_like", "ones_like", "full_like"]
    + ["new_empty", "new_zeros", "new_ones", "new_full", "new_empty_strided"]
)

_running: list[Tracer] = []


def running() -> Tracer | None:
    return _running[-1] if _running and not _running[-1].is_suspended else None


def module_line() -> str:
    """The innermost line that is neither ours nor torch's, and failing that the one in a module of torch's."""
    frame: Any = sys._getframe(1)
    in_torch = ""
    while frame is not None and frame.f_code is not Tracer.run.__code__:
        name = frame.f_code.co_filename
        if not name.startswith((_OURS, _TORCH, os.path.dirname(optree.__file__), contextlib.__file__)):
            return f"{name}:{frame.f_lineno}"
        in_torch = in_torch or f"{name}:{frame.f_lineno}" * (frame.f_code.co_name == "forward")
        frame = frame.f_back
    return in_torch or "a line that is not known"


def tensors_in(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in optree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def data_dependence(what: str) -> Error:
    return Error(
        f"{what} at {module_line()} needs the data of a tensor, which is not known while the graph is built; "
        "use torch.where, poptorch.cond or poptorch.for_loop"
    )


class Tracer(TorchDispatchMode):
    """Attributes:
    tracker: follows whatever requires grad in torch, for a `torch.autograd.grad` inside the model.
    losses: the values that have been marked as losses.
    ipu: where the next op goes, once a block has been opened.
    """

    def __init__(self, outer: Tracer | None = None) -> None:
        super().__init__()
        self.bindings: Bindings = Bindings(outer.bindings if outer else None)
        self.tracker = Tracker(saves=False)
        self.losses: list[Value] = []
        self.ipu: int | None = None
        self.blocks: dict[str, int] = {}
        self.read_only: set[int] = set()
        self.is_suspended = False
        self._unsupported: dict[tuple[str, str], None] = {}
        self._decomposing: list[Any] = []
        self._copies: dict[tuple[Value, int], Tensor] = {}

    def run(self, function: Callable[[], Any], intercepting: Any) -> Any:
        _running.append(self)
        try:
            with intercepting, self:
                result = function()
        finally:
            _running.pop()
            self.tracker.closed = True
        if self._unsupported:
            raise Error(
                "these ATen ops have no rule:\n"
                + "".join(f"  {name} at {line}\n" for name, line in self._unsupported)
                + 'Give each one with poptorch.register_rule("name", rule), where rule takes the op\'s arguments, '
                "with pag_ipu Tensors in place of torch's, and is written in pag_ipu.ops."
            )
        return result

    @contextlib.contextmanager
    def suspended(self, on: bool = True) -> Iterator[None]:
        """Let torch run unseen."""
        outer, self.is_suspended = self.is_suspended, on
        try:
            yield
        finally:
            self.is_suspended = outer

    @contextlib.contextmanager
    def emitting(self, name: str, tracked: bool | None = None) -> Iterator[None]:
        tracked = torch.is_grad_enabled() if tracked is None else tracked
        detaching = contextlib.nullcontext() if tracked else no_grad()
        with self.suspended(), attributed(Origin(name, module_line())), placed(self.ipu), detaching:
            yield

    def read(self, t: torch.Tensor) -> Tensor:
        """The value of a torch tensor, on the current IPU."""
        bindings = self.bindings
        if t.requires_grad and torch.is_grad_enabled() and self.tracker not in bindings.read(t)._value.trackers:
            leaf = alias(bindings.read(t))
            self.tracker.start_at(leaf._value)
            if bindings.entry(t).parent is not None or not bindings.is_traced(t):
                bindings.bind(t, leaf)
            elif bindings.read(t)._value.record is current_record():
                bindings.entry(t).value = leaf
        x = bindings.read(t)
        value = current_record().localise(x._value)
        if self.ipu is None or value.ipu in (None, self.ipu):
            return x
        if not torch.is_grad_enabled():
            return move(x, self.ipu, value.ipu)
        if (value, self.ipu) not in self._copies:
            self._copies[value, self.ipu] = move(x, self.ipu, value.ipu)
        return as_tensor(self._copies[value, self.ipu])

    def ours(self, tree: Any) -> Any:
        return optree.tree_map(lambda leaf: self.read(leaf) if isinstance(leaf, torch.Tensor) else leaf, tree)

    def substitute(
        self, name: str, ours: Callable[..., Any], theirs: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        """The results of `theirs`, which is not traced, standing for those of `ours`."""
        with self.emitting(name):
            our_args, our_kwargs = self.ours((args, kwargs))
            results = theirs(*args, **kwargs)
            self._bind_results(results, ours(*our_args, **our_kwargs))
        return results

    def _bind_results(self, results: Any, values: Any) -> None:
        """A rule may leave out the last results, which only torch's own backward reads."""
        for t, value in zip(tensors_in(results), optree.tree_leaves(values)):
            self.bindings.bind(t, _conformed(value, t.shape, t.dtype))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.is_suspended:
            return func(*args, **kwargs)
        schema = func._schema
        name = schema.name.split("::")[1]
        targets = [
            kwargs.get(argument.name) if argument.kwarg_only else args[place]
            for place, argument in enumerate(schema.arguments)
            if argument.alias_info is not None and argument.alias_info.is_write
        ]
        functional = name[:-1] if targets and name.endswith("_") and not name.endswith("__") else name
        rule = RULES.get(functional)
        if rule is not None and rule.is_view and (not targets or functional != name):
            return self._view(func, name, rule, args, kwargs)
        operands = tensors_in((args, kwargs))
        is_input = [self.bindings.is_traced(t) or (t.requires_grad and torch.is_grad_enabled()) for t in operands]
        if name in _LIKE or not (any(is_input) or torch.Tag.nondeterministic_seeded in func.tags):
            return func(*args, **kwargs)
        if name in _READS_DATA:
            raise data_dependence(f"aten.{name}, as Python's `if` and .item() call it,")
        if any(t.untyped_storage()._cdata in self.read_only for t in tensors_in(targets)):
            raise Error(f"aten.{name} at {module_line()} writes to a parameter; only the optimiser may do that")
        if rule is None or not rule.accepts(func):
            return self._decompose(func, args, kwargs, tensors_in(targets))
        return self._apply(func, name, rule, args, kwargs, tensors_in(targets))

    def _apply(self, func: Any, name: str, rule: Rule, args: Any, kwargs: Any, targets: list[torch.Tensor]) -> Any:
        given = tensors_in(args)
        with self.emitting(f"aten.{name}"):
            for t in targets or [given[place] for place in rule.may_write(args)]:
                self.bindings.prepare_write(t)
            our_args, our_kwargs = self.ours((args, {key: x for key, x in kwargs.items() if key not in _PLACEMENT}))
            handles = [x for x in optree.tree_leaves(our_args) if isinstance(x, Tensor)]
            before = [x._value for x in handles]
            results = func(*args, **kwargs)
            values = rule.apply(args, results, our_args, our_kwargs)
            if not targets:
                self._bind_results(results, values)
            written = [(t, _conformed(x, t.shape, t.dtype)) for t, x in zip(targets, optree.tree_leaves(values))]
        written += [(t, x) for t, x, old in zip(given, handles, before) if x._value is not old]
        with self.emitting(f"aten.{name}", tracked=True):
            for t, value in written:
                self.bindings.write(t, value, torch.is_grad_enabled())
        return results

    def _view(self, func: Any, name: str, rule: Rule, args: Any, kwargs: Any) -> Any:
        """A view is emitted when it is read, since its base may be written first."""
        source, tracked = args[0], torch.is_grad_enabled() and not name.startswith("detach")
        if source.requires_grad and tracked:
            with self.emitting(f"aten.{name}"):
                self.read(source)
        parent, origin = self.bindings.entry(source), Origin(f"aten.{name}", module_line())
        results = func(*args, **kwargs)
        like = optree.tree_map(lambda t: torch.empty(t.shape, dtype=t.dtype, device="meta"), results)
        latest: dict[Any, list[Tensor]] = {}

        def view(place: int, x: Tensor) -> Tensor:
            key = x._value, current_record()
            if key not in latest:
                with attributed(origin), placed(current_record().localise(x._value).ipu), self.suspended():
                    x = x if tracked else ops.stop_gradient(x)
                    latest[key] = optree.tree_leaves(rule.apply(args, like, (x, *args[1:]), {}))
            return latest[key][place]

        for place, t in enumerate(tensors_in(results)):
            self.bindings.bind_view(t, parent, functools.partial(view, place), not tracked)
        return results

    def _decompose(self, func: Any, args: Any, kwargs: Any, targets: list[torch.Tensor]) -> Any:
        for decomposition in () if func in self._decomposing else (func.decompose, decomposition_table.get(func)):
            self._decomposing.append(func)
            try:
                with self:
                    results = decomposition(*args, **kwargs) if decomposition else NotImplemented
            finally:
                self._decomposing.pop()
            if results is not NotImplemented:
                return results
        self._unsupported[str((self._decomposing or [func])[0].overloadpacket), module_line()] = None
        # Zeros stand in, so that every op without a rule is found in one pass.
        with self.emitting("unsupported"):
            results = func(*args, **kwargs)
            for t in tensors_in(results):
                self.bindings.bind(t, ops.zeros(t.shape, np.float32 if t.is_complex() else dtype_of(t.dtype)))
        return results


def _conformed(value: Any, shape: Any, dtype: torch.dtype) -> Tensor:
    x = ops.cast(value, dtype_of(dtype))
    return ops.reshape(x, shape) if x.size == shape.numel() else ops.broadcast_to(x, shape)
