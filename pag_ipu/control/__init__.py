"""Loops, branches, subgraphs, batching and custom derivatives."""

from pag_ipu.control import blockwise as _blockwise
from pag_ipu.control import custom as _custom
from pag_ipu.control import vmap as _vmap
from pag_ipu.control import vmap_interpreter as _interpreter
from pag_ipu.control import while_loop as _while_loop
from pag_ipu.control.scan import api as _scan
from pag_ipu.core.library import library as _library

vars(_library).update(map_blocks=_blockwise.map_blocks, recomputed=_blockwise.recomputed)
vars(_library).update(batch_composite=_interpreter.batch_composite, batch_by_loop=_vmap.batch_by_loop)
vars(_library).update(with_mapped_rules=_interpreter.with_mapped_rules)
vars(_library).update(custom_vjp=_custom.custom_vjp, scan=_scan.scan, while_loop=_while_loop.while_loop)
