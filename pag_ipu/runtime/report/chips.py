"""The chips, and how long one op takes on them. docs/planning.md gives the source of each figure."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from pag_ipu.op_listing import EmittedOp
from pag_ipu.runtime.liveness import Step

TILES = 1472
MEMORY = TILES * 638_976
# Programs whose tensors took 31% of the memory have failed to compile, and others at 80% have run.
LIKELY_BELOW = 0.15 * MEMORY
# As much as hand-tuned programs have filled with tensors.
WELL_FILLED = 0.7 * MEMORY


class Chip(NamedTuple):
    """Rates are for one IPU, in bytes a second."""

    name: str
    clock: float
    link_rate: float
    remote_rate: float
    remote_bytes: float
    most_ipus: float


HOST_RATE = 5.5e9
CHIPS = {
    "gc200": Chip("GC200", 1.33e9, 64e9, 3e9, 64e9, math.inf),
    "bow": Chip("Bow", 1.85e9, 64e9, 3e9, 64e9, math.inf),
    # Its remote buffers are in the host's memory, of which nothing is known.
    "c600": Chip("C600", 1.5e9, 25e9, HOST_RATE, math.inf, 8),
}
# Beyond one rack, a collective crosses gateway links.
_RACK, _GATEWAY_RATE = 64, 6.25e9
_LINK_LATENCY, _REMOTE_LATENCY = 1e-6, 3e-6
_OP_CYCLES, _BYTES_A_CYCLE = 1000, 4 * TILES

PRODUCTS, OTHER_OPS, LOOKUPS = "products and convolutions", "other ops", "lookups"
COPIES, COLLECTIVES, REMOTE, STREAMS = "copies between IPUs", "collectives", "remote memory", "host streams"
# By what factors the truth may lie below and above the estimate.
DOUBT = {PRODUCTS: (2, 2), OTHER_OPS: (3, 3), **dict.fromkeys([LOOKUPS, COPIES, COLLECTIVES, REMOTE, STREAMS], (3, 10))}
# scripts/calibrate_estimates.py fits these to `product_terms`.
PRODUCT_CYCLES = (2842, 1.81, 6.60)


def chip_named(name: str) -> Chip:
    if not isinstance(name, str) or name.lower() not in CHIPS:
        raise ValueError(f"the chip must be one of {', '.join(map(repr, CHIPS))}, not {name!r}")
    return CHIPS[name.lower()]


def product_terms(flops: float, width: int) -> tuple[float, float, float]:
    """A fixed cost, the cycles at the peak rate, and the cycles to exchange one face of each tile's cube of work."""
    return 1, flops / (TILES * {2: 128, 4: 32}[width]), (flops / 2 / TILES) ** (2 / 3) * width / 4


def pass_seconds(touched: Any, chip: Chip) -> Any:
    """Of an op that reads and writes so many bytes, and does little with each."""
    return (_OP_CYCLES + touched / _BYTES_A_CYCLE) / chip.clock


def collective_seconds(moved: Any, chip: Chip, ipus: int) -> Any:
    return _LINK_LATENCY * ipus + moved / (chip.link_rate if ipus <= _RACK else _GATEWAY_RATE)


def copy_seconds(moved: Any, chip: Chip) -> Any:
    return _LINK_LATENCY + moved / chip.link_rate


def remote_seconds(moved: Any, chip: Chip) -> Any:
    return _REMOTE_LATENCY + moved / chip.remote_rate


def cost(step: Step, chip: Chip, ipus: int) -> tuple[str, float]:
    """What an op spends its time on, and the seconds, on `ipus` such chips. A body's ops have their own."""
    op = step.op.emitted
    if op.is_view or step.op.graphs:
        return OTHER_OPS, 0
    given, made = [x.bytes for x in op.inputs], [x.bytes for x in op.outputs]
    moved: float = max(given + made, default=0)
    if op.name.startswith("replicated_"):
        members = getattr(step.node and step.node.params.get("group"), "size", ipus)
        moved = 2 * moved * (1 - 1 / members) if "all_reduce" in op.name else abs(made[0] - given[0])
        return COLLECTIVES, collective_seconds(moved, chip, ipus)
    if op.name in ("ipu_copy", "all_reduce"):
        return COPIES, copy_seconds(moved * max(2 * len(given) - 2, 1), chip)
    if op.name.startswith(("remote_", "host_")):
        is_remote = op.name.startswith("remote_")
        return (REMOTE, remote_seconds(moved, chip)) if is_remote else (STREAMS, moved / HOST_RATE)
    if op.name.startswith(("matmul", "conv")):
        terms = product_terms(_flops(op), np.dtype(op.inputs[0].dtype).itemsize)
        return PRODUCTS, sum(term * cycles for term, cycles in zip(terms, PRODUCT_CYCLES)) / chip.clock
    if op.name == "dynamic_slice" or (op.name == "dynamic_update" and op.writes):
        return OTHER_OPS, pass_seconds(2 * (made[0] if op.name == "dynamic_slice" else given[2]), chip)
    if op.name in ("gather", "scatter_reduce", "sparse_accumulate"):
        # The table is not read whole, but the larger it is, the fewer tiles can share the indices out.
        indices = math.prod(op.inputs[2 if op.name == "sparse_accumulate" else 1].shape)
        touched = sum(given + made * (not op.writes)) - moved
        return LOOKUPS, indices * math.sqrt(moved) / 126 / chip.clock + pass_seconds(touched, chip)
    return OTHER_OPS, pass_seconds(sum(given + made), chip)


def _flops(op: EmittedOp) -> int:
    if op.name == "matmul":
        return 2 * math.prod(op.outputs[0].shape) * op.inputs[0].shape[-1]
    image = op.inputs[0] if op.name == "conv_transpose" else op.outputs[0]
    return 2 * math.prod(image.shape) * math.prod(op.inputs[1].shape[1:])
