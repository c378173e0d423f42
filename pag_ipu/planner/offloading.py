"""Whether a step with offloaded weights and several micro-batches should run in phases, where no plan says."""

from __future__ import annotations

import functools
from typing import Any, Callable

from pag_ipu.passes.remat import within_segments
from pag_ipu.passes.settings import PassSettings
from pag_ipu.runtime.builder import Builder
from pag_ipu.runtime.executable import Executable
from pag_ipu.runtime.report import chips
from pag_ipu.runtime.report.estimate import Estimate


def phased_if_quicker(
    builder: Builder[Any], settings: PassSettings, budget: int | None, plain: Callable[[], Executable]
) -> Executable:
    """`plain()` loads the weights for each micro-batch. It is quicker if the activations are much the larger."""
    last = max([node.origin.segment or 0 for node in builder.partitioned.parts[-1].nodes], default=0)
    phased = Executable(
        builder, settings._replace(recompute=functools.partial(within_segments, range(last)), phases={})
    )
    own = Estimate(phased)
    peak = own.peaks[own.fullest]
    try:
        other = plain()
    except ValueError:
        if budget is None or peak > budget:
            raise
        return phased
    theirs = Estimate(other)
    fits = peak <= (budget or max(chips.WELL_FILLED, theirs.peaks[theirs.fullest]))
    return phased if fits and own.timeline().seconds < theirs.timeline().seconds else other
