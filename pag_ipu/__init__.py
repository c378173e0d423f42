"""Autograd for Graphcore IPUs: a tape that emits gradient programs into PopXL graphs."""

from __future__ import annotations

from typing import Any, Callable

from pag_ipu import compat as compat
from pag_ipu import ops, parallel, random, storage
from pag_ipu.backend import popxl
from pag_ipu.control.associative_scan import associative_scan
from pag_ipu.control.cond import cond
from pag_ipu.control.custom import custom_op, custom_vjp
from pag_ipu.control.jacobians import hessian, jacobian
from pag_ipu.control.scan.api import scan
from pag_ipu.control.subgraphs import checkpoint, subgraph
from pag_ipu.control.switch import switch
from pag_ipu.control.vmap import vmap
from pag_ipu.control.while_loop import loop, while_loop
from pag_ipu.core.eager import eager
from pag_ipu.core.scope import is_training
from pag_ipu.core.tape import Tape
from pag_ipu.core.tensor import Rows, Tensor
from pag_ipu.core.tracking import no_grad
from pag_ipu.core.transforms import grad, hvp, jvp, value_and_grad, vjp
from pag_ipu.ops.fan_out_in import fan_in, fan_out
from pag_ipu.ops.placement import stage
from pag_ipu.ops.random import next_seed
from pag_ipu.ops.replicas import Group
from pag_ipu.ops.shape import broadcast_grad
from pag_ipu.planner.compile import compile
from pag_ipu.runtime.arguments import ArraySpec, keep_dtype, whole
from pag_ipu.runtime.check_grads import check_grads
from pag_ipu.runtime.export import export_onnx
from pag_ipu.runtime.layouts import Shard
from pag_ipu.runtime.parameters import shard_rows
from pag_ipu.train import optim
from pag_ipu.train.batches import Mean
from pag_ipu.train.precision import Precision
from pag_ipu.train.trainer import Trainer


def from_torch(module: Any, *example_args: Any, **example_kwargs: Any) -> tuple[Callable[..., Any], dict[str, Any]]:
    """A PyTorch module or function as `(fn, params)`, where `fn(params, *args)` is written in our ops. It needs torch.

    `params` maps the names of the module's parameters to arrays. The examples fix the shapes and dtypes that `fn`
    takes, and the module's train or eval mode is the one that it has now. A function's parameters are those of the
    modules that it names. The tensors of a `transformers.StaticCache` become `fn.state`, for `fn.with_buffers`.
    """
    from pag_ipu.poptorch.modules import from_torch

    return from_torch(module, *example_args, **example_kwargs)


__all__ = [
    "ArraySpec",
    "Group",
    "Mean",
    "Precision",
    "Rows",
    "Shard",
    "Tape",
    "Tensor",
    "Trainer",
    "associative_scan",
    "broadcast_grad",
    "check_grads",
    "checkpoint",
    "compile",
    "cond",
    "custom_op",
    "custom_vjp",
    "eager",
    "export_onnx",
    "fan_in",
    "fan_out",
    "from_torch",
    "grad",
    "hessian",
    "hvp",
    "is_training",
    "jacobian",
    "jvp",
    "keep_dtype",
    "loop",
    "next_seed",
    "no_grad",
    "ops",
    "optim",
    "parallel",
    "popxl",
    "random",
    "scan",
    "shard_rows",
    "stage",
    "storage",
    "subgraph",
    "switch",
    "value_and_grad",
    "vjp",
    "vmap",
    "while_loop",
    "whole",
]
