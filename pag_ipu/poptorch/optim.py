"""PopTorch's optimisers: torch's own, with PopTorch's further arguments. Only their settings reach the device."""

from __future__ import annotations

import inspect
import math
from typing import Any, Callable

import torch

from pag_ipu.poptorch.errors import Error
from pag_ipu.poptorch.option_groups import signature_of

_MOMENTS = "accum_type first_order_momentum_accum_type second_order_momentum_accum_type"
_TYPES = (*_MOMENTS.split(), "velocity_accum_type")


class VariableAttributes:
    """Every setting can be changed here without compiling, so these marks are only remembered."""

    def __init__(self) -> None:
        self._constant: set[str] = set()

    def isConstant(self, attr: str) -> bool:
        return attr in self._constant

    def markAsConstant(self, attr: str) -> None:
        self._constant.add(attr)

    def markAsVariable(self, attr: str) -> None:
        self._constant.discard(attr)


class Optimizer(torch.optim.Optimizer):
    """Its `state_dict` has the device's state too, under "ipu_state" and "ipu_param"."""

    _extras: dict[str, Any] = {}
    # Set by the model that it trains.
    _read_device: Callable[[], dict[str, Any]] | None = None
    _loaded: dict[str, Any] | None = None

    # PopTorch's order for what follows `params`.
    _order = ""

    def __init_subclass__(cls) -> None:
        if "_order" in vars(cls):
            parameters = list(signature_of("params", *cls._order.split()).parameters.values())
            cls.__signature__ = inspect.Signature(parameters[1:])  # type: ignore[attr-defined]

    def __init__(self, params: Any, *args: Any, **kwargs: Any) -> None:
        names = self._order.split()
        if len(args) > len(names) or kwargs.keys() & set(names[: len(args)]):
            raise TypeError(f"{type(self).__name__} takes each of these once: params, {', '.join(names)}")
        kwargs.update(zip(names, args))
        extras = {"loss_scaling": 1.0, **dict.fromkeys(_TYPES, torch.float32), **self._extras}
        given = {name: value for name, value in kwargs.items() if value is not None}
        vars(self).update({name: given.pop(name, default) for name, default in extras.items()})
        self.variable_attrs = VariableAttributes()
        super().__init__(params, **given)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_read_device", "step")}

    def state_dict(self) -> dict[str, Any]:
        on_device = self._loaded or (self._read_device() if self._read_device else {})
        return {**super().state_dict(), "ipu_state": None, "ipu_param": None, **on_device}

    def has_state(self) -> bool:
        return self.state_dict()["ipu_state"] is not None

    def get_state_dict(self) -> dict[str, Any]:
        return self.state_dict()

    def set_state_dict(self, state: dict[str, Any]) -> None:
        self.load_state_dict(state)

    def load_state_dict(self, state_dict: Any = None, *, state: Any = None) -> None:
        """The device takes the state at the next call. `state` is PopTorch's name for the argument."""
        state_dict = state_dict or state
        super().load_state_dict({key: state_dict[key] for key in ("state", "param_groups")})
        if state_dict.get("ipu_state") is not None:
            self._loaded = {key: state_dict[key] for key in ("ipu_state", "ipu_param")}
        elif any(state_dict["state"].values()):
            raise Error("Only IPU optimizer states can be loaded onto the IPU. This one is from steps that torch took")


class SGD(Optimizer, torch.optim.SGD):
    _order = """lr momentum dampening weight_decay nesterov maximize foreach differentiable loss_scaling
        velocity_scaling use_combined_accum accum_type velocity_accum_type max_grad_norm"""
    _extras = {"max_grad_norm": math.inf, "use_combined_accum": False, "velocity_scaling": 1.0}


class Adam(Optimizer, torch.optim.Adam):
    _order = f"""lr betas eps weight_decay amsgrad foreach maximize capturable differentiable fused loss_scaling
        {_MOMENTS} max_grad_norm"""
    _extras = {"max_grad_norm": math.inf}


def _step_on_host(optimizer: Any, closure: Any, layerwise: bool) -> Any:
    """AdamW or LAMB on torch's own gradients, for the same model run without a wrapper."""
    loss = closure() if closure else None
    for group in optimizer.param_groups:
        for parameter in [each for each in group["params"] if each.grad is not None]:
            weight, gradient, state = parameter.detach(), parameter.grad.detach(), optimizer.state[parameter]
            state["step"], moments = state.get("step", 0) + 1, []
            for name, power, beta in zip(("exp_avg", "exp_avg_sq"), (1, 2), group["betas"]):
                state[name] = state.get(name, 0) * beta + gradient**power * (1 - beta)
                moments.append(state[name] / (1 - beta ** state["step"] * optimizer.bias_correction))
            direction = moments[0] / (moments[1].sqrt() + group["eps"]) + weight * group["weight_decay"]
            if layerwise and weight.norm() > 0 and direction.norm() > 0:
                direction *= weight.norm().clamp(max=group["max_weight_norm"]) / direction.norm()
            weight -= direction * group["lr"]
    return loss


class AdamW(Optimizer, torch.optim.AdamW):
    _order = f"""lr betas eps weight_decay amsgrad maximize foreach capturable differentiable fused loss_scaling
        bias_correction {_MOMENTS} max_grad_norm"""
    _extras = {"max_grad_norm": math.inf, "bias_correction": True}
    bias_correction: bool

    def step(self, closure: Any = None) -> Any:
        return super().step(closure) if self.bias_correction else _step_on_host(self, closure, False)


class RMSprop(Optimizer, torch.optim.RMSprop):
    _order = f"""lr alpha eps weight_decay momentum centered foreach maximize differentiable loss_scaling {_MOMENTS}
        use_tf_variant"""
    _extras = {"use_tf_variant": False}


class _Lamb(torch.optim.Optimizer):
    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        max_weight_norm: float = 65500.0,
    ) -> None:
        settings = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, {**settings, "max_weight_norm": max_weight_norm})

    def step(self, closure: Any = None) -> Any:
        return _step_on_host(self, closure, True)


class LAMB(Optimizer, _Lamb):
    _order = f"lr betas eps weight_decay bias_correction loss_scaling max_weight_norm {_MOMENTS}"
    _extras = {"bias_correction": True}
