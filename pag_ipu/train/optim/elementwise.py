"""The optimisers that work element by element, as fused PopXL updates: SGD, Adam and their kin."""

from __future__ import annotations

import math
from typing import Any, Mapping

import numpy as np

from pag_ipu import ops
from pag_ipu.core.tensor import Tensor
from pag_ipu.train.optim.optimizer import Optimizer
from pag_ipu.train.optim.schedules import Schedule
from pag_ipu.train.update.dense import Slots
from pag_ipu.train.update.fused import add_, add_square_, average_square_, blend, blend_, over_root


def _descent(settings: Mapping[str, Any], stretch: float = 1.0) -> dict[str, float]:
    return {"sign": -stretch if settings["maximize"] else stretch, "penalty": settings["weight_decay"] * stretch}


def _squares(kept: float) -> tuple[float, float]:
    """`kept` in float32, and the stretch of the gradient that makes up for rounding it.

    PopXL's moving average takes in `1 - kept` of the square, which float32 gets wrong by 1e-5 of itself at 0.999.
    """
    rounded = float(min(np.float32(kept), np.nextafter(np.float32(1), np.float32(0))))
    return (1.0, 1.0) if kept == 1 else (rounded, math.sqrt((1 - kept) / (1 - rounded)))


def _finite(gradient: Tensor, c: Any) -> Tensor:
    """The gradient of a skipped step may be NaN, which no factor of 0 would stop."""
    return gradient if c.go is None else ops.where(c.go, gradient, 0)


def _penalised(weight: Tensor, gradient: Tensor, c: Any) -> Tensor:
    return blend(_finite(gradient, c), c.sign * c.scale, weight, c.penalty)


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

    def _slots(self, settings: Mapping[str, Any], shape: tuple[int, ...]) -> dict[str, Any]:
        return {"momentum_buffer": 0.0} if settings["momentum"] else {}

    def _coefficients(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        momentum, nesterov = settings["momentum"], settings["nesterov"]
        if nesterov and (not momentum or settings["dampening"]):
            raise ValueError("nesterov needs a momentum, and no dampening")
        return {
            **_descent(settings),
            "momentum": momentum,
            "intake": 1 - settings["dampening"] if momentum else 1.0,
            "of_gradient": float(nesterov),
            "of_buffer": momentum if nesterov else 1.0,
        }

    def _rule(self, weight: Tensor, gradient: Tensor, slots: Slots, c: Any) -> tuple[Tensor, Slots]:
        gradient = _penalised(weight, gradient, c)
        if not slots:
            return add_(c.go, weight, gradient, -c.lr), {}
        buffer = blend_(c.go, slots["momentum_buffer"], c.momentum, gradient, ops.where(c.step > 1, c.intake, 1.0))
        direction = blend(gradient, c.of_gradient, buffer, c.of_buffer)
        return add_(c.go, weight, direction, -c.lr), {"momentum_buffer": buffer}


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

    def _slots(self, settings: Mapping[str, Any], shape: tuple[int, ...]) -> dict[str, Any]:
        return {"sum": settings["initial_accumulator_value"]}

    def _coefficients(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        return {**_descent(settings), "lr_decay": settings["lr_decay"], "eps": settings["eps"]}

    def _rule(self, weight: Tensor, gradient: Tensor, slots: Slots, c: Any) -> tuple[Tensor, Slots]:
        gradient = _penalised(weight, gradient, c)
        total = add_square_(c.go, slots["sum"], gradient)
        rate = c.lr / (1 + (c.step - 1) * c.lr_decay)
        return add_(c.go, weight, over_root(c.go, gradient, total, c.eps), -rate), {"sum": total}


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

    def _slots(self, settings: Mapping[str, Any], shape: tuple[int, ...]) -> dict[str, Any]:
        kept = {"square_avg": True, "grad_avg": settings["centered"], "momentum_buffer": settings["momentum"]}
        return {slot: 0.0 for slot, needed in kept.items() if needed}

    def _coefficients(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        if settings["alpha"] > 1:
            raise ValueError(f"alpha must be at most 1, but is {settings['alpha']}")
        plain = {name: float(settings[name]) for name in ("eps", "momentum", "centered")}
        alpha, stretch = _squares(settings["alpha"])
        own = {"alpha": alpha, "intake": (1 - settings["alpha"]) / stretch, "shrink": 1 / stretch}
        return {**_descent(settings, stretch), **plain, **own}

    def _rule(self, weight: Tensor, gradient: Tensor, slots: Slots, c: Any) -> tuple[Tensor, Slots]:
        gradient = _penalised(weight, gradient, c)
        spread = average_square_(c.go, slots["square_avg"], gradient, c.alpha)
        new = {"square_avg": spread}
        if "grad_avg" in slots:
            mean = new["grad_avg"] = blend_(c.go, slots["grad_avg"], c.alpha, gradient, c.intake)
            # Rounding can take the variance of a steady gradient below zero.
            spread = ops.relu(blend(spread, 1.0, mean * mean, -c.centered))
        weight, new["momentum_buffer"] = self._descended(weight, gradient, spread, slots, c)
        return weight, new

    def _descended(self, weight: Tensor, gradient: Tensor, spread: Tensor, slots: Slots, c: Any) -> tuple[Tensor, Any]:
        """The new weights and momentum. The true gradient is `gradient * c.shrink`."""
        direction = over_root(c.go, gradient, spread, c.eps)
        if "momentum_buffer" not in slots:
            return add_(c.go, weight, direction, -c.lr * c.shrink), None
        momentum = blend_(c.go, slots["momentum_buffer"], c.momentum, direction, c.shrink)
        return add_(c.go, weight, momentum, -c.lr), momentum


class _Moments(Optimizer):
    """The optimisers that divide a moving average of the gradient by the root of one of its square."""

    def _slots(self, settings: Mapping[str, Any], shape: tuple[int, ...]) -> dict[str, Any]:
        return dict.fromkeys(["exp_avg", "exp_avg_sq", *["max_exp_avg_sq"] * settings.get("amsgrad", False)], 0.0)

    def _coefficients(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        (beta1, beta2), corrected = settings["betas"], settings.get("bias_correction", True)
        kept, stretch = _squares(beta2)
        c = {**_descent(settings, stretch), "decay": 0.0, "eps": settings["eps"]}
        if settings.get("decoupled_weight_decay", True):
            c["penalty"], c["decay"] = 0.0, settings["weight_decay"]
        for moment, beta in (("1", beta1), ("2", beta2)):
            c["log_beta" + moment] = math.log(beta) if beta and corrected else -100.0
        amsgrad = float(settings.get("amsgrad", 0))
        return {**c, "beta1": beta1, "intake1": (1 - beta1) / stretch, "beta2": kept, "amsgrad": amsgrad}

    def _rule(self, weight: Tensor, gradient: Tensor, slots: Slots, c: Any) -> tuple[Tensor, Slots]:
        gradient = _penalised(weight, gradient, c)
        first = blend_(c.go, slots["exp_avg"], c.beta1, gradient, c.intake1)
        second = average_square_(c.go, slots["exp_avg_sq"], gradient, c.beta2)
        new = {"exp_avg": first, "exp_avg_sq": second}
        if "max_exp_avg_sq" in slots:
            most = slots["max_exp_avg_sq"] * c.amsgrad
            second = new["max_exp_avg_sq"] = ops.where(most > second, most, second)
        # In float32, 1 - beta**step loses most of its digits in the first steps.
        root = ops.sqrt(-ops.expm1(c.step * c.log_beta2))
        # Both corrections are taken out of the quotient, as one factor.
        factor = -root / ops.expm1(c.step * c.log_beta1)
        direction = over_root(c.go, first, second, c.eps * root, weight, c.decay / factor)
        return direction * factor if self._layerwise else add_(c.go, weight, direction, -c.lr * factor), new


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

    def _coefficients(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        return {**super()._coefficients(settings), "max_weight_norm": settings["max_weight_norm"]}


class Lion(Optimizer):
    """Chen et al. (2023): each weight moves by `lr`, against the sign of a blend of its momentum and its gradient."""

    def __init__(
        self,
        lr: float | Schedule = 1e-4,
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 0,
        *,
        maximize: bool = False,
        **shared: Any,
    ) -> None:
        super().__init__({"lr": lr, "betas": betas, "weight_decay": weight_decay, "maximize": maximize}, **shared)

    def _slots(self, settings: Mapping[str, Any], shape: tuple[int, ...]) -> dict[str, Any]:
        return {"exp_avg": 0.0}

    def _coefficients(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        sign, betas = _descent(settings)["sign"], settings["betas"]
        return {"betas": betas, "intakes": [(1 - beta) * sign for beta in betas], "decay": settings["weight_decay"]}

    def _rule(self, weight: Tensor, gradient: Tensor, slots: Slots, c: Any) -> tuple[Tensor, Slots]:
        gradient, momentum = _finite(gradient, c), slots["exp_avg"]
        direction = ops.sign(blend(momentum, c.betas[0], gradient, c.intakes[0] * c.scale))
        momentum = blend_(c.go, momentum, c.betas[1], gradient, c.intakes[1] * c.scale)
        return add_(c.go, weight, blend(direction, 1.0, weight, c.decay), -c.lr), {"exp_avg": momentum}
