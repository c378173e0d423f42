"""`import poptorch_experimental_addons` gives `pag_ipu.poptorch.addons`."""

from pag_ipu.poptorch import addons
from pag_ipu.shims import alias

alias.alias_package("poptorch_experimental_addons", addons)
