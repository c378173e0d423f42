"""NumPy's operators and methods, each handed to the op of the same meaning."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Callable

from pag_ipu.core.library import library

if TYPE_CHECKING:
    from pag_ipu.core.tensor import Tensor


def _method(op: str) -> Callable[..., Tensor]:
    return lambda self, *args, **kwargs: getattr(library, op)(self, *args, **kwargs)


def _reflected(op: str) -> Callable[..., Tensor]:
    return lambda self, other: getattr(library, op)(other, self)


def _unpacked(sizes: tuple[Any, ...]) -> Any:
    return sizes[0] if len(sizes) == 1 else sizes


class Operators:
    __slots__ = ()

    __add__, __radd__, __iadd__ = _method("add"), _reflected("add"), _method("add_to")
    __sub__, __rsub__, __isub__ = _method("sub"), _reflected("sub"), _method("isub")
    __mul__, __rmul__, __imul__ = _method("mul"), _reflected("mul"), _method("imul")
    __truediv__, __rtruediv__, __itruediv__ = _method("div"), _reflected("div"), _method("idiv")
    __floordiv__, __rfloordiv__ = _method("floor_divide"), _reflected("floor_divide")
    __mod__, __rmod__ = _method("mod"), _reflected("mod")
    __pow__, __rpow__ = _method("pow"), _reflected("pow")
    __matmul__, __rmatmul__ = _method("matmul"), _reflected("matmul")
    __neg__, __pos__, __abs__ = _method("neg"), _method("identity"), _method("abs")

    __and__, __rand__ = _method("bool_and"), _reflected("bool_and")
    __or__, __ror__ = _method("bool_or"), _reflected("bool_or")
    __xor__, __rxor__ = _method("bool_xor"), _reflected("bool_xor")
    __invert__ = _method("bool_not")

    __eq__, __ne__ = _method("equal"), _method("not_equal")  # type: ignore[assignment]
    __lt__, __le__ = _method("less"), _method("less_equal")
    __gt__, __ge__ = _method("greater"), _method("greater_equal")

    __getitem__, __setitem__ = _method("getitem"), _method("setitem")

    astype, copy, detach = _method("cast"), _method("identity"), _method("stop_gradient")
    squeeze, swapaxes, flatten, ravel = _method("squeeze"), _method("swapaxes"), _method("ravel"), _method("ravel")
    sum, mean, prod, cumsum = _method("sum"), _method("mean"), _method("prod"), _method("cumsum")
    max, min, argmax, argmin = _method("max"), _method("min"), _method("argmax"), _method("argmin")
    var, std, any, all = _method("var"), _method("std"), _method("any"), _method("all")
    clip, round = _method("clip"), _method("round")

    @property
    def T(self) -> Tensor:
        return library.transpose(self)

    def reshape(self, *shape: Any, name: str | None = None) -> Tensor:
        return library.reshape(self, _unpacked(shape), name=name)

    def transpose(self, *axes: Any, name: str | None = None) -> Tensor:
        return library.transpose(self, _unpacked(axes) if axes else None, name=name)
