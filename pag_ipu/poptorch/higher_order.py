"""Torch's higher-order ops on our own control flow: `cond`, `scan`, `map` and `flex_attention`."""

from __future__ import annotations

import contextlib
import math
import sys
from typing import Any, Callable, Iterator, Sequence
from unittest import mock

import torch
from torch.utils import _pytree as pytree

from pag_ipu.control.cond import cond
from pag_ipu.control.scan.api import scan
from pag_ipu.poptorch.bodies import Body, results_of
from pag_ipu.poptorch.errors import Error, module_line
from pag_ipu.poptorch.recording import Emission
from pag_ipu.poptorch.stand_ins import blank
from pag_ipu.poptorch.tracer import Tracer, running

_ADVICE = {
    "while_loop": "PopXL cannot leave a loop early; use poptorch.for_loop for the most steps, with torch.cond inside",
    "associative_scan": "use combine_mode='generic'",
}


def _cond(tracer: Tracer, pred: Any, true_fn: Any, false_fn: Any, operands: Any) -> Any:
    leaves, structure = pytree.tree_flatten(operands)
    first, second = (
        Body(tracer, "torch.cond", lambda *xs, fn=fn: fn(*pytree.tree_unflatten(list(xs), structure)), leaves)
        for fn in (true_fn, false_fn)
    )
    if first.structure != second.structure:
        raise Error(f"torch.cond at {module_line()}: one branch returns {first.structure}, and one {second.structure}")

    def emit(emission: Emission, chosen: Any, operands: Any, *captured: Any) -> Any:
        return cond(chosen, first.function(emission), second.function(emission), *operands)

    arguments = pred.reshape(()), leaves, first.captured, second.captured
    return first.arranged(results_of(tracer, "torch.cond", emit, first.results, *arguments))


def _scan(tracer: Tracer, combine_fn: Any, init: Sequence[Any], xs: Sequence[Any], additional_inputs: Any = ()) -> Any:
    rows = [blank(x.shape[1:], x.dtype) for x in xs]
    body = Body(tracer, "scan", lambda *given: combine_fn(*given, *additional_inputs), [*init, *rows])

    def emit(emission: Emission, init: Any, xs: Any, *captured: Any) -> Any:
        def step(carry: Any, row: Any) -> Any:
            results = body.function(emission)(*carry, *row)
            return results[: len(init)], results[len(init) :]

        return scan(step, init, xs)

    stacked = [blank((len(xs[0]), *y.shape), y.dtype) for y in body.results[len(init) :]]
    return body.arranged(results_of(tracer, "scan", emit, [*init, *stacked], list(init), list(xs), body.captured))


def _map(tracer: Tracer, function: Any, xs: Sequence[Any], others: Sequence[Any]) -> Any:
    return _scan(tracer, lambda *row: function(*row, *others), [], xs)


def _flex_attention(
    tracer: Tracer, query: Any, key: Any, value: Any, score_mod: Any, block_mask: Any, scale: float, *options: Any
) -> Any:
    """All the scores are made, as in torch without its compiler. The statistics are in base 2."""

    def modified(score: torch.Tensor, *place: torch.Tensor) -> torch.Tensor:
        return torch.where(block_mask[-1](*place), score_mod(score, *place), -math.inf)

    each: Callable[..., torch.Tensor] = modified
    for axis in reversed(range(4)):
        each = torch.vmap(each, (0, *[0 if other == axis else None for other in range(4)]))
    key, value = (t.repeat_interleave(query.shape[1] // t.shape[1], 1) for t in (key, value))
    scores = query.float() @ key.float().transpose(2, 3) * scale
    scores = each(scores, *map(torch.arange, scores.shape))
    is_masked = (scores == -math.inf).all(3, keepdim=True)
    safe = scores.masked_fill(is_masked, 0)
    total = safe.logsumexp(3).masked_fill(is_masked[..., 0], -math.inf)
    weights = safe.softmax(3).masked_fill(is_masked, 0)
    return weights.to(query.dtype) @ value, total / math.log(2), scores.amax(3) / math.log(2)


_OPS: dict[str, Callable[..., Any]] = {
    "cond": _cond,
    "scan": _scan,
    "map_impl": _map,
    "flex_attention": _flex_attention,
}


@contextlib.contextmanager
def on_our_control_flow() -> Iterator[None]:
    """Torch would hand these ops to its compiler, which must not run under a tracer."""
    base: Any = getattr(torch._ops, "HigherOrderOperator", None)
    theirs, compile_ = base and base.__call__, torch.compile

    def call(op: Any, /, *args: Any, **kwargs: Any) -> Any:
        tracer, name = running(), op.name() if callable(op.name) else op.name
        if tracer is None:
            return theirs(op, *args, **kwargs)
        if name not in _OPS:
            advice = _ADVICE.get(name, "write it in plain ops, torch.cond or scan")
            raise Error(f"torch's {name} at {module_line()} is not supported: {advice}")
        return _OPS[name](tracer, *args, **kwargs)

    def uncompiled(function: Any = None, **options: Any) -> Any:
        if running() is None:
            return compile_(function, **options)
        return uncompiled if function is None else function

    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(torch, "compile", uncompiled))
        if base is not None:
            stack.enter_context(mock.patch.object(base, "__call__", call))
        # For what was compiled earlier.
        if "torch._dynamo" in sys.modules and hasattr(getattr(torch, "compiler", None), "set_stance"):
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        for module, name, ours in [
            (
                "torch._higher_order_ops.utils",
                "_hop_compile_and_call",
                lambda fn, args, kwargs=None: fn(*args, **kwargs or {}),
            ),
            # It refuses gradients on the CPU, where stand-ins seem to be.
            ("torch.nn.attention.flex_attention", "_validate_device", lambda *tensors: None),
        ]:
            if hasattr(sys.modules.get(module), name):
                stack.enter_context(mock.patch.object(sys.modules[module], name, ours))
        yield
