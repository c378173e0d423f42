"""Graphcore's experimental add-ons for PopTorch. Under `pag-ipu run` this is `poptorch_experimental_addons`."""

from pag_ipu.poptorch.addons import collectives, sharded
from pag_ipu.poptorch.addons.functions import (
    autograd_proxy,
    distance_matrix,
    quantise_fpx,
    quantise_fpx_grad,
    quantise_fpx_ste,
)

__all__ = [
    "autograd_proxy",
    "collectives",
    "distance_matrix",
    "quantise_fpx",
    "quantise_fpx_grad",
    "quantise_fpx_ste",
    "sharded",
]
