"""Execution strategies: on which IPU each block runs, whether stages overlap, and whether weights stay on the chip."""

from __future__ import annotations

from typing import Sequence

from pag_ipu.poptorch.enums import AutoStage
from pag_ipu.poptorch.errors import Error
from pag_ipu.poptorch.option_groups import no_effect


class Stage:
    def __init__(self, *block_ids: str) -> None:
        self.blocks = block_ids
        self._ipu: int | None = None

    def ipu(self, ipu: int) -> Stage:
        self._ipu = ipu
        return self


def _as_stage(given: Stage | str | Sequence[str]) -> Stage:
    return given if isinstance(given, Stage) else Stage(given) if isinstance(given, str) else Stage(*given)


class PipelinedExecution:
    """Stages, or names of blocks, that work on different micro-batches at once.

    A block runs on its stage's IPU, or else on its own, or else on the one with its stage's number.
    """

    _overlaps, _off_chip = True, False

    def __init__(self, *stages: Stage | str | Sequence[str] | AutoStage) -> None:
        self._stages = [_as_stage(x) for x in stages if not isinstance(x, AutoStage)]

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(str(list(stage.blocks)) for stage in self._stages)})"

    def stage(self, block_id: str) -> Stage:
        for stage in self._stages:
            if block_id in stage.blocks:
                return stage
        raise Error(f"Unknown block {block_id!r}: the strategy has {self!r}")

    def _numbered(self) -> list[tuple[int, Stage]]:
        return list(enumerate(self._stages))

    def _ipu_of(self, block: str, own: int | None) -> int | None:
        for number, stage in self._numbered():
            if block in stage.blocks:
                return next(ipu for ipu in (stage._ipu, own, number) if ipu is not None)
        return own


class ShardedExecution(PipelinedExecution):
    """The same, but the stages run one after another."""

    _overlaps = False


class Phase:
    """Stages, or the names of the blocks of one stage."""

    def __init__(self, *stages: Stage | str) -> None:
        names = [x for x in stages if isinstance(x, str)]
        self.stages = [Stage(*names)] if len(names) == len(stages) else list(map(_as_stage, stages))

    def stage(self, idx: int) -> Stage:
        return self.stages[idx]

    def ipus(self, *ipus: int) -> Phase:
        """One for each stage, or for each block."""
        if len(ipus) > len(self.stages) == 1:
            self.stages = list(map(Stage, self.stages[0].blocks))
        for stage, ipu in zip(self.stages, ipus):
            stage.ipu(ipu)
        return self


class ParallelPhasedExecution(ShardedExecution):
    """The phases run one after another. Weights and optimiser state stay off the chip until they are used."""

    _off_chip = True
    useSeparateBackwardPhase, sendTensorsOffChipAfterFwd = no_effect(use=True), no_effect(off_chip=True)

    def __init__(self, *phases: Phase | Stage | str | Sequence[Stage | str]) -> None:
        listed = [[x] if isinstance(x, (Stage, str)) else x for x in phases]
        self._phases = [x if isinstance(x, Phase) else Phase(*x) for x in listed]

    @property
    def _stages(self) -> list[Stage]:  # type: ignore[override]
        return [stage for _, stage in self._numbered()]

    def _numbered(self) -> list[tuple[int, Stage]]:
        return [each for phase in self._phases for each in enumerate(phase.stages)]

    def phase(self, phase: int) -> Phase:
        return self._phases[phase]


class SerialPhasedExecution(ParallelPhasedExecution):
    """The same here as `ParallelPhasedExecution`."""

    setTensorsLiveness = no_effect("liveness")
