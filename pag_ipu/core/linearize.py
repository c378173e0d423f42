"""Derivatives of a function over flat lists of tensors. The public transforms and control flow build on these."""

from __future__ import annotations

from typing import Callable, Sequence

from pag_ipu.core.forward import push_forward
from pag_ipu.core.primitive import Cotangent, Tangent, alias
from pag_ipu.core.record import Tracker, current_record
from pag_ipu.core.reverse import Gradient, ReversePass
from pag_ipu.core.tensor import Tensor

FlatFunction = Callable[[Sequence[Tensor]], Sequence[Tensor]]


class Linearisation:
    """Runs `function` once, following the inputs that are `tracked`, so that it can be differentiated either way.

    Its leaves are fresh values with a tracker of their own, so nested derivatives never confuse their perturbations.
    """

    def __init__(
        self, function: FlatFunction, inputs: Sequence[Tensor], tracked: Sequence[bool], saves: bool = True
    ) -> None:
        self._record = current_record()
        self._tracker = Tracker(saves)
        self._start = len(self._record.nodes)
        self._leaves = [alias(x)._value if track else None for x, track in zip(inputs, tracked)]
        for leaf in self._leaves:
            if leaf is not None:
                self._tracker.start_at(leaf)
        try:
            results = function([Tensor(leaf or x._value) for x, leaf in zip(inputs, self._leaves)])
        finally:
            self._tracker.closed = True
        self._outputs = [self._record.localise(result._value) for result in results]
        self._stop = len(self._record.nodes)

    @property
    def outputs(self) -> list[Tensor]:
        return [Tensor(output) for output in self._outputs]

    def gradients(self, cotangents: Sequence[Cotangent]) -> list[Gradient | None]:
        walk = ReversePass(self._tracker, self._record)
        for output, cotangent in zip(self._outputs, cotangents):
            if cotangent is not None and self._tracker in output.trackers:
                walk.add(output, cotangent)
        walk.run()
        return [walk.gradients.get(leaf) if leaf is not None else None for leaf in self._leaves]

    def pull_back(self, cotangents: Sequence[Cotangent], rows: bool = False) -> list[Cotangent]:
        """The inputs' gradients. With `rows`, one that only lookups added to is left as `Rows`."""
        read = Gradient.compact if rows else Gradient.whole
        return [None if gradient is None else read(gradient) for gradient in self.gradients(cotangents)]

    def push_forward(self, tangents: Sequence[Tangent]) -> list[Tangent]:
        seeds = {
            leaf: tangent for leaf, tangent in zip(self._leaves, tangents) if leaf is not None and tangent is not None
        }
        return push_forward(self._tracker, self._record.nodes[self._start : self._stop], seeds, self._outputs)
