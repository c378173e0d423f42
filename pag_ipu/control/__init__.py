"""Loops, branches, subgraphs, batching and custom derivatives."""

from pag_ipu.control import batching as _batching
from pag_ipu.control import blockwise as _blockwise
from pag_ipu.control import mapping as _mapping
from pag_ipu.core.library import library as _library

vars(_library).update(map_blocks=_blockwise.map_blocks, recomputed=_blockwise.recomputed)
vars(_library).update(batch_composite=_batching.batch_composite, batch_by_loop=_mapping.batch_by_loop)
