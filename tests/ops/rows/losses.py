import numpy as np

from tests.ops.table import F, Row, bad, integers, normal, sample, torch, uniform

LABELS = np.array([[2, -100, 0], [1, 1, 3]])


def loss(name, *samples, **options):
    return Row(name, lambda *args, **kwargs: getattr(F, name)(*args, **kwargs), *samples, **options)


def labelled(name, *more):
    def oracle(x, target, weight=None, axis=-1, **options):
        x, target = (each.movedim(axis, 1) if each.ndim == x.ndim > 1 else each for each in (x, target))
        return getattr(F, name)(x, target, weight and torch.tensor(weight, dtype=x.dtype), **options)

    return Row(
        name,
        oracle,
        sample(normal(2, 3, 4), LABELS),
        sample(normal(2, 3, 4), LABELS, weight=[1, 0.5, 2, 3]),
        sample(normal(2, 4, 3), LABELS, reduction="none", axis=1),
        sample(normal(5, 3), integers(0, 3, 5), reduction="sum", ignore_index=1),
        sample(normal(3), integers(0, 3)),
        bad(ValueError, "the labels are int32[3]", normal(2, 3), integers(0, 3, 3)),
        bad(IndexError, "label is out of range", normal(2, 3), np.array([0, -1])),
        bad(ValueError, "reduction must be", normal(2, 3), integers(0, 3, 2), reduction="all"),
        *more,
    )


def regression(name, **options):
    return loss(
        name,
        sample(normal(2, 4), normal(2, 4)),
        sample(normal(5), normal(5), reduction="none", **options),
        sample(normal(), normal(), reduction="sum"),
        bad(ValueError, "must have the shape of the input", normal(3, 1), normal(3)),
    )


def _binary_cross_entropy(x, y, weight=1, reduction="mean"):
    losses = -weight * (y * x.log() + (1 - y) * (1 - x).log())
    return losses.mean() if reduction == "mean" else losses


def _with_logits(x, y, pos_weight=1):
    return -(pos_weight * y * F.logsigmoid(x) + (1 - y) * F.logsigmoid(-x)).mean()


ROWS = [
    labelled(
        "cross_entropy",
        sample(normal(2, 3, 4), LABELS, weight=[1, 0.5, 2, 3], label_smoothing=0.25),
        sample(normal(3, 4), uniform(0.1, 1, 3, 4), label_smoothing=0.25),
        sample(normal(2, 3) * 200, integers(0, 3, 2)),
    ),
    labelled("nll_loss"),
    regression("mse_loss"),
    regression("l1_loss"),
    regression("huber_loss", delta=0.5),
    regression("smooth_l1_loss", beta=0.5),
    Row(
        "binary_cross_entropy",
        _binary_cross_entropy,
        sample(uniform(0.1, 0.9, 2, 3), uniform(0, 1, 2, 3)),
        sample(uniform(0.1, 0.9, 2, 3), uniform(0, 1, 2, 3), uniform(1, 2, 3), "none"),
    ),
    Row(
        "binary_cross_entropy_with_logits",
        _with_logits,
        sample(normal(2, 3), uniform(0, 1, 2, 3)),
        sample(np.array([-95.0, 0, 0, 95]), np.array([1.0, 0, 1, 0]), pos_weight=2.0),
    ),
    loss(
        "kl_div",
        sample(normal(2, 3), uniform(0.1, 1, 2, 3), reduction="batchmean"),
        sample(normal(3), normal(3), reduction="none", log_target=True),
    ),
    loss("margin_ranking_loss", sample(normal(6), normal(6), np.array([1, -1] * 3), margin=0.5)),
]
