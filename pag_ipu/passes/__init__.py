"""The passes, each a function from a `Program` to a `Program`, in the order in which a step goes through them."""

from __future__ import annotations

from typing import Callable

from pag_ipu.core.program import Program
from pag_ipu.passes.accumulation import accumulate_or_pipeline
from pag_ipu.passes.casts import remove_casts
from pag_ipu.passes.constants import share_constants
from pag_ipu.passes.dead_code import remove_aliases, remove_dead_code
from pag_ipu.passes.host_work import work_on_host
from pag_ipu.passes.in_place import update_in_place
from pag_ipu.passes.merged_transfers import merge_transfers
from pag_ipu.passes.nan_checks import check_nans
from pag_ipu.passes.offloading import offload
from pag_ipu.passes.outlining import outline
from pag_ipu.passes.partition.counts import count_ahead
from pag_ipu.passes.phases import run_in_phases
from pag_ipu.passes.product_options import set_product_options
from pag_ipu.passes.remat import rematerialise
from pag_ipu.passes.scheduling import schedule
from pag_ipu.passes.settings import PassSettings
from pag_ipu.passes.stack_layouts import lay_out_stacks
from pag_ipu.passes.streaming import stream_micro_batches
from pag_ipu.passes.views import use_views

PASSES: list[Callable[[Program, PassSettings], Program]] = [
    remove_aliases,
    remove_dead_code,
    remove_casts,
    share_constants,
    count_ahead,
    schedule,
    offload,
    rematerialise,
    check_nans,
    set_product_options,
    stream_micro_batches,
    work_on_host,
    # From here on buffers change in place, so the order of the nodes must stay.
    run_in_phases,
    accumulate_or_pipeline,
    update_in_place,
    lay_out_stacks,
    outline,
    merge_transfers,
    use_views,
]
