import math

import numpy as np

from tests.ops.table import Row, bad, booleans, integers, normal, sample, torch


def over_axes(reduce):
    """An oracle with NumPy's `axis` and `keepdims`, from one that reduces the last axis."""

    def oracle(x, axis=None, keepdims=False, **options):
        axes = [int(i) % x.ndim for i in (range(x.ndim) if axis is None else np.atleast_1d(axis))]
        others = [i for i in range(x.ndim) if i not in axes]
        rows = x.permute(others + axes).reshape([x.shape[i] for i in others] + [math.prod(x.shape[i] for i in axes)])
        result = reduce(rows, **options)
        return result.reshape([1 if i in axes else size for i, size in enumerate(x.shape)]) if keepdims else result

    return oracle


def reduction(name, reduce, *more):
    return Row(
        name,
        over_axes(reduce),
        sample(normal(3, 2, 3), axis=(-1, 0)),
        sample(normal(2, 1, 3)),
        sample(normal(2, 3, 1), axis=(1, 2), keepdims=True),
        *more,
        bad(ValueError, "axis 2 is out of range", normal(2, 2), axis=2),
        bad(ValueError, "name one axis twice", normal(2, 2), axis=(1, -1)),
    )


def degenerate():
    return sample(normal()), sample(normal(2, 3), axis=()), sample(normal(0, 3), axis=1)


def extreme(name, reduce):
    tied = sample(np.array([[1.0, 4, 4, 1], [2, 2, 2, 2]]), axis=1)
    empty = bad(ValueError, "at least one element", normal(0, 3), axis=0)
    return reduction(
        name, reduce, *degenerate(), tied, sample(integers(-9, 9, 2, 3), axis=0), sample(booleans(3)), empty
    )


def position(name):
    return Row(
        name,
        over_axes(lambda x: getattr(x, name)(-1)),
        sample(normal(2, 3, 4), axis=-2),
        sample(normal(2, 3), keepdims=True),
        sample(normal()),
        sample(normal(0, 3), axis=1),
        sample(np.array([3, -1, 7, 0])),
        bad(ValueError, "at least one element", normal(0)),
    )


def running(name):
    return Row(
        name,
        lambda x, axis=None: getattr(torch, name)(x.reshape(-1) if axis is None else x, axis or 0),
        sample(normal(2, 5, 1), axis=-2),
        sample(normal(2, 4)),
        sample(np.array([2.0, 0, 3, 0, 5])),
        sample(normal()),
        sample(normal(0, 3), axis=1),
        sample(integers(-3, 4, 7)),
        sample(booleans(5)),
        bad(ValueError, "axis 1 is out of range", normal(2), axis=1),
    )


def truth(name):
    return reduction(name, lambda x: getattr(x, name)(-1), sample(booleans(8, 2), axis=1), sample(booleans(0)))


def _product(x):
    return math.prod(x.unbind(-1), start=x.new_ones(x.shape[:-1]))


def _sorted(x, axis=-1, descending=False):
    return torch.sort(x.reshape(-1) if axis is None else x, dim=axis or 0, descending=descending)


def ordering(name, part):
    return Row(
        name,
        lambda x, **options: _sorted(x, **options)[part],
        sample(normal(2, 5, 2), axis=1),
        sample(normal(2, 3), axis=None, descending=True),
        sample(normal(3, 1)),
        sample(normal(2, 0)),
        sample(np.array([3, -1, 7, 0])),
        sample(np.array([np.nan, 1, np.inf, -np.inf, 0])),
        bad(ValueError, "out of range", normal()),
    )


ROWS = [
    reduction("sum", lambda x: x.sum(-1), *degenerate(), sample(normal(0)), sample(booleans(5))),
    reduction("mean", lambda x: x.mean(-1), *degenerate(), bad(TypeError, "cast it first", integers(0, 3, 2))),
    reduction(
        "prod",
        _product,
        *degenerate(),
        sample(normal(0)),
        sample(np.array([[2.0, 0, 3], [0, 5, 0], [0, 0, 0]]), axis=1),
        sample(integers(1, 4, 5)),
    ),
    extreme("max", lambda x: x.amax(-1)),
    extreme("min", lambda x: x.amin(-1)),
    reduction("var", lambda x, ddof=0: x.var(-1, correction=ddof), sample(normal(5), ddof=1), sample(normal())),
    reduction("std", lambda x, ddof=0: x.std(-1, correction=ddof), sample(normal(5), ddof=1)),
    reduction(
        "norm",
        lambda x, ord=2: torch.linalg.vector_norm(x, ord, -1),
        *degenerate(),
        *[sample(normal(2, 4), ord=ord, axis=1) for ord in (0, 0.5, 1, 3, np.inf, -np.inf)],
        bad(ValueError, "ord must be a number", normal(2, 2), ord="nuc"),
    ),
    *map(truth, ["any", "all"]),
    *map(position, ["argmax", "argmin"]),
    *map(running, ["cumsum", "cumprod"]),
    Row(
        "trace",
        lambda x, offset=0, axis1=0, axis2=1: x.diagonal(offset, axis1, axis2).sum(-1),
        sample(normal(3, 2, 4), offset=1, axis2=-1),
        bad(ValueError, "rank 2 or more", normal(3)),
    ),
    ordering("sort", 0),
    ordering("argsort", 1),
    Row(
        "topk",
        lambda x, k, axis=-1, largest=True: tuple(x.topk(k, axis, largest)),
        sample(normal(2, 5), 3),
        sample(normal(4, 2, 1), 2, axis=0, largest=False),
        sample(normal(3), 0),
        bad(ValueError, "k must be from 0 to 3", normal(3), 4),
    ),
]
