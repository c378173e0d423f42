"""The passes, each a function from a `Program` to a `Program`, in the order in which a step goes through them."""

from __future__ import annotations

from typing import Callable

from pag_ipu.core.program import Program
from pag_ipu.passes.accumulation import accumulate_or_pipeline
from pag_ipu.passes.dead_code import remove_aliases, remove_dead_code
from pag_ipu.passes.nan_checks import check_nans
from pag_ipu.passes.offloading import offload
from pag_ipu.passes.outlining import outline
from pag_ipu.passes.remat import rematerialise
from pag_ipu.passes.scheduling import schedule
from pag_ipu.passes.settings import PassSettings
from pag_ipu.passes.views import use_views

PASSES: list[Callable[[Program, PassSettings], Program]] = [
    remove_aliases,
    remove_dead_code,
    schedule,
    offload,
    rematerialise,
    check_nans,
    # From here on buffers change in place, so the order of the nodes must stay.
    accumulate_or_pipeline,
    outline,
    use_views,
]
