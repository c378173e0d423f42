"""`scaled_dot_product_attention` as our one op. With dropout or a learned mask, torch would spell it out in float32."""

from __future__ import annotations

from typing import Any

import torch

from pag_ipu import ops
from pag_ipu.poptorch.stand_ins import blank
from pag_ipu.poptorch.tracer import Tracer


def attention(
    tracer: Tracer,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """What is unusual or wrong is left to torch."""
    operands, mask = (query, key, value), attn_mask
    if (
        any(x.ndim != 4 or not x.numel() or x.dtype != query.dtype for x in operands)
        or query.dtype not in (torch.float16, torch.float32)
        or (len(query), query.shape[3], *key.shape[:3]) != (len(key), key.shape[3], *value.shape[:3])
        or (query.shape[1] % key.shape[1] if enable_gqa else query.shape[1] != key.shape[1])
        or not 0 <= dropout_p < 1
        # Torch's bias classes say for themselves what they mask.
        or type(mask) not in (type(None), torch.Tensor, torch.nn.Parameter)
        or (mask is not None and (is_causal or mask.dtype not in (torch.bool, query.dtype) or not 2 <= mask.ndim <= 4))
    ):
        return NotImplemented
    if mask is not None and not tracer.bindings.is_traced(mask) and not mask.requires_grad:
        mask, is_causal = _least(mask, query.shape[2], key.shape[2])
    if dropout_p:
        tracer.draws.note("scaled_dot_product_attention", None)
    like, grouped = blank((*query.shape[:3], value.shape[3]), query.dtype), query.shape[1] != key.shape[1]
    return tracer.substitute("attention", ops.attention, like, *operands, mask, dropout_p, is_causal, scale, grouped)


def _least(mask: torch.Tensor, queries: int, keys: int) -> tuple[torch.Tensor | None, bool]:
    """A constant mask with no axis that only repeats it, or none if it is the causal one or hides nothing."""
    for axis in range(mask.ndim - 1):
        first = mask.narrow(axis, 0, 1)
        mask = first if torch.equal(mask, first.expand_as(mask)) else mask
    if mask.dtype == torch.bool and mask.shape[-2:] in ((1, keys), (queries, keys)) and mask.shape[:-2].numel() == 1:
        if bool(mask.all()):
            return None, False
        places = torch.arange(max(queries, keys))
        if torch.equal(mask.reshape(mask.shape[-2:]), places[:keys] <= places[:queries, None]):
            return None, True
    return mask, False
