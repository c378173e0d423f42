"""`torch.ops.poptorch`: the ops behind PopTorch's functions, which some programs call directly."""

from __future__ import annotations

import sys
from typing import Any, Callable, NoReturn

import torch

from pag_ipu.poptorch import blocks, ops
from pag_ipu.poptorch.decoding import ctc_beam_search_decoder
from pag_ipu.poptorch.errors import Error
from pag_ipu.poptorch.points import fps, nearest
from pag_ipu.poptorch.printing import ipu_print_tensor


def _nothing(*arguments: Any) -> None:
    """It only tunes hardware, or ends what the next one ends anyway."""


def _cast(tensor: torch.Tensor, dtype: str) -> torch.Tensor:
    if dtype not in ("FLOAT", "FLOAT16"):
        raise Error(f"internal_cast takes 'FLOAT' or 'FLOAT16', not {dtype!r}")
    return tensor.float() if dtype == "FLOAT" else tensor.half()


def _print(tensor: torch.Tensor, title: str, print_gradient: int, *layout: Any) -> torch.Tensor:
    """The last of the layout are a format by its number, and three strings."""
    given: list[Any] = [*layout[:4], ("auto", "fixed", "scientific", "none")[layout[4]], *layout[5:]]
    return ipu_print_tensor(tensor, title, bool(print_gradient), *given)


def _instead(name: str, function: str) -> Callable[..., Any]:
    def refuse(*arguments: Any) -> NoReturn:
        raise Error(f"torch.ops.poptorch.{name} is not supported; use poptorch.{function}")

    return refuse


_SAME = "nop set_available_memory set_matmul_serialization set_overlap_for_input set_overlap_for_output"
_PARTS_OF = {
    "for_loop": "start_for_loop end_for_loop",
    "cond": "start_if_block start_else_block end_if_block",
    "custom_op": "custom_operation",
    "CPU": "call_cpu_op end_cpu_op",
    "optim": "optimizer_group",
}
_OPS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(
        ["end_ipu_block", "begin_multi_conv", "end_multi_conv", "set_attribute", "clear_attribute"], _nothing
    ),
    **dict.fromkeys(_SAME.split(), lambda tensor, *tuning: tensor),
    **{name: _instead(name, function) for function, names in _PARTS_OF.items() for name in names.split()},
    "begin_ipu_block": lambda stage_id, phase_id, ipu_id: blocks.Block.start(f"{stage_id} {phase_id}", ipu_id),
    "ctc_beam_search_decoder": ctc_beam_search_decoder,
    "dynamic_slice": ops.dynamic_slice,
    "dynamic_update": ops.dynamic_update,
    "fps": fps,
    "identity_loss": lambda x, reduction: ops.identity_loss(x, ("sum", "mean", "none")[reduction]),
    "internal_cast": _cast,
    "ipu_print_tensor": _print,
    "nearest": nearest,
    "nearest_batch_list": nearest,
    "pop_name_scope": lambda: blocks.NameScope("").__exit__(),
    "push_name_scope": lambda name: blocks.NameScope(name).__enter__(),
    "recomputation_checkpoint": blocks.recomputationCheckpoint,
}


def install() -> None:
    """As plain functions, since each is made of ops that the tracer sees. The real PopTorch keeps its own."""
    if "poptorch.poptorch_core" not in sys.modules:
        vars(torch.ops.poptorch).update(_OPS)
