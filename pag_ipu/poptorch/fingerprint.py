"""Tells whether a second trace gave the same program as the first, which then need not be compiled again."""

from __future__ import annotations

import hashlib
from typing import Any

import optree
import torch

from pag_ipu.poptorch.recording import EMISSION, Symbol
from pag_ipu.poptorch.tracer import Tracer


def fingerprint(tracer: Tracer, others: Any) -> bytes | None:
    """None if the trace holds code of the user's, such as a body or a backward function, which cannot be compared."""
    recording, digest = tracer.recording, hashlib.sha256(repr((tracer.enclosed, others)).encode())
    made = [*recording.inputs, *[symbol for step in recording.steps for symbol in step.results]]
    numbers = {symbol: number for number, symbol in enumerate(made)}
    if None in tracer.enclosed or any(symbol.hooks for symbol in made):
        return None

    def described(leaf: Any) -> Any:
        if not isinstance(leaf, Symbol):
            return leaf
        if leaf.data is not None:
            digest.update(leaf.data.resolve_conj().contiguous().reshape(-1).view(torch.uint8).numpy().tobytes())
        return numbers.get(leaf), leaf.shape, leaf.dtype

    stretches: dict[int, int] = {}
    for step in recording.steps:
        if any(leaf is EMISSION for leaf in optree.tree_leaves(step.arguments)):
            return None
        operands = optree.tree_map(described, (step.arguments, step.results))
        stretch = stretches.setdefault(step.place.stretch, len(stretches))
        place = step.place.ipu, stretch, step.place.stretch in recording.recomputed
        digest.update(repr((step.origin.op, step.origin.line, place, step.tracked, operands)).encode())
    digest.update(repr(list(map(described, [*recording.inputs, *recording.outputs]))).encode())
    return digest.digest()
