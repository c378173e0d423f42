import numpy as np

from tests.ops.table import F, Row, bad, integers, normal, sample, torch, uniform

TAILS = np.array([-95.0, -20, -3, 0, 3, 20, 95])


def activation(name, *more, oracle=None):
    oracle = oracle or (lambda *args, **kwargs: getattr(F, name)(*args, **kwargs))
    return Row(name, oracle, sample(uniform(-4, 7, 2, 5)), sample(normal()), *more)


def _hardsigmoid(x):
    return F.relu6(x + 3) / 6


ROWS = [
    activation("relu", sample(TAILS), sample(normal(0, 2)), bad(TypeError, "needs a float", integers(0, 3, 2))),
    activation("relu6", sample(TAILS)),
    activation("leaky_relu", sample(TAILS, 0.2)),
    activation("hardtanh", sample(normal(6), -0.5, 0.25), bad(ValueError, "greater than", normal(2), 1, 0)),
    activation("hardsigmoid", oracle=_hardsigmoid),
    activation("hardswish", oracle=lambda x: x * _hardsigmoid(x)),
    activation("elu", sample(normal(5), 0.5)),
    activation("celu", sample(normal(5), 0.5), bad(ValueError, "cannot be 0", normal(2), 0)),
    activation("selu"),
    activation("sigmoid", sample(TAILS)),
    activation("log_sigmoid", sample(TAILS), oracle=lambda x: F.logsigmoid(x)),
    activation("softplus", sample(TAILS), sample(normal(6), 2.0, 1.0)),
    activation("softsign"),
    activation("silu", sample(TAILS)),
    activation("mish"),
    activation("gelu", sample(TAILS), sample(TAILS, approximate="tanh"), bad(ValueError, "'tanh'", normal(2), "x")),
    Row("glu", lambda x, axis=-1: F.glu(x, axis), sample(normal(2, 4)), sample(normal(2, 3), 0)),
    Row(
        "prelu",
        lambda x, weight: F.prelu(x, weight),
        sample(normal(2, 3, 2), normal(3)),
        sample(normal(4), normal(1)),
        bad(ValueError, "one for each channel", normal(2, 3), normal(2)),
    ),
    *[
        Row(
            name,
            lambda x, axis=-1, name=name: getattr(torch, name)(x, axis),
            sample(normal(2, 3, 4), 1),
            sample(normal(3, 5)),
            sample(normal(3, 1)),
            sample(normal()),
            sample(normal(4) + 1000),
            bad(ValueError, "axis 2 is out of range", normal(2, 3), 2),
        )
        for name in ("softmax", "log_softmax")
    ],
    Row(
        "logsumexp",
        lambda x, axis=None, keepdims=False: torch.logsumexp(
            x, tuple(range(x.ndim)) if axis is None else axis, keepdims
        ),
        sample(normal(2, 3, 4), (0, -1)),
        sample(normal(3, 2)),
        sample(normal(3, 2) + 500, 0, True),
    ),
]
