"""The private names of PopTorch that optimum-graphcore, Lightning and Graphcore's applications read."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

import torch

from pag_ipu import poptorch
from pag_ipu.poptorch import staleness
from pag_ipu.shims import alias


def _unwrap(model: torch.nn.Module) -> None:
    """Programs call it before they copy or save a module. It leaves the trained weights there, in torch's classes."""
    staleness.refresh([*model.parameters(), *model.buffers()])


def _compiled_inputs(wrapped: Any) -> Any:
    """The first call's arguments by position, as tensors of the same shapes."""
    if not wrapped.isCompiled():
        return None
    args, kwargs = wrapped._first_call
    return SimpleNamespace(args=[*args, *kwargs.values()], kwargs=kwargs)


def install() -> None:
    for name, read in {
        "_user_model": lambda wrapped: wrapped.model,
        "_model": lambda wrapped: wrapped.model,
        "_options": lambda wrapped: wrapped.options,
        "_executable": lambda wrapped: wrapped._program,
        "_executable_inputs": _compiled_inputs,
    }.items():
        setattr(poptorch.PoplarExecutor, name, property(read))
    alias.alias_package("poptorch", poptorch)
    alias.serve(
        "poptorch._impl",
        {
            "unwrapModelIfNecessary": _unwrap,
            "rewrapModelIfNecessary": lambda model: None,
            "isRunningOnIpu": poptorch.isRunningOnIpu,
            "createPoptorchError": poptorch.createPoptorchError,
        },
    )

    def missing(name: str) -> Any:
        raise alias.lacking(f"poptorch.{name}")

    vars(poptorch)["__getattr__"] = missing
    # PopTorch's libraries were written for torch 2.0, whose samplers took this argument and ignored it.
    type.__setattr__(torch.utils.data.Sampler, "__init__", lambda self, data_source=None: None)
