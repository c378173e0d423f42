"""The tensors that `Options.anchorTensor` can ask for, under PopART's names."""

from __future__ import annotations

from typing import Any, Collection, Mapping, Sequence

import torch

from pag_ipu.poptorch.errors import Error
from pag_ipu.poptorch.gradients import record_gradients
from pag_ipu.poptorch.recording import Symbol
from pag_ipu.poptorch.tracer import Tracer

GRADIENT, UPDATED, LOSS = "Gradient___", "UpdatedVar___", "loss"


def forward_tensors(tracer: Tracer, weights: Mapping[str, Symbol]) -> dict[str, Symbol]:
    """The weights, the arguments, and the last float result of each module that has a name."""
    steps, arguments = tracer.recording.steps, tracer.recording.inputs[len(weights) :]
    results = {step.origin.scope: step.results[0] for step in steps if step.origin.scope and step.results}
    inputs = {f"input/{place}" if place else "input": symbol for place, symbol in enumerate(arguments)}
    return {**{f"{scope}/output": symbol for scope, symbol in results.items()}, **inputs, **weights}


def tensor_names(forward: Collection[str], trained: Sequence[str]) -> list[str]:
    return [*forward, *[prefix + name for prefix in (GRADIENT, UPDATED) for name in trained]]


def anchored(
    tracer: Tracer, wanted: Collection[str], forward: Mapping[str, Symbol], trained: Sequence[str], scale: float
) -> dict[Any, Symbol]:
    """The symbol for each name, but for an updated weight, which is read when the call is over.

    Gradients are those of one micro-batch's loss times `scale`, and cost a backward pass of their own.
    """
    unknown = set(wanted) - set(tensor_names(forward, trained))
    if unknown:
        raise Error(f"anchorTensor: there is no tensor {min(unknown)!r}; getTensorNames() lists those that there are")
    found, gradients = {name: forward[name] for name in wanted if name in forward}, sorted(set(wanted) - set(forward))
    gradients = [name for name in gradients if name.startswith(GRADIENT)]
    if gradients:
        loss, targets = forward[LOSS], [forward[name[len(GRADIENT) :]] for name in gradients]
        found.update(zip(gradients, record_gradients(tracer, [loss], [torch.full(loss.shape, scale)], targets, False)))
    return found
