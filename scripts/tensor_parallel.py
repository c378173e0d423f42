"""Train a transformer 2-way tensor-parallel by 2-way data-parallel, and compare its losses with one replica's."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

import pag_ipu as pag
from pag_ipu import Tensor, ops, parallel
from pag_ipu.cli import demo, transformer

STEPS, BATCH, CONTEXT, WIDTH, HEADS = 40, 8, 32, 32, 4
TENSOR, DATA = pag.Group(size=2), pag.Group(stride=2)
ROWS, COLUMNS = pag.Shard(0, TENSOR), pag.Shard(-1, TENSOR)
SHARDED = {
    "tokens": ROWS,
    "*.mix.weight": ROWS,
    "*.down.weight": ROWS,
    "*.qkv.*": COLUMNS,
    "*.up.*": COLUMNS,
    "head.*": COLUMNS,
}


def loss(params: Any, windows: Tensor, group: pag.Group | None) -> Tensor:
    """Each head's query, key and value lie side by side in `qkv`, so a block of columns holds whole heads."""
    columns = functools.partial(parallel.column_parallel_linear, group=group)
    rows = functools.partial(parallel.row_parallel_linear, group=group)
    x = parallel.vocab_parallel_embedding(params["tokens"], windows[:, :-1], group=group) + params["positions"]
    for block in params["blocks"]:
        qkv = columns(ops.layer_norm(x, **block["norm1"]), **block["qkv"]).reshape(
            len(x), CONTEXT, -1, 3, WIDTH // HEADS
        )
        attended = ops.attention(*qkv.transpose(3, 0, 2, 1, 4), is_causal=True)
        x = x + rows(attended.swapaxes(1, 2).reshape(len(x), CONTEXT, -1), **block["mix"])
        x = x + rows(ops.gelu(columns(ops.layer_norm(x, **block["norm2"]), **block["up"])), **block["down"])
    logits = columns(ops.layer_norm(x, **params["norm"]), **params["head"])
    return parallel.vocab_parallel_cross_entropy(logits, windows[:, 1:], group=group)


def losses(group: pag.Group | None, **layout: Any) -> np.ndarray:
    windows = transformer.random_windows(demo.read_text(None), STEPS * BATCH, CONTEXT, np.random.default_rng(0))
    params, optimizer = transformer.initial(2, WIDTH, CONTEXT), pag.optim.AdamW(5e-3, max_grad_norm=1.0)
    with pag.Trainer(functools.partial(loss, group=group), params, optimizer, **layout) as trainer:
        return trainer.steps(STEPS, windows)


if __name__ == "__main__":
    alone, divided = losses(None), losses(TENSOR, replicas=4, sharded=SHARDED, data_group=DATA)
    gap = abs(divided - alone).max()
    print(f"the loss falls from {divided[0]:.3f} to {divided[-1]:.3f}, within {gap:.1e} of one replica's")
    np.testing.assert_allclose(divided, alone, rtol=1e-4)
    assert divided[-1] < 0.7 * divided[0]
