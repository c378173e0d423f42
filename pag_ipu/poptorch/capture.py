"""One run of a module's `forward`, as a recording with its parameters, buffers and arguments as the inputs."""

from __future__ import annotations

import functools
import itertools
import math
from dataclasses import dataclass
from typing import Any, Callable, Mapping, NamedTuple, Sequence

import numpy as np
import torch

from pag_ipu.core.origin import attributed
from pag_ipu.core.tensor import Tensor
from pag_ipu.poptorch import staleness
from pag_ipu.poptorch.arguments import Changes
from pag_ipu.poptorch.errors import Error, line_of
from pag_ipu.poptorch.gradients import add_hook, refuse_gradient
from pag_ipu.poptorch.intercepts import trace
from pag_ipu.poptorch.recording import Emission, Recording, Symbol, to_numpy
from pag_ipu.poptorch.stand_ins import blank
from pag_ipu.poptorch.structures import rebuilt, tensors_of
from pag_ipu.poptorch.subclasses import require_plain
from pag_ipu.poptorch.tracer import Tracer
from pag_ipu.poptorch.watching import Watch


class Outcome(NamedTuple):
    """`changed` has the buffers that were written, by name, and `overwritten` the arguments, by their place among the
    tensors. `extras` is whatever else was asked for."""

    results: Any
    changed: Any
    overwritten: Any
    extras: Any


@dataclass
class Capture:
    """Attributes:
    weights: the names of the parameters and buffers that are inputs, in order. The arguments follow them.
    result: what `forward` returned, with stand-ins in it.
    symbols: the outcome, as symbols. The results end with the tensors that `changes` has made.
    changes: what `forward` did to the containers among its arguments.
    """

    recording: Recording
    weights: list[str]
    result: Any
    symbols: Outcome
    changes: Changes

    @functools.cached_property
    def first_ipus(self) -> dict[str, int]:
        """For each weight that is used, the IPU of the first block to do so."""
        found = {symbol: step.place.ipu or 0 for step in reversed(self.recording.steps) for symbol in step.operands}
        return {name: found[symbol] for name, symbol in zip(self.weights, self.recording.inputs) if symbol in found}

    @property
    def spans_ipus(self) -> bool:
        return any(step.place.ipu for step in self.recording.steps)

    def emit(self, weights: Mapping[str, Tensor], arguments: Sequence[Tensor]) -> Outcome:
        inputs = [*[weights[name] for name in self.weights], *arguments]
        with attributed(None):
            values = iter(Emission().run(self.recording, inputs))
        results = [next(values) for _ in self.symbols.results]
        return Outcome(results, *[{key: next(values) for key in part} for part in self.symbols[1:]])


def cut_evenly(recording: Recording) -> None:
    """Where the model marks nothing to recompute, keep only what crosses about sqrt(n) cuts among its n steps."""
    steps = recording.steps
    if len({step.place.stretch for step in steps}) == 1:
        length = math.isqrt(len(steps)) + 1
        steps[:] = [step._replace(place=step.place._replace(stretch=k // length)) for k, step in enumerate(steps)]
        recording.recomputed = set(range(steps[-1].place.stretch))


def modes_of(module: torch.nn.Module) -> dict[torch.nn.Module, bool]:
    return {part: part.training for part in module.modules()}


def weights_of(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    weights = {**dict(module.named_parameters()), **dict(module.named_buffers())}
    for name, t in weights.items():
        if torch.nn.parameter.is_lazy(t):
            raise Error(f"{name} belongs to a lazy module and has no shape yet; run the model once in torch first")
        require_plain(type(t), name)
    return weights


def _sharing_memory(weights: Mapping[str, torch.Tensor]) -> dict[str, str]:
    """For each weight that overlaps another, the other's name."""
    by_storage: dict[int, list[str]] = {}
    for name, t in [pair for pair in weights.items() if not pair[1].is_meta]:
        by_storage.setdefault(t.untyped_storage()._cdata, []).append(name)
    return {
        name: other
        for names in by_storage.values()
        for name, other in itertools.permutations(names, 2)
        if np.shares_memory(to_numpy(weights[name]), to_numpy(weights[other]))
    }


def capture(
    module: torch.nn.Module,
    arguments: Any,
    likes: Mapping[str, torch.Tensor],
    modes: Mapping[torch.nn.Module, bool],
    *,
    constants: Mapping[str, np.ndarray] = {},
    keeps_changes: bool = False,
    prepare: Callable[[Tracer], None] = lambda tracer: None,
    extras: Callable[[Tracer, Mapping[str, Symbol]], Mapping[Any, Symbol]] = lambda tracer, weights: {},
) -> Capture:
    """Run the module on stand-ins.

    Args:
        arguments: `(args, kwargs)`, of whose tensors only the shapes, dtypes and `requires_grad` matter.
        likes: the shape and dtype of each parameter, and of each buffer that is not among `constants`.
        keeps_changes: whether what `forward` does to plain attributes lasts.
        extras: is given the symbols of the weights when `forward` has returned, and gives further outputs.
    """
    tracer, weights = Tracer(), weights_of(module)
    staleness.refresh(weights.values())
    tracer.names = {id(part): name for name, part in module.named_modules()}
    prepare(tracer)
    with torch.inference_mode(False), torch.enable_grad():
        shared = _sharing_memory(weights)
        inputs = {name: tracer.recording.new_input(like) for name, like in likes.items()}
        lent = {name: _lend(tracer, name, weights[name], symbol, shared) for name, symbol in inputs.items()}
        for name, data in constants.items():
            lent[name] = torch.tensor(data)
            tracer.bindings.note_made(lent[name], tracer.recording)
        watch = Watch(module, tracer, {id(weights[name]): t for name, t in lent.items()})

        def forward() -> Capture:
            examples = tensors_of(arguments)
            symbols = tracer.arguments = list(map(tracer.recording.new_input, examples))
            given = [tracer.tensor_for(symbol, t.requires_grad) for symbol, t in zip(symbols, examples)]
            first = {**{name: tracer.bindings.read(lent[name], tracer.recording) for name in constants}, **inputs}
            args, kwargs = rebuilt(arguments, given)
            changes = Changes((args, kwargs), given)
            try:
                result = changes.collect(module(*args, **kwargs))
            finally:
                changes.undo()
            results = list(map(tracer.read, [*tensors_of(result), *(changes.made if keeps_changes else ())]))
            buffers = watch.check()
            if any(symbol.dtype.is_complex for symbol in results):
                raise Error("forward returns a complex tensor, and an IPU has none; return torch.view_as_real of it")
            now = {name: tracer.read(buffers[id(t)]) for name, t in weights.items() if id(t) in buffers}
            outcome = Outcome(
                results,
                {name: symbol for name, symbol in now.items() if not _is_same(symbol, first[name])},
                _overwritten(tracer, given, symbols),
                extras(tracer, inputs),
            )
            tracer.recording.finish([*results, *[symbol for part in outcome[1:] for symbol in part.values()]])
            tracer.recording.recomputed = tracer.placement.recomputed()
            return Capture(tracer.recording, list(inputs), result, outcome, changes)

        with watch.lending(modes, keeps_changes):
            return trace(tracer, forward)


def _lend(tracer: Tracer, name: str, t: torch.Tensor, symbol: Symbol, shared: Mapping[str, str]) -> torch.Tensor:
    is_parameter = isinstance(t, torch.nn.Parameter)
    lent = tracer.new(blank(symbol.shape, symbol.dtype), name, type(t))
    vars(lent).update({key: value for key, value in vars(t).items() if key not in vars(lent)})
    entry = tracer.bindings.bind(lent, symbol)
    if t.shape == lent.shape:
        tracer.bindings.bind_twin(t, entry)
    if is_parameter:
        entry.read_only = f"the parameter {name}; only the optimiser may do that"
        lent.requires_grad_(t.requires_grad and lent.is_floating_point())
        for hook in (t._backward_hooks or {}).values() if lent.requires_grad else ():
            add_hook(trace, tracer, symbol, hook)
        for hook in (getattr(t, "_post_accumulate_grad_hooks", None) or {}).values():
            refuse_gradient(symbol, f"the hook at {line_of(hook)} needs {name}.grad, which the device does not keep")
    if name in shared:
        reason = f"{name}, which shares its memory with {shared[name]}"
        entry.read_only = entry.read_only or f"{reason}; give both modules the same tensor"
        if lent.requires_grad:
            refuse_gradient(symbol, f"training would untie {reason}; give both modules the same Parameter")
    return lent


def _is_same(new: Symbol, old: Symbol) -> bool:
    if new.data is None or old.data is None:
        return new is old
    return to_numpy(new.data).tobytes() == to_numpy(old.data).tobytes()


def _overwritten(tracer: Tracer, given: Sequence[torch.Tensor], symbols: Sequence[Symbol]) -> dict[int, Symbol]:
    bases = [tracer.bindings.entry(t).base for t in given]
    return {
        place: base.symbol
        for place, (t, base, symbol) in enumerate(zip(given, bases, symbols))
        if base.tensor is t and base.symbol is not None and base.symbol is not symbol
    }
