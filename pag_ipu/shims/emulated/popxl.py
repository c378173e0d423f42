"""`import popxl` gives the emulator, with what popxl-addons needs beyond its public API."""

from pag_ipu.emulator import popxl
from pag_ipu.shims import addons_ops, alias, popxl_internals

popxl_internals.install()
addons_ops.install()
alias.alias_package("popxl", popxl)
