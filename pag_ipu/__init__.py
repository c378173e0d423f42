"""Autograd for Graphcore IPUs: a tape that emits gradient programs into PopXL graphs."""

from pag_ipu import ops
from pag_ipu.backend import popxl
from pag_ipu.core.state import is_training
from pag_ipu.core.tape import Tape
from pag_ipu.core.tensor import Rows, Tensor
from pag_ipu.core.tracking import no_grad
from pag_ipu.core.transforms import grad, hvp, jvp, value_and_grad, vjp
from pag_ipu.ops.random import next_seed
from pag_ipu.ops.replicas import Group
from pag_ipu.ops.shape import broadcast_grad
from pag_ipu.runtime.compile import compile
from pag_ipu.runtime.parameters import Shard, shard_rows

__all__ = [
    "Group",
    "Rows",
    "Shard",
    "Tape",
    "Tensor",
    "broadcast_grad",
    "compile",
    "grad",
    "hvp",
    "is_training",
    "jvp",
    "next_seed",
    "no_grad",
    "ops",
    "popxl",
    "shard_rows",
    "value_and_grad",
    "vjp",
]
