"""What a primitive's batching rule is told, and the rules that serve whole kinds of primitive."""

from __future__ import annotations

from typing import Any, Callable, NamedTuple, Sequence

from pag_ipu.core.library import library
from pag_ipu.core.origin import placed
from pag_ipu.core.record import Node, Value
from pag_ipu.core.tensor import Tensor

Rule = Callable[..., Any]


def is_mapped(x: Tensor | Value, element: Value) -> bool:
    """Whether `x` has a row for each element. If not, it is the one value that all the elements share."""
    return len(x.shape) > len(element.shape)


def repeated(x: Tensor, size: int) -> Tensor:
    with placed(x._value.ipu):
        return library.broadcast_to(x, (size, *x.shape))


def merged(x: Tensor, axis: int = 0) -> Tensor:
    """`x` with its leading axis made the slower part of what is `axis` in one element."""
    x = library.moveaxis(x, 0, axis)
    return library.reshape(x, (*x.shape[:axis], x.shape[axis] * x.shape[axis + 1], *x.shape[axis + 2 :]))


class Batch(NamedTuple):
    """`node`, as it was recorded for one element, is to be applied to `size` of them."""

    node: Node
    size: int
    inputs: Sequence[Tensor]

    @property
    def mapped(self) -> list[bool]:
        return list(map(is_mapped, self.inputs, self.node.inputs))

    def whole(self, position: int) -> Tensor:
        """That input with a row for each element, even if they share it."""
        x = self.inputs[position]
        return x if self.mapped[position] else repeated(x, self.size)

    def all_whole(self) -> list[Tensor]:
        return list(map(self.whole, range(len(self.inputs))))

    def first(self, position: int) -> Tensor:
        """The first element's value of that input."""
        return self.inputs[position][0] if self.mapped[position] else self.inputs[position]

    def aligned(self, rank: int) -> list[Tensor]:
        """The inputs, such that they broadcast as those of one element did to `rank` axes."""
        return [
            library.reshape(x, (self.size, *[1] * (rank + 1 - x.ndim), *x.shape[1:])) if mapped else x
            for x, mapped in zip(self.inputs, self.mapped)
        ]

    def unmerged(self, x: Tensor, axis: int = 0) -> Tensor:
        """The inverse of `merged`."""
        shape = (*x.shape[:axis], self.size, x.shape[axis] // self.size, *x.shape[axis + 1 :])
        return library.moveaxis(library.reshape(x, shape), axis, 0)

    def apply(self, *inputs: Tensor, **changed: Any) -> Any:
        return self.node.primitive(*inputs, **{**self.node.params, **changed})


def broadcasting(batch: Batch, *inputs: Tensor, **params: Any) -> Any:
    """For an elementwise primitive whose operands broadcast."""
    return batch.apply(*batch.aligned(len(batch.node.outputs[0].shape)))


def along(*names: str) -> Rule:
    """For a primitive that takes any further leading axis, if these params, each an axis or axes, move up by one."""

    def rule(batch: Batch, *inputs: Tensor, **params: Any) -> Any:
        return batch.apply(*batch.all_whole(), **{name: _later(params[name]) for name in names})

    return rule


def _later(axes: int | tuple[int, ...]) -> int | tuple[int, ...]:
    return tuple(axis + 1 for axis in axes) if isinstance(axes, tuple) else axes + 1


def by_rows(batch: Batch, *inputs: Tensor, rows: int | None = None, **params: Any) -> Any:
    """For a primitive that treats each row of its first `rows` inputs apart. The others must be shared."""
    rows = len(inputs) if rows is None else rows
    if any(batch.mapped[rows:]):
        return None
    results = batch.apply(*[merged(batch.whole(position)) for position in range(rows)], *inputs[rows:])
    return batch.unmerged(results) if isinstance(results, Tensor) else list(map(batch.unmerged, results))


def as_composite(batch: Batch, *inputs: Tensor, **params: Any) -> Any:
    """For a primitive whose derivatives are those of its `composite`."""
    return library.batch_composite(batch)
