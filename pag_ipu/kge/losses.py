"""Each triple's loss, from its own score (triples,) and those of its negatives (triples, negatives).

`log_counts` says for how many entities each negative stands, so that a sum over the negatives estimates the sum over
all the false tails however they were drawn. It is `IGNORED` for a negative that is not one.
"""

from __future__ import annotations

from pag_ipu import Tensor, ops

# Finite, so that a triple with no negatives left has a loss of 0 and not NaN.
IGNORED = -1e30


def sampled_softmax(true: Tensor, false: Tensor, log_counts: Tensor, margin: float, adversarial: float) -> Tensor:
    return ops.cross_entropy(
        ops.concat([true[:, None], false + log_counts], 1), ops.zeros(len(true), "int32"), reduction="none"
    )


def _weights(false: Tensor, log_counts: Tensor, adversarial: float) -> Tensor:
    """The self-adversarial weights of Sun et al. (2019), which are constants to the gradient."""
    logits = log_counts + adversarial * ops.stop_gradient(false) if adversarial else log_counts
    return ops.where(log_counts > IGNORED, ops.softmax(logits, -1), 0)


def log_sigmoid(true: Tensor, false: Tensor, log_counts: Tensor, margin: float, adversarial: float) -> Tensor:
    against = ops.sum(_weights(false, log_counts, adversarial) * ops.log_sigmoid(-margin - false), -1)
    return -(ops.log_sigmoid(margin + true) + against) / 2


def margin_ranking(true: Tensor, false: Tensor, log_counts: Tensor, margin: float, adversarial: float) -> Tensor:
    return ops.sum(_weights(false, log_counts, adversarial) * ops.relu(margin + false - true[:, None]), -1)


LOSSES = {"softmax": sampled_softmax, "logsigmoid": log_sigmoid, "margin": margin_ranking}
