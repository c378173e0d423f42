"""One optimiser step, over the parts of the parameters that this replica updates."""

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
from pag_ipu.core.interpreter import replay
from pag_ipu.core.origin import placed
from pag_ipu.core.tensor import Tensor
from pag_ipu.ops.operands import as_tensor, convert
from pag_ipu.ops.placement import current_ipu, on_ipu
from pag_ipu.train.update import fused
from pag_ipu.train.update.dense import EMA, Part, Slots
from pag_ipu.train.update.traced_rule import TracedRule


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
    """The true gradients are those of the parts times `scale`, which the rules take in with their other factors."""

    def __init__(
        self, parts: Sequence[Part], groups: Mapping[str, ParameterGroup], scale: Tensor | float = 1.0
    ) -> None:
        """`parts` are those known beforehand. One that has no like among them gets no subgraph."""
        self._parts, self._groups, self._scale = parts, groups, scale
        self._alike = Counter(map(self._kind, parts))
        self._common: dict[str, Any] = {}
        self._scalars: dict[Hashable, tuple[list[Any], Any]] = {}
        self._traced_rules: dict[Hashable, TracedRule] = {}
        self._preludes: dict[Hashable, list[Tensor]] = {}

    def _kind(self, part: Part) -> Hashable:
        return id(self._groups[part.name].optimizer), part.shape, part.ipu

    def gradient_norm(self, others: Iterable[Part] = ()) -> Tensor:
        """The norm of all the gradients together, which is the same on every replica."""
        here, replicas = current_ipu(), popxl.gir().replication_factor
        # Sums of one rank can be joined as they are, which leaves one op for each parameter.
        groups: dict[Hashable, tuple[Part, list[Tensor]]] = {}
        for part in itertools.chain(self._parts, others):
            with placed(part.ipu):
                square = fused.sum_of_squares(part.counted(part.widened(part.gradient)), keepdims=True)
                square = square if square.shape else square.reshape(1)
            copies = id(part.copies) if isinstance(part.copies, Tensor) else part.copies
            groups.setdefault((part.ipu, square.ndim, copies), (part, []))[1].append(square)
        sums, divided = [], any(part.copies is not None for part, _ in groups.values())
        for part, squares in groups.values():
            with placed(part.ipu):
                total = ops.sum(ops.concat(squares))
            total = on_ipu(here, total)
            sums.append(total / (replicas if part.copies is None else part.copies) if divided else total)
        total = functools.reduce(ops.add, sums)
        return ops.sqrt(ops.all_reduce(total) if divided else total) * self._scale

    def clip(self, norm: Tensor, limit: Tensor | float) -> None:
        factor = limit / (norm + 1e-6)
        self._scale = ops.where(factor > 1, 1, factor) * self._scale

    def begin(self, step: Tensor, go: Tensor | None) -> None:
        """`apply` then takes step number `step`, counted from 1, unless `go` is false."""
        scale = fused.gated(go, self._scale, 0.0) if isinstance(self._scale, Tensor) else float(self._scale)
        self._common = {"step": convert(step, popxl.float32), "go": go, "scale": scale}
        # All copies are made now, since one between two IPUs' updates would make the second wait for the first.
        for part in self._parts:
            with placed(part.ipu):
                self._scalars_for(part)

    def apply(self, parts: Sequence[Part]) -> None:
        waiting = []
        # One part at a time, so that an IPU holds the temporaries of only one.
        for part in parts:
            with placed(part.ipu):
                weight, gradient = part.weight.read(), part.seen(part.widened(part.gradient))
                result = self._stepped(part, weight, gradient)
                if not self._groups[part.name].optimizer._layerwise:
                    self._commit(part, result)
                    continue
                squares = [fused.sum_of_squares(part.counted(x)) for x in (weight, result)]
                if part.copies is None:
                    self._descend(part, weight, result, *squares)
                else:
                    waiting.append((part, weight, result, ops.stack(squares)))
        if waiting:
            # The norms of all that is divided travel in one collective.
            here = current_ipu()
            totals = ops.all_reduce(ops.stack([on_ipu(here, pair) / part.copies for part, *_, pair in waiting]))
            for (part, weight, direction, _), pair in zip(waiting, totals):
                pair = on_ipu(part.ipu, pair)
                with placed(part.ipu):
                    self._descend(part, weight, direction, *pair)

    def _stepped(self, part: Part, weight: Tensor, gradient: Tensor) -> Tensor:
        """Apply the rule and store its slots. It gives the new weights, or if it is layerwise, a direction."""
        optimizer, names = self._groups[part.name].optimizer, [slot for slot in part.slots if slot != EMA]

        def rule(c: Any, weight: Tensor, gradient: Tensor, *slots: Tensor) -> list[Tensor]:
            c.ndim, olds = part.ndim, [x._value for x in (weight, *slots)]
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

        arrays = [weight, gradient, *[part.slots[slot].read() for slot in names]]
        traced_rule, (result, *slots) = self._run(("rule", part.ndim, *names), rule, part, arrays)
        if traced_rule.mixing is not None and not part.is_whole:
            raise ValueError(
                f"the rule's {traced_rule.mixing.primitive.name} mixes elements, but sees only a part of "
                f"{part.name!r}, which is sharded, sparse or under shard_optimizer; give from_rule scope='tensor'"
            )
        if traced_rule.is_random and part.peers is not None:
            result, *slots = map(part.peers.broadcast, [result, *slots])
        for slot, new in zip(names, slots):
            part.slots[slot].write(new)
        return result

    def _descend(self, part: Part, *arrays: Tensor) -> None:
        def descend(c: Any, weight: Tensor, direction: Tensor, of_weight: Tensor, of_direction: Tensor) -> list[Tensor]:
            return [fused.descend_(c.go, weight, direction, of_weight, of_direction, c.lr, c.max_weight_norm)]

        _, (weight,) = self._run("descend", descend, part, arrays)
        self._commit(part, weight)

    def _commit(self, part: Part, weight: Tensor) -> None:
        weight = part.weight.write(weight)
        if EMA in part.slots:
            arrays = [part.slots[EMA].read(), weight]
            _, (average,) = self._run(EMA, lambda c, old, x: [fused.average_(c.go, old, x, c.ema)], part, arrays)
            part.slots[EMA].write(average)

    def _scalars_for(self, part: Part) -> tuple[list[Any], Any]:
        place = (self._groups[part.name], part.ipu)
        if place not in self._scalars:
            leaves, structure = optree.tree_flatten({**place[0].coefficients, **self._common})
            self._scalars[place] = [on_ipu(part.ipu, leaf) for leaf in leaves], structure
        return self._scalars[place]

    def _run(
        self, title: Hashable, function: Callable[..., list[Tensor]], part: Part, arrays: Sequence[Tensor]
    ) -> tuple[TracedRule, list[Tensor]]:
        """Emit `function(c, *arrays)`, where `c` has the part's coefficients and `step`, `go` and `scale`."""
        place, (leaves, structure) = (self._groups[part.name], part.ipu), self._scalars_for(part)
        scalars = [leaf for leaf in leaves if isinstance(leaf, Tensor)]

        def traced(arrays: list[Tensor], scalars: list[Tensor]) -> list[Tensor]:
            remaining = iter(scalars)
            named = structure.unflatten([next(remaining) if isinstance(leaf, Tensor) else leaf for leaf in leaves])
            return function(SimpleNamespace(**named), *map(as_tensor, arrays))

        key = (title, place, *[x.shape for x in arrays])
        if key not in self._traced_rules:
            self._traced_rules[key] = TracedRule(traced, arrays, scalars, part.ipu)
        traced_rule = self._traced_rules[key]
        if (place, traced_rule.prelude) not in self._preludes:
            self._preludes[place, traced_rule.prelude] = replay(traced_rule.prelude, scalars)
        return traced_rule, traced_rule(
            arrays, self._preludes[place, traced_rule.prelude], self._alike[self._kind(part)] != 1
        )
