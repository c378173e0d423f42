import numpy as np

from pag_ipu import ops
from tests.ops.table import Row, bad, booleans, integers, normal, sample, torch


def moves(function):
    """An oracle for a NumPy function that only moves elements and adds zeros: it is run on their numbers."""

    def oracle(x, *args, **kwargs):
        numbers = np.arange(1, x.numel() + 1).reshape(x.shape)
        return torch.cat([x.new_zeros(1), x.reshape(-1)])[torch.tensor(np.array(function(numbers, *args, **kwargs)))]

    return oracle


def like_numpy(name, *samples):
    return Row(name, moves(getattr(np, name)), *samples)


def _pad(x, pad_width, mode="constant", constant_values=0):
    options = {"constant_values": constant_values} if mode == "constant" else {}
    border = torch.tensor(np.pad(np.zeros(x.shape), pad_width, mode, **options), dtype=x.dtype)
    return moves(np.pad)(x, pad_width, mode) + border


def made_by_numpy(name, *samples):
    return Row(name, lambda *args, **kwargs: torch.tensor(getattr(np, name)(*args, **kwargs)), *samples)


def triangle(name):
    return like_numpy(
        name,
        sample(normal(2, 3, 4), 1),
        sample(normal(4, 2), -1),
        sample(booleans(3, 3)),
        sample(integers(1, 9, 2, 2)),
        bad(ValueError, "rank 2 or more", normal(3)),
    )


ROWS = [
    like_numpy(
        "reshape",
        sample(normal(2, 1, 6), (3, -1)),
        sample(normal(1, 1), ()),
        sample(normal(0, 3), (3, 0, 2)),
        bad(ValueError, "6 elements, which do not make shape (4, -1)", normal(6), (4, -1)),
    ),
    like_numpy(
        "transpose",
        sample(normal(2, 3, 4), (-1, 0, 1)),
        sample(normal(2, 1, 3)),
        sample(normal()),
        sample(normal(0, 2)),
        bad(ValueError, "each axis", normal(2, 3), (0,)),
    ),
    like_numpy("swapaxes", sample(normal(2, 3, 4), 0, -1), bad(ValueError, "out of range", normal(2), 0, 1)),
    like_numpy(
        "moveaxis", sample(normal(2, 3, 4), (0, 1), (-1, 0)), bad(ValueError, "equally many", normal(2, 2), 0, (0, 1))
    ),
    like_numpy("ravel", sample(normal(2, 3)), sample(normal()), sample(normal(2, 0))),
    like_numpy(
        "squeeze",
        sample(normal(1, 3, 1), axis=-1),
        sample(normal(1, 1)),
        bad(ValueError, "only an axis of length 1", normal(2, 1), axis=0),
    ),
    like_numpy(
        "expand_dims", sample(normal(2, 3), (-1, 1)), sample(normal(), 0), bad(ValueError, "out of range", normal(2), 2)
    ),
    like_numpy(
        "broadcast_to",
        sample(normal(3, 1), (2, 3, 4)),
        sample(normal(), 3),
        sample(normal(1), (2, 0)),
        sample(booleans(3), (2, 3)),
        bad(ValueError, "does not broadcast to shape (3,)", normal(2), 3),
    ),
    like_numpy(
        "flip", sample(normal(2, 3, 4), (-1, 0)), sample(normal(3, 1)), sample(normal()), sample(booleans(5), axis=0)
    ),
    like_numpy(
        "roll",
        sample(normal(3, 4), (1, -6), (0, -1)),
        sample(normal(2, 3), 2),
        sample(normal(2, 3), 3, (0, 1)),
        sample(normal(0, 2), 1, 0),
        bad(ValueError, "one shift for each", normal(2, 2), (1, 2, 3), (0, 1)),
    ),
    like_numpy(
        "tile",
        sample(normal(2, 3), (2, 1, 3)),
        sample(normal(2, 3), 2),
        sample(normal(), 3),
        sample(normal(2), 0),
        bad(ValueError, "cannot be negative", normal(2), -1),
    ),
    like_numpy(
        "repeat",
        sample(normal(2, 3), 2, axis=-1),
        sample(normal(2, 3), [2, 0, 1], axis=1),
        sample(normal(2, 2), 3),
        sample(normal(), 2),
        bad(ValueError, "one count from 0 up for each", normal(3), [1, 2]),
    ),
    Row(
        "pad",
        _pad,
        sample(normal(2, 3), ((1, 0), (2, 1)), constant_values=1.5),
        sample(normal(0, 2), 1, constant_values=(1, 2)),
        sample(integers(1, 9, 2), (0, 2), constant_values=-1),
        *[sample(normal(2, 3), ((1, 0), (4, 2)), mode) for mode in ("edge", "reflect", "symmetric", "wrap")],
        bad(ValueError, "cannot be negative", normal(3), -1),
        bad(ValueError, "one pair for each of 1 axes", normal(3), (1, 2, 3)),
        bad(ValueError, "mode must be one of", normal(3), 1, "mean"),
    ),
    triangle("tril"),
    triangle("triu"),
    like_numpy(
        "diagonal",
        sample(normal(3, 2, 4), 1, 0, -1),
        sample(normal(5, 2), -1),
        sample(normal(2, 2), 3),
        sample(integers(1, 9, 3, 3)),
        sample(booleans(3, 3)),
    ),
    Row(
        "slice",
        lambda x, start, stop, axis=0: x.movedim(axis, 0)[start:stop].movedim(0, axis),
        sample(normal(2, 5, 1), 1, -1, axis=-2),
        sample(normal(4), -3, None),
        sample(normal(4), 3, 1),
        sample(normal(4), 2, 99),
        bad(ValueError, "out of range", normal(), 0, 1),
    ),
    Row(
        "concat",
        lambda xs, axis=0: torch.cat(xs, axis),
        sample([normal(2, 1), normal(2, 0), normal(2, 3)], axis=-1),
        sample([normal(2)]),
        bad(ValueError, "the same shape but for axis 0", [normal(2, 1), normal(2, 3)]),
        bad(ValueError, "at least one tensor", []),
    ),
    Row(
        "stack",
        lambda xs, axis=0: torch.stack(xs, axis),
        sample([normal(2, 3), normal(2, 3)], axis=-2),
        sample([normal(), normal(), normal()]),
        bad(ValueError, "one shape", [normal(2), normal(3)]),
        bad(ValueError, "at least one tensor", []),
    ),
    Row(
        "split",
        lambda x, sizes, axis=0: x.chunk(sizes, axis) if isinstance(sizes, int) else x.split(sizes, axis),
        sample(normal(2, 6), [1, 3, 2], axis=-1),
        sample(normal(3), [1, 0, 2]),
        sample(normal(4, 1), 2),
        bad(ValueError, "must add up to 3", normal(3), [1, 1]),
    ),
    Row("identity", lambda x: x, sample(normal(2, 3)), sample(normal())),
    Row("stop_gradient", lambda x: x.detach() * x, sample(normal(3)), call=lambda x: ops.stop_gradient(x) * x),
    Row(
        "cast",
        lambda x: [x * x, x.long(), x != 0],
        sample(np.array([-2.75, 0, 0.5, 3])),
        call=lambda x: [ops.cast(ops.cast(x, np.float32) ** 2, x.dtype), ops.cast(x, np.int64), ops.cast(x, bool)],
    ),
    Row(
        "one_hot",
        lambda x, classes, axis=-1: (x[..., None] == torch.arange(classes)).double().movedim(-1, axis),
        sample(np.array([[2, -1], [0, 3]]), 3),
        sample(integers(0, 4, 2, 3), 4, axis=1),
        sample(integers(0, 4), 4),
        bad(TypeError, "must be integers", normal(2), 3),
    ),
    made_by_numpy("zeros", sample((2, 3)), sample((), bool), bad(ValueError, "negative size", -1)),
    made_by_numpy("ones", sample((2, 3)), sample(2, np.int32), bad(TypeError, "no complex64", 2, np.complex64)),
    made_by_numpy("arange", sample(5), sample(1, 2, 0.25), sample(3, 0, -1), sample(0)),
    made_by_numpy("eye", sample(3), sample(2, 4, 1), sample(3, k=-1, dtype=bool)),
    Row("full", lambda shape, fill: torch.as_tensor(fill).expand(shape), sample((2, 3), normal()), sample((2,), 7)),
    Row("zeros_like", lambda x: torch.zeros_like(x), sample(normal(2, 3)), sample(booleans())),
    Row("ones_like", lambda x: torch.ones_like(x), sample(normal(2, 3)), sample(booleans(2))),
    Row("full_like", lambda x, fill: torch.full_like(x, fill), sample(normal(2, 3), 2.5), sample(integers(0, 2, 2), 7)),
]
