"""PopTorch's functions for use inside `forward`. Outside a trace they run in plain torch."""

from __future__ import annotations

from typing import Any, Callable, Sequence

import torch

from pag_ipu.control import branches, scans
from pag_ipu.core.origin import attributed
from pag_ipu.core.tensor import Tensor
from pag_ipu.poptorch.errors import Error
from pag_ipu.poptorch.intercepts import fresh_like, mark_loss
from pag_ipu.poptorch.tracer import Tracer, running


def isRunningOnIpu() -> bool:
    """Whether the model is being traced for the device, and not run by torch."""
    return running() is not None


def identity_loss(x: torch.Tensor, reduction: str) -> torch.Tensor:
    """Mark `x`, after a "sum", a "mean" or "none", as the loss to train on."""
    if reduction not in ("sum", "mean", "none"):
        raise Error(f"the reduction must be 'sum', 'mean' or 'none', not {reduction!r}")
    loss, tracer = x if reduction == "none" else getattr(x, reduction)(), running()
    if tracer is not None:
        mark_loss(tracer, loss)
    return loss


def _listed(results: Any) -> list[torch.Tensor]:
    return list(results) if isinstance(results, (tuple, list)) else [results]


# Programs match PopTorch's words.
_WANTS_TENSORS = "poptorch.for_loop expects input tensors (inputs) to be a list of tensors."


def _check_inputs(inputs: Any) -> None:
    if not isinstance(inputs, list):
        raise ValueError(f"{_WANTS_TENSORS} (Object is not list): {type(inputs)}")
    for place, x in enumerate(inputs):
        if not isinstance(x, torch.Tensor):
            raise ValueError(f"{_WANTS_TENSORS} (Object contained in list at index {place} is not torch.tensor)")


def _as_body(tracer: Tracer, body: Callable[..., Any], examples: Sequence[Any], seen: list[Any]) -> Callable[..., Any]:
    """`body` as a function of our tensors, which stand for the tensors among `examples`. Its results go to `seen`."""

    def traced(values: Sequence[Tensor]) -> list[Tensor]:
        remaining, home = iter(values), tracer.ipu
        arguments = [fresh_like(x, True) if isinstance(x, torch.Tensor) else x for x in examples]
        for argument in arguments:
            if isinstance(argument, torch.Tensor):
                tracer.bindings.bind(argument, next(remaining))
        with tracer.suspended(False), attributed(None):
            seen[:] = _listed(body(*arguments))
        tracer.ipu = home if home is not None or tracer.ipu is None else 0
        with tracer.emitting("the body's result"):
            return list(map(tracer.read, seen))

    return traced


def _bound(tracer: Tracer, examples: Sequence[torch.Tensor], values: Sequence[Tensor]) -> list[torch.Tensor]:
    results = [fresh_like(t, t.requires_grad) for t in examples]
    for t, value in zip(results, values):
        tracer.bindings.bind(t, value)
    return results


def for_loop(count: int, body: Callable[..., Any], inputs: list[torch.Tensor]) -> list[torch.Tensor]:
    """Feed `body`'s results back to it `count` times, in a device loop. Unlike PopTorch's, it trains."""
    _check_inputs(inputs)
    tracer = running()
    if tracer is None:
        results = [x.clone() for x in inputs]
        for _ in range(count):
            results = _listed(body(*results))
        return results
    seen: list[torch.Tensor] = []
    step = _as_body(tracer, body, inputs, seen)
    with tracer.emitting("for_loop"):
        final, _ = scans.scan(lambda carry, _: (step(carry), None), tracer.ours(inputs), length=count)
        return _bound(tracer, seen, final)


def cond(
    condition: Any,
    then_body: Callable[..., Any],
    then_inps: Sequence[Any],
    else_body: Callable[..., Any],
    else_inps: Sequence[Any],
) -> list[torch.Tensor]:
    """The results of one body, chosen on the device. Unlike PopTorch's, it can be trained through."""
    tracer = running()
    if tracer is None:
        return _listed(then_body(*then_inps) if condition else else_body(*else_inps))
    seen: list[torch.Tensor] = []
    first, second = _as_body(tracer, then_body, then_inps, seen), _as_body(tracer, else_body, else_inps, seen)
    with tracer.emitting("cond"):
        operands = [[tracer.read(x) for x in each if isinstance(x, torch.Tensor)] for each in (then_inps, else_inps)]
        results = branches.cond(tracer.ours(condition), lambda a, b: first(a), lambda a, b: second(b), *operands)
        return _bound(tracer, [fresh_like(t, True) for t in seen], results)


def recomputationCheckpoint(*tensors: torch.Tensor) -> Any:
    """Its arguments. It marks them to be kept when a stage is recomputed, and here stages keep everything."""
    return tensors[0] if len(tensors) == 1 else tensors


def nop(tensor: torch.Tensor) -> torch.Tensor:
    return tensor


def set_available_memory(tensor: torch.Tensor, available_memory_proportion: float) -> torch.Tensor:
    """No effect here."""
    return tensor


def set_overlap_for_input(input_tensors: Any, mode: Any) -> Any:
    """No effect here."""
    return input_tensors


def set_overlap_for_output(output_tensors: Any, mode: Any) -> Any:
    """No effect here."""
    return output_tensors


def serializedMatMul(
    lhs: torch.Tensor, rhs: torch.Tensor, mode: Any, factor: int = 0, keep_precision: bool = False
) -> torch.Tensor:
    """The product, in one piece."""
    return lhs @ rhs


def dynamic_slice(tensor: torch.Tensor, dim: int, start: torch.Tensor, size: int, step: int) -> torch.Tensor:
    return tensor.index_select(dim, start.reshape(()).long() + torch.arange(0, size, step))


def dynamic_update(input: torch.Tensor, src: torch.Tensor, dim: int, start: torch.Tensor, size: int) -> torch.Tensor:
    written = input.clone()
    written[(slice(None),) * (dim % input.ndim) + (start.reshape(()).long() + torch.arange(size),)] = src
    return written
