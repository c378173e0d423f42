"""Placing parts of a model on the IPUs of a replica. A tensor is copied once to each IPU that reads it."""

from __future__ import annotations

import contextlib
from typing import Any, Callable, Sequence

import torch

from pag_ipu.poptorch.enums import AutoStage
from pag_ipu.poptorch.tracer import running


class Block(contextlib.ContextDecorator):
    """The ops from here to the next block go on `ipu_id`. Without one, blocks take the IPUs in turn."""

    def __init__(self, user_id: str | None = None, ipu_id: int | None = None) -> None:
        self._user_id, self._ipu_id = user_id, ipu_id

    @staticmethod
    def useAutoId() -> None:
        """No effect: a block without a name is always numbered."""

    @staticmethod
    def start(user_id: str | None = None, ipu_id: int | None = None) -> None:
        tracer = running()
        if tracer is not None:
            blocks = tracer.blocks = {} if tracer.blocks is None else tracer.blocks
            name = str(len(blocks)) if user_id is None else user_id
            tracer.place = tracer.place._replace(ipu=blocks.setdefault(name, len(blocks) if ipu_id is None else ipu_id))

    def __enter__(self) -> None:
        self.start(self._user_id, self._ipu_id)

    def __exit__(self, *exception: Any) -> None:
        """As in PopTorch, a block lasts until the next one starts."""

    def __call__(self, *args: Any) -> Any:
        """As a decorator, the function in this block; as a module's hook, the start of it."""
        return super().__call__(*args) if len(args) == 1 else self.__enter__()


def BeginBlock(
    layer_to_call: torch.nn.Module, user_id: str | None = None, ipu_id: int | None = None
) -> torch.nn.Module:
    """Start a block whenever this module is called, and return the module."""
    layer_to_call.register_forward_pre_hook(Block(user_id, ipu_id))
    return layer_to_call


def BlockFunction(user_id: str | None = None, ipu_id: int | None = None) -> Callable[..., Any]:
    return Block(user_id, ipu_id)


def removeBlocks(module: torch.nn.Module) -> None:
    for part in module.modules():
        for key in [key for key, hook in part._forward_pre_hooks.items() if isinstance(hook, Block)]:
            del part._forward_pre_hooks[key]


class Stage:
    def __init__(self, *block_ids: str) -> None:
        self.blocks = block_ids
        self._ipu: int | None = None

    def ipu(self, ipu: int) -> Stage:
        self._ipu = ipu
        return self


class ShardedExecution:
    """Stages, or names of blocks, that run one after another. One with no IPU takes that of its number."""

    def __init__(self, *stages: Stage | str | AutoStage) -> None:
        self._stages = [Stage(x) if isinstance(x, str) else x for x in stages if not isinstance(x, AutoStage)]

    def stage(self, block_id: str) -> Stage:
        return next(stage for stage in self._stages if block_id in stage.blocks)

    def _ipus(self) -> dict[str, int]:
        return {
            block: number if stage._ipu is None else stage._ipu
            for number, stage in enumerate(self._stages)
            for block in stage.blocks
        }


class PipelinedExecution(ShardedExecution):
    """The same results as PopTorch's, but the stages do not overlap in time."""


class Phase:
    """Stages, or names of blocks, for a phased execution."""

    def __init__(self, *stages: Stage | str) -> None:
        self._stages = [Stage(x) if isinstance(x, str) else x for x in stages]

    def stage(self, idx: int) -> Stage:
        return self._stages[idx]

    def ipus(self, *ipus: int) -> Phase:
        for stage, ipu in zip(self._stages, ipus):
            stage.ipu(ipu)
        return self


class ParallelPhasedExecution(ShardedExecution):
    """The stages of all the phases, one after another. No weight leaves the chip between phases."""

    def __init__(self, *phases: Phase | Stage | str | Sequence[Stage | str]) -> None:
        listed = [[x] if isinstance(x, (Stage, str)) else x for x in phases]
        self._phases = [x if isinstance(x, Phase) else Phase(*x) for x in listed]
        super().__init__(*[stage for phase in self._phases for stage in phase._stages])

    def phase(self, phase: int) -> Phase:
        return self._phases[phase]


class SerialPhasedExecution(ParallelPhasedExecution):
    """The same here as `ParallelPhasedExecution`."""
