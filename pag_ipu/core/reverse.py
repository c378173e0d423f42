"""The reverse walk."""

from __future__ import annotations

import functools
from typing import Any, Callable, Collection, Mapping, Sequence

from pag_ipu.backend import popxl
from pag_ipu.core.analyses import descendants, size
from pag_ipu.core.library import library
from pag_ipu.core.origin import BACKWARD, Origin, attributed, current_origin, placed
from pag_ipu.core.primitive import Call
from pag_ipu.core.record import Node, Record, Tracker, Value
from pag_ipu.core.tensor import Rows, Tensor, Window
from pag_ipu.core.unscaling import on_true_gradients


def check_like(what: str, derivative: Any, like: Value) -> None:
    if not isinstance(derivative, Tensor):
        raise TypeError(f"{what} is a {type(derivative).__name__}, but must be a {like} Tensor")
    if derivative.dtype != like.dtype:
        raise TypeError(f"{what} is {derivative._value}, but must be {like}")
    if derivative.shape != like.shape:
        raise ValueError(f"{what} is {derivative._value}, but must be {like}")


class Gradient:
    """The running sum of one value's gradient. Rows and windows stay as they are until it is needed whole."""

    __slots__ = ("value", "_dense", "dense_origin", "rows", "_windows", "_waiting", "_whole")

    def __init__(self, value: Value) -> None:
        self.value = value
        self._dense: Tensor | None = None
        self.dense_origin: Origin | None = None
        self.rows: list[Rows] = []
        # By axis, and then by start and length. `_waiting` counts their elements.
        self._windows: dict[int, dict[tuple[int, int], Tensor]] = {}
        self._waiting = 0
        self._whole: Tensor | None = None

    @property
    def dense(self) -> Tensor | None:
        """The sum of all but the rows."""
        self._join_windows()
        return self._dense

    def add(self, part: Tensor | Rows | Window) -> None:
        self._whole = None
        if isinstance(part, Rows):
            self.rows.append(part)
            return
        self.dense_origin = self.dense_origin or current_origin("add_grad")
        if isinstance(part, Window):
            self._add_window(*part)
            return
        if part.dtype != self.value.dtype and (part.dtype, self.value.dtype) != (popxl.float32, popxl.float16):
            raise TypeError(f"the gradient of a {self.value} tensor came out as {part._value}")
        if self._dense is None and part.shape == self.value.shape:
            self._dense = Tensor(part._value)
        else:
            with placed(part._value.ipu):
                part = library.sum_to(library.widen(part), self.value.shape)
                self._dense = part if self._dense is None else library.widen(self._dense) + part

    def _add_window(self, values: Tensor, axis: int, start: int) -> None:
        windows, key = self._windows.setdefault(axis, {}), (start, values.shape[axis])
        self._waiting += values.size * (key not in windows)
        windows[key] = library.widen(windows[key]) + library.widen(values) if key in windows else Tensor(values._value)
        # Past this they would take more memory than their sum.
        if self._waiting >= size(self.value):
            self._join_windows()

    def _join_windows(self) -> None:
        waiting, self._windows, self._waiting = self._windows, {}, 0
        for axis, windows in waiting.items():
            with attributed(self.dense_origin), placed(next(iter(windows.values()))._value.ipu):
                for layer in library.join_windows(windows, axis, self.value.shape):
                    self.add(layer)

    def whole(self) -> Tensor:
        if self._whole is None:
            total = self.dense
            if total is None or self.rows or total.dtype != self.value.dtype:
                with placed((self.rows[0].values if total is None else total)._value.ipu):
                    if self.rows:
                        total = library.add_rows(total, library.join_rows(self.rows), self.value.shape)
                    total = library.cast(total, self.value.dtype)
            self._whole = total
        assert self._whole is not None
        return Tensor(self._whole._value)

    def compact(self) -> Tensor | Rows:
        """Rows if that is all that arrived, else the whole."""
        if self.dense is not None:
            return self.whole()
        with placed(self.rows[0].values._value.ipu):
            return library.join_rows(self.rows)


class ReversePass:
    """One walk from some seeded gradients back to a tracker's leaves. It consumes nothing of the record."""

    def __init__(self, tracker: Tracker, record: Record) -> None:
        self.tracker = tracker
        self.record = record
        self.gradients: dict[Value, Gradient] = {}
        # Nodes from here on have had their turn.
        self.position = len(record.nodes)

    def add(self, value: Value, part: Tensor | Rows | Window) -> None:
        if value not in self.gradients:
            self.gradients[value] = Gradient(value)
        self.gradients[value].add(part)

    def run(
        self, targets: Collection[Value] | None = None, callbacks: Mapping[int, Sequence[Callable[[], None]]] = {}
    ) -> None:
        """Walk back, emitting only what `targets` need, and running each callback when its position is reached."""
        start = max(self.tracker.starts.get(self.record, 0), 0)
        stop = max([value.position + 1 for value in self.gradients] + list(callbacks), default=0)
        wanted = None if targets is None else descendants(self.record.nodes[start:stop], targets, self._followed)
        for self.position in range(stop, start, -1):  # noqa: B020
            for callback in reversed(callbacks.get(self.position, ())):
                callback()
            node = self.record.nodes[self.position - 1]
            if any(output in self.gradients for output in node.outputs):
                with attributed(node.origin._replace(phase=BACKWARD)), placed(node.ipu):
                    self._visit(node, wanted)

    def _followed(self, node: Node) -> Sequence[Value]:
        return node.inputs if any(self.tracker in output.trackers for output in node.outputs) else ()

    def _visit(self, node: Node, wanted: set[Value] | None) -> None:
        for output in node.outputs:
            if output.hooks and output in self.gradients:
                self._run_hooks(output)
        needed = [
            node.primitive.differentiates(position)
            and self.tracker in value.trackers
            and (wanted is None or value in wanted)
            for position, value in enumerate(node.inputs)
        ]
        if node.primitive.vjp is None or not any(needed):
            return
        read = Gradient.compact if node.primitive.passes_rows else Gradient.whole
        gradients = [read(self.gradients[output]) if output in self.gradients else None for output in node.outputs]
        parts = node.primitive.vjp(Call.of(node), gradients, needed)
        for value, need, part in zip(node.inputs, needed, parts):
            if need and part is not None:
                self.add(value, part)

    def _run_hooks(self, value: Value) -> None:
        for hook in value.hooks:
            (replacement,) = on_true_gradients(functools.partial(_hooked, hook, value), [self.gradients[value].whole()])
            if replacement is not None:
                del self.gradients[value]
                self.add(value, replacement)


def _hooked(hook: Callable[[Tensor], Any], value: Value, gradients: Sequence[Tensor]) -> list[Any]:
    result = hook(gradients[0])
    if result is not None:
        as_given = isinstance(result, Tensor) and result.dtype == gradients[0].dtype
        check_like("the result of a gradient hook", result, gradients[0]._value if as_given else value)
    return [result]
