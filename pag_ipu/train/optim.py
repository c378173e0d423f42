"""Optimisers with PyTorch's names, arguments and defaults, and schedules for their learning rate."""

from __future__ import annotations

import math
from typing import Any, Mapping

from pag_ipu import ops
from pag_ipu.core.tensor import Tensor
from pag_ipu.train.optimizer import Optimizer
from pag_ipu.train.scaling import LossScale
from pag_ipu.train.schedules import Schedule, cosine_schedule, linear_schedule
from pag_ipu.train.update import Slots

__all__ = [
    "LAMB",
    "SGD",
    "Adagrad",
    "Adam",
    "AdamW",
    "LossScale",
    "Optimizer",
    "RMSprop",
    "cosine_schedule",
    "linear_schedule",
]


def _descent(settings: Mapping[str, Any]) -> dict[str, float]:
    return {"sign": -1.0 if settings["maximize"] else 1.0, "penalty": settings["weight_decay"]}


def _penalised(weight: Tensor, gradient: Tensor, c: Any) -> Tensor:
    return gradient * c.sign + weight * c.penalty


class SGD(Optimizer):
    """Gradient descent, with momentum or Nesterov's momentum."""

    def __init__(
        self,
        lr: float | Schedule = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        **shared: Any,
    ) -> None:
        own = {"momentum": momentum, "dampening": dampening, "nesterov": nesterov}
        super().__init__({"lr": lr, **own, "weight_decay": weight_decay, "maximize": maximize}, **shared)

    def _slots(self, settings: Mapping[str, Any]) -> dict[str, float]:
        if settings["nesterov"] and (not settings["momentum"] or settings["dampening"]):
            raise ValueError("nesterov needs a momentum, and no dampening")
        return {"momentum_buffer": 0.0} if settings["momentum"] else {}

    def _coefficients(self, settings: Mapping[str, Any]) -> dict[str, float]:
        momentum, nesterov = settings["momentum"], settings["nesterov"]
        return {
            **_descent(settings),
            "momentum": momentum,
            "intake": 1 - settings["dampening"] if momentum else 1.0,
            "of_gradient": float(nesterov),
            "of_buffer": momentum if nesterov else 1.0,
        }

    def _rule(self, weight: Tensor, gradient: Tensor, slots: Slots, c: Any, step: Tensor) -> tuple[Tensor, Slots]:
        gradient = _penalised(weight, gradient, c)
        if not slots:
            return gradient * c.lr, {}
        buffer = slots["momentum_buffer"] * c.momentum + gradient * ops.where(step > 1, c.intake, 1.0)
        return (gradient * c.of_gradient + buffer * c.of_buffer) * c.lr, {"momentum_buffer": buffer}


class Adagrad(Optimizer):
    """Each element's step shrinks with the sum of its squared gradients."""

    def __init__(
        self,
        lr: float | Schedule = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        *,
        maximize: bool = False,
        **shared: Any,
    ) -> None:
        own = {"lr_decay": lr_decay, "initial_accumulator_value": initial_accumulator_value, "eps": eps}
        super().__init__({"lr": lr, **own, "weight_decay": weight_decay, "maximize": maximize}, **shared)

    def _slots(self, settings: Mapping[str, Any]) -> dict[str, float]:
        return {"sum": settings["initial_accumulator_value"]}

    def _coefficients(self, settings: Mapping[str, Any]) -> dict[str, float]:
        return {**_descent(settings), "lr_decay": settings["lr_decay"], "eps": settings["eps"]}

    def _rule(self, weight: Tensor, gradient: Tensor, slots: Slots, c: Any, step: Tensor) -> tuple[Tensor, Slots]:
        gradient = _penalised(weight, gradient, c)
        total = slots["sum"] + gradient * gradient
        return gradient * (c.lr / (1 + (step - 1) * c.lr_decay)) / (ops.sqrt(total) + c.eps), {"sum": total}


class RMSprop(Optimizer):
    """Each element's step shrinks with a moving average of its squared gradients."""

    def __init__(
        self,
        lr: float | Schedule = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        *,
        maximize: bool = False,
        **shared: Any,
    ) -> None:
        own = {"alpha": alpha, "eps": eps, "momentum": momentum, "centered": centered}
        super().__init__({"lr": lr, **own, "weight_decay": weight_decay, "maximize": maximize}, **shared)

    def _slots(self, settings: Mapping[str, Any]) -> dict[str, float]:
        if settings["alpha"] > 1:
            raise ValueError(f"alpha must be at most 1, but is {settings['alpha']}")
        kept = {"square_avg": True, "grad_avg": settings["centered"], "momentum_buffer": settings["momentum"]}
        return {slot: 0.0 for slot, needed in kept.items() if needed}

    def _coefficients(self, settings: Mapping[str, Any]) -> dict[str, float]:
        plain = {name: float(settings[name]) for name in ("alpha", "eps", "momentum", "centered")}
        return {**_descent(settings), **plain, "intake": 1 - settings["alpha"]}

    def _rule(self, weight: Tensor, gradient: Tensor, slots: Slots, c: Any, step: Tensor) -> tuple[Tensor, Slots]:
        gradient = _penalised(weight, gradient, c)
        new = {"square_avg": slots["square_avg"] * c.alpha + gradient * gradient * c.intake}
        spread = new["square_avg"]
        if "grad_avg" in slots:
            mean = new["grad_avg"] = slots["grad_avg"] * c.alpha + gradient * c.intake
            # Rounding can take the variance of a steady gradient below zero.
            spread = ops.maximum(spread - mean * mean * c.centered, 0)
        change, new["momentum_buffer"] = self._normalised(gradient, spread, slots, c)
        return change, {slot: new[slot] for slot in slots}

    def _normalised(self, gradient: Tensor, spread: Tensor, slots: Slots, c: Any) -> tuple[Tensor, Tensor]:
        """The change, and the new momentum."""
        direction = gradient / (ops.sqrt(spread) + c.eps)
        if "momentum_buffer" in slots:
            direction = slots["momentum_buffer"] * c.momentum + direction
        return direction * c.lr, direction


class _Moments(Optimizer):
    """The optimisers that divide a moving average of the gradient by the root of one of its square."""

    def _slots(self, settings: Mapping[str, Any]) -> dict[str, float]:
        return dict.fromkeys(["exp_avg", "exp_avg_sq", *["max_exp_avg_sq"] * settings.get("amsgrad", False)], 0.0)

    def _coefficients(self, settings: Mapping[str, Any]) -> dict[str, float]:
        c = {**_descent(settings), "decay": 0.0, "eps": settings["eps"], "amsgrad": float(settings.get("amsgrad", 0))}
        if settings.get("decoupled_weight_decay", True):
            c["penalty"], c["decay"] = 0.0, c["penalty"]
        for moment, beta in zip("12", settings["betas"]):
            c["beta" + moment], c["intake" + moment] = beta, 1 - beta
            c["log_beta" + moment] = math.log(beta) if beta and settings.get("bias_correction", True) else -100.0
        return c

    def _rule(self, weight: Tensor, gradient: Tensor, slots: Slots, c: Any, step: Tensor) -> tuple[Tensor, Slots]:
        gradient = _penalised(weight, gradient, c)
        first = slots["exp_avg"] * c.beta1 + gradient * c.intake1
        second = slots["exp_avg_sq"] * c.beta2 + gradient * gradient * c.intake2
        new = {"exp_avg": first, "exp_avg_sq": second}
        if "max_exp_avg_sq" in slots:
            second = new["max_exp_avg_sq"] = ops.maximum(slots["max_exp_avg_sq"] * c.amsgrad, second)
        rate: Any = 1.0 if self._layerwise else c.lr
        # In float32, 1 - beta**step loses most of its digits in the first steps.
        first_scale = -rate / ops.expm1(step * c.log_beta1)
        second_scale = 1 / ops.sqrt(-ops.expm1(step * c.log_beta2))
        return first * first_scale / (ops.sqrt(second) * second_scale + c.eps) + weight * (rate * c.decay), new


class Adam(_Moments):
    """Kingma and Ba's Adam. Weight decay is added to the gradient."""

    def __init__(
        self,
        lr: float | Schedule = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        decoupled_weight_decay: bool = False,
        **shared: Any,
    ) -> None:
        own = {"betas": betas, "eps": eps, "amsgrad": amsgrad, "decoupled_weight_decay": decoupled_weight_decay}
        super().__init__({"lr": lr, **own, "weight_decay": weight_decay, "maximize": maximize}, **shared)


class AdamW(_Moments):
    """Adam whose weight decay shrinks the weights directly."""

    def __init__(
        self,
        lr: float | Schedule = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        bias_correction: bool = True,
        **shared: Any,
    ) -> None:
        own = {"betas": betas, "eps": eps, "amsgrad": amsgrad, "bias_correction": bias_correction}
        super().__init__({"lr": lr, **own, "weight_decay": weight_decay, "maximize": maximize}, **shared)


class LAMB(_Moments):
    """You et al. (2020): AdamW's direction, rescaled for each parameter to `lr` times the norm of its weights.

    That norm is capped at `max_weight_norm`. If it or the direction's is 0, the direction is not rescaled.
    """

    _layerwise = True

    def __init__(
        self,
        lr: float | Schedule = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 1e-2,
        *,
        max_weight_norm: float = math.inf,
        maximize: bool = False,
        bias_correction: bool = True,
        **shared: Any,
    ) -> None:
        own = {"betas": betas, "eps": eps, "max_weight_norm": max_weight_norm, "bias_correction": bias_correction}
        super().__init__({"lr": lr, **own, "weight_decay": weight_decay, "maximize": maximize}, **shared)

    def _coefficients(self, settings: Mapping[str, Any]) -> dict[str, float]:
        return {**super()._coefficients(settings), "max_weight_norm": settings["max_weight_norm"]}
