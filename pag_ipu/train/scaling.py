"""Loss scaling, which keeps small float16 gradients from rounding to zero."""

from __future__ import annotations

import math
import numbers
from dataclasses import dataclass

import numpy as np

from pag_ipu import ops
from pag_ipu.backend import popxl
from pag_ipu.core.origin import placed
from pag_ipu.core.tensor import Tensor
from pag_ipu.ops.operands import widen
from pag_ipu.ops.placement import ipu_holding, on_ipu

_SMALLEST, _LARGEST = 2.0**-24, 2.0**64
# A dynamic scale falls no further, since below the normal numbers of float16 a gradient loses its digits.
_FLOOR = 2.0**-14
_MOST_STALLED = 64
# Halfway between the two largest numbers of float16.
_BELOW_THE_LIMIT = 65488.0


@dataclass(frozen=True)
class LossScale:
    """Multiply the loss by a scale that follows the gradients, as `torch.amp.GradScaler` does.

    A step that overflows is skipped and multiplies the scale by `backoff_factor`. After `growth_interval` steps in a
    row that do not, it is multiplied by `growth_factor`. It starts at the largest power of two that float16 holds,
    and falls to 2**-14 at the least.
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

    @property
    def _floor(self) -> float:
        return min(_FLOOR, self.init_scale) if self.backoff_factor < 1 else self.init_scale

    def _after(self, scale: Tensor, calm_steps: Tensor, finite: Tensor) -> tuple[Tensor, Tensor]:
        """The next scale, and the number of steps since it last changed."""
        grows = calm_steps + 1 >= int(self.growth_interval)
        factor = ops.where(finite, ops.where(grows, float(self.growth_factor), 1.0), float(self.backoff_factor))
        return ops.clip(scale * factor, float(self._floor), _LARGEST), ops.where(finite & ~grows, calm_steps + 1, 0)


class Stalls:
    """Counts the steps in a row that changed nothing, and for which no other loss scale is to come."""

    def __init__(self, scaling: LossScale) -> None:
        self._scaling, self._count, self._cause = scaling, 0, ""

    def note(self, loss: float, norm: float, scale: float) -> None:
        if not math.isfinite(loss):
            self._cause = (
                f"the loss is {loss}, which no loss scale can mend; look for a value above 65504 in float16, or an "
                "infinite one, in the batch and the forward pass. debug_nans=True names the op"
            )
        elif not math.isfinite(norm) and scale <= np.float32(self._scaling._floor):
            remedy = "pass debug_nans=True to find the op" if self._scaling._dynamic else "pass a smaller loss_scale"
            self._cause = f"the gradient is not finite at a loss scale of {scale:g}; {remedy}"
        elif norm == 0 and scale < 1:
            self._cause = (
                f"the gradient is zero in float16 at a loss scale of {scale:g}; if it overflows at larger ones, "
                "scale the data or the loss down, or train in float32"
            )
        else:
            self._count = self._count * (not math.isfinite(norm))
            return
        self._count += 1

    def check(self) -> None:
        if self._count >= _MOST_STALLED:
            raise FloatingPointError(f"training has made no progress for {self._count} steps: {self._cause}")


def unclipped(gradient: Tensor, terms: Tensor | int = 1) -> Tensor:
    """A sum of `terms` gradients that were float16, with infinity where all had stopped at that type's limit.

    Steps ask for NaN on overflow, which shows one anywhere. This is for a device that clips all the same.
    """
    ipu = ipu_holding(gradient)
    with placed(ipu):
        if gradient.dtype == popxl.float16 and not isinstance(terms, Tensor) and terms == 1:
            return ops.where(ops.abs(gradient) == float(np.finfo(np.float16).max), math.inf, gradient)
        limit = _BELOW_THE_LIMIT * (ops.maximum(on_ipu(ipu, terms), 1) if isinstance(terms, Tensor) else terms)
        return ops.where(ops.abs(widen(gradient)) > limit, math.inf, gradient)


def as_loss_scale(given: LossScale | float | None, float16: bool) -> LossScale | None:
    if given is None:
        return LossScale() if float16 else None
    if isinstance(given, bool) or not isinstance(given, (LossScale, numbers.Real)):
        raise TypeError(f"loss_scale must be a pag.optim.LossScale or a number, not {given!r}")
    return given if isinstance(given, LossScale) else LossScale(float(given), growth_factor=1, backoff_factor=1)
