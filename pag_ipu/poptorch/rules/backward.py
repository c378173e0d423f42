"""Backward ops that torch cannot decompose, such as those that `torch.nn.grad` calls. The tape derives each."""

from __future__ import annotations

from typing import Any, Callable

from pag_ipu import ops
from pag_ipu.core.tensor import Tensor
from pag_ipu.core.transforms import vjp
from pag_ipu.poptorch.rules.pools import adaptive_average, average
from pag_ipu.poptorch.rules.products import convolution, grouped_product
from pag_ipu.poptorch.rules.table import add


def _pulled_back(function: Callable[[Tensor], Tensor], x: Tensor, g: Tensor) -> Tensor:
    return vjp(function, x)[1](g)[0]


def _convolution_backward(g: Tensor, x: Tensor, weight: Tensor, bias_sizes: Any, *options: Any) -> list[Any]:
    *geometry, wanted = options
    gradients = [
        lambda: _pulled_back(lambda x: convolution(x, weight, None, *geometry), x, g),
        lambda: _pulled_back(lambda weight: convolution(x, weight, None, *geometry), weight, g),
        lambda: ops.sum(g, [0, *range(2, g.ndim)]),
    ]
    return [gradient if is_wanted else None for gradient, is_wanted in zip(gradients, wanted)]


def _average_backward(rank: int) -> Callable[..., Tensor]:
    return lambda g, x, *geometry: _pulled_back(lambda x: average(rank)(x, *geometry), x, g)


def _adaptive_backward(rank: int) -> Callable[..., Tensor]:
    return lambda g, x: _pulled_back(lambda x: adaptive_average(x, g.shape[-rank:]), x, g)


def _grouped_backward(x: Tensor, weights: Tensor, ends: Tensor, g: Tensor) -> tuple[Tensor, ...]:
    return vjp(lambda x, weights: grouped_product(x, weights, ends), x, weights)[1](g)


add({"convolution_backward": _convolution_backward, "transformers.grouped_mm_fallback_backward": _grouped_backward})
add({f"avg_pool{rank}d_backward": _average_backward(rank) for rank in (2, 3)})
add({f"_adaptive_avg_pool{rank}d_backward": _adaptive_backward(rank) for rank in (2, 3)})
