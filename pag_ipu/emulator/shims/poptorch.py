"""`import poptorch` gives `pag_ipu.poptorch`."""

import importlib

from pag_ipu.emulator import alias

alias.alias_package("poptorch", importlib.import_module("pag_ipu.poptorch"))

# PopTorch's libraries were written for torch 2.0, whose samplers took this argument and ignored it.
importlib.import_module("torch.utils.data").Sampler.__init__ = lambda self, data_source=None: None
