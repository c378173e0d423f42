"""`import poptorch` gives `pag_ipu.poptorch`."""

import importlib

from pag_ipu.emulator import alias

alias.alias_package("poptorch", importlib.import_module("pag_ipu.poptorch"))
