"""Tools for the functions that PopXL lacks, whose values are formulas in raw PopXL and whose rules are exact."""

from __future__ import annotations

from typing import Any, Callable, Sequence

import numpy as np

from pag_ipu.backend import popxl
from pag_ipu.core.tensor import Tensor
from pag_ipu.ops.operands import as_float, broadcast_shape, convert, host_array, is_tensor, same_dtype, widen


def in_float32(function: Callable[..., Tensor], *operands: Any, **params: Any) -> Tensor:
    """An elementwise `function` of floats. For float16, it and its derivatives are worked in float32."""
    for x in same_dtype(*filter(is_tensor, operands)):
        as_float(x)  # An integer tensor is named as the cause, and not the number beside it.
    tensors = [as_float(x) for x in same_dtype(*[x if is_tensor(x) else _float_data(x) for x in operands])]
    broadcast_shape(*tensors)
    dtype = tensors[0].dtype
    if dtype == popxl.float16:
        # Numbers are converted afresh, so that an exponent such as 1/3 is not first rounded to float16.
        tensors = same_dtype(
            *[widen(x) if is_tensor(given) else _float_data(given, np.float32) for x, given in zip(tensors, operands)]
        )
    return convert(function(*tensors, **params), dtype)


def _float_data(data: Any, dtype: Any = None) -> np.ndarray:
    array = host_array(data)
    return array.astype(np.float32) if array.dtype.kind in ("biuf" if dtype else "biu") else array


def _lifted(*operands: Any) -> list[Any]:
    return [x if isinstance(x, popxl.Tensor) else popxl.constant(x, popxl.float32) for x in operands]


def above(a: Any, b: Any) -> Any:
    """`a > b` for float32 PopXL tensors and numbers."""
    return popxl.ops.greater(*_lifted(a, b))


def same(a: Any, b: Any) -> Any:
    return popxl.ops.equal(*_lifted(a, b))


def choose(condition: Any, a: Any, b: Any) -> Any:
    return popxl.ops.where(condition, *_lifted(a, b))


def polynomial(x: Any, coefficients: Sequence[float]) -> Any:
    """Horner's rule. The constant term comes first."""
    total = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        total = x * total + coefficient
    return total


def fitted(function: Callable[[float], float], low: float, high: float, degree: int) -> Callable[[Any], Any]:
    """The polynomial that meets a smooth `function` at the Chebyshev points of a range, for PopXL tensors."""
    middle, radius = (high + low) / 2, (high - low) / 2
    series = np.polynomial.chebyshev.chebinterpolate(np.vectorize(lambda u: function(middle + radius * u)), degree)
    coefficients = np.polynomial.chebyshev.cheb2poly(series).tolist()
    return lambda x: polynomial((x - middle) * (1 / radius), coefficients)
