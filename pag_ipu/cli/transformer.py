"""A small byte-level transformer, which the demo trains."""

from __future__ import annotations

from typing import Any

import numpy as np

from pag_ipu import ops
from pag_ipu.control.subgraphs import subgraph
from pag_ipu.core.tensor import Tensor

VOCABULARY = 256


def initial(layers: int, width: int, context: int, seed: int = 0) -> dict[str, Any]:
    rng = np.random.default_rng(seed)

    def table(rows: int) -> np.ndarray:
        return rng.normal(0, 0.3, (rows, width)).astype(np.float32)

    def linear(inputs: int, outputs: int, gain: float = 1) -> dict[str, np.ndarray]:
        weight = rng.normal(0, gain / np.sqrt(inputs), (inputs, outputs)).astype(np.float32)
        return {"weight": weight, "bias": np.zeros(outputs, np.float32)}

    def norm() -> dict[str, np.ndarray]:
        return {"weight": np.ones(width, np.float32), "bias": np.zeros(width, np.float32)}

    def block() -> dict[str, Any]:
        attention = {"norm1": norm(), "qkv": linear(width, 3 * width), "mix": linear(width, width, 0.3)}
        return {**attention, "norm2": norm(), "up": linear(width, 4 * width), "down": linear(4 * width, width, 0.3)}

    tables = {"tokens": table(VOCABULARY), "positions": table(context)}
    return {
        **tables,
        "blocks": [block() for _ in range(layers)],
        "norm": norm(),
        "head": linear(width, VOCABULARY, 0.3),
    }


def _linear(x: Tensor, layer: Any) -> Tensor:
    return x @ layer["weight"] + layer["bias"]


@subgraph
def _block(x: Tensor, block: Any, heads: int) -> Tensor:
    parts = ops.split(_linear(ops.layer_norm(x, **block["norm1"]), block["qkv"]), 3, axis=-1)
    by_head = [part.reshape(*x.shape[:2], heads, -1).swapaxes(1, 2) for part in parts]
    x = x + _linear(ops.attention(*by_head, is_causal=True).swapaxes(1, 2).reshape(x.shape), block["mix"])
    return x + _linear(ops.gelu(_linear(ops.layer_norm(x, **block["norm2"]), block["up"])), block["down"])


def logits(params: Any, tokens: Tensor, heads: int) -> Tensor:
    x = params["tokens"][tokens] + params["positions"][: tokens.shape[1]]
    for block in params["blocks"]:
        x = _block(x, block, heads)
    return _linear(ops.layer_norm(x, **params["norm"]), params["head"])


def loss(params: Any, windows: Tensor, heads: int) -> Tensor:
    """The cross-entropy of each byte of `windows` after the first, given those before it."""
    return ops.cross_entropy(logits(params, windows[:, :-1], heads), windows[:, 1:])


def random_windows(text: np.ndarray, count: int, context: int, rng: np.random.Generator) -> np.ndarray:
    starts = rng.integers(0, len(text) - context, (count, 1))
    return text[starts + np.arange(context + 1)].astype(np.int32)
