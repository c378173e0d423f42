"""`Forward`: a user's function as a program of its own, which passes can rewrite before it joins a step."""

from __future__ import annotations

from typing import Any, Callable, Iterable, NamedTuple, Sequence

from pag_ipu.control.tracing import Body, trace
from pag_ipu.core import trees
from pag_ipu.core.tensor import Tensor
from pag_ipu.ops.float32_sums import Totals
from pag_ipu.ops.lookup import has_own_look_up
from pag_ipu.ops.operands import as_tensor
from pag_ipu.passes.partition.pieces import Pieces, Whole, spec_of


class Forward(NamedTuple):
    """`nested(items)` is what the function returned, with an item in the place of each of the body's results."""

    body: Body
    arguments: Sequence[Whole]
    nested: Callable[[Iterable[Any]], Any]
    totals: Totals


def _is_argument(leaf: Any) -> bool:
    return isinstance(leaf, Pieces) or (isinstance(leaf, Tensor) and not has_own_look_up(leaf))


def traced(function: Callable[..., Any], args: Sequence[Any]) -> Forward:
    """The function sees whole tensors, which have no place yet."""
    leaves, structure = trees.split(tuple(args))
    arguments = list(filter(_is_argument, leaves))
    returned: list[Any] = []

    def flat(inputs: list[Tensor]) -> list[Tensor]:
        given = map(as_tensor, inputs)
        inner = structure.unflatten([next(given) if _is_argument(leaf) else leaf for leaf in leaves])
        results, result_structure = trees.split(function(*inner))
        outputs = [leaf for leaf in results if isinstance(leaf, Tensor)]
        returned.extend([results, result_structure, Totals.among(outputs)])
        return returned[2].exact(outputs)

    def nested(items: Iterable[Any]) -> Any:
        given, (results, result_structure, _) = iter(items), returned
        return result_structure.unflatten([next(given) if isinstance(leaf, Tensor) else leaf for leaf in results])

    body = trace(flat, map(spec_of, arguments))
    return Forward(body, arguments, nested, returned[2])
