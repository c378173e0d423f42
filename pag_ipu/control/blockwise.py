"""A function of many rows, worked one block at a time in both passes, so that its temporaries are a block's."""

from __future__ import annotations

from typing import Callable, Sequence

from pag_ipu.control.scan.loop import Results, Style
from pag_ipu.control.scan.primitive import run_loop
from pag_ipu.control.subgraphs import checkpoint
from pag_ipu.core.origin import attributed, current_origin
from pag_ipu.core.tensor import Tensor


def recomputed(function: Callable[..., Tensor], *arguments: Tensor | None) -> Tensor:
    """`function(*arguments)` under `checkpoint`, as part of the op that is being built."""
    origin = current_origin("checkpoint")

    def within_op(*inputs: Tensor | None) -> Tensor:
        with attributed(origin):
            return function(*inputs)

    return checkpoint(within_op)(*arguments)


def map_blocks(function: Callable[..., Tensor], stacks: Sequence[Tensor]) -> Tensor:
    """The stack of `function(*blocks)` along axis 0 of `stacks`. No derivative, of any order, saves anything of it."""
    style = Style(saves="carries")
    return run_loop(lambda _, blocks: Results([], [], [function(*blocks)]), [], stacks, len(stacks[0]), style).ys[0]
