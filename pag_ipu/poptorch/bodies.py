"""A function of torch's tensors, traced as the body of one of our loops, branches or transforms."""

from __future__ import annotations

from typing import Any, Callable, Sequence

import torch
from torch.utils import _pytree as pytree

from pag_ipu.poptorch.recording import EMISSION, Emission, Recording
from pag_ipu.poptorch.stand_ins import map_tensors
from pag_ipu.poptorch.tracer import Tracer


class Body:
    """`function(*examples)`, whose inputs are the tensors among the examples.

    With a `name`, it may not write to them, since torch would let its caller see that.

    Attributes:
        results: the tensors in what it returned.
        captured: the symbols from outside that it uses.
        draws: whether it draws random numbers.
    """

    def __init__(self, tracer: Tracer, name: str | None, function: Callable[..., Any], examples: Sequence[Any]) -> None:
        outer, home, draws = tracer.recording, tracer.placement.place, tracer.draws.count
        self.recording = tracer.recording = Recording(outer)

        def new_input(like: torch.Tensor) -> torch.Tensor:
            t = tracer.tensor_for(self.recording.new_input(like), True)
            tracer.bindings.entry(t).read_only = f"an argument of a function under {name}; clone it" if name else ""
            return t

        try:
            self._leaves, self.structure = pytree.tree_flatten(function(*map_tensors(new_input, list(examples))))
            self.results = [leaf for leaf in self._leaves if isinstance(leaf, torch.Tensor)]
            if tracer.placement.place.ipu != home.ipu:
                tracer.placement.place = home if home.ipu is not None else home._replace(ipu=0)
                self.results = [t.clone() for t in self.results]
            self.recording.finish(list(map(tracer.read, self.results)))
        finally:
            tracer.recording = outer
        self.captured, self.draws = self.recording.captured(), tracer.draws.count > draws

    def function(self, emission: Emission) -> Callable[..., list[Any]]:
        """The same, from our tensors to a list of ours."""
        return lambda *inputs: emission.call(self.recording, inputs)

    def arranged(self, tensors: Sequence[torch.Tensor]) -> Any:
        """What it returned, with these in place of `results`."""
        remaining = iter(tensors)
        leaves = [next(remaining) if isinstance(leaf, torch.Tensor) else leaf for leaf in self._leaves]
        return pytree.tree_unflatten(leaves, self.structure)


def results_of(tracer: Tracer, name: str, emit: Callable[..., Any], likes: Any, *arguments: Any) -> list[torch.Tensor]:
    """Record `emit(emission, *arguments)`, which may take gradients of its own even where torch takes none."""
    symbols = tracer.record(tracer.origin(name), emit, (EMISSION, *arguments), likes, tracked=True)
    results = [tracer.tensor_for(symbol, torch.is_grad_enabled()) for symbol in symbols]
    return results if torch.is_grad_enabled() else [t.detach() for t in results]
