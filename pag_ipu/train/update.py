"""One optimiser step, over the pieces of the parameters that this replica updates."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any, Dict, Mapping, Protocol, Sequence

from pag_ipu import ops
from pag_ipu.backend import popxl
from pag_ipu.core.origin import placed
from pag_ipu.core.tensor import Tensor
from pag_ipu.ops.operands import as_tensor, convert, widen
from pag_ipu.ops.placement import current_ipu, ipu_holding, on_ipu
from pag_ipu.runtime.parameters import write_if

Slots = Dict[str, Tensor]


class Rule(Protocol):
    """What an update needs of an optimiser."""

    _layerwise: bool

    def _rule(self, weight: Tensor, gradient: Tensor, slots: Slots, c: Any, step: Tensor) -> tuple[Tensor, Slots]: ...


class Piece:
    """Some elements of one parameter, in float32, with their gradient and optimiser state."""

    def __init__(self, name: str, gradient: Tensor, weight: Tensor, slots: Slots) -> None:
        self.name = name
        self.ipu = ipu_holding(gradient)
        self.gradient = gradient
        self.weight = weight
        self.slots = slots
        # How many replicas have these very elements. None means all of them.
        self.copies: Any = None

    def counted(self, x: Tensor) -> Tensor:
        """`x`, with zeros for the elements that only fill up the piece."""
        return x

    def commit(self, change: Tensor, slots: Slots, go: Tensor | None) -> None:
        """Subtract `change` from the weights and store the slots, unless `go` is false."""
        raise NotImplementedError


class DensePiece(Piece):
    """All that this replica holds of a parameter."""

    def __init__(self, name: str, gradient: Tensor, variable: Any, slots: Mapping[str, Any]) -> None:
        self._variable, self._slot_variables = variable, slots
        with placed(ipu_holding(gradient)):
            held = {slot: as_tensor(variable) for slot, variable in slots.items()}
            super().__init__(name, gradient, widen(as_tensor(self._variable)), held)

    def commit(self, change: Tensor, slots: Slots, go: Tensor | None) -> None:
        write_if(go, self._variable, convert(self.weight - change, self._variable.dtype))
        for slot, new in slots.items():
            write_if(go, self._slot_variables[slot], new)


class Update:
    def __init__(self, optimizer: Rule, pieces: Sequence[Piece]) -> None:
        self._optimizer = optimizer
        self._pieces = pieces

    def _squared_norms(self, *groups: Sequence[Tensor]) -> Tensor:
        """For each group, which has a tensor for each piece, a row with each whole parameter's sum of squares."""
        here, replicas = current_ipu(), popxl.gir().replication_factor
        divided = any(piece.copies is not None for piece in self._pieces)
        sums = []
        for group in groups:
            for piece, x in zip(self._pieces, group):
                with placed(piece.ipu):
                    x = piece.counted(x)
                    total = ops.sum(x * x).reshape(1)
                total = on_ipu(here, total)
                sums.append(total / (replicas if piece.copies is None else piece.copies) if divided else total)
        joined = ops.concat(sums).reshape(len(groups), -1)
        return ops.all_reduce(joined) if divided else joined

    def gradient_norm(self) -> Tensor:
        """The norm of all the gradients together, which is the same on every replica."""
        return ops.sqrt(ops.sum(self._squared_norms([piece.gradient for piece in self._pieces])))

    def clip(self, norm: Tensor, limit: Tensor | float) -> None:
        factor = limit / (norm + 1e-6)
        factor = ops.where(factor > 1, 1, factor)
        for piece in self._pieces:
            with placed(piece.ipu):
                piece.gradient = piece.gradient * on_ipu(piece.ipu, factor)

    def apply(self, coefficients: Mapping[str, Any], step: Tensor, go: Tensor | None) -> None:
        """Take step number `step`, counted from 1, unless `go` is false."""
        step = convert(step, popxl.float32)
        proposals = (self._proposal(piece, coefficients[piece.name], step) for piece in self._pieces)
        if self._optimizer._layerwise:
            local, changes, new_slots = zip(*proposals)
            proposals = (each for each in zip(local, self._trusted(changes, local), new_slots))
        # One piece at a time, so that an IPU holds the temporaries of only one.
        for piece, (_, change, slots) in zip(self._pieces, proposals):
            with placed(piece.ipu):
                piece.commit(change, slots, on_ipu(piece.ipu, go))

    def _proposal(self, piece: Piece, coefficients: Any, step: Tensor) -> tuple[Any, Tensor, Slots]:
        """A piece's coefficients on its own IPU, its change, and its new slots."""
        with placed(piece.ipu):
            c = SimpleNamespace(**{key: on_ipu(piece.ipu, x) for key, x in vars(coefficients).items()})
            return (c, *self._optimizer._rule(piece.weight, piece.gradient, piece.slots, c, on_ipu(piece.ipu, step)))

    def _trusted(self, directions: Sequence[Tensor], coefficients: Sequence[Any]) -> list[Tensor]:
        """Each direction at `lr` times the length of its parameter, or times its own if either length is 0."""
        norms = ops.sqrt(self._squared_norms([piece.weight for piece in self._pieces], directions))
        changes = []
        for position, (piece, direction, c) in enumerate(zip(self._pieces, directions, coefficients)):
            pair = on_ipu(piece.ipu, norms[:, position])
            with placed(piece.ipu):
                weight_norm, direction_norm = ops.minimum(pair[0], c.max_weight_norm), pair[1]
                trust = ops.where((weight_norm > 0) & (direction_norm > 0), weight_norm / direction_norm, 1)
                changes.append(direction * (c.lr * trust))
        return changes
