import operator

import numpy as np

from tests.ops.rows.shapes import moves
from tests.ops.table import Row, bad, booleans, integers, normal, sample, torch

at = np.s_


def _numpy(index):
    return tuple(map(_numpy, index)) if isinstance(index, tuple) else index.numpy() if torch.is_tensor(index) else index


def _with_indices(function):
    return lambda x, indices, **options: moves(function)(x, _numpy(indices), **options)


def _take_along_axis(x, indices, axis=-1):
    return np.take_along_axis(x, indices, axis)


def _add_at(x, places, values):
    places = torch.tensor(places)
    values = torch.as_tensor(values, dtype=x.dtype).expand(places.shape)
    return x.reshape(-1).index_add(0, places.reshape(-1), values.reshape(-1)).reshape(x.shape)


def _scatter_add(x, indices, values, axis=0):
    look_up = np.take if indices.ndim == 1 else np.take_along_axis
    return _add_at(x, look_up(np.arange(x.numel()).reshape(x.shape), indices.numpy(), axis), values)


def _segment_sum(data, ids, count):
    return torch.stack([data[ids == segment].sum(0) for segment in range(count)])


def _multi_slice(t, offsets, dims, sizes):
    def window(starts):
        result = t
        for dim, start, size in zip(dims, starts, sizes):
            result = result.narrow(dim, start, size)
        return result

    return torch.stack([window(starts) for starts in offsets.tolist()])


def set_item(x, index, value):
    x[index] = value
    return x


def numpy_set_item(x, index, value):
    """NumPy writes the numbers of the value's elements over those of `x`."""
    value = torch.as_tensor(value, dtype=x.dtype)
    numbers = np.arange(x.numel()).reshape(x.shape)
    numbers[_numpy(index)] = x.numel() + np.arange(value.numel()).reshape(value.shape)
    return torch.cat([x.reshape(-1), value.reshape(-1)])[torch.tensor(numbers)]


def _fitted(a, b):
    a = a.reshape((1,) * (b.ndim - a.ndim) + a.shape)
    shape = (1,) * (a.ndim - b.ndim) + b.shape
    return a.expand(torch.broadcast_shapes(a.shape, shape)).sum_to_size(shape).reshape(b.shape)


def writes(*more):
    return (
        sample(normal(1, 4), normal(3, 1)),
        sample(normal(2, 3), normal(3)),
        sample(normal(), normal(2, 2)),
        *more,
        bad(ValueError, "cannot be written to shape (2,)", normal(2), normal(3)),
        bad(TypeError, "the destination must be a Tensor", 1.0, normal()),
    )


ROWS = [
    Row(
        "gather",
        _with_indices(lambda x, indices, axis=0: np.take(x, indices, axis)),
        sample(normal(4, 3), np.array([[3, -1], [0, 3]])),
        sample(normal(2, 3, 2), np.array([2, 2, -3]), axis=-2),
        sample(normal(3, 2), integers(0, 3)),
        sample(normal(3, 2), [1]),
        sample(normal(3), integers(0, 3, 0)),
        sample(booleans(4), integers(0, 4, 5)),
        bad(IndexError, "index 3 is out of range", normal(3), [3]),
        bad(IndexError, "out of range for an axis of length 3", normal(3), np.array([-4])),
        bad(TypeError, "indices must be integers", normal(3), normal(2)),
    ),
    Row(
        "take_along_axis",
        _with_indices(_take_along_axis),
        sample(normal(2, 3, 2), integers(-3, 3, 2, 4, 1), axis=1),
        sample(normal(1, 3), integers(0, 3, 2, 2)),
        sample(normal(2, 3), integers(0, 6, 4), axis=None),
        sample(normal(2, 3), integers(0, 3, 2, 0)),
        bad(ValueError, "must have the rank of", normal(2, 3), integers(0, 3, 2)),
        bad(IndexError, "out of range for an axis of length 3", normal(2, 3), np.array([[3], [0]])),
    ),
    Row(
        "scatter_add",
        _scatter_add,
        sample(normal(2, 3), integers(-3, 3, 2, 5), normal(2, 5), axis=1),
        sample(normal(2, 3, 2), np.array([2, 0, 2]), normal(3, 1), axis=1),
        sample(normal(3, 2), np.array([1]), normal(1, 2)),
        sample(integers(0, 9, 3), integers(0, 3, 6), 1),
        sample(normal(3), integers(0, 3, 0), normal(0)),
        bad(IndexError, "out of range", normal(3), np.array([3]), 1),
        bad(ValueError, "does not broadcast", normal(3), integers(0, 3, 2), normal(3)),
    ),
    Row(
        "segment_sum",
        _segment_sum,
        sample(normal(5, 2), np.array([2, 0, -1, 2, 2]), 4),
        sample(normal(2, 2), integers(0, 2, 2, 2), 2),
        sample(integers(0, 9, 4), integers(0, 3, 4), 3),
        sample(booleans(9), integers(0, 2, 9), 2),
        bad(IndexError, "out of range for an axis of length 2", normal(2), np.array([0, 2]), 2),
        bad(ValueError, "one id for each row", normal(3), integers(0, 2, 2), 2),
    ),
    Row(
        "multi_slice",
        _multi_slice,
        sample(normal(4, 2, 5), np.array([[3, 0], [1, 1], [3, 1]]), [2, 0], [2, 3]),
        sample(normal(4, 3), np.array([[2], [0], [2]]), [0], [1]),
        sample(normal(5), np.array([[-2]]), [0], [2]),
        bad(IndexError, "out of range", normal(4), np.array([[3]]), [0], [2]),
        bad(ValueError, "a column of offsets", normal(4), integers(0, 2, 3), [0], [1]),
        bad(ValueError, "does not fit", normal(4), integers(0, 2, 3, 1), [0], [5]),
    ),
    Row(
        "getitem",
        _with_indices(operator.getitem),
        sample(normal(3, 6, 4), at[np.array([[2], [-1]]), 4::-2, None, [0, 3, 0]]),
        sample(normal(3, 4), at[-1, ..., None]),
        sample(normal(3, 4), integers(0, 3)),
        sample(normal(2, 3), at[:, [True, False, True]]),
        sample(normal(), at[None]),
        sample(booleans(7), at[::3]),
        bad(IndexError, "index 3 is out of range for axis 1", normal(2, 3), at[0, 3]),
        bad(IndexError, "out of range for an axis of length 2", normal(2, 2), at[[0], np.array([2])]),
        bad(IndexError, "the index is for 2", normal(2), at[0, 0]),
        bad(IndexError, "only one ellipsis", normal(2), at[..., ...]),
        bad(IndexError, "a mask of shape (1,)", normal(2), [True]),
        bad(TypeError, "use ops.where", normal(2), booleans(2)),
        bad(TypeError, "but got 1.0", normal(2), 1.0),
        bad(ValueError, "do not broadcast", normal(3, 3), at[[0, 1], [0, 1, 2]]),
        call=operator.getitem,
    ),
    Row(
        "setitem",
        numpy_set_item,
        sample(normal(3, 5), at[np.array([2, 0, -1]), 3::-2], normal(3, 2)),
        sample(normal(3, 4), at[1:, -1], normal()),
        sample(normal(3, 4), at[[0, 1, 0], [2, 2, 2]], normal(3)),
        sample(normal(3, 2), integers(0, 3), normal(2)),
        sample(normal(4, 2), booleans(4), normal(2)),
        sample(normal(4, 2), booleans(4, 2), 0.5),
        sample(normal(), ..., normal()),
        sample(integers(0, 9, 4), at[::2], 7),
        sample(booleans(4), [3, 0], True),
        bad(ValueError, "cannot be written to shape (2,)", normal(3), at[1:], normal(3)),
        bad(ValueError, "one value to every place", normal(3), booleans(3), normal(3)),
        bad(IndexError, "out of range", normal(3), np.array([3]), 0),
        call=set_item,
    ),
    Row("assign", lambda b, a: _fitted(a, b), *writes()),
    Row(
        "add_to",
        lambda b, a, alpha=1, beta=1: alpha * _fitted(a, b) + beta * b,
        *writes(sample(normal(2, 1), normal(3), alpha=-0.5, beta=3), sample(normal(2), normal(), alpha=2, beta=0)),
    ),
    Row(
        "dropout",
        lambda x, p, **options: x,
        sample(normal(2, 3), 0.5, training=False),
        sample(normal(), 0),
        bad(ValueError, "a probability", normal(2), 1.5),
    ),
]

ELSEWHERE = {"write_": "tests/ops/test_inplace.py::test_write_gives_the_gradient_to_the_new_value"}
