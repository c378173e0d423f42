"""Autograd for Graphcore IPUs: a tape that emits gradient programs into PopXL graphs."""

from pag_ipu import ops, parallel
from pag_ipu.backend import popxl
from pag_ipu.control.branches import cond
from pag_ipu.control.custom import custom_op, custom_vjp
from pag_ipu.control.jacobians import hessian, jacobian
from pag_ipu.control.loops import loop, while_loop
from pag_ipu.control.scans import scan
from pag_ipu.control.subgraphs import checkpoint, subgraph
from pag_ipu.core.state import is_training
from pag_ipu.core.tape import Tape
from pag_ipu.core.tensor import Rows, Tensor
from pag_ipu.core.tracking import no_grad
from pag_ipu.core.transforms import grad, hvp, jvp, value_and_grad, vjp
from pag_ipu.ops.fan import fan_in, fan_out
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
    "checkpoint",
    "compile",
    "cond",
    "custom_op",
    "custom_vjp",
    "fan_in",
    "fan_out",
    "grad",
    "hessian",
    "hvp",
    "is_training",
    "jacobian",
    "jvp",
    "loop",
    "next_seed",
    "no_grad",
    "ops",
    "parallel",
    "popxl",
    "scan",
    "shard_rows",
    "subgraph",
    "value_and_grad",
    "vjp",
    "while_loop",
]
