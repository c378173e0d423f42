"""The chips, and how long one op takes on them. docs/planning.md gives the source of each figure."""

from __future__ import annotations

import math
from typing import NamedTuple

from pag_ipu.core.primitive import nbytes, size
from pag_ipu.core.program import programs_of
from pag_ipu.core.record import Node
from pag_ipu.runtime import costs
from pag_ipu.runtime.liveness import Step, computes

TILES = 1472
MEMORY = TILES * 638_976
# Programs whose tensors took 31% of the memory have failed to compile, and others at 80% have run.
LIKELY_BELOW = 0.15 * MEMORY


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
_OP_CYCLES, _BYTES_A_CYCLE, _VECTOR_FLOPS_A_CYCLE = 1000, 4 * TILES, 2 * TILES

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


def pass_seconds(touched: float, chip: Chip) -> float:
    """Of an op that reads and writes so many bytes, and does little with each."""
    return (_OP_CYCLES + touched / _BYTES_A_CYCLE) / chip.clock


class Clock:
    """Times ops on `ipus` such chips. With `half`, it supposes that all floats are float16."""

    def __init__(self, chip: Chip, ipus: int, half: bool = False) -> None:
        self.chip, self.ipus, self.half = chip, ipus, half
        self._known: dict[Node, tuple[str, float]] = {}

    def cost(self, step: Step) -> tuple[str, float]:
        """What a step spends its time on, and the seconds, without those of its body."""
        if step.node not in self._known:
            self._known[step.node] = self._transfer(step) or self._work(step)
        return self._known[step.node]

    def _transfer(self, step: Step) -> tuple[str, float] | None:
        node, chip, moved = step.node, self.chip, costs.moved(step.node)
        if moved is None:
            return None
        if node.primitive.collective:
            rate = chip.link_rate if self.ipus <= _RACK else _GATEWAY_RATE
            return COLLECTIVES, _LINK_LATENCY * self.ipus + moved[1] / rate
        if not moved[0].startswith("remote"):
            return COPIES, _LINK_LATENCY + moved[1] / chip.link_rate
        # PopXL moves one entry of a remote buffer at a time.
        entries = max([node.primitive.repeats(node), *[size(x) for x in node.inputs if x.dtype.is_int]])
        return REMOTE, _REMOTE_LATENCY * entries + moved[1] / chip.remote_rate

    def _work(self, step: Step) -> tuple[str, float]:
        node, flops = step.node, costs.flops(step.node)
        if programs_of(node) or not (computes(node) or step.makes or len(node.inputs) > len(node.outputs)):
            return OTHER_OPS, 0
        # Distances are composites, which the units for products cannot work.
        if flops and node.primitive.composite is None and node.inputs[0].dtype.is_floating_point:
            terms = product_terms(flops, 2 if self.half else nbytes(node.inputs[0]) // size(node.inputs[0]))
            return PRODUCTS, sum(term * cycles for term, cycles in zip(terms, PRODUCT_CYCLES)) / self.chip.clock
        touched = [nbytes(x) for x in node.inputs] + [buffer.bytes for buffer in step.makes]
        indices = sum(size(x) for x in node.inputs if x.dtype.is_int)
        if indices == 1 and len(node.inputs) > 1 and node.inputs[1].dtype.is_int:
            # A row of a stack.
            return OTHER_OPS, pass_seconds(2 * (sum(touched) - touched[0]), self.chip)
        if indices > 1 and any(x.dtype.is_floating_point for x in node.inputs):
            # The table is not read whole, but the larger it is, the fewer tiles can share the indices out.
            searching = indices * math.sqrt(max(touched)) / 126 / self.chip.clock
            return LOOKUPS, searching + pass_seconds(sum(touched) - max(touched), self.chip)
        arithmetic = flops / _VECTOR_FLOPS_A_CYCLE / self.chip.clock
        return OTHER_OPS, arithmetic + pass_seconds(sum(touched) / (1 + self.half), self.chip)
