"""How hard XLA should work on a program: optimising one that does little would never pay."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ..popxl._analysis import Summary
from ..popxl._program import Op
from ..popxl.graph import Graph

# Optimising takes about 4 ms for each op, and saves about a nanosecond for each element. So with no more elements than
# this for each op, it would take two thousand runs to pay.
_MOST_ELEMENTS = 2048
_UNOPTIMISED = {
    "xla_backend_optimization_level": 0,
    "xla_cpu_use_fusion_emitters": False,
    "xla_cpu_parallel_codegen_split_count": 1,
}


def _elements(op: Op) -> int:
    return max([t.nelms for t in (*op.inputs, *op.outputs)], default=0)


def options(summaries: Mapping[Graph, Summary], main: Graph) -> dict[str, Any]:
    """For a CPU. They follow from the program alone, since they may change the last bit of a result."""
    work: dict[Graph, int] = {}
    count = 0
    for graph, summary in summaries.items():
        ops = [op for op in summary.live_ops if not op.is_view]
        calls = [
            op.attrs.get("count", 1) * max(map(work.__getitem__, op.called_graphs)) for op in ops if op.called_graphs
        ]
        work[graph] = sum(calls) + sum(_elements(op) for op in ops if not op.called_graphs)
        count += len(ops)
    return _UNOPTIMISED if work[main] <= _MOST_ELEMENTS * count else {}
