import math

import numpy as np

from tests.ops.table import F, Row, bad, normal, sample, torch, uniform


def _normalised(x, axes, weight=None, bias=None, eps=1e-5, centre=True):
    # Written out, because PyTorch's fused norms are not right at every order.
    centred = x - x.mean(axes, keepdim=True) if centre else x
    y = centred / (centred.square().mean(axes, keepdim=True) + eps).sqrt()
    return y * (1 if weight is None else weight) + (0 if bias is None else bias)


def _channels(parameter, x):
    return parameter.reshape(-1, *[1] * (x.ndim - 2))


def _group_norm(x, groups, weight=None, bias=None):
    y = _normalised(x.reshape(len(x), groups, -1), -1).reshape(x.shape)
    return y if weight is None else y * _channels(weight, x) + _channels(bias, x)


def _batch_norm(x, mean, var, weight, bias, training=False):
    if training:
        return _normalised(x, (0, *range(2, x.ndim)), _channels(weight, x), _channels(bias, x))
    normal = (x - _channels(mean.detach(), x)) / _channels(var.detach() + 1e-5, x).sqrt()
    return normal * _channels(weight, x) + _channels(bias, x)


def _attention(query, key, value, mask=None, is_causal=False, scale=None, enable_gqa=False):
    if enable_gqa:
        key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    scores = query @ key.mT * (scale or 1 / math.sqrt(query.shape[-1]))
    if mask is not None and mask.is_floating_point():
        scores, mask = scores + mask, None
    allowed = torch.ones(scores.shape, dtype=bool) & (True if mask is None else mask)
    allowed = allowed.tril() if is_causal else allowed
    return (scores.masked_fill(~allowed, -1e30).softmax(-1) * allowed) @ value


def _by_rank(name):
    return lambda x, weight, *args, **options: getattr(F, f"{name}{weight.ndim - 2}d")(x, weight, *args, **options)


def _pool(name):
    return lambda x, *args, **options: getattr(F, f"{name}{x.ndim - 2}d")(x, *args, **options)


def distance(name, formula):
    return Row(
        name,
        lambda a, b: formula(a[:, None] - b),
        sample(normal(3, 4), normal(5, 4)),
        sample(normal(1, 1), normal(2, 1)),
        sample(normal(0, 2), normal(2, 2)),
        bad(ValueError, "needs shapes (M, K) and (N, K)", normal(2, 3), normal(2, 2)),
    )


ROWS = [
    Row(
        "layer_norm",
        lambda x, *args, **options: _normalised(x, -1, *args, **options),
        sample(normal(2, 3, 4), normal(4), normal(4)),
        sample(normal(5) + 30, eps=0.1),
        sample(normal(2, 3), None, normal(3)),
        bad(ValueError, "weight must have shape (3,)", normal(2, 3), normal(2)),
    ),
    Row(
        "rms_norm",
        lambda x, weight=None: _normalised(x, -1, weight, eps=2.0**-23, centre=False),
        sample(normal(3, 4), normal(4)),
        sample(normal(4) * 300),
    ),
    Row(
        "group_norm",
        _group_norm,
        sample(normal(2, 4, 3), 2, normal(4), normal(4)),
        sample(normal(2, 3), 1),
        bad(ValueError, "2 groups do not divide", normal(2, 3), 2),
    ),
    Row(
        "batch_norm",
        _batch_norm,
        sample(normal(3, 2, 2), None, None, normal(2), normal(2), training=True),
        sample(normal(3, 2), normal(2), uniform(0.5, 2, 2), normal(2), normal(2)),
        bad(ValueError, "more than one value", normal(1, 2), None, None, training=True),
    ),
    Row(
        "attention",
        _attention,
        sample(normal(2, 3, 4), normal(2, 3, 4), normal(2, 3, 2), is_causal=True),
        sample(normal(2, 4), normal(3, 4), normal(3, 1), np.array([[False] * 3, [True, False, True]])),
        sample(normal(2, 2, 3), normal(1, 4, 3), normal(1, 4, 2), normal(2, 4), scale=0.25),
        sample(normal(4, 2, 3), normal(2, 3, 3), normal(2, 3, 2), enable_gqa=True),
        bad(ValueError, "needs shapes", normal(2, 3), normal(2, 4), normal(2, 4)),
    ),
    Row(
        "conv",
        _by_rank("conv"),
        sample(normal(2, 4, 6, 5), normal(4, 2, 2, 3), normal(4), (2, 1), (1, 2), (2, 1), 2),
        sample(normal(1, 2, 8), normal(3, 2, 3), stride=3),
        sample(normal(2, 5), normal(1, 2, 3), padding="same"),
        sample(normal(1, 1, 3, 3, 3), normal(2, 1, 2, 2, 1)),
        bad(ValueError, "needs 3 channels", normal(1, 2, 4), normal(1, 3, 2)),
        bad(ValueError, "does not fit", normal(1, 1, 2), normal(1, 1, 3)),
    ),
    Row(
        "conv_transpose",
        _by_rank("conv_transpose"),
        sample(normal(2, 4, 3, 2), normal(4, 1, 2, 3), normal(2), (2, 1), (1, 0), (1, 0), 2, (2, 1)),
        sample(normal(1, 2, 3), normal(2, 3, 2), stride=3),
        sample(normal(1, 1, 3), normal(1, 1, 2), output_padding=1, dilation=2),
        bad(ValueError, "output_padding", normal(1, 1, 3), normal(1, 1, 2), output_padding=1),
    ),
    Row(
        "max_pool",
        _pool("max_pool"),
        sample(normal(1, 2, 5, 4), 3, 2, 1),
        sample(normal(2, 1, 7), 2, ceil_mode=True),
        sample(normal(1, 1, 7), 2, 1, 0, 2),
        bad(ValueError, "at most half", normal(1, 1, 4), 2, padding=2),
    ),
    Row(
        "avg_pool",
        _pool("avg_pool"),
        sample(normal(1, 2, 5, 4), 3, 2, 1),
        sample(normal(2, 1, 6), 3, 2, 1, True, False),
        sample(normal(1, 1, 4, 5), (2, 2), divisor_override=3),
    ),
    distance("l1_distance", lambda differences: differences.abs().sum(-1)),
    distance("l2_distance", lambda differences: differences.square().sum(-1).sqrt()),
]
