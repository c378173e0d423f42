"""The add-ons that are C++ ops there, written in torch."""

from __future__ import annotations

from typing import Any

import torch

from pag_ipu.poptorch.errors import Error


def distance_matrix(tensor1: torch.Tensor, tensor2: torch.Tensor, p: int) -> torch.Tensor:
    """The L1 or L2 distance between each pair of rows."""
    if p not in (1, 2) or tensor1.ndim != 2 or tensor2.ndim != 2:
        raise Error(f"distance_matrix needs two matrices and a p of 1 or 2, not {tensor1.shape}, {tensor2.shape}, {p}")
    return torch.cdist(tensor1, tensor2, p, compute_mode="donot_use_mm_for_euclid_dist")


def autograd_proxy(fwd: torch.Tensor, proxy: torch.Tensor) -> torch.Tensor:
    """The value of `fwd`, whose whole gradient goes to `proxy`."""
    if fwd.shape != proxy.shape:
        raise Error(f"autograd_proxy needs tensors of one shape, not {fwd.shape} and {proxy.shape}")
    return fwd.detach() + (proxy - proxy.detach())


def _rounded(x: torch.Tensor, exponent_bits: int, mantissa_bits: int, rounding: str) -> torch.Tensor:
    top = 2 ** (exponent_bits - 1) - 1
    size = x.float().abs().clamp(max=2.0**top * (2 - 2.0**-mantissa_bits))
    # A table, since a computed power of two may be inexact.
    spacings = torch.tensor([2.0 ** (exponent - mantissa_bits) for exponent in range(-top, top + 1)])
    spacing = spacings[(size.nan_to_num().log2().floor().clamp(-top, top) + top).long()]
    steps = size / spacing
    whole = steps.floor()
    rises = steps - whole > (torch.rand_like(steps) if rounding == "stochastic" else 0.5)
    return ((whole + rises) * spacing * x.sign()).to(x.dtype)


class _Quantise(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, fwd: bool, bwd: bool | None, *how: Any) -> torch.Tensor:
        ctx.bwd, ctx.how = bwd, how
        return _rounded(x, *how) if fwd else x.clone()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[Any, ...]:
        return None if ctx.bwd is None else _rounded(gradient, *ctx.how) if ctx.bwd else gradient, *[None] * 5


def quantise_fpx(
    x: torch.Tensor,
    exponent_bits: int,
    mantissa_bits: int,
    rounding: str = "stochastic",
    fwd: bool = True,
    bwd: bool | None = None,
) -> torch.Tensor:
    """`x` rounded to a float of so many bits, if `fwd`. The gradient is rounded if `bwd`, and absent if that is None.

    "nearest" takes a tie towards zero. What is too large becomes the largest number.
    """
    if rounding not in ("nearest", "stochastic") or not (1 <= exponent_bits <= 7 and 0 <= mantissa_bits <= 23):
        raise ValueError(
            "quantise_fpx needs 1 to 7 exponent bits, 0 to 23 mantissa bits and 'nearest' or 'stochastic', "
            f"not {exponent_bits}, {mantissa_bits} and {rounding!r}"
        )
    return _Quantise.apply(x, fwd, bwd, exponent_bits, mantissa_bits, rounding)


def quantise_fpx_ste(x: torch.Tensor, exponent_bits: int, mantissa_bits: int, rounding: str = "stochastic") -> Any:
    """The value is rounded, and the gradient passes unchanged."""
    return quantise_fpx(x, exponent_bits, mantissa_bits, rounding, fwd=True, bwd=False)


def quantise_fpx_grad(x: torch.Tensor, exponent_bits: int, mantissa_bits: int, rounding: str = "stochastic") -> Any:
    """Only the gradient is rounded."""
    return quantise_fpx(x, exponent_bits, mantissa_bits, rounding, fwd=False, bwd=True)
