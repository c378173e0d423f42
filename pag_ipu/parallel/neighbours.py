"""Sending tensors from rank to rank, and convolution over a space that is divided among the ranks."""

from __future__ import annotations

import operator
from typing import Any, Iterable, Sequence

import numpy as np

from pag_ipu import ops
from pag_ipu.core.origin import op
from pag_ipu.core.tensor import Tensor
from pag_ipu.ops.exchange import Rounds
from pag_ipu.ops.lookup import take
from pag_ipu.ops.operands import as_axis, as_float, as_tensor
from pag_ipu.ops.replicas import Grouping, as_grouping


def _deliver(
    parcels: Sequence[Tensor], senders: Sequence[dict[int, int]], group: Grouping, rounds: Rounds
) -> list[Tensor]:
    """Give rank r the parcel i of rank `senders[i][r]`, or zeros if there is none.

    PopXL cannot send to one replica, and an all-gather would bring everyone's parcel. So each parcel is spread over
    the group, where every member readdresses its pieces, and is collected again: two all-to-alls for all parcels.
    """
    pieces = []
    for parcel in parcels:
        padded = ops.concat([ops.reshape(parcel, parcel.size), ops.zeros(-parcel.size % group.size, parcel.dtype)])
        pieces.append(ops.reshape(padded, (group.size, padded.size // group.size)))
    widths = [piece.shape[1] for piece in pieces]

    def exchanged(parts: list[Tensor]) -> Sequence[Tensor]:
        return ops.split(ops.all_to_all(ops.concat(parts, 1), group=group, rounds=rounds), widths, 1)

    readdressed = []
    for by_sender, sender in zip(exchanged(pieces), senders):
        rows = ops.concat([by_sender, ops.zeros((1, by_sender.shape[1]), by_sender.dtype)])
        order = [sender.get(rank, group.size) for rank in range(group.size)]
        readdressed.append(take(rows, as_tensor(order), axis=0) if rows.size else by_sender)
    return [
        ops.reshape(ops.slice(ops.reshape(rows, rows.size), 0, parcel.size), parcel.shape)
        for rows, parcel in zip(exchanged(readdressed), parcels)
    ]


@op
def permute(x: Any, pairs: Iterable[tuple[int, int]], *, group: Any = None, rounds: Rounds = None) -> Tensor:
    """Send `x` along each `(source, destination)` pair of ranks. A rank that is sent nothing gets zeros.

    It costs two all-to-alls of `x`, where the ideal is to receive it once.
    """
    x, group = as_tensor(x), as_grouping(group)
    senders: dict[int, int] = {}
    for pair in pairs:
        if np.shape(pair) != (2,) or not all(0 <= operator.index(rank) < group.size for rank in pair):
            raise ValueError(f"a pair is (source, destination), ranks from 0 to {group.size - 1}, but got {pair!r}")
        if pair[1] in senders:
            raise ValueError(f"rank {pair[1]} is the destination of two pairs")
        senders[int(pair[1])] = int(pair[0])
    return _deliver([x], [senders], group, rounds)[0]


@op
def halo_exchange(
    x: Any,
    before: int,
    after: int | None = None,
    *,
    axis: int = 0,
    group: Any = None,
    periodic: bool = False,
    rounds: Rounds = None,
) -> Tensor:
    """`x` between the last `before` slices of the previous rank's and the first `after` of the next rank's.

    `after` defaults to `before`. The two ends of the group get zeros, or with `periodic` each other's slices.
    """
    x, group = as_tensor(x), as_grouping(group)
    axis, after = as_axis(axis, x.ndim), before if after is None else after
    length = x.shape[axis]
    if not all(0 <= operator.index(width) <= length for width in (before, after)):
        raise ValueError(
            f"a halo comes from one neighbour, so on axis {axis} of {x._value} it is 0 to {length} wide, "
            f"but got {before} and {after}"
        )
    senders = [
        {rank: (rank + step) % group.size for rank in range(group.size) if periodic or 0 <= rank + step < group.size}
        for step in (-1, 1)
    ]
    edges = [ops.slice(x, length - before, length, axis=axis), ops.slice(x, 0, after, axis=axis)]
    from_previous, from_next = _deliver(edges, senders, group, rounds)
    return ops.concat([from_previous, x, from_next], axis)


def _per_axis(label: str, value: Any, count: int) -> list[int]:
    numbers = [value] * count if np.ndim(value) == 0 else list(value)
    if len(numbers) != count or not all(isinstance(number, (int, np.integer)) for number in numbers):
        raise ValueError(f"{label} must be an integer, or one for each of {count} spatial axes, but got {value!r}")
    return numbers


@op
def spatial_conv(
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] | str = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    *,
    axis: int = 2,
    group: Any = None,
    rounds: Rounds = None,
) -> Tensor:
    """This rank's block of `ops.conv`, from its block of the input's spatial `axis`, by one halo exchange.

    The weight is whole, and `padding` is that of the whole input. It must leave `length / stride` outputs on `axis`,
    as "same" does, so that they divide among the ranks as the inputs do.
    """
    x, group, kernel = as_float(x), as_grouping(group), np.shape(weight)[2:]
    axis = as_axis(axis, x.ndim)
    if axis < 2 or len(kernel) != x.ndim - 2:
        raise ValueError(
            f"needs x (batch, channels, *space), a weight of that rank and a spatial axis, "
            f"but got {x._value}, shape {np.shape(weight)} and axis {axis}"
        )
    strides, dilations = _per_axis("stride", stride, len(kernel)), _per_axis("dilation", dilation, len(kernel))
    reaches = [gap * (size - 1) for size, gap in zip(kernel, dilations)]
    if isinstance(padding, str) and padding == "same":
        if set(strides) != {1}:
            raise ValueError("padding 'same' needs a stride of 1")
        pads = [(reach // 2, reach - reach // 2) for reach in reaches]
    else:
        sizes = _per_axis("padding", 0 if isinstance(padding, str) and padding == "valid" else padding, len(kernel))
        pads = [(size, size) for size in sizes]

    length, step, reach, (before, behind) = x.shape[axis], strides[axis - 2], reaches[axis - 2], pads[axis - 2]
    if step < 1 or length % step:
        raise ValueError(f"each rank's {length} inputs on axis {axis} must be a multiple of the stride, {step}")
    outputs = (group.size * length + before + behind - reach - 1) // step + 1
    if outputs != group.size * length // step:
        raise ValueError(
            f"the whole convolution has {outputs} outputs on axis {axis}, but {group.size} ranks need "
            f"{length // step} each; pad by {reach // 2}, or use 'same'"
        )
    x = halo_exchange(x, before, max(reach + 1 - step - before, 0), axis=axis, group=group, rounds=rounds)
    pads[axis - 2] = (0, 0)
    # A convolution pads both ends alike, and an even kernel under "same" needs one more behind.
    if any(low != high for low, high in pads):
        x = ops.pad(x, [(0, 0), (0, 0), *[(0, high - low) for low, high in pads]])
    return ops.conv(x, weight, bias, strides, [low for low, _ in pads], dilations, groups)
