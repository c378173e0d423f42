"""`import popdist` tells a program which process of `pag-ipu run --processes` it is."""

from pag_ipu.shims import popdist_api

popdist_api.install(globals())
