"""What a model says about gradients: `torch.autograd.grad`, its own backward functions, and hooks."""

from __future__ import annotations

import contextlib
import functools
from typing import Any, Callable, NoReturn, Sequence

import optree
import torch
from torch.autograd.function import FunctionCtx, _SingleLevelFunction

from pag_ipu import ops
from pag_ipu.control.custom import custom_vjp
from pag_ipu.core.primitive import or_zeros
from pag_ipu.core.record import current_record
from pag_ipu.core.reverse import ReversePass
from pag_ipu.core.tensor import Tensor
from pag_ipu.core.tracking import no_grad
from pag_ipu.poptorch.errors import Error, line_of, module_line
from pag_ipu.poptorch.recording import EMISSION, Emission, Recording, Symbol
from pag_ipu.poptorch.stand_ins import tensors_in
from pag_ipu.poptorch.tracer import Tracer

# Runs a function under a tracer.
Trace = Callable[[Tracer, Callable[[], Any]], Any]


def record_gradients(
    tracer: Tracer, roots: Sequence[Symbol], seeds: Sequence[Any], targets: Sequence[Symbol], create_graph: bool
) -> list[Symbol]:
    """The gradients of `targets`, by our own reverse walk. A seed of None is ones."""

    def emit(emission: Emission, seeds: Sequence[Tensor | None], *operands: Any) -> list[Tensor]:
        walk, xs = ReversePass(emission.tracker, current_record()), list(map(emission.read, targets))
        with contextlib.nullcontext() if create_graph else no_grad():
            for y, seed in zip(map(emission.read, roots), seeds):
                start = ops.ones_like(y) if seed is None else ops.cast(seed, y.dtype)
                walk.add(walk.record.localise(y._value), start)
            walk.run([x._value for x in xs])
            found = [walk.gradients[x._value].whole() if x._value in walk.gradients else None for x in xs]
            return [or_zeros(gradient, x) for gradient, x in zip(found, xs)]

    tracer.recording.watched += targets
    origin = tracer.origin("torch.autograd.grad")
    return tracer.record(origin, emit, (EMISSION, seeds, roots, targets), targets, tracked=True)


def grad(tracer: Tracer, outputs: Any, inputs: Any, grad_outputs: Any = None, **options: Any) -> tuple[Any, ...]:
    """`torch.autograd.grad`."""
    if options.get("is_grads_batched"):
        raise Error(f"torch.autograd.grad at {module_line()}: is_grads_batched is not supported")
    seeds = grad_outputs if isinstance(grad_outputs, (tuple, list)) else [grad_outputs] * len(outputs)
    if not all(t.requires_grad for t in (*outputs, *inputs)):
        raise RuntimeError("an output or an input does not require grad")
    if any(seed is None and output.numel() != 1 for output, seed in zip(outputs, seeds)):
        raise RuntimeError("an output that is not a scalar needs grad_outputs")
    with torch.enable_grad():
        roots, targets = list(map(tracer.read, outputs)), list(map(tracer.read, inputs))
    reached = tracer.recording.ancestors(roots).union(roots)
    if not reached.issuperset(targets) and not options.get("allow_unused"):
        raise RuntimeError("an input is not used in the graph; pass allow_unused=True if that is meant")
    create_graph = bool(options.get("create_graph"))
    return tuple(
        tracer.tensor_for(gradient, create_graph) if target in reached or options.get("materialize_grads") else None
        for target, gradient in zip(targets, record_gradients(tracer, roots, seeds, targets, create_graph))
    )


def _deferred(trace: Trace, tracer: Tracer, function: Callable[[Tracer], Sequence[Any]]) -> Callable[..., list[Any]]:
    """Torch code that only a backward pass runs, as `f(emission, tensors)`. It is traced when first needed.

    `function` makes the recording's inputs, and gives tensors or None.
    """
    parent = tracer.recording

    @functools.lru_cache(maxsize=None)
    def recorded() -> tuple[Recording, list[bool]]:
        inner = Tracer(tracer, parent)

        def run() -> list[bool]:
            results = function(inner)
            inner.recording.finish([inner.read(t) for t in results if t is not None])
            return [t is not None for t in results]

        with torch.inference_mode(False), torch.enable_grad():
            return inner.recording, trace(inner, run)

    def call(emission: Emission, inputs: Sequence[Tensor]) -> list[Tensor | None]:
        recording, present = recorded()
        results = iter(emission.call(recording, inputs))
        return [next(results) if is_present else None for is_present in present]

    return call


def add_hook(trace: Trace, tracer: Tracer, symbol: Symbol, hook: Callable[[torch.Tensor], Any]) -> Callable[[], None]:
    """`Tensor.register_hook`. It gives what removes the hook."""
    call = _deferred(trace, tracer, lambda inner: [hook(inner.tensor_for(inner.recording.new_input(symbol)))])

    def run(emission: Emission, gradient: Tensor) -> Tensor | None:
        return call(emission, [gradient])[0]

    symbol.hooks.append(run)
    return lambda: symbol.hooks.remove(run) if run in symbol.hooks else None


def refuse_gradient(symbol: Symbol, reason: str) -> None:
    """Make it an error to differentiate through `symbol`."""

    def refuse(emission: Emission, gradient: Tensor) -> NoReturn:
        raise Error(reason)

    if symbol.dtype.is_floating_point:
        symbol.hooks.append(refuse)


def module_hook_reason(hook: Any) -> str:
    return (
        f"the module's backward hook at {line_of(hook)} cannot run on the device; "
        "use Tensor.register_hook or a torch.autograd.Function"
    )


class _Context(FunctionCtx):
    to_save: Any = ()
    non_differentiable: Any = ()
    dirty_tensors: Any = ()
    needs_input_grad: tuple[bool, ...]

    @property
    def saved_tensors(self) -> tuple[Any, ...]:
        return tuple(self.to_save)


def apply_function(trace: Trace, tracer: Tracer, cls: Any, *args: Any, **kwargs: Any) -> Any:
    """`Function.apply`, with its own backward as the gradient."""
    places = [place for place, argument in enumerate(args) if isinstance(argument, torch.Tensor)]
    inputs = [tracer.read(args[place]) for place in places]
    context = _Context()
    context.needs_input_grad = tuple(isinstance(x, torch.Tensor) and x.requires_grad for x in args)
    with torch.no_grad():
        if cls.setup_context is _SingleLevelFunction.setup_context:
            result = cls.forward(context, *args, **kwargs)
        else:
            result = cls.forward(*args, **kwargs)
            cls.setup_context(context, args, result)
    if not torch.is_grad_enabled() or not any(context.needs_input_grad):
        return result
    leaves, structure = optree.tree_flatten(result, none_is_leaf=True)
    outputs, kept = tensors_in(leaves), list(filter(tracer.bindings.is_traced, tensors_in(vars(context))))

    def backward(inner: Tracer) -> list[Any]:
        new_input = inner.recording.new_input
        seeds = [inner.tensor_for(new_input(t)) if isinstance(t, torch.Tensor) else None for t in leaves]
        # Later bindings win: a saved output or input stays attached to its graph, as in torch.
        for t in [*kept, *outputs, *[args[place] for place in places]]:
            inner.bindings.bind(t, new_input(t))
        parts = (cls.vjp if cls.backward is _SingleLevelFunction.backward else cls.backward)(context, *seeds)
        return [(parts if isinstance(parts, tuple) else (parts,))[place] for place in places]

    call = _deferred(trace, tracer, backward)

    def emit(emission: Emission, inputs: Sequence[Tensor], saved: Sequence[Tensor], values: Sequence[Tensor]) -> Any:
        def rule(gradients: Sequence[Tensor], out: Sequence[Tensor], *given: Tensor) -> tuple[Any, ...]:
            parts = call(emission, [*gradients, *given[len(places) :], *out, *given[: len(places)]])
            return tuple(None if part is None else ops.cast(part, x.dtype) for part, x in zip(parts, given))

        def forward(*operands: Tensor) -> tuple[Tensor, ...]:
            return tuple(map(ops.stop_gradient, values))

        forward.__name__ = cls.__name__
        rules = {tuple(range(len(places))): rule, tuple(range(len(places), len(places) + len(saved))): None}
        return custom_vjp(forward, rules)(*inputs, *saved)

    replaced = {}
    attached = tracer.record(tracer.origin(cls.__name__), emit, (EMISSION, inputs, kept, outputs), outputs)
    for t, symbol in zip(outputs, attached):
        if any(t is dirty for dirty in context.dirty_tensors):
            tracer.write(t, symbol, tracked=True)
        elif not any(t is constant for constant in context.non_differentiable):
            replaced[id(t)] = tracer.tensor_for(symbol, True)
    return structure.unflatten([replaced.get(id(leaf), leaf) for leaf in leaves])
