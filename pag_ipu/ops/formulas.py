"""Tools for the functions that PopXL lacks, whose values are formulas and whose rules are exact."""

from __future__ import annotations

from typing import Any, Callable, Sequence

import numpy as np

from pag_ipu.backend import popxl
from pag_ipu.core.library import library
from pag_ipu.core.tensor import Tensor
from pag_ipu.ops.operands import (
    as_float,
    broadcast_shape,
    convert,
    host_array,
    is_tensor,
    overflows_float16,
    same_dtype,
    widen,
    widened,
)


def in_float32(function: Callable[..., Tensor], *operands: Any, **params: Any) -> Tensor:
    """An elementwise `function` of floats. For float16, it and its derivatives are worked in float32."""
    if overflows_float16(*operands):
        return convert(in_float32(function, *widened(*operands), **params), popxl.float16)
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


class _Either:
    """The elementwise ops that have one name in PopXL and here. A formula in these can be emitted and exported."""

    def __getattr__(self, name: str) -> Callable[..., Any]:
        def apply(*operands: Any) -> Any:
            if any(isinstance(x, Tensor) for x in operands):
                return getattr(library, name)(*operands)
            dtype = next((x.dtype for x in operands if is_tensor(x) and x.dtype != popxl.bool), popxl.float32)
            return getattr(popxl.ops, name)(*[x if is_tensor(x) else popxl.constant(x, dtype) for x in operands])

        return apply


either = _Either()
above, same, choose = either.greater, either.equal, either.where


def polynomial(x: Any, coefficients: Sequence[float]) -> Any:
    """Horner's rule. The constant term comes first."""
    total = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        total = x * total + coefficient
    return total


def fitted(function: Callable[[float], float], low: float, high: float, degree: int) -> Callable[[Any], Any]:
    """The polynomial that meets a smooth `function` at the Chebyshev points of a range."""
    middle, radius = (high + low) / 2, (high - low) / 2
    series = np.polynomial.chebyshev.chebinterpolate(np.vectorize(lambda u: function(middle + radius * u)), degree)
    coefficients = np.polynomial.chebyshev.cheb2poly(series).tolist()
    return lambda x: polynomial((x - middle) * (1 / radius), coefficients)
