"""`import popart` gives its option enums and its list of devices."""

from pag_ipu.shims import popart_names

popart_names.install()
