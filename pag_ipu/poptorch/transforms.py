"""`torch.func` on our own `vmap` and derivatives. Torch builds `jacrev`, `jacfwd` and `hessian` from these four."""

from __future__ import annotations

import contextlib
import functools
import importlib
from typing import Any, Callable, Iterator, NoReturn, Sequence
from unittest import mock

import torch
from torch.utils import _pytree as pytree

from pag_ipu.control.vmap import vmap
from pag_ipu.core.transforms import jvp, vjp
from pag_ipu.poptorch.bodies import Body, results_of
from pag_ipu.poptorch.errors import Error, module_line
from pag_ipu.poptorch.recording import Emission
from pag_ipu.poptorch.stand_ins import blank
from pag_ipu.poptorch.tracer import Tracer, running


def refuse(*arguments: Any, what: str = "this transform of torch.func", **options: Any) -> NoReturn:
    raise Error(f"{what} at {module_line()} is not supported; vmap, grad, vjp, jvp, jacrev, jacfwd and hessian are")


def _vmap(
    tracer: Tracer,
    func: Any,
    size: int,
    in_dims: Any,
    leaves: Any,
    structure: Any,
    out_dims: Any,
    randomness: str,
    **kwargs: Any,
) -> Any:
    mapped = {place: leaves[place].movedim(dim, 0) for place, dim in enumerate(in_dims) if dim is not None}

    def each(*rows: torch.Tensor) -> Any:
        given = {**dict(enumerate(leaves)), **dict(zip(mapped, rows))}
        outer, tracer.is_mapping = tracer.is_mapping, True
        try:
            return func(*pytree.tree_unflatten(list(given.values()), structure), **kwargs)
        finally:
            tracer.is_mapping = outer

    body = Body(tracer, "torch.func.vmap", each, [blank(t.shape[1:], t.dtype) for t in mapped.values()])
    if body.draws and randomness != "different":
        raise Error(f"torch.func.vmap at {module_line()} draws random numbers, which needs randomness='different'")

    def emit(emission: Emission, xs: Any, *captured: Any) -> Any:
        return vmap(body.function(emission))(*xs)

    likes = [blank((size, *t.shape), t.dtype) for t in body.results]
    stacked = body.arranged(results_of(tracer, "torch.func.vmap", emit, likes, list(mapped.values()), body.captured))
    results, structure = pytree.tree_flatten(stacked)
    is_single = isinstance(stacked, torch.Tensor) and isinstance(out_dims, tuple)
    dims = out_dims if is_single else pytree._broadcast_to_and_flatten(out_dims, structure)
    if dims is None:
        raise Error(f"torch.func.vmap at {module_line()}: out_dims is {out_dims}, but the result is {structure}")
    placed = [
        t if not isinstance(t, torch.Tensor) else t[0] if dim is None else t.movedim(0, dim)
        for t, dim in zip(results, dims)
    ]
    return pytree.tree_unflatten(placed, structure)


class _Differentiated:
    """`func` as a body of the arguments at `argnums`. Its results are `count` for its value, and then aux."""

    def __init__(self, tracer: Tracer, name: str, func: Any, args: Sequence[Any], argnums: Any, has_aux: bool) -> None:
        listed = range(len(args)) if argnums is None else [argnums] if isinstance(argnums, int) else argnums
        places = [range(len(args))[place] for place in listed]
        self.primals, self._structure = pytree.tree_flatten(tuple(args[place] for place in places))
        self._is_single, self.name = isinstance(argnums, int), f"torch.func.{name}"

        def flat(*leaves: torch.Tensor) -> Any:
            chosen = dict(zip(places, pytree.tree_unflatten(list(leaves), self._structure)))
            result = func(*{**dict(enumerate(args)), **chosen}.values())
            if has_aux and not (isinstance(result, tuple) and len(result) == 2):
                raise Error(f"{self.name} at {module_line()}: with has_aux, the function must return (output, aux)")
            values, self.value_structure = pytree.tree_flatten(result[0] if has_aux else result)
            self.count = len(values)
            return result if has_aux else (result, None)

        with torch.enable_grad():
            self.body = Body(tracer, self.name, flat, self.primals)

    def function(self, emission: Emission) -> Callable[..., Any]:
        def split(*xs: Any) -> Any:
            results = self.body.function(emission)(*xs)
            return results[: self.count], results[self.count :]

        return split

    def as_arguments(self, gradients: Sequence[torch.Tensor]) -> Any:
        tree = pytree.tree_unflatten(list(gradients), self._structure)
        return tree[0] if self._is_single else tree


def _grad_and_value(tracer: Tracer, func: Any, argnums: Any, has_aux: bool, args: Any, kwargs: Any) -> Any:
    f = _Differentiated(tracer, "grad", functools.partial(func, **kwargs), args, argnums, has_aux)
    if f.count != 1 or f.body.results[0].ndim:
        raise Error(f"torch.func.grad at {module_line()}: the function must return a scalar; use vjp or jacrev")

    def emit(emission: Emission, seed: Any, primals: Any, *captured: Any) -> Any:
        values, pull_back, aux = vjp(f.function(emission), *primals, has_aux=True)
        return pull_back([seed]), values, aux

    seed, likes = torch.ones((), dtype=f.body.results[0].dtype), [*f.primals, *f.body.results]
    results = results_of(tracer, f.name, emit, likes, seed, f.primals, f.body.captured)
    value, aux = f.body.arranged(results[len(f.primals) :])
    return f.as_arguments(results[: len(f.primals)]), (value, aux) if has_aux else value


def _vjp(tracer: Tracer, func: Any, *args: Any, argnums: Any = None, has_aux: bool = False) -> Any:
    """The function that it gives runs the forward pass again, since it may be called in another graph."""
    f = _Differentiated(tracer, "vjp", func, args, argnums, has_aux)
    if f.body.draws:
        refuse(what="torch.func.vjp or jacrev of a function that draws random numbers")
    primals = list(map(tracer.read, f.primals))

    def forward(emission: Emission, primals: Any, *captured: Any) -> Any:
        return f.function(emission)(*primals)

    def backward(emission: Emission, seeds: Any, primals: Any, *captured: Any) -> Any:
        return vjp(f.function(emission), *primals, has_aux=True)[1](seeds)

    def pull_back(cotangents: Any, *options: Any, **named_options: Any) -> Any:
        seeds = pytree.tree_flatten(cotangents)[0]
        return f.as_arguments(
            results_of(running() or tracer, f.name, backward, f.primals, seeds, primals, f.body.captured)
        )

    value, aux = f.body.arranged(results_of(tracer, f.name, forward, f.body.results, primals, f.body.captured))
    return (value, pull_back, aux) if has_aux else (value, pull_back)


def _jvp(
    tracer: Tracer, func: Any, args: Any, tangents: Any, argnums: Any, *, has_aux: bool, strict: bool = False
) -> Any:
    f = _Differentiated(tracer, "jvp", func, args, argnums, has_aux)

    def emit(emission: Emission, primals: Any, tangents: Any, *captured: Any) -> Any:
        values, slopes, aux = jvp(f.function(emission), primals, tangents, has_aux=True)
        return slopes, values, aux

    likes = [*f.body.results[: f.count], *f.body.results]
    results = results_of(tracer, f.name, emit, likes, f.primals, pytree.tree_flatten(tangents)[0], f.body.captured)
    (value, aux), slope = (
        f.body.arranged(results[f.count :]),
        pytree.tree_unflatten(results[: f.count], f.value_structure),
    )
    return (value, slope, aux) if has_aux else (value, slope)


def indexed_by_element(tracer: Tracer, t: torch.Tensor, index: Any) -> Any:
    """`t[index]` under `vmap`, where a scalar tensor is an index for each element. Torch would ask for its value."""
    parts = index if isinstance(index, tuple) else (index,)
    for place, part in reversed(list(enumerate(parts))):
        if tracer.bindings.is_traced(part) and not part.ndim and part.dtype != torch.bool:
            is_last = any(each is Ellipsis for each in parts[:place])
            axes = sum(each is not None for each in (parts[place:] if is_last else parts[:place]))
            rest = parts[:place] + parts[place + 1 :]
            taken = torch.ops.aten.index(t, [*[None] * (t.ndim - axes if is_last else axes), part])
            return indexed_by_element(tracer, taken, rest)
    return t[index]


_OURS: dict[tuple[str, str], Callable[..., Any]] = {
    ("vmap", "_flat_vmap"): _vmap,
    ("eager_transforms", "grad_and_value_impl"): _grad_and_value,
    ("eager_transforms", "_vjp_with_argnums"): _vjp,
    ("eager_transforms", "_jvp_with_argnums"): _jvp,
    ("eager_transforms", "lazy_dynamo_disallow"): functools.partial(refuse, what="torch.func.linearize"),
}


def _while_tracing(ours: Callable[..., Any], theirs: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: ours(running(), *args, **kwargs) if running() else theirs(*args, **kwargs)


@contextlib.contextmanager
def on_our_transforms() -> Iterator[None]:
    """In a release of torch that lacks one of these functions, the tracer refuses that transform."""
    with contextlib.ExitStack() as stack:
        for (module_name, name), ours in _OURS.items():
            module = importlib.import_module(f"torch._functorch.{module_name}")
            if hasattr(module, name):
                stack.enter_context(mock.patch.object(module, name, _while_tracing(ours, getattr(module, name))))
        yield
