"""`import poptorch_experimental_addons` gives `pag_ipu.poptorch.addons`."""

import importlib

from pag_ipu.emulator import alias

alias.alias_package("poptorch_experimental_addons", importlib.import_module("pag_ipu.poptorch.addons"))
