"""Random ops. A seed is a `(2,)` uint32 tensor, and never advances by itself."""

from __future__ import annotations

from typing import Iterable

from .. import dtypes
from .._program import Op
from ..context import get_current_context
from ..errors import refuse
from ..tensor import Tensor, _as_shape, constant
from .utils import _broadcast, _factor_problem, _float_problem, _operands, _shape_problem


def _seed_problem(seed: Tensor) -> str | None:
    if seed.shape == (2,) and seed.dtype is dtypes.uint32:
        return None
    return f"a seed must have shape=(2,) and dtype=uint32, unlike {seed}."


def create_random_seed(seed: Tensor, modifier: Tensor) -> Tensor:
    """A new seed for each value of the scalar `modifier`."""
    _operands(seed=seed, modifier=modifier)
    problem = _seed_problem(seed)
    if problem:
        raise ValueError(problem)
    op = Op("create_random_seed", [seed, modifier], problem=_factor_problem(modifier=modifier))
    return op.output_like(seed, "modified_seed")


def split_random_seed(seed: Tensor, n: int = 2) -> tuple[Tensor, ...]:
    return tuple(create_random_seed(seed, constant(i, dtypes.uint32)) for i in range(n))


def _round_stochastically(seed: Tensor) -> None:
    """Not in PopXL. Turns stochastic rounding on for the whole program, and seeds it for the ops made after this."""
    _operands(seed=seed)
    seed.ir._stochastic_rounding = True
    Op("seed_rounding", [seed], problem=_seed_problem(seed))


def _draw(name: str, seed: Tensor, shape: Iterable[int], dtype: dtypes.dtype, **attrs: float) -> Tensor:
    _operands(seed_tensor=seed)
    if not dtype.is_floating_point:
        refuse(name, f"it draws float16 or float32, not {dtype.name}.")
    sizes = _as_shape(shape)
    return Op(name, [seed], {"shape": sizes, **attrs}, problem=_seed_problem(seed)).output(sizes, dtype)


def random_uniform(
    seed_tensor: Tensor,
    shape: tuple[int, ...],
    low: float = 0.0,
    high: float = 1.0,
    dtype: dtypes.dtype = dtypes.float32,
) -> Tensor:
    return _draw("random_uniform", seed_tensor, shape, dtype, low=float(low), high=float(high))


def random_normal(
    seed_tensor: Tensor,
    shape: tuple[int, ...],
    mean: float = 0.0,
    std: float = 1.0,
    dtype: dtypes.dtype = dtypes.float32,
) -> Tensor:
    return _draw("random_normal", seed_tensor, shape, dtype, mean=float(mean), std=float(std))


def _dropout(name: str, t: Tensor, seed: Tensor, shape: Iterable[int] | None, ratio: float) -> Tensor:
    _operands(t=t, seed_tensor=seed)
    if not 0 <= ratio < 1:
        refuse(name, f"the probability of dropping must be at least 0 and below 1, not {ratio}.")
    mask_shape = t.shape if shape is None else _as_shape(shape)
    problem = _seed_problem(seed) or _float_problem(t)
    problem = problem or _shape_problem("`t`", t, _broadcast(name, t.shape, mask_shape))
    # On an IPU the mask also depends on the input's layout, so equal seeds do not give two ops one mask.
    # A kernel is one op for all its calls. Its mask is the one that `random_uniform` would give, in any program.
    layout = None if get_current_context().graph.name.startswith("pag_kernel_dropout") else next(t.ir._tensor_numbers)
    attrs = {"shape": mask_shape, "ratio": float(ratio), "layout": layout}
    return Op("dropout", [t, seed], attrs, name=name, problem=problem).output_like(t)


def dropout(t: Tensor, seed_tensor: Tensor, p: float) -> Tensor:
    """Zero each element with probability `p`, and scale the rest by `1 / (1 - p)`."""
    return _dropout("dropout", t, seed_tensor, None, p)


def shaped_dropout(t: Tensor, seed_tensor: Tensor, shape: Iterable[int], ratio: float) -> Tensor:
    """Dropout with a mask of `shape`, broadcast to `t`."""
    return _dropout("shaped_dropout", t, seed_tensor, shape, ratio)
