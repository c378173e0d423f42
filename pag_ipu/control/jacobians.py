"""Whole Jacobians and Hessians, as a loop of reverse passes."""

from __future__ import annotations

import functools
from typing import Any, Callable, Sequence

from pag_ipu.control.derived import densified
from pag_ipu.control.repeat import Results, Style
from pag_ipu.control.scans import Memory, flat_scan
from pag_ipu.core.origin import attributed, current_origin
from pag_ipu.core.tensor import Tensor
from pag_ipu.core.transforms import TreeLinearisation, select_arguments
from pag_ipu.ops.creation import arange, cast, ones_like
from pag_ipu.ops.shape import reshape


def jacobian(fn: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False) -> Callable[..., Any]:
    """The function that gives the Jacobian of `fn`, of shape `result.shape + argument.shape`.

    It nests as the result does, and within that as the arguments do. It costs one forward pass, and one backward pass
    for each element of the result. With `has_aux`, `fn` returns `(result, aux)` and this `(jacobian, aux)`.
    """

    @functools.wraps(fn)
    def differentiated(*args: Any, **kwargs: Any) -> Any:
        with attributed(current_origin("jacobian")):
            partial, selected = select_arguments(fn, argnums, args, kwargs)
            linear = TreeLinearisation("jacobian", partial, selected, has_aux, saves=True)
            blocks = [
                linear.input_structure.unflatten(_rows(linear, place)) for place in range(len(linear.flat.outputs))
            ]
        result = linear.output_structure.unflatten([row[0] if isinstance(argnums, int) else row for row in blocks])
        return (result, linear.aux) if has_aux else result

    return differentiated


def _rows(linear: TreeLinearisation, place: int) -> list[Tensor]:
    """The Jacobian of one output for each input."""
    outputs = linear.flat.outputs
    output = outputs[place]
    if not output.dtype.is_floating_point:
        raise TypeError(f"the function returned {output._value}, which has no derivative; for more, pass has_aux=True")

    def pull_back(seed: Tensor) -> list[Tensor]:
        gradients = linear.flat.pull_back([seed if other == place else None for other in range(len(outputs))])
        return [densified(gradient, x._value) for gradient, x in zip(gradients, linear.inputs)]

    def step(_: list[Tensor], rows: list[Tensor]) -> Results:
        return Results([], [], pull_back(reshape(cast(elements == rows[0], output.dtype), output.shape)))

    elements = arange(output.size)
    stacks = (
        pull_back(ones_like(output))
        if output.size == 1
        else flat_scan(step, [], [elements], output.size, Style(), Memory()).ys
    )
    return [reshape(stack, output.shape + x.shape) for stack, x in zip(stacks, linear.inputs)]


def hessian(fn: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False) -> Callable[..., Any]:
    """The Jacobian of the Jacobian. For a scalar `fn` its shape is `argument.shape` twice."""
    return jacobian(jacobian(fn, argnums, has_aux), argnums, has_aux)
