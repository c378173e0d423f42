"""Connectionist temporal classification (Graves et al., 2006), as a loop over time."""

from __future__ import annotations

from typing import Any

import numpy as np

from pag_ipu import ops
from pag_ipu.control.scan.api import scan
from pag_ipu.core.tensor import Tensor
from pag_ipu.ops.operands import widen

# The log probability of what cannot happen. It is finite, so that no gradient is NaN.
_NEVER = -1e30


def _padded(targets: Tensor, lengths: Tensor, most: int) -> Tensor:
    """Targets that lie end to end, as a row for each example."""
    places = (ops.cumsum(lengths, 0) - lengths)[:, None] + np.arange(min(len(targets), most))
    return ops.gather(targets, ops.minimum(places, len(targets) - 1))


def _shifted(paths: Tensor, by: int) -> Tensor:
    return ops.concat([ops.full((len(paths), by), _NEVER), paths], 1)[:, :-by]


def ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Any,
    target_lengths: Any,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Tensor:
    """The arguments and result of `torch.nn.functional.ctc_loss`."""
    log_probs = log_probs[:, None] if log_probs.ndim == 2 else log_probs
    steps, batch, _ = log_probs.shape
    durations, lengths = (
        ops.cast(x if isinstance(x, Tensor) else np.asarray(x), np.int32).reshape(batch)
        for x in (input_lengths, target_lengths)
    )
    targets = ops.cast(targets, np.int32)
    targets = _padded(targets, lengths, steps) if targets.ndim == 1 else targets

    # A path moves through the labels with a blank before, between and after them.
    states = np.arange(2 * targets.shape[1] + 1)
    labels = ops.concat([targets, ops.full((batch, 1), blank, np.int32)], 1)[:, states // 2]
    labels = ops.where((states % 2 == 1) & (states // 2 < lengths[:, None]), labels, blank)
    may_skip = labels != labels[:, np.maximum(states - 2, 0)]
    emissions = ops.maximum(widen(ops.take_along_axis(log_probs, ops.stack([labels]), 2)), _NEVER)

    def step(paths: Tensor, now: tuple[Tensor, Tensor]) -> tuple[Tensor, None]:
        arriving = ops.stack([paths, _shifted(paths, 1), ops.where(may_skip, _shifted(paths, 2), _NEVER)])
        return ops.where(now[0] < durations[:, None], ops.logsumexp(arriving, 0) + now[1], paths), None

    start = ops.broadcast_to(np.where(states == 0, 0, _NEVER), labels.shape)
    paths, _ = scan(step, start, (ops.arange(steps), emissions))
    is_end = (states + 1) // 2 == lengths[:, None]
    losses = -ops.logsumexp(ops.where(is_end, paths, _NEVER), 1)
    losses = ops.where(losses > -_NEVER / 2, 0 if zero_infinity else np.inf, losses)
    if reduction == "mean":
        return ops.mean(losses / ops.cast(ops.maximum(lengths, 1), np.float32))
    return ops.sum(losses) if reduction == "sum" else losses
