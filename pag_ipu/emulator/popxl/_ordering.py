"""Finds writes whose order against another use of the same memory is left to the scheduler."""

from __future__ import annotations

import warnings
from collections import Counter
from typing import TYPE_CHECKING, Any, Iterator

import numpy as np

from ._analysis import Summary, buffers_of
from .errors import popart_exception
from .tensor import Constant

if TYPE_CHECKING:
    from ._program import Op
    from .graph import Graph
    from .tensor import Tensor


def check_ordering(graph: Graph, summaries: dict[Graph, Summary]) -> None:
    """Raise unless data or `in_sequence` orders every write against every other use of what it writes.

    Sets of ops are bit masks, and only ops that touch something written get a bit.
    """
    accesses = [list(_accesses(op, summaries)) for op in graph._ops]
    written = {place for each in accesses for place, writes in each if writes}
    if not written:
        return
    predecessors = [_predecessors(op) for op in graph._ops]
    waiting = Counter(earlier for each in predecessors for earlier in each)
    ancestors: dict[Op, int] = {}
    numbered: list[Op] = []
    users = dict.fromkeys(written, 0)
    writers = dict.fromkeys(written, 0)
    for op in graph._ops:
        ordered = 0
        for earlier in predecessors[op.index]:
            waiting[earlier] -= 1
            ordered |= ancestors[earlier] if waiting[earlier] else ancestors.pop(earlier)
        relevant = [(place, writes) for place, writes in accesses[op.index] if place in written]
        if relevant:
            bit = 1 << len(numbered)
            numbered.append(op)
            ordered |= bit
            for place, writes in relevant:
                rivals = (users if writes else writers)[place] & ~ordered
                while rivals:
                    number = rivals.bit_length() - 1
                    rivals ^= 1 << number
                    _check_pair(numbered[number], op, place)
                users[place] |= bit
                if writes:
                    writers[place] |= bit
        if waiting[op]:
            ancestors[op] = ordered


def _predecessors(op: Op) -> set[Op]:
    in_sequence = () if op.is_erased else (earlier for earlier in op.after if not earlier.is_erased)
    return {*in_sequence, *(t._producer for t in op.inputs if t._producer is not None)}


def _accesses(op: Op, summaries: dict[Graph, Summary]) -> Iterator[tuple[Any, bool]]:
    """Each storage, remote buffer and stream that an op uses, and whether it changes it."""
    if op.is_view:
        return
    for position, t in enumerate(op.inputs):
        for storage in t._storages:
            yield storage, position in op.writes
    yield from buffers_of(op, summaries).items()
    if "stream" in op.attrs:
        yield op.attrs["stream"], True
    for graph in op.called_graphs:
        for stream in summaries[graph].transfers:
            yield stream, True


def _check_pair(first: Op, second: Op, place: Any) -> None:
    if hasattr(place, "remote_buffer_id"):
        if _may_share_entry(first, second):
            raise popart_exception(
                f"{first} and {second} use remote buffer {place.remote_buffer_id} in no fixed order, "
                f"and one of them stores to it. {_advice(first, second)}"
            )
    elif hasattr(place, "tensor_id"):
        raise popart_exception(
            f"{first} and {second} move the stream {place.tensor_id} in no fixed order. {_advice(first, second)}"
        )
    elif all(_only_updates(op, place) for op in (first, second)) and not first.graph.ir._orders_all_calls:
        # The SDK's check sees a write only through an output that aliases the input.
        warnings.warn(
            f"{first} and {second} overwrite {place} in no fixed order. They run here as they were built, and on the "
            f"SDK in either order. {_advice(first, second)}",
            stacklevel=1,
        )
    elif _overlap(first, second, place) or _overlap(second, first, place):
        raise popart_exception(
            f"Inplacing ambiguity detected. {first} and {second} use the memory of {place} in no fixed order, "
            f"and at least one of them overwrites it. {_advice(first, second)}"
        )


def _only_updates(op: Op, storage: Tensor) -> bool:
    return op.kind == "call" and not op.outputs and any(storage in op.inputs[i]._storages for i in op.writes)


def _advice(first: Op, second: Op) -> str:
    op = second
    while op.after and op.index > first.index and not op.is_erased:
        op = op.after[0]
    if op.is_erased and op.index >= first.index:
        return (
            f"The SDK erases {op}, and with it its place in `in_sequence`. Build that op inside a nested "
            "`with popxl.in_sequence(False):`, and order it through its result."
        )
    return "Build them inside one `with popxl.in_sequence():`."


def _may_share_entry(first: Op, second: Op) -> bool:
    a, b = first.attrs.get("offset"), second.attrs.get("offset")
    return not (isinstance(a, Constant) and isinstance(b, Constant)) or a._data.item() == b._data.item()


def _overlap(writer: Op, user: Op, storage: Tensor) -> bool:
    written = [writer.inputs[i] for i in writer.writes if storage in writer.inputs[i]._storages]
    used = [t for t in user.inputs if storage in t._storages]
    if not written:
        return False
    if any(t._home is storage for t in written + used):
        return True
    return any(np.intersect1d(_elements(a, storage), _elements(b, storage)).size for a in written for b in used)


def _elements(t: Tensor, storage: Tensor) -> np.ndarray:
    """The flat positions in `storage` that `t` shows."""
    views: dict[Tensor, Op] = {}
    pending = [t._home]
    while pending:
        home = pending.pop()
        if home._producer is not None and home._producer.is_view and home not in views:
            views[home] = home._producer
            pending += [x._home for x in home._producer.inputs]
    positions = {storage: np.arange(storage.nelms).reshape(storage.shape)}
    for home, op in sorted(views.items(), key=lambda item: item[1].index):
        parts = [positions.get(x._home, np.broadcast_to(-1, x.shape)) for x in op.inputs]
        if op.kind == "concat":
            positions[home] = np.concatenate(parts, op.attrs["axis"])
        elif op.kind == "transpose":
            positions[home] = parts[0].transpose(op.attrs["permutation"])
        elif op.kind == "slice":
            window = tuple(map(slice, op.attrs["lower"], op.attrs["upper"]))
            positions[home] = np.flip(parts[0][window], op.attrs["flipped"])
        else:
            positions[home] = parts[0].reshape(home.shape)
    shown = positions[t._home].ravel()
    return shown[shown >= 0]
