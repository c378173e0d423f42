"""`pag.switch`: one of several branches, found by bisection with `cond`."""

from __future__ import annotations

import functools
from typing import Any, Callable, Sequence

import numpy as np

from pag_ipu import ops
from pag_ipu.control.cond import cond
from pag_ipu.core import trees
from pag_ipu.core.eager import has_values
from pag_ipu.core.origin import attributed, current_origin, op
from pag_ipu.ops.operands import as_tensor


@op
def switch(index: Any, branches: Sequence[Callable[..., Any]], *operands: Any) -> Any:
    """`branches[index](*operands)`, of which only that one runs. As in JAX, `index` is clipped to their range.

    All are traced, and must return alike. The rest is as in `cond`.
    """
    index, branches, origin = as_tensor(index), list(branches), current_origin("switch")
    if index.size != 1 or index.dtype.is_floating_point:
        raise TypeError(f"the index must be one integer, but is {index._value}")
    if not branches or not all(map(callable, branches)):
        raise TypeError(f"branches must be one function or more, not {branches!r}")
    index, returned = ops.cast(index, np.int32), {}

    def among(start: int, stop: int, *args: Any) -> Any:
        if stop - start > 1:
            middle = (start + stop) // 2
            sides = functools.partial(among, start, middle), functools.partial(among, middle, stop)
            with attributed(origin):
                is_below = index < middle
            with attributed(None if has_values() else origin):
                return cond(is_below, *sides, *args)
        with attributed(None):
            leaves, structure = trees.flatten(branches[start](*args))
        returned[start] = structure, [str(x._value) for x in leaves]
        first, wanted = next(iter(returned.items()))
        if returned[start] != wanted:
            this, that = (structure.unflatten(types) for structure, types in (returned[start], wanted))
            with attributed(origin):
                raise TypeError(f"branch {start} returns {this} but branch {first} returns {that}; make them alike")
        return structure.unflatten(leaves)

    leaves, structure = trees.flatten(operands)
    return among(0, len(branches), *structure.unflatten(leaves))
