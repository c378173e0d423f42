"""`import popart` gives a stand-in that offers `popart_exception`."""

from pag_ipu.emulator import alias

alias.install_popart()
