"""Fourier transforms under NumPy's names, in n log n work for any length. They are worked in float32.

An IPU has no complex type, so a complex array is a `(real, imaginary)` pair. A real one may be passed as it is.
"""

from __future__ import annotations

import math
import operator
from typing import Any, Callable, NamedTuple, Sequence

import numpy as np

from pag_ipu.core.origin import op
from pag_ipu.core.tensor import Tensor
from pag_ipu.ops.arithmetic import div
from pag_ipu.ops.operands import as_axes, as_float, as_tensor, convert, same_dtype, widen
from pag_ipu.ops.rearrange import pad, roll
from pag_ipu.ops.shape import moveaxis

__all__ = [
    *["fft", "fft2", "fftfreq", "fftn", "fftshift", "ifft", "ifft2", "ifftn", "ifftshift"],
    *["irfft", "irfft2", "irfftn", "rfft", "rfft2", "rfftfreq", "rfftn"],
]

# A longer transform is split into shorter ones.
_LONGEST_DIRECT = 64
# The power of the length that a forward transform is divided by.
_NORMS = {None: 0.0, "backward": 0.0, "ortho": 0.5, "forward": 1.0}


class Complex(NamedTuple):
    real: Tensor
    imag: Tensor


def _each(function: Callable[[Tensor], Tensor], z: Any) -> Any:
    return function(z) if isinstance(z, Tensor) else Complex(*map(function, z))


def _shape(z: Any) -> tuple[int, ...]:
    return (z if isinstance(z, Tensor) else z.real).shape


def _product(multiply: Callable[[Any, Any], Any], z: Any, w: np.ndarray) -> Complex:
    real, imag = as_tensor(w.real), as_tensor(w.imag)
    if isinstance(z, Tensor):
        return Complex(multiply(z, real), multiply(z, imag))
    return Complex(multiply(z.real, real) - multiply(z.imag, imag), multiply(z.real, imag) + multiply(z.imag, real))


def _roots(length: int, rows: int, columns: int, sign: int) -> np.ndarray:
    return np.exp(sign * 2j * np.pi * (np.outer(np.arange(rows), np.arange(columns)) % length) / length)


def _fitted(x: Tensor, length: int) -> Tensor:
    """The last axis cut, or filled with zeros."""
    return x[..., :length] if length <= x.shape[-1] else pad(x, [(0, 0)] * (x.ndim - 1) + [(0, length - x.shape[-1])])


def _transform(z: Any, sign: int) -> Complex:
    """The discrete Fourier transform of the last axis, as matrix products, by Cooley and Tukey."""
    *batch, length = _shape(z)
    if length <= _LONGEST_DIRECT:
        return _product(operator.matmul, z, _roots(length, length, length, sign))
    factor = max(size for size in range(1, min(math.isqrt(length), _LONGEST_DIRECT) + 1) if length % size == 0)
    if factor == 1:
        return _by_convolution(z, length, sign)
    rest = length // factor
    z = _transform(_each(lambda x: x.reshape(*batch, factor, rest).swapaxes(-1, -2), z), sign)
    z = _product(operator.mul, z, _roots(length, rest, factor, sign))
    z = _transform(_each(lambda x: x.swapaxes(-1, -2), z), sign)
    return _each(lambda x: x.swapaxes(-1, -2).reshape(*batch, length), z)


def _by_convolution(z: Any, length: int, sign: int) -> Complex:
    """Bluestein's algorithm, for a length with no small factor: a convolution with a chirp, at a power of two."""
    size, places = 1 << (2 * length - 2).bit_length(), np.arange(length, dtype=np.int64)
    chirp = np.exp(sign * 1j * np.pi * (places * places % (2 * length)) / length)
    kernel = np.zeros(size, complex)
    kernel[places] = kernel[-places] = chirp.conj()
    z = _transform(_each(lambda x: _fitted(x, size), _product(operator.mul, z, chirp)), -1)
    z = _transform(_product(operator.mul, z, np.fft.fft(kernel) / size), 1)
    return _product(operator.mul, _each(lambda x: x[..., :length], z), chirp)


def _operand(z: Any) -> Any:
    """A real tensor, or a `Complex`."""
    if isinstance(z, np.ndarray) and z.dtype.kind == "c":
        z = z.real, z.imag
    if not isinstance(z, tuple):
        return as_float(z)
    parts = same_dtype(*map(as_float, z)) if len(z) == 2 else []
    if not parts or parts[0].shape != parts[1].shape:
        found = " and ".join(str(as_tensor(part)._value) for part in z)
        raise ValueError(f"a complex array is a (real, imaginary) pair of one shape, but got {found}")
    return Complex(*parts)


def _along(z: Any, axis: int, length: int, sign: int, power: float, is_real: bool) -> Any:
    """With `is_real` the signal is, so only the frequencies from 0 up are given or taken."""
    half = length // 2 + 1
    z = _each(lambda x: _fitted(moveaxis(x, axis, -1), half if is_real and sign > 0 else length), z)
    if is_real and sign > 0:
        # Each frequency but 0 and Nyquist's stands for its mirror image too.
        counts = np.where(2 * np.arange(half) % length, 2.0, 1.0)
        z = _transform(_each(lambda x: _fitted(x * counts, length), z), sign).real
    else:
        z = _each(lambda x: x[..., :half] if is_real else x, _transform(z, sign))
    return _each(lambda x: moveaxis(x * length**-power if power else x, -1, axis), z)


def _over_axes(z: Any, lengths: Any, axes: Any, norm: str | None, sign: int, is_real: bool = False) -> Any:
    z = _operand(z)
    first = z if isinstance(z, Tensor) else z.real
    if norm not in _NORMS:
        raise ValueError(f"norm is 'backward', 'ortho' or 'forward', not {norm!r}")
    if is_real and sign < 0 and first is not z:
        raise TypeError("needs a real array, but got a (real, imaginary) pair; use fft")
    axes = as_axes(range(-len(lengths), 0) if axes is None and lengths is not None else axes, first.ndim)
    lengths = [None] * len(axes) if lengths is None else lengths
    if len(lengths) != len(axes) or not axes:
        raise ValueError(f"needs one axis or more and a length for each, but got axes {axes} and lengths {lengths}")
    z = _each(widen, z)
    # A spectrum is halved first, and made real last.
    for axis, given in list(zip(axes, lengths))[::sign]:
        halved = is_real and axis == axes[-1]
        whole = 2 * (first.shape[axis] - 1) if halved and sign > 0 else first.shape[axis]
        length = whole if given is None else operator.index(given)
        if length < 1:
            raise ValueError(f"a transform needs one point or more, but axis {axis} of {first._value} has {length}")
        z = _along(z, axis, length, sign, _NORMS[norm] if sign < 0 else 1 - _NORMS[norm], halved)
    return _each(lambda x: convert(x, first.dtype), z)


def _family(name: str, sign: int, is_real: bool, meaning: str) -> list[Callable[..., Any]]:
    def one(a: Any, n: int | None = None, axis: int = -1, norm: str | None = None) -> Any:
        return _over_axes(a, [n], [axis], norm, sign, is_real)

    def two(a: Any, s: Sequence[int] | None = None, axes: Sequence[int] = (-2, -1), norm: str | None = None) -> Any:
        return _over_axes(a, s, axes, norm, sign, is_real)

    def many(a: Any, s: Sequence[int] | None = None, axes: Any = None, norm: str | None = None) -> Any:
        return _over_axes(a, s, axes, norm, sign, is_real)

    functions: dict[str, Callable[..., Any]] = {name: one, f"{name}2": two, f"{name}n": many}
    for own_name, function in functions.items():
        function.__name__ = function.__qualname__ = own_name
        function.__doc__ = f"`np.fft.{own_name}`: {meaning}."
    return list(map(op, functions.values()))


fft, fft2, fftn = _family("fft", -1, False, "the spectrum, as a `(real, imaginary)` pair")
ifft, ifft2, ifftn = _family("ifft", 1, False, "the signal of a spectrum, as a `(real, imaginary)` pair")
rfft, rfft2, rfftn = _family("rfft", -1, True, "a real signal's frequencies from 0 up, as a `(real, imaginary)` pair")
irfft, irfft2, irfftn = _family("irfft", 1, True, "the real signal with these frequencies from 0 up")


def _shifted(z: Any, axes: Any, sign: int) -> Any:
    z = _operand(z) if isinstance(z, tuple) or (isinstance(z, np.ndarray) and z.dtype.kind == "c") else as_tensor(z)
    for axis in as_axes(axes, len(_shape(z))):
        z = _each(lambda x, axis=axis: roll(x, sign * (x.shape[axis] // 2), axis), z)  # type: ignore[misc]
    return z


@op
def fftshift(x: Any, axes: Any = None) -> Any:
    """A tensor or a pair with frequency 0 moved to the middle of `axes`."""
    return _shifted(x, axes, 1)


@op
def ifftshift(x: Any, axes: Any = None) -> Any:
    """The inverse of `fftshift`."""
    return _shifted(x, axes, -1)


@op
def fftfreq(n: int, d: Any = 1.0) -> Tensor:
    """The frequencies of `fft` for `n` samples that are `d` apart."""
    return div(np.fft.fftfreq(n), d)


@op
def rfftfreq(n: int, d: Any = 1.0) -> Tensor:
    """The frequencies of `rfft` for `n` samples that are `d` apart."""
    return div(np.fft.rfftfreq(n), d)
