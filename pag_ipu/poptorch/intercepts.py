"""What ATen ops do not show: losses, whole recurrent layers, `torch.autograd.grad`, and custom backward functions."""

from __future__ import annotations

import contextlib
import functools
from typing import Any, Callable, Iterator, Sequence
from unittest import mock

import optree
import torch
from torch.autograd.function import FunctionCtx, _SingleLevelFunction
from torch.overrides import TorchFunctionMode

from pag_ipu import ops
from pag_ipu.control.custom import custom_vjp
from pag_ipu.core.primitive import or_zeros
from pag_ipu.core.record import current_record
from pag_ipu.core.reverse import ReversePass
from pag_ipu.core.tensor import Tensor
from pag_ipu.core.tracking import no_grad
from pag_ipu.poptorch.ctc import ctc_loss
from pag_ipu.poptorch.errors import Error
from pag_ipu.poptorch.recurrent import CELLS, recurrent
from pag_ipu.poptorch.tracer import Tracer, data_dependence, module_line, running, tensors_in

_OTHER_LOSSES = ("cross_entropy", "kl_div", "binary_cross_entropy", "binary_cross_entropy_with_logits")


def trace(tracer: Tracer, function: Callable[[], Any]) -> Any:
    return tracer.run(function, _intercepting())


@contextlib.contextmanager
def _intercepting() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        # Every `Function.apply` ends here, even one that was bound to a name long ago.
        stack.enter_context(mock.patch.object(_SingleLevelFunction, "apply", classmethod(_apply_function)))
        # Libraries such as transformers skip their looks at the data when they see this, as under torch.export.
        if hasattr(getattr(torch, "compiler", None), "_is_compiling_flag"):
            stack.enter_context(mock.patch.object(torch.compiler, "_is_compiling_flag", True))
        stack.enter_context(torch.random.fork_rng(devices=[]))
        stack.enter_context(_Calls())
        yield


class _Calls(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tracer, name, kwargs = running(), getattr(func, "__name__", ""), kwargs or {}
        if tracer is None:
            return func(*args, **kwargs)
        if name in ("tolist", "numpy", "__array__") and tracer.bindings.is_traced(args[0]):
            raise data_dependence(f".{name}()")
        if name in ("tensor", "as_tensor", "new_tensor"):
            data = kwargs["data"] if "data" in kwargs else args[name == "new_tensor"]
            if not isinstance(data, torch.Tensor) and any(map(tracer.bindings.is_traced, tensors_in(data))):
                raise data_dependence(f"torch.{name}() of a list of tensors, unlike torch.stack,")
        if name in ("backward", "register_hook"):
            raise Error(f".{name}() at {module_line()} cannot be traced; use torch.autograd.grad or a Function")
        if func is torch.autograd.grad:
            return _grad(tracer, *args, **kwargs)
        if name in CELLS and func is getattr(torch, name):
            if isinstance(args[3], (list, tuple)):
                raise data_dependence("a PackedSequence")
            return tracer.substitute(name, functools.partial(recurrent, CELLS[name]), func, *args)
        if name == "one_hot" and tracer.bindings.is_traced(args[0]):
            if [*args[1:], *kwargs.values(), -1][0] < 0:
                raise data_dependence("one_hot without num_classes")
            return tracer.substitute(name, ops.one_hot, func, *args, **kwargs)
        # Torch reads the lengths of a CTC loss on the host, where they would be frozen.
        is_ctc = func is torch.nn.functional.ctc_loss
        result = tracer.substitute(name, ctc_loss, func, *args, **kwargs) if is_ctc else func(*args, **kwargs)
        if (name.endswith("_loss") or name in _OTHER_LOSSES) and isinstance(result, torch.Tensor):
            mark_loss(tracer, result)
        return result


def mark_loss(tracer: Tracer, loss: torch.Tensor) -> None:
    with tracer.emitting("loss"):
        tracer.losses.append(tracer.bindings.read(loss)._value)


def fresh_like(t: torch.Tensor, requires_grad: bool) -> torch.Tensor:
    """A copy that is no leaf, so that it may be written in place."""
    with torch.enable_grad():
        return t.detach().requires_grad_(requires_grad and t.is_floating_point()).clone()


def _grad(tracer: Tracer, outputs: Any, inputs: Any, grad_outputs: Any = None, **options: Any) -> tuple[Any, ...]:
    """`torch.autograd.grad`, by our own reverse walk."""
    if options.get("is_grads_batched"):
        raise Error(f"torch.autograd.grad at {module_line()}: is_grads_batched is not supported")
    seeds = grad_outputs if isinstance(grad_outputs, (tuple, list)) else [grad_outputs] * len(outputs)
    create_graph = bool(options.get("create_graph"))
    with tracer.emitting("torch.autograd.grad", tracked=True):
        if not all(t.requires_grad for t in (*outputs, *inputs)):
            raise RuntimeError("an output or an input does not require grad")
        walk, targets = ReversePass(tracer.tracker, current_record()), [tracer.bindings.read(t)._value for t in inputs]
        with contextlib.nullcontext() if create_graph else no_grad():
            for output, seed in zip(outputs, seeds):
                if seed is None and output.numel() != 1:
                    raise RuntimeError("an output that is not a scalar needs grad_outputs")
                y = tracer.bindings.read(output)
                start = ops.ones_like(y) if seed is None else ops.cast(tracer.read(seed), y.dtype)
                walk.add(walk.record.localise(y._value), start)
            walk.run(targets)
            found = [walk.gradients[target].whole() if target in walk.gradients else None for target in targets]
        results: list[Any] = []
        for t, gradient in zip(inputs, found):
            if gradient is None and not options.get("allow_unused"):
                raise RuntimeError("an input is not used in the graph; pass allow_unused=True if that is meant")
            absent = gradient is None and not options.get("materialize_grads")
            results.append(None if absent else fresh_like(t, create_graph))
            if not absent:
                tracer.bindings.bind(results[-1], or_zeros(gradient, tracer.bindings.read(t)))
    return tuple(results)


class _Context(FunctionCtx):
    to_save: Any = ()
    non_differentiable: Any = ()
    dirty_tensors: Any = ()
    needs_input_grad: tuple[bool, ...]

    @property
    def saved_tensors(self) -> tuple[Any, ...]:
        return tuple(self.to_save)


def _apply_function(cls: Any, *args: Any, **kwargs: Any) -> Any:
    tracer = running()
    if tracer is None:
        return super(_SingleLevelFunction, cls).apply(*args, **kwargs)
    places = [place for place, argument in enumerate(args) if isinstance(argument, torch.Tensor)]
    with tracer.emitting(cls.__name__):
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

    def rule(gradients: Sequence[Tensor], out: Sequence[Tensor], *given: Tensor) -> tuple[Any, ...]:
        inner = Tracer(tracer)
        # Later bindings win: a saved output or input stays attached to its graph, as in torch.
        for t, x in [*zip(kept, given[len(places) :]), *zip(outputs, out), *zip([args[i] for i in places], given)]:
            inner.bindings.bind(t, x)
        return _run_backward(inner, cls, context, leaves, gradients, places)

    with tracer.emitting(cls.__name__):
        values = tuple(ops.stop_gradient(tracer.read(t)) for t in outputs)
        rules = {tuple(range(len(places))): rule, tuple(range(len(places), len(places) + len(kept))): None}
        attached = custom_vjp(_named(lambda *_: values, cls.__name__), rules)(*inputs, *map(tracer.read, kept))
        replaced = {}
        for t, value in zip(outputs, attached):
            if any(t is dirty for dirty in context.dirty_tensors):
                tracer.bindings.write(t, value, tracked=True)
            elif not any(t is constant for constant in context.non_differentiable):
                replaced[id(t)] = fresh_like(t, True)
                tracer.bindings.bind(replaced[id(t)], value)
    return structure.unflatten([replaced.get(id(leaf), leaf) for leaf in leaves])


def _named(function: Callable[..., Any], name: str) -> Callable[..., Any]:
    function.__name__ = name
    return function


def _run_backward(
    tracer: Tracer,
    cls: Any,
    context: _Context,
    results: Sequence[Any],
    gradients: Sequence[Tensor],
    places: Sequence[int],
) -> tuple[Any, ...]:
    def backward() -> tuple[Any, ...]:
        with tracer.suspended():
            seeds = [torch.ones_like(t) if isinstance(t, torch.Tensor) else None for t in results]
        for seed, gradient in zip(tensors_in(seeds), gradients):
            tracer.bindings.bind(seed, gradient)
        with torch.enable_grad():
            parts = (cls.vjp if cls.backward is _SingleLevelFunction.backward else cls.backward)(context, *seeds)
        parts = parts if isinstance(parts, tuple) else (parts,)
        with tracer.emitting(f"{cls.__name__}.backward", tracked=True):
            return tuple(None if parts[place] is None else tracer.bindings.read(parts[place]) for place in places)

    return trace(tracer, backward)
