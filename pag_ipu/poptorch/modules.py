"""A PyTorch module as a function of our tensors."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any, Callable, Iterator, NamedTuple, Sequence

import numpy as np
import optree
import torch

from pag_ipu.core.origin import attributed, current_origin
from pag_ipu.core.record import Value
from pag_ipu.core.scope import is_training
from pag_ipu.core.tensor import Tensor
from pag_ipu.ops.operands import as_tensor, is_tensor
from pag_ipu.poptorch.bindings import example_of, to_numpy
from pag_ipu.poptorch.errors import Error
from pag_ipu.poptorch.intercepts import fresh_like, trace
from pag_ipu.poptorch.tracer import Tracer, tensors_in
from pag_ipu.runtime.executable import Executable


class Outcome(NamedTuple):
    """`dtypes` has torch's own for each leaf of `result`. `changed` has the buffers that were written, by name, and
    `overwritten` the arguments, by their place among the tensors."""

    result: Any
    dtypes: list[torch.dtype | None]
    changed: dict[str, Tensor]
    overwritten: dict[int, Tensor]
    losses: list[Value]


def _is_data(leaf: Any) -> bool:
    return is_tensor(leaf) or isinstance(leaf, (np.ndarray, torch.Tensor))


def _ours(leaf: Any) -> Tensor:
    return as_tensor(to_numpy(leaf) if isinstance(leaf, torch.Tensor) else leaf)


def _plain(result: Any) -> Any:
    """Dicts in place of other mappings, such as the outputs of Hugging Face's models."""

    def convert(leaf: Any) -> Any:
        return _plain(dict(leaf)) if isinstance(leaf, Mapping) else leaf

    return optree.tree_map(convert, result)


class ModuleFunction:
    """`fn(params, *args)`. Torch runs the module's `forward` on stand-ins each time that this is built into a graph.

    Attributes:
        buffers: copies of the module's buffers, by name. They are constants, unless `with_buffers` is given others.
    """

    def __init__(self, module: torch.nn.Module, examples: Any, blocks: Mapping[str, int] = {}) -> None:
        if not isinstance(module, torch.nn.Module):
            raise TypeError(f"needs a torch.nn.Module, not a {type(module).__name__}")
        self._module, self._blocks = module, blocks
        self._examples = [leaf for leaf in optree.tree_leaves(examples) if _is_data(leaf)]
        self._modes = {part: part.training for part in module.modules()}
        self.buffers = {name: np.array(to_numpy(buffer)) for name, buffer in module.named_buffers()}

    def __call__(self, params: Mapping[str, Any], /, *args: Any, **kwargs: Any) -> Any:
        return self._run(params, {}, args, kwargs).result

    def with_buffers(self, params: Mapping[str, Any], buffers: Mapping[str, Any], /, *args: Any, **kwargs: Any) -> Any:
        """`(result, new buffers)`, for a `Trainer` whose `state` they are."""
        outcome = self._run(params, buffers, args, kwargs)
        return outcome.result, {name: outcome.changed.get(name, buffers[name]) for name in buffers}

    def _run(self, params: Mapping[str, Any], buffers: Mapping[str, Any], args: Any, kwargs: Any) -> Outcome:
        tracer, module = Tracer(), self._module
        tracer.blocks = dict(self._blocks)
        with attributed(current_origin("from_torch")):
            stand_ins = self._parameters(tracer, params)
            first_values = {}
            for name, buffer in module.named_buffers():
                stand_ins[id(buffer)] = torch.tensor(self.buffers[name])
                if name in buffers:
                    first_values[name] = _ours(buffers[name])
                    tracer.bindings.bind(stand_ins[id(buffer)], first_values[name])
            args, kwargs = self._arguments(tracer, (args, kwargs))
        given = [(t, t._version) for t in tensors_in((args, kwargs))]

        def forward() -> Outcome:
            leaves, structure = optree.tree_flatten(_plain(module(*args, **kwargs)))
            with tracer.emitting("the module's result", tracked=True):
                read = tracer.bindings.read
                values = [read(leaf) if isinstance(leaf, torch.Tensor) else _number(leaf) for leaf in leaves]
                overwritten = {place: read(t) for place, (t, version) in enumerate(given) if t._version != version}
                now = {
                    name: read(t)
                    for name, t in module.named_buffers()
                    if _may_have_changed(tracer, t, self.buffers.get(name))
                }
            changed = {
                name: x for name, x in now.items() if name not in buffers or x._value is not first_values[name]._value
            }
            dtypes = [getattr(leaf, "dtype", None) for leaf in leaves]
            return Outcome(structure.unflatten(values), dtypes, changed, overwritten, tracer.losses)

        with self._holding(stand_ins), torch.enable_grad(), attributed(None):
            return trace(tracer, forward)

    def _parameters(self, tracer: Tracer, params: Mapping[str, Any]) -> dict[int, torch.Tensor]:
        named, stand_ins = dict(self._module.named_parameters()), {}
        if named.keys() != params.keys():
            raise ValueError(
                f"params must have the module's names, but differs in {sorted(named.keys() ^ params.keys())}"
            )
        for name, parameter in named.items():
            x = _ours(params[name])
            data = parameter.detach()[0] if x.shape == parameter.shape[1:] != parameter.shape else parameter.detach()
            if data.shape != x.shape:
                raise ValueError(f"parameter {name!r} has shape {tuple(parameter.shape)}, but is given as {x._value}")
            stand_ins[id(parameter)] = stand_in = _in_dtype_of(x, data).requires_grad_(data.is_floating_point())
            tracer.read_only.add(stand_in.untyped_storage()._cdata)
            for t in (stand_in, parameter) if data.shape == parameter.shape else (stand_in,):
                tracer.bindings.bind(t, x)
        return stand_ins

    def _arguments(self, tracer: Tracer, tree: Any) -> Any:
        examples = iter(self._examples)

        def stand_in(leaf: Any) -> Any:
            if not _is_data(leaf):
                return leaf
            x, example = _ours(leaf), next(examples, None)
            fits = example is not None and tuple(example.shape) == x.shape
            t = _in_dtype_of(x, torch.as_tensor(example).detach()) if fits else example_of(x)
            t = fresh_like(t.contiguous(), x.requires_grad or getattr(example, "requires_grad", False))
            tracer.bindings.bind(t, x)
            return t

        return optree.tree_map(stand_in, tree)

    @contextlib.contextmanager
    def _holding(self, stand_ins: Mapping[int, torch.Tensor]) -> Iterator[None]:
        """The module with other tensors in it, so that running it changes nothing of its own."""
        saved = [(part, part.training, dict(part._parameters), dict(part._buffers)) for part in self._modes]
        try:
            for part, training in self._modes.items():
                part.training = training and is_training()
                for table in (part._parameters, part._buffers):
                    table.update({name: stand_ins.get(id(t), t) for name, t in table.items()})  # type: ignore[misc]
            yield
        finally:
            for part, training, parameters, buffers in saved:
                part.training = training
                part._parameters.update(parameters)
                part._buffers.update(buffers)


def _in_dtype_of(x: Tensor, t: torch.Tensor) -> torch.Tensor:
    keeps = not t.is_floating_point() and x.dtype.name == "int32"
    return t if keeps else t.to(example_of(x).dtype if x.dtype.name == "int32" else getattr(torch, x.dtype.name))


def _may_have_changed(tracer: Tracer, t: torch.Tensor, first: np.ndarray | None) -> bool:
    return first is not None and (tracer.bindings.is_traced(t) or to_numpy(t).tobytes() != first.tobytes())


def _number(leaf: Any) -> Tensor:
    if not isinstance(leaf, (bool, int, float)):
        raise Error(
            f"forward returns a {type(leaf).__name__}, but may return only tensors, in tuples, lists and dicts; "
            "for a Hugging Face model, pass use_cache=False"
        )
    return as_tensor(leaf)


def rehearse(
    function: ModuleFunction, params: Mapping[str, np.ndarray], args: Sequence[Any], kwargs: Any, replicas: int = 1
) -> Outcome:
    """Build it in a graph that is thrown away, to find what is wrong with it and which buffers it changes."""
    executable = Executable(replicas)

    def load(leaf: Any) -> Any:
        if not _is_data(leaf):
            return leaf
        return executable.input(leaf.shape, str(leaf.dtype).split(".")[-1])

    with executable.building():
        loaded, args, kwargs = optree.tree_map(load, (params, args, kwargs))
        return function._run(loaded, {}, args, kwargs)


def from_torch(module: torch.nn.Module, *args: Any, **kwargs: Any) -> tuple[Callable[..., Any], dict[str, Any]]:
    function = ModuleFunction(module, (args, kwargs))
    params = {name: np.array(to_numpy(parameter)) for name, parameter in module.named_parameters()}
    rehearse(function, params, args, kwargs)
    return function, params
