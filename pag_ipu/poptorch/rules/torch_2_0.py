"""Ops that the SDK's torch 2.0 cannot decompose."""

from __future__ import annotations

from typing import Any

from pag_ipu import ops
from pag_ipu.core.tensor import Tensor
from pag_ipu.ops.operands import widen
from pag_ipu.poptorch.rules.table import add


def _weight_norm(v: Tensor, g: Tensor, dim: int = 0) -> tuple[Any, ...]:
    others = [axis for axis in range(v.ndim) if axis != dim % v.ndim]
    norms = ops.sqrt(ops.sum(ops.square(widen(v)), others, keepdims=True))
    return widen(v) * (widen(g).reshape(norms.shape) / norms), norms


def _pixel_shuffle(x: Tensor, factor: int) -> Tensor:
    return ops.transpose(x.reshape(-1, factor, factor, *x.shape[-2:]), (0, 3, 1, 4, 2))


def _pixel_unshuffle(x: Tensor, factor: int) -> Tensor:
    rows, columns = (size // factor for size in x.shape[-2:])
    return ops.transpose(x.reshape(-1, rows, factor, columns, factor), (0, 2, 4, 1, 3))


add({"_weight_norm_interface": _weight_norm, "pixel_shuffle": _pixel_shuffle, "pixel_unshuffle": _pixel_unshuffle})
