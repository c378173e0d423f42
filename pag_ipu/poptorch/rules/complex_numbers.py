"""Complex tensors and Fourier transforms. An IPU has no complex type, so one is float32 with a last axis of two."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any, Callable, Mapping, Sequence

import numpy as np
import optree
import torch

from pag_ipu import ops
from pag_ipu.core.tensor import Tensor
from pag_ipu.poptorch.rules import elementwise, indexing, products, reductions, shapes  # noqa: F401  (extended below)
from pag_ipu.poptorch.rules.table import RULES, Rule


@dataclasses.dataclass(frozen=True)
class Pair:
    real: Any
    imag: Any

    def map(self, function: Callable[[Any], Any]) -> Pair:
        return Pair(function(self.real), function(self.imag))

    def conjugate(self) -> Pair:
        return Pair(self.real, -self.imag)


def _pair(x: Any) -> Pair:
    if isinstance(x, Tensor):
        return Pair(ops.cast(x, np.float32), ops.zeros(x.shape))
    return Pair(x.real, x.imag)


def _product(multiply: Callable[[Any, Any], Any], a: Any, b: Any) -> Pair:
    if isinstance(b, (Tensor, int, float)):
        return _pair(a).map(lambda part: multiply(part, ops.cast(b, np.float32)))
    if isinstance(a, (Tensor, int, float)):
        return _pair(b).map(lambda part: multiply(ops.cast(a, np.float32), part))
    real = multiply(a.real, b.real) - multiply(a.imag, b.imag)
    return Pair(real, multiply(a.real, b.imag) + multiply(a.imag, b.real))


_times = functools.partial(_product, ops.mul)


def _plus(a: Any, b: Any, alpha: Any = 1) -> Pair:
    a, b = _pair(a), _pair(b if alpha == 1 else _times(b, alpha))
    return Pair(a.real + b.real, a.imag + b.imag)


def _reciprocal(z: Any) -> Any:
    if not isinstance(z, Pair):
        return 1 / (ops.cast(z, np.float32) if isinstance(z, Tensor) else z)
    size = ops.hypot(z.real, z.imag)
    return z.conjugate().map(lambda part: part / size / size)


def _abs(z: Pair) -> Tensor:
    return ops.norm(ops.stack([z.real, z.imag]), 2, 0)


def _polar(size: Tensor, angle: Tensor) -> Pair:
    return Pair(size * ops.cos(angle), size * ops.sin(angle))


def _norm(normalisation: int, forward: bool) -> str:
    """ATen divides by the length to the power of 0, 1 or 2 halves."""
    return ("backward", "ortho", "forward")[normalisation if forward else 2 - normalisation]


def _fft(z: Pair, dims: Sequence[int], normalisation: int, forward: bool) -> Pair:
    transform = ops.fft.fftn if forward else ops.fft.ifftn
    return Pair(*transform((z.real, z.imag), None, dims, _norm(normalisation, forward))) if dims else z


def _fft_of_real(x: Tensor, dims: Sequence[int], normalisation: int, half: bool) -> Pair:
    return Pair(*(ops.fft.rfftn if half else ops.fft.fftn)(x, None, dims, _norm(normalisation, True)))


def _inverse_of_real(z: Pair, dims: Sequence[int], normalisation: int, length: int) -> Tensor:
    return ops.fft.irfftn((z.real, z.imag), [*[None] * (len(dims) - 1), length], dims, _norm(normalisation, False))


def _divide(a: Any, b: Any, rounding_mode: None = None) -> Pair:
    return _times(a, _reciprocal(b))


def _power(z: Any, exponent: Any) -> Pair:
    if not isinstance(exponent, int) or not 0 < exponent < 5:
        raise NotImplementedError("a complex tensor can be raised only to a whole power from 1 to 4")
    return functools.reduce(_times, [z] * exponent)


def _pairs(their_args: Sequence[Any], args: Sequence[Any]) -> Any:
    return optree.tree_map(
        lambda x, t: Pair(x[..., 0], x[..., 1]) if isinstance(t, torch.Tensor) and t.is_complex() else x,
        list(args),
        list(their_args),
    )


def _joined(z: Any) -> Any:
    if not isinstance(z, Pair):
        return z
    parts = [ops.cast(part, np.float32) for part in (z.real, z.imag)]
    return ops.stack([ops.broadcast_to(x, np.broadcast_shapes(*[x.shape for x in parts])) for x in parts], -1)


def _on_pairs(function: Callable[..., Any]) -> Callable[..., Any]:
    def apply(their_args: Sequence[Any], results: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        z = function(*_pairs(their_args, args), **kwargs)
        return _joined(_pair(z)) if results.is_complex() else z.real if isinstance(z, Pair) else z

    return apply


def _on_parts(rule: Rule, values: slice) -> Callable[..., Any]:
    """For an op that is linear in the arguments at `values`, its own rule serves each part."""

    def real(t: Any) -> Any:
        is_complex = isinstance(t, torch.Tensor) and t.is_complex()
        return torch.empty(t.shape, dtype=torch.float32, device="meta") if is_complex else t

    def apply(their_args: Sequence[Any], results: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if not all(t.is_complex() for t in optree.tree_leaves(results)):
            raise NotImplementedError("use torch.view_as_real to see a complex tensor as floats")
        pairs, parts = _pairs(their_args, args), []
        real_args, real_results = optree.tree_map(real, (their_args, results))
        for name in ("real", "imag"):
            own = list(args)
            own[values] = optree.tree_map(lambda x, name=name: getattr(_pair(x), name), pairs[values])
            parts.append(optree.tree_leaves(rule.apply(real_args, real_results, own, kwargs)))
        return [_joined(Pair(*each)) for each in zip(*parts)]

    return apply


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "complex": Pair,
    "polar": _polar,
    "add": _plus,
    "sub": lambda a, b, alpha=1: _plus(a, b, -alpha),
    "rsub": lambda a, b, alpha=1: _plus(b, a, -alpha),
    "mul": _times,
    "mm bmm mv dot": functools.partial(_product, ops.matmul),
    "div true_divide": _divide,
    "reciprocal": _reciprocal,
    "pow": _power,
    "abs": _abs,
    "angle": lambda z: ops.arctan2(z.imag, z.real),
    "exp": lambda z: _polar(ops.exp(z.real), z.imag),
    "log": lambda z: Pair(ops.log(_abs(z)), ops.arctan2(z.imag, z.real)),
    "conj_physical _conj_physical": Pair.conjugate,
    "clone _to_copy prims.convert_element_type": lambda z, *dtype, **options: z,
    "copy fill prims.copy_to": lambda z, value, *non_blocking: value,
    "_fft_c2c": _fft,
    "_fft_r2c": _fft_of_real,
    "_fft_c2r": _inverse_of_real,
}
_LINEAR = """alias detach lift_fresh t permute transpose select slice diagonal unfold view _unsafe_view _reshape_alias
    squeeze unsqueeze expand split split_with_sizes unbind cat stack flip roll repeat neg sum mean cumsum index
    index_select gather embedding"""


def _extend(name: str, on_complex: Callable[..., Any], **traits: Any) -> None:
    RULES[name] = dataclasses.replace(RULES.get(name, Rule(lambda x: x, **traits)), on_complex=on_complex)


def _padded(their_args: Sequence[Any], results: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Tensor:
    z, padding, fill = [*_pairs(their_args, args), 0][:3]
    pad = RULES["constant_pad_nd"].function
    return _joined(Pair(pad(z.real, padding, fill.real), pad(z.imag, padding, fill.imag)))


for _names, _function in _FUNCTIONS.items():
    for _name in _names.split():
        _extend(_name, _on_pairs(_function))
for _name in _LINEAR.split():
    _extend(_name, _on_parts(RULES[_name], slice(1)))
_extend("where", _on_parts(RULES["where"], slice(1, 3)))
_extend("constant_pad_nd", _padded)
_extend("_conj", _on_pairs(Pair.conjugate), is_view=True)
for _name in ("view_as_real", "view_as_complex"):
    _extend(_name, lambda their_args, results, args, kwargs: args[0], is_view=True)
