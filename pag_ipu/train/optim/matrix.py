"""The optimisers that treat a parameter as a matrix, and so see whole tensors."""

from __future__ import annotations

import math
import numbers
from typing import Any, Mapping, Sequence

import numpy as np

from pag_ipu import ops
from pag_ipu.core.tensor import Tensor
from pag_ipu.train.optim.optimizer import Optimizer
from pag_ipu.train.optim.schedules import Schedule
from pag_ipu.train.optim.settings import checked_number, checked_setting
from pag_ipu.train.update.dense import Slots
from pag_ipu.train.update.fused import blend, sum_of_squares

_RATIOS = {
    "original": lambda rows, columns: math.sqrt(max(1, rows / columns)),
    "match_rms_adamw": lambda rows, columns: 0.2 * math.sqrt(max(rows, columns)),
}


def _is_finite(value: Any) -> bool:
    return isinstance(value, numbers.Real) and math.isfinite(value)


def _rms(x: Tensor) -> Tensor:
    return ops.sqrt(sum_of_squares(x) / float(x.size))


class Adafactor(Optimizer):
    """Shazeer and Stern (2018), as PyTorch has it. For the last two axes it keeps one mean square by row and one by
    column, in place of one for each element. Steps are relative to the size of the weights.
    """

    _whole = True

    def __init__(
        self,
        lr: float | Schedule = 1e-2,
        beta2_decay: float = -0.8,
        eps: tuple[float | None, float] = (None, 1e-3),
        d: float = 1.0,
        weight_decay: float = 0.0,
        *,
        maximize: bool = False,
        **shared: Any,
    ) -> None:
        own = {"beta2_decay": beta2_decay, "eps": eps, "d": d}
        super().__init__({"lr": lr, **own, "weight_decay": weight_decay, "maximize": maximize}, **shared)

    @staticmethod
    def _checked(name: str, value: Any) -> Any:
        if name == "beta2_decay":
            if not _is_finite(value) or value > 0:
                raise ValueError(f"beta2_decay is an exponent of at most 0, but is {value!r}")
            return float(value)
        if name == "eps":
            if not isinstance(value, Sequence) or len(value) != 2:
                raise ValueError(f"eps must be two numbers, of which the first may be None; got {value!r}")
            return None if value[0] is None else checked_number(name, value[0]), checked_number(name, value[1])
        if name == "d" and checked_number(name, value) < 1:
            raise ValueError(f"d must be at least 1, but is {value!r}")
        return checked_setting(name, value)

    def _slots(self, settings: Mapping[str, Any], shape: tuple[int, ...]) -> dict[str, Any]:
        if len(shape) < 2:
            return {"variance": 0.0}
        return {"row_var": np.zeros((*shape[:-1], 1)), "col_var": np.zeros((*shape[:-2], 1, shape[-1]))}

    def _coefficients(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        floor, least_size = settings["eps"]
        return {
            **{name: settings[name] for name in ("beta2_decay", "d", "weight_decay")},
            "floor": float(np.finfo(np.float32).eps) if floor is None else floor,
            "least_size": least_size,
            "sign": -1.0 if settings["maximize"] else 1.0,
        }

    def _rule(self, weight: Tensor, gradient: Tensor, slots: Slots, c: Any) -> tuple[Tensor, Slots]:
        gradient, intake = gradient * (c.sign * c.scale), ops.exp(ops.log(c.step) * c.beta2_decay)
        square = gradient * gradient
        if "variance" in slots:
            variance = blend(slots["variance"], 1 - intake, square, intake)
            new = {"variance": variance}
        else:
            new = {
                slot: blend(slots[slot], 1 - intake, ops.mean(square, axis, keepdims=True), intake)
                for slot, axis in (("row_var", -1), ("col_var", -2))
            }
            rows = new["row_var"] / ops.maximum(ops.mean(new["row_var"], -2, keepdims=True), c.floor)
            variance = rows * new["col_var"]
        direction = gradient / ops.maximum(ops.sqrt(variance), c.floor)
        size = ops.maximum(_rms(weight), c.least_size) * ops.minimum(c.lr, 1 / ops.sqrt(c.step))
        return blend(weight, 1 - c.lr * c.weight_decay, direction, -size / ops.maximum(_rms(direction) / c.d, 1)), new


class Muon(Optimizer):
    """Jordan et al. (2024), as PyTorch has it: momentum, made nearly orthogonal by a Newton-Schulz iteration.

    It is for matrices only. Give the other parameters an optimiser of their own, through `per_parameter`.
    The iteration is in float32, where PyTorch's is in bfloat16, which an IPU does not have.
    """

    _whole = True

    def __init__(
        self,
        lr: float | Schedule = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        **shared: Any,
    ) -> None:
        own = {"momentum": momentum, "nesterov": nesterov, "adjust_lr_fn": adjust_lr_fn}
        iteration = {"ns_coefficients": ns_coefficients, "eps": eps, "ns_steps": ns_steps}
        super().__init__({"lr": lr, "weight_decay": weight_decay, **own, **iteration}, **shared)

    @staticmethod
    def _checked(name: str, value: Any) -> Any:
        if name == "ns_coefficients":
            if not isinstance(value, Sequence) or len(value) != 3 or not all(map(_is_finite, value)):
                raise ValueError(f"ns_coefficients must be three numbers, but is {value!r}")
            return tuple(map(float, value))
        if name == "ns_steps":
            if not isinstance(value, numbers.Integral) or not 0 <= int(value) < 100:
                raise ValueError(f"ns_steps must be a whole number from 0 to 99, but is {value!r}")
            return int(value)
        if name == "adjust_lr_fn":
            if value not in (None, *_RATIOS):
                raise ValueError(f"adjust_lr_fn is None, {' or '.join(map(repr, _RATIOS))}, not {value!r}")
            return value
        return checked_setting(name, value)

    def _slots(self, settings: Mapping[str, Any], shape: tuple[int, ...]) -> dict[str, Any]:
        if len(shape) != 2:
            raise ValueError(
                f"Muon is for matrices, and this has shape {shape}; give such parameters another optimiser, as with "
                "per_parameter={'*.bias': pag.optim.AdamW()}"
            )
        return {"momentum_buffer": 0.0}

    def _coefficients(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        momentum = settings["momentum"]
        return {
            **{name: settings[name] for name in ("weight_decay", "ns_coefficients", "eps", "ns_steps", "adjust_lr_fn")},
            "averaging": (momentum, 1 - momentum),
            "looking_ahead": (momentum, 1 - momentum) if settings["nesterov"] else (1.0, 0.0),
        }

    def _rule(self, weight: Tensor, gradient: Tensor, slots: Slots, c: Any) -> tuple[Tensor, Slots]:
        momentum = blend(slots["momentum_buffer"], c.averaging[0], gradient, c.averaging[1] * c.scale)
        x = blend(momentum, c.looking_ahead[0], gradient, c.looking_ahead[1] * c.scale)
        # The smaller of the two Gram matrices serves.
        tall = weight.shape[0] > weight.shape[1]
        x = (x.T if tall else x) / ops.maximum(ops.sqrt(sum_of_squares(x)), c.eps)
        linear, cubic, quintic = c.ns_coefficients
        for _ in range(c.ns_steps):
            gram = x @ x.T
            x = blend(x, linear, blend(gram, cubic, gram @ gram, quintic) @ x, 1.0)
        rate = c.lr * _RATIOS[c.adjust_lr_fn or "original"](*weight.shape)
        return blend(weight, 1 - c.lr * c.weight_decay, x.T if tall else x, -rate), {"momentum_buffer": momentum}
