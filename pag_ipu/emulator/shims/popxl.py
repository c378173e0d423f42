"""`import popxl` gives the emulator."""

from pag_ipu.emulator import alias, popxl

alias.alias_package("popxl", popxl)
