"""`from mpi4py import MPI` gives a `COMM_WORLD` of the processes of `pag-ipu run --processes`."""

from pag_ipu.shims import mpi_api

mpi_api.install(__file__)
