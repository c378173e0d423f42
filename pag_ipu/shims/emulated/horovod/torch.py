"""`import horovod.torch` gives collectives among the processes of `pag-ipu run --processes`."""

from pag_ipu.shims import alias, horovod_api

alias.serve("horovod.torch", alias.exported(horovod_api))
