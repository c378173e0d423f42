"""Placing parts of a model on the IPUs of a replica, naming them, and choosing what is computed again."""

from __future__ import annotations

import contextlib
from typing import Any, Callable

import torch

from pag_ipu.poptorch.errors import Error
from pag_ipu.poptorch.option_groups import no_effect
from pag_ipu.poptorch.structures import contents
from pag_ipu.poptorch.tracer import running


class Block(contextlib.ContextDecorator):
    """The ops from here to the next block go on `ipu_id`. Without one, blocks take the IPUs in turn."""

    def __init__(self, user_id: str | None = None, ipu_id: int | None = None) -> None:
        self._user_id, self._ipu_id = user_id, ipu_id

    @staticmethod
    def useAutoId() -> None:
        """Blocks without a name are named "0", "1" and so on. Start again from "0"."""
        tracer = running()
        if tracer is not None:
            tracer.placement.unnamed = 0

    @staticmethod
    def start(user_id: str | None = None, ipu_id: int | None = None) -> None:
        tracer = running()
        if tracer is not None:
            tracer.placement.start_block(user_id, ipu_id)

    def __enter__(self) -> None:
        self.start(self._user_id, self._ipu_id)

    def __exit__(self, *exception: Any) -> None:
        """As in PopTorch, a block lasts until the next one starts."""

    def __call__(self, *args: Any) -> Any:
        """As a decorator, the function in this block; as a module's hook, the start of it."""
        return super().__call__(*args) if len(args) == 1 else self.__enter__()

    def __repr__(self) -> str:
        return f"BeginBlock(user_id={self._user_id}, ipu_id={self._ipu_id})"


class _InBlock(torch.nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


def BeginBlock(layer_to_call: Any, user_id: str | None = None, ipu_id: int | None = None) -> torch.nn.Module:
    """Start a block whenever this module is called, and return the module. A function is first made a module."""
    if not callable(layer_to_call):
        raise Error(f"module is not an instance of torch.nn.Module or function. It is a {type(layer_to_call).__name__}")
    module = layer_to_call if isinstance(layer_to_call, torch.nn.Module) else _InBlock(layer_to_call)
    module.register_forward_pre_hook(Block(user_id, ipu_id))
    return module


def BlockFunction(user_id: str | None = None, ipu_id: int | None = None) -> Callable[..., Any]:
    return Block(user_id, ipu_id)


def removeBlocks(module: torch.nn.Module) -> None:
    for part in module.modules():
        for key in [key for key, hook in part._forward_pre_hooks.items() if isinstance(hook, Block)]:
            del part._forward_pre_hooks[key]


def module_repr(m: torch.nn.Module) -> str:
    """The module as torch prints it, and then where its blocks begin."""
    hooks = [(name, hook) for name, part in m.named_modules() for hook in part._forward_pre_hooks.values()]
    return "\n".join([repr(m), *[f"{name}: {hook}" for name, hook in hooks if isinstance(hook, Block)]])


def recomputationCheckpoint(*tensors: Any) -> Any:
    """Its arguments. The backward pass then keeps only what crosses such a point, or goes from one block to the next,
    and computes the rest again. What follows the last of them is not recomputed."""
    tracer = running()
    if tracer is not None:
        for _, leaf in contents(tensors):
            if isinstance(leaf, torch.Tensor):
                tracer.read(leaf)
        tracer.placement.recomputes = True
        tracer.placement.cut()
    return tensors[0] if len(tensors) == 1 else tensors


class NameScope:
    """The ops inside have `name` in their names, in errors and reports."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __enter__(self) -> None:
        tracer = running()
        if tracer is not None:
            tracer.name_scopes.append(self.name)

    def __exit__(self, *exception: Any) -> None:
        tracer = running()
        if tracer is not None:
            tracer.name_scopes.pop()


class Attribute(contextlib.nullcontext):
    """PopART's attributes for the ops inside. They have no effect here."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__()


class MultiConv(contextlib.nullcontext):
    """The convolutions inside give the same results. PopXL cannot plan them together, so each runs by itself."""

    def __init__(self) -> None:
        super().__init__()

    availableMemoryProportions = partialsTypes = enableConvDithering = no_effect("value")
    planType = perConvReservedTiles = cycleBackOff = no_effect("value")
