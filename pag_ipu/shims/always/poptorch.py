"""`import poptorch` gives `pag_ipu.poptorch`."""

from pag_ipu.shims import poptorch_internals

poptorch_internals.install()
