"""PopTorch's functions for use inside `forward`. Outside a trace they run in plain torch."""

from __future__ import annotations

import functools
from typing import Any, Callable, Sequence

import torch

from pag_ipu.control import cond as branches
from pag_ipu.control.scan import api as scans
from pag_ipu.core.tensor import Tensor
from pag_ipu.poptorch.bodies import Body, results_of
from pag_ipu.poptorch.errors import Error, module_line
from pag_ipu.poptorch.recording import Emission
from pag_ipu.poptorch.rules import RULES
from pag_ipu.poptorch.stand_ins import blank, tensors_in
from pag_ipu.poptorch.tracer import running


def isRunningOnIpu() -> bool:
    """Whether the model is being traced for the device, and not run by torch."""
    return running() is not None


def identity_loss(x: torch.Tensor, reduction: str) -> torch.Tensor:
    """Mark `x`, after a "sum", a "mean" or "none", as the loss to train on."""
    if reduction not in ("sum", "mean", "none"):
        raise Error(f"the reduction must be 'sum', 'mean' or 'none', not {reduction!r}")
    loss, tracer = x if reduction == "none" else getattr(x, reduction)(), running()
    if tracer is not None:
        tracer.losses.append(tracer.read(loss))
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


def for_loop(count: int, body: Callable[..., Any], inputs: list[torch.Tensor]) -> list[torch.Tensor]:
    """Feed `body`'s results back to it `count` times, in a device loop. Unlike PopTorch's, it trains."""
    _check_inputs(inputs)
    tracer = running()
    if tracer is None:
        results = [x.clone() for x in inputs]
        for _ in range(count):
            results = _listed(body(*results))
        return results
    step = Body(tracer, None, body, inputs)

    def emit(emission: Emission, first: list[Tensor], *captured: Any) -> list[Tensor]:
        return scans.scan(lambda carry, _: (step.function(emission)(*carry), None), first, length=count)[0]

    return results_of(tracer, "for_loop", emit, step.results, inputs, step.captured)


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
    first, second = Body(tracer, None, then_body, then_inps), Body(tracer, None, else_body, else_inps)

    def emit(emission: Emission, chosen: Any, operands: Any, *captured: Any) -> list[Tensor]:
        bodies = lambda a, b: first.function(emission)(*a), lambda a, b: second.function(emission)(*b)
        return branches.cond(chosen, *bodies, *operands)

    operands = [tensors_in(list(each)) for each in (then_inps, else_inps)]
    return results_of(tracer, "cond", emit, first.results, condition, operands, first.captured, second.captured)


def custom_op(
    inputs: Sequence[torch.Tensor],
    name: str,
    domain: str,
    domain_version: int,
    example_outputs: Sequence[torch.Tensor],
    attributes: dict[str, Any] | None = None,
) -> list[torch.Tensor]:
    """In PopTorch, an op written in C++. Here, after `register_rule(name, rule)`, `rule(*inputs, **attributes)`."""
    tracer, rule = running(), RULES.get(name)
    if tracer is None or rule is None or not rule.registered:
        raise Error(
            f"custom_op {domain}.{name} at {module_line()} is C++ for PopART, which cannot be loaded here. Write it in "
            f'pag_ipu.ops, call poptorch.register_rule("{name}", rule), and run it in a wrapped model'
        )
    likes = [blank(t.shape, t.dtype) for t in example_outputs]
    return tracer.substitute(name, functools.partial(rule.function, **attributes or {}), likes, *inputs)


class CPU:
    """In PopTorch, a part of the model that runs on the host. Here it runs only outside a wrapped model."""

    def __init__(self, layer_to_call: Callable[..., Any], ID: str) -> None:
        self._function, self._name = layer_to_call, ID

    def __call__(self, *input: Any, **kwargs: Any) -> Any:
        if running() is not None:
            raise Error(
                f"poptorch.CPU {self._name!r} at {module_line()}: a PopXL program cannot call the host while it runs. "
                "Call the function directly, give it a rule with poptorch.register_rule, or split the model in two"
            )
        return self._function(*input, **kwargs)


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
