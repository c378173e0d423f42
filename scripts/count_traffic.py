"""Print, as a Markdown table, the bytes that a replica receives in each parallel pattern's forward pass."""

from __future__ import annotations

from typing import Any, Callable

import numpy as np

import pag_ipu as pag
from pag_ipu import Tensor, ops, parallel

REPLICAS = (4, 16, 64, 256)
SIDE = 256
WHOLE, ROW = 4 * SIDE * SIDE, 4 * SIDE


def experts(x: Tensor, ids: Tensor, replicas: int) -> Tensor:
    return parallel.combine(*parallel.dispatch(x, ids, replicas, SIDE // replicas))


def ring(x: Tensor, ids: Tensor, replicas: int) -> Tensor:
    return parallel.permute(x, [(rank, (rank + 1) % replicas) for rank in range(replicas)])


# Each pattern on a float32 matrix of SIDE x SIDE, and the least that it could receive, given the share held by others.
PATTERNS: dict[str, tuple[Callable[..., Any], Callable[[float], float]]] = {
    "all_gather": (lambda x, ids, g: ops.all_gather(x[: SIDE // g]), lambda others: WHOLE * others),
    "reduce_scatter": (lambda x, ids, g: ops.reduce_scatter(x), lambda others: WHOLE * others),
    "all_reduce": (lambda x, ids, g: ops.all_reduce(x), lambda others: 2 * WHOLE * others),
    "broadcast": (lambda x, ids, g: ops.broadcast(x), lambda others: WHOLE),
    "all_to_all": (lambda x, ids, g: ops.all_to_all(x), lambda others: WHOLE * others),
    "all_to_all, butterfly": (lambda x, ids, g: ops.all_to_all(x, rounds="butterfly"), lambda others: WHOLE * others),
    "column_parallel_linear": (lambda x, ids, g: parallel.column_parallel_linear(x, x), lambda others: 0),
    "row_parallel_linear": (lambda x, ids, g: parallel.row_parallel_linear(x, x), lambda others: 2 * WHOLE * others),
    "vocab_parallel_embedding": (
        lambda x, ids, g: parallel.vocab_parallel_embedding(x, ids),
        lambda others: WHOLE * others,
    ),
    "vocab_parallel_cross_entropy": (
        lambda x, ids, g: parallel.vocab_parallel_cross_entropy(x, ids),
        lambda others: 6 * ROW * others,
    ),
    "sharded_gather": (lambda x, ids, g: ops.sharded_gather(x, ids), lambda others: (WHOLE + ROW) * others),
    "dispatch and combine": (experts, lambda others: 2 * WHOLE * others),
    "permute": (ring, lambda others: WHOLE),
    "halo_exchange": (lambda x, ids, g: parallel.halo_exchange(x, 1), lambda others: 2 * ROW),
    "spatial_conv": (
        lambda x, ids, g: parallel.spatial_conv(x[None, None], np.ones((1, 1, 3, 3)), padding=1),
        lambda others: 2 * ROW,
    ),
}


def received(pattern: Callable[..., Any], replicas: int) -> int:
    arguments = np.broadcast_to(np.float32(0), (replicas, SIDE, SIDE)), np.zeros((replicas, SIDE), int)
    report = pag.compile(lambda x, ids: pattern(x, ids, replicas), replicas=replicas).report(*arguments)
    return sum(transfer.bytes for transfer in report.collectives)


def table() -> str:
    rows = [["Pattern", *[f"{count} replicas" for count in REPLICAS]], ["---", *["--:"] * len(REPLICAS)]]
    for name, (pattern, ideal) in PATTERNS.items():
        rows.append([name, *[f"{received(pattern, g):,} ({round(ideal(1 - 1 / g)):,})" for g in REPLICAS]])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


if __name__ == "__main__":
    print(table())
