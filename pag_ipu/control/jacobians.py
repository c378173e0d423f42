"""Whole Jacobians and Hessians, as a batch of reverse passes."""

from __future__ import annotations

import functools
from typing import Any, Callable, Sequence

from pag_ipu.control.residuals import densified
from pag_ipu.control.scan.api import check_count
from pag_ipu.control.scan.loop import Results, Style
from pag_ipu.control.scan.primitive import run_loop
from pag_ipu.control.vmap_interpreter import map_whole
from pag_ipu.core.origin import attributed, current_origin, placed, runs_at_once
from pag_ipu.core.tensor import Tensor
from pag_ipu.core.transforms import TreeLinearisation, select_arguments
from pag_ipu.ops.batching import merged
from pag_ipu.ops.creation import arange, cast, ones_like
from pag_ipu.ops.shape import reshape, slice


def jacobian(
    fn: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False, *, chunk_size: int | None = None
) -> Callable[..., Any]:
    """The function that gives the Jacobian of `fn`, of shape `result.shape + argument.shape`.

    It nests as the result does, and within that as the arguments do. It costs one forward pass, and one backward pass
    under `vmap` over the elements of the result. With `chunk_size`, a loop takes so many at a time, which bounds that
    pass's memory. With `has_aux`, `fn` returns `(result, aux)` and this `(jacobian, aux)`.
    """

    @functools.wraps(fn)
    @runs_at_once
    def differentiated(*args: Any, **kwargs: Any) -> Any:
        with attributed(current_origin("jacobian")):
            most = None if chunk_size is None else check_count("chunk_size", chunk_size, 1)
            partial, selected = select_arguments(fn, argnums, args, kwargs)
            linear = TreeLinearisation("jacobian", partial, selected, has_aux, saves=True)
            places = range(len(linear.flat.outputs))
            blocks = [linear.input_structure.unflatten(_rows(linear, place, most)) for place in places]
        result = linear.output_structure.unflatten([row[0] if isinstance(argnums, int) else row for row in blocks])
        return (result, linear.aux) if has_aux else result

    return differentiated


def _rows(linear: TreeLinearisation, place: int, chunk_size: int | None) -> list[Tensor]:
    """The Jacobian of one output for each input."""
    outputs = linear.flat.outputs
    output = outputs[place]
    if not output.dtype.is_floating_point:
        raise TypeError(f"the function returned {output._value}, which has no derivative; for more, pass has_aux=True")

    def pull_back(seed: Tensor) -> list[Tensor]:
        gradients = linear.flat.pull_back([seed if other == place else None for other in range(len(outputs))])
        return [densified(gradient, x._value) for gradient, x in zip(gradients, linear.inputs)]

    def row(element: list[Tensor]) -> list[Tensor]:
        return pull_back(reshape(cast(arange(output.size) == element[0], output.dtype), output.shape))

    def rows(elements: Tensor) -> list[Tensor]:
        return map_whole(row, [elements], [True], len(elements))

    with placed(output._value.ipu):
        if output.size == 1:
            stacks = pull_back(ones_like(output))
        elif chunk_size is None or chunk_size >= output.size:
            stacks = rows(arange(output.size))
        else:
            # The last chunk is filled up with rows for no element.
            count = -(-output.size // chunk_size)
            chunks = reshape(arange(count * chunk_size), (count, chunk_size))
            stacks = run_loop(lambda _, chunk: Results([], [], rows(*chunk)), [], [chunks], count, Style()).ys
    return [_shaped(stack, output, x) for stack, x in zip(stacks, linear.inputs)]


def _shaped(stack: Tensor, output: Tensor, x: Tensor) -> Tensor:
    with placed(stack._value.ipu):
        rows = slice(merged(stack), 0, output.size) if stack.ndim == x.ndim + 2 else stack
        return reshape(rows, output.shape + x.shape)


def hessian(
    fn: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False, *, chunk_size: int | None = None
) -> Callable[..., Any]:
    """The Jacobian of the Jacobian, each with `chunk_size`. For a scalar `fn` its shape is `argument.shape` twice."""
    return jacobian(jacobian(fn, argnums, has_aux, chunk_size=chunk_size), argnums, has_aux, chunk_size=chunk_size)
