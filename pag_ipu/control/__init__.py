"""Loops, branches, subgraphs and custom derivatives."""

from pag_ipu.control import blockwise as _blockwise
from pag_ipu.core.library import library as _library

vars(_library).update(map_blocks=_blockwise.map_blocks, recomputed=_blockwise.recomputed)
