"""Model-parallel patterns, composed from the collectives. Each takes any replica grouping."""

from pag_ipu.backend import is_writer, wait_for_writer
from pag_ipu.parallel.experts import Routing, combine, dispatch
from pag_ipu.parallel.layers import (
    column_parallel_linear,
    local_block,
    row_parallel_linear,
    vocab_parallel_cross_entropy,
    vocab_parallel_embedding,
)
from pag_ipu.parallel.neighbours import halo_exchange, permute, spatial_conv

__all__ = [
    "Routing",
    "column_parallel_linear",
    "combine",
    "dispatch",
    "halo_exchange",
    "is_writer",
    "local_block",
    "permute",
    "row_parallel_linear",
    "spatial_conv",
    "vocab_parallel_cross_entropy",
    "vocab_parallel_embedding",
    "wait_for_writer",
]
