"""One optimiser step, over the pieces of the parameters that this replica updates."""

from __future__ import annotations

import functools
import itertools
from collections import Counter
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, Callable, Hashable, Iterable, Mapping, Protocol, Sequence

import optree

from pag_ipu import ops
from pag_ipu.backend import popxl
from pag_ipu.core.origin import placed
from pag_ipu.core.tensor import Tensor
from pag_ipu.ops.operands import as_tensor, convert
from pag_ipu.ops.placement import current_ipu, on_ipu
from pag_ipu.train.update import fused
from pag_ipu.train.update.dense import EMA, Piece, Slots
from pag_ipu.train.update.traced_rule import Formula


class Rule(Protocol):
    """What an update needs of an optimiser."""

    _layerwise: bool

    def _rule(self, weight: Tensor, gradient: Tensor, slots: Slots, c: Any) -> tuple[Tensor, Slots]: ...


@dataclass(eq=False)
class ParameterGroup:
    """What parameters with the same settings share. A coefficient is a float32 scalar, or anything but a tensor."""

    optimizer: Rule
    coefficients: dict[str, Any]


class Update:
    """The true gradients are those of the pieces times `scale`, which the rules take in with their other factors."""

    def __init__(
        self, pieces: Sequence[Piece], rows: Mapping[str, ParameterGroup], scale: Tensor | float = 1.0
    ) -> None:
        """`pieces` are those known beforehand. One that has no like among them gets no subgraph."""
        self._pieces, self._rows, self._scale = pieces, rows, scale
        self._alike = Counter(map(self._kind, pieces))
        self._common: dict[str, Any] = {}
        self._scalars: dict[Hashable, tuple[list[Any], Any]] = {}
        self._formulas: dict[Hashable, Formula] = {}
        self._preludes: dict[Hashable, list[Tensor]] = {}

    def _kind(self, piece: Piece) -> Hashable:
        return id(self._rows[piece.name].optimizer), piece.shape, piece.ipu

    def gradient_norm(self, others: Iterable[Piece] = ()) -> Tensor:
        """The norm of all the gradients together, which is the same on every replica."""
        here, replicas = current_ipu(), popxl.gir().replication_factor
        # Sums of one rank can be joined as they are, which leaves one op for each parameter.
        groups: dict[Hashable, tuple[Piece, list[Tensor]]] = {}
        for piece in itertools.chain(self._pieces, others):
            with placed(piece.ipu):
                square = fused.sum_of_squares(piece.counted(piece.gradient), keepdims=True)
                square = square if square.shape else square.reshape(1)
            copies = id(piece.copies) if isinstance(piece.copies, Tensor) else piece.copies
            groups.setdefault((piece.ipu, square.ndim, copies), (piece, []))[1].append(square)
        sums, divided = [], any(piece.copies is not None for piece, _ in groups.values())
        for piece, squares in groups.values():
            with placed(piece.ipu):
                total = ops.sum(ops.concat(squares))
            total = on_ipu(here, total)
            sums.append(total / (replicas if piece.copies is None else piece.copies) if divided else total)
        total = functools.reduce(ops.add, sums)
        return ops.sqrt(ops.all_reduce(total) if divided else total) * self._scale

    def clip(self, norm: Tensor, limit: Tensor | float) -> None:
        factor = limit / (norm + 1e-6)
        self._scale = ops.where(factor > 1, 1, factor) * self._scale

    def begin(self, step: Tensor, go: Tensor | None) -> None:
        """`apply` then takes step number `step`, counted from 1, unless `go` is false."""
        scale = fused.gated(go, self._scale, 0.0) if isinstance(self._scale, Tensor) else float(self._scale)
        self._common = {"step": convert(step, popxl.float32), "go": go, "scale": scale}

    def apply(self, pieces: Sequence[Piece]) -> None:
        waiting = []
        # One piece at a time, so that an IPU holds the temporaries of only one.
        for piece in pieces:
            with placed(piece.ipu):
                weight, gradient = piece.read()
                result = self._stepped(piece, weight, gradient)
                if not self._rows[piece.name].optimizer._layerwise:
                    self._commit(piece, result)
                    continue
                squares = [fused.sum_of_squares(piece.counted(x)) for x in (weight, result)]
                if piece.copies is None:
                    self._descend(piece, weight, result, *squares)
                else:
                    waiting.append((piece, weight, result, ops.stack(squares)))
        if waiting:
            # The norms of all that is divided travel in one collective.
            here = current_ipu()
            totals = ops.all_reduce(ops.stack([on_ipu(here, pair) / piece.copies for piece, *_, pair in waiting]))
            for (piece, weight, direction, _), pair in zip(waiting, totals):
                pair = on_ipu(piece.ipu, pair)
                with placed(piece.ipu):
                    self._descend(piece, weight, direction, *pair)

    def _stepped(self, piece: Piece, weight: Tensor, gradient: Tensor) -> Tensor:
        """Apply the rule and store its slots. It gives the new weights, or if it is layerwise, a direction."""
        optimizer, names = self._rows[piece.name].optimizer, [slot for slot in piece.slots if slot != EMA]

        def rule(c: Any, weight: Tensor, gradient: Tensor, *slots: Tensor) -> list[Tensor]:
            c.ndim, olds = piece.ndim, [x._value for x in (weight, *slots)]
            result, new = optimizer._rule(weight, gradient, dict(zip(names, slots)), c)
            results = [result, *[new[slot] for slot in names]]
            for position in range(optimizer._layerwise, len(results)):
                x = results[position]
                if x._value is olds[position] or fused.is_in_place(x._value):
                    continue
                if c.go is not None:
                    results[position] = ops.where(c.go, x, Tensor(olds[position]))
                elif x._value.node is None or x._value.node.primitive.view:
                    # It may be another's old value, which is about to be overwritten.
                    results[position] = ops.identity(x)
            return results

        arrays = [weight, gradient, *map(piece.load, names)]
        formula, (result, *slots) = self._run(("rule", piece.ndim, *names), rule, piece, arrays)
        if formula.mixing is not None and not piece.is_whole:
            raise ValueError(
                f"the rule's {formula.mixing.primitive.name} mixes elements, but sees only a part of {piece.name!r}, "
                "which is sharded, sparse or under shard_optimizer; give from_rule scope='tensor'"
            )
        if formula.is_random and piece.twins is not None:
            result, *slots = map(piece.twins.broadcast, [result, *slots])
        for slot, new in zip(names, slots):
            piece.store(slot, new)
        return result

    def _descend(self, piece: Piece, *arrays: Tensor) -> None:
        def descend(c: Any, weight: Tensor, direction: Tensor, of_weight: Tensor, of_direction: Tensor) -> list[Tensor]:
            return [fused.descend_(c.go, weight, direction, of_weight, of_direction, c.lr, c.max_weight_norm)]

        _, (weight,) = self._run("descend", descend, piece, arrays)
        self._commit(piece, weight)

    def _commit(self, piece: Piece, weight: Tensor) -> None:
        weight = piece.commit(weight)
        if EMA in piece.slots:
            arrays = [piece.load(EMA), weight]
            _, (average,) = self._run(EMA, lambda c, old, x: [fused.average_(c.go, old, x, c.ema)], piece, arrays)
            piece.store(EMA, average)

    def _run(
        self, title: Hashable, function: Callable[..., list[Tensor]], piece: Piece, arrays: Sequence[Tensor]
    ) -> tuple[Formula, list[Tensor]]:
        """Emit `function(c, *arrays)`, where `c` has the piece's coefficients and `step`, `go` and `scale`."""
        place = (self._rows[piece.name], piece.ipu)
        if place not in self._scalars:
            leaves, structure = optree.tree_flatten({**place[0].coefficients, **self._common})
            self._scalars[place] = [on_ipu(piece.ipu, leaf) for leaf in leaves], structure
        leaves, structure = self._scalars[place]
        scalars = [leaf for leaf in leaves if isinstance(leaf, Tensor)]

        def traced(arrays: list[Tensor], scalars: list[Tensor]) -> list[Tensor]:
            remaining = iter(scalars)
            named = structure.unflatten([next(remaining) if isinstance(leaf, Tensor) else leaf for leaf in leaves])
            return function(SimpleNamespace(**named), *map(as_tensor, arrays))

        key = (title, place, *[x.shape for x in arrays])
        if key not in self._formulas:
            self._formulas[key] = Formula(traced, arrays, scalars, piece.ipu)
        formula = self._formulas[key]
        if (place, formula.prelude) not in self._preludes:
            self._preludes[place, formula.prelude] = formula.prelude.run(scalars)
        return formula, formula(arrays, self._preludes[place, formula.prelude], self._alike[self._kind(piece)] != 1)
