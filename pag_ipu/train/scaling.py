"""Loss scaling, which keeps small float16 gradients from rounding to zero."""

from __future__ import annotations

import math
import numbers
from dataclasses import dataclass

from pag_ipu import ops
from pag_ipu.core.origin import placed
from pag_ipu.core.tensor import Tensor
from pag_ipu.ops.operands import widen
from pag_ipu.ops.placement import ipu_holding, on_ipu

_SMALLEST, _LARGEST = 2.0**-24, 2.0**64
# Halfway between the two largest numbers of float16.
_BELOW_THE_LIMIT = 65488.0


@dataclass(frozen=True)
class LossScale:
    """Multiply the loss by a scale that follows the gradients, as `torch.amp.GradScaler` does.

    A step that overflows is skipped and multiplies the scale by `backoff_factor`. After `growth_interval` steps in a
    row that do not, it is multiplied by `growth_factor`. It starts at the largest power of two that float16 holds.
    """

    init_scale: float = 2.0**15
    growth_factor: float = 2.0
    backoff_factor: float = 0.5
    growth_interval: int = 2000

    def __post_init__(self) -> None:
        if not _SMALLEST <= self.init_scale <= _LARGEST:
            raise ValueError(f"a loss scale must be from 2**-24 to 2**64, but is {self.init_scale!r}")
        if not (0 < self.backoff_factor <= 1 <= self.growth_factor < math.inf and 1 <= self.growth_interval < 2**31):
            raise ValueError(f"{self} needs 0 < backoff_factor <= 1 <= growth_factor, and growth_interval >= 1")

    @property
    def _dynamic(self) -> bool:
        return self.backoff_factor != self.growth_factor

    def _after(self, scale: Tensor, calm_steps: Tensor, finite: Tensor) -> tuple[Tensor, Tensor]:
        """The next scale, and the number of steps since it last changed."""
        grows = calm_steps + 1 >= int(self.growth_interval)
        factor = ops.where(finite, ops.where(grows, float(self.growth_factor), 1.0), float(self.backoff_factor))
        return ops.clip(scale * factor, _SMALLEST, _LARGEST), ops.where(finite & ~grows, calm_steps + 1, 0)


def unclipped(gradient: Tensor, terms: Tensor | int = 1) -> Tensor:
    """A sum of `terms` gradients that were float16, with infinity where all had stopped at that type's limit.

    Steps ask for NaN on overflow, which shows one anywhere. This is for a device that clips all the same.
    """
    ipu = ipu_holding(gradient)
    with placed(ipu):
        limit = _BELOW_THE_LIMIT * (ops.maximum(on_ipu(ipu, terms), 1) if isinstance(terms, Tensor) else terms)
        return ops.where(ops.abs(widen(gradient)) > limit, math.inf, gradient)


def as_loss_scale(given: LossScale | float | None, float16: bool) -> LossScale | None:
    if given is None:
        return LossScale() if float16 else None
    if isinstance(given, bool) or not isinstance(given, (LossScale, numbers.Real)):
        raise TypeError(f"loss_scale must be a pag.optim.LossScale or a number, not {given!r}")
    return given if isinstance(given, LossScale) else LossScale(float(given), growth_factor=1, backoff_factor=1)
