"""What one run of `forward` did, as steps that can be emitted into any number of graphs."""

from __future__ import annotations

import contextlib
import functools
from collections import ChainMap
from dataclasses import dataclass, field
from typing import Any, Callable, Iterator, NamedTuple, Sequence

import numpy as np
import optree
import torch

from pag_ipu import ops
from pag_ipu.control.subgraphs import checkpoint
from pag_ipu.core.origin import Origin, attributed
from pag_ipu.core.primitive import alias
from pag_ipu.core.record import Tracker, current_record
from pag_ipu.core.tensor import Tensor
from pag_ipu.core.tracking import no_grad
from pag_ipu.ops.operands import as_dtype, as_tensor, known_data
from pag_ipu.ops.placement import on_ipu, stage
from pag_ipu.poptorch.errors import Error
from pag_ipu.poptorch.placement import Place
from pag_ipu.runtime.arguments import ArraySpec

# Among a step's arguments, it stands for the `Emission`.
EMISSION = object()
# A float constant of more elements than this, all equal, is made on the device.
_MOST_REPEATED = 1024


def _refuse_complex(dtype: torch.dtype) -> None:
    if dtype.is_complex:
        raise Error(
            "an IPU has no complex type, so a weight, an argument or a result cannot be complex; "
            "pass torch.view_as_real of it, and use torch.view_as_complex inside"
        )


def to_numpy(t: torch.Tensor) -> np.ndarray:
    _refuse_complex(t.dtype)
    if t.dtype == torch.bfloat16:
        raise TypeError("an IPU has no bfloat16; convert the model and its inputs with .float() or .half()")
    return t.detach().cpu().resolve_neg().numpy()


def array_or_spec(t: torch.Tensor) -> Any:
    """A tensor on the meta device has only a shape, which is enough to plan with."""
    return ArraySpec(t.shape, to_numpy(torch.empty(0, dtype=t.dtype)).dtype) if t.is_meta else to_numpy(t)


def dtype_of(dtype: torch.dtype) -> Any:
    _refuse_complex(dtype)
    return as_dtype(str(dtype).split(".")[1])


@dataclass(eq=False)
class Symbol:
    """One immutable value. A constant has `data`, and any other the `home` in which it is made.

    A complex one is emitted as float32, with a further last axis for its two parts.
    """

    shape: tuple[int, ...]
    dtype: torch.dtype
    home: Recording | None = None
    data: torch.Tensor | None = None
    is_used: bool = False
    # Each is called as `hook(emission, gradient)`.
    hooks: list[Callable[..., Tensor | None]] = field(default_factory=list)


class Step(NamedTuple):
    """`function(*arguments)`, with our tensors for the symbols. One that `stays` runs where its first operand is."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    results: list[Symbol]
    origin: Origin
    place: Place
    tracked: bool
    stays: bool = False

    @property
    def operands(self) -> list[Symbol]:
        return [leaf for leaf in optree.tree_leaves(self.arguments) if isinstance(leaf, Symbol)]


@dataclass(eq=False)
class Recording:
    """A function as data. One with a `parent` is a body or a backward rule, and may use the symbols of that."""

    parent: Recording | None = None
    inputs: list[Symbol] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    outputs: list[Symbol] = field(default_factory=list)
    # What a `torch.autograd.grad` among the steps differentiates by.
    watched: list[Symbol] = field(default_factory=list)
    # The stretches of which the backward pass keeps nothing.
    recomputed: set[int] = field(default_factory=set)

    def sees(self, symbol: Symbol) -> bool:
        return symbol.home in (None, self) or (self.parent is not None and self.parent.sees(symbol))

    def new_input(self, like: torch.Tensor | Symbol) -> Symbol:
        _refuse_complex(like.dtype)
        self.inputs.append(Symbol(tuple(like.shape), like.dtype, self))
        return self.inputs[-1]

    def add(self, step: Step) -> None:
        for symbol in step.operands:
            symbol.is_used = True
        self.steps.append(step)

    def finish(self, outputs: Sequence[Symbol]) -> None:
        self.outputs = list(outputs)
        for symbol in outputs:
            _refuse_complex(symbol.dtype)
            symbol.is_used = True

    def captured(self) -> list[Symbol]:
        """The symbols from outside that it uses."""
        used = [*[symbol for step in self.steps for symbol in step.operands], *self.outputs]
        return [symbol for symbol in dict.fromkeys(used) if symbol.home not in (None, self)]

    @functools.cached_property
    def _last_reads(self) -> dict[Symbol, int]:
        reads = {symbol: place for place, step in enumerate(self.steps) for symbol in step.operands}
        return {**reads, **dict.fromkeys(self.outputs, len(self.steps))}

    def is_read_from(self, place: int, symbol: Symbol) -> bool:
        """Whether the finished recording needs it at that step or later."""
        return self._last_reads.get(symbol, -1) >= place

    def ancestors(self, symbols: Sequence[Symbol]) -> set[Symbol]:
        """What they are computed from."""
        wanted, found = set(symbols), set()
        for step in reversed(self.steps):
            if any(result in wanted or result in found for result in step.results):
                found.update(step.operands)
        return found


class Emission:
    """One pass over a recording, which emits our ops into the current graph."""

    def __init__(self, outer: Emission | None = None) -> None:
        self._values: ChainMap[Symbol, Tensor] = outer._values.new_child() if outer else ChainMap()
        self._watched: set[Symbol] = set()
        self.tracker = Tracker(saves=False)

    def call(self, recording: Recording, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Emit a body, which may use what this pass has made."""
        return Emission(self).run(recording, inputs)

    def run(self, recording: Recording, inputs: Sequence[Tensor]) -> list[Tensor]:
        self._watched = set(recording.watched)
        try:
            for symbol in recording.watched:
                if symbol.home is not recording:
                    self._define(symbol, self.read(symbol))
            for symbol, x in zip(recording.inputs, inputs):
                self._define(symbol, x)
            steps, start = recording.steps, 0
            while start < len(steps):
                stretch, stop = steps[start].place.stretch, start + 1
                # A gradient inside the model is taken among the steps of one graph.
                if stretch in recording.recomputed and not recording.watched:
                    while stop < len(steps) and steps[stop].place.stretch == stretch:
                        stop += 1
                    self._emit_recomputed(recording, start, stop)
                else:
                    self._emit(steps[start])
                start = stop
        finally:
            self.tracker.closed = True
        return list(map(self.read, recording.outputs))

    def read(self, symbol: Symbol) -> Tensor:
        if symbol not in self._values:
            if symbol.data is None:
                raise Error("this uses a tensor that is not at hand here; save it with ctx.save_for_backward")
            return _constant(
                to_numpy(torch.view_as_real(symbol.data.resolve_conj()) if symbol.dtype.is_complex else symbol.data)
            )
        return as_tensor(self._values[symbol])

    def _define(self, symbol: Symbol, x: Tensor) -> None:
        if symbol.hooks or symbol in self._watched:
            x = alias(x)
            x._value.hooks = tuple([lambda g, hook=hook: hook(self, g) for hook in symbol.hooks])
        if symbol in self._watched:
            self.tracker.start_at(x._value)
        self._values[symbol] = x

    def _emit_recomputed(self, recording: Recording, start: int, stop: int) -> None:
        body, steps = Recording(recording), recording.steps[start:stop]
        for step in steps:
            # A view of what is kept anyway costs nothing, and may be on another IPU.
            if step.stays and step.operands[0] in self._values:
                self._emit(step)
            else:
                body.steps.append(step)
        body.outputs = [
            symbol for step in body.steps for symbol in step.results if recording.is_read_from(stop, symbol)
        ]
        if body.outputs:
            with attributed(steps[-1].origin._replace(op="recomputed")), _on(steps[0].place.ipu):
                self._values.update(zip(body.outputs, checkpoint(lambda: self.call(body, []))()))

    def _emit(self, step: Step) -> None:
        ipu = step.place.ipu
        if step.stays and step.operands[0] in self._values:
            source = self._values[step.operands[0]]._value.ipu
            ipu = ipu if source is None else source

        def ours(leaf: Any) -> Any:
            if not isinstance(leaf, Symbol):
                return self if leaf is EMISSION else leaf
            # A step may write to its handle, which in a body must then be the body's own.
            x = self.read(leaf) if ipu is None else on_ipu(ipu, self.read(leaf))
            if known_data(x) is not None and x._value.record is not current_record():
                return as_tensor(known_data(x))
            return Tensor(current_record().localise(x._value))

        with attributed(step.origin), _on(ipu), _as_our_error():
            arguments = optree.tree_map(ours, step.arguments)
            with contextlib.nullcontext() if step.tracked else no_grad():
                values = iter(optree.tree_leaves(step.function(*arguments)))
                given = [(symbol, next(values, None)) for symbol in step.results]
                made = [(symbol, _conformed(x, symbol)) for symbol, x in given if symbol.is_used]
            for symbol, x in made:
                self._define(symbol, x if step.tracked else _cut_off(x))


def _on(ipu: int | None) -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext() if ipu is None else stage(ipu)


@contextlib.contextmanager
def _as_our_error() -> Iterator[None]:
    try:
        yield
    except NotImplementedError as error:
        refusal = Error(*error.args)
        vars(refusal).update(vars(error))
        raise refusal from None


def _constant(data: np.ndarray) -> Tensor:
    if data.dtype.kind == "f" and data.size > _MOST_REPEATED:
        bits = data.view(f"u{data.itemsize}")
        if bits.min() == bits.max():
            return ops.full(data.shape, data.flat[0], as_dtype(data.dtype))
    return as_tensor(data)


def _conformed(value: Any, symbol: Symbol) -> Tensor:
    if value is None:
        raise Error("one of its results is used that only torch's own backward pass has")
    shape, dtype = ((*symbol.shape, 2), torch.float32) if symbol.dtype.is_complex else (symbol.shape, symbol.dtype)
    x = ops.cast(value() if callable(value) else value, dtype_of(dtype))
    return ops.reshape(x, shape) if x.size == np.prod(shape) else ops.broadcast_to(x, shape)


def _cut_off(x: Tensor) -> Tensor:
    """A step may hand back its operand, on which `no_grad` has no effect."""
    node = x._value.node
    is_cut = not x.dtype.is_floating_point or known_data(x) is not None or (node is not None and node.detached)
    return x if is_cut else ops.stop_gradient(x)
