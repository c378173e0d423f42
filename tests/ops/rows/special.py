import numpy as np

from pag_ipu import ops
from tests.ops.table import Row, bad, normal, sample, torch, uniform

IS_COSTLY = True


def _row(name, theirs, *samples, **options):
    return Row(name, lambda *args: getattr(torch.special, theirs)(*args), *samples, tolerance=4, **options)


def _by_x(name):
    """Torch has no derivative by the first argument."""
    first = np.array([1.5, 2.0, 7.0])
    return Row(
        name,
        lambda x: getattr(torch.special, name)(torch.tensor(first), x),
        sample(uniform(0.5, 6, 2, 3)),
        call=lambda x: getattr(ops, name)(first, x),
        tolerance=8,
    )


def _linspace(start, stop, num):
    return start + (stop - start) * torch.linspace(0, 1, num, dtype=torch.float64)[:, None]


ROWS = [
    _row("lgamma", "gammaln", sample(np.array([-2.5, 0.25, 1.5, 2.5, 30]))),
    _row("digamma", "digamma", sample(np.array([-1.25, 0.5, 4, 30]))),
    _row("polygamma", "polygamma", sample(2, uniform(1, 5, 4)), bad(ValueError, "0 or more", -1, normal(2))),
    _row("erfinv", "erfinv", sample(uniform(-0.9, 0.9, 6))),
    _row("erfcx", "erfcx", sample(np.array([-1, 0.25, 3, 40]))),
    _row("ndtri", "ndtri", sample(uniform(0.05, 0.95, 6))),
    _row("log_ndtr", "log_ndtr", sample(np.array([-4, -0.5, 0, 2]))),
    *[_row(name, name, sample(2 * normal(5))) for name in ("i0", "i0e", "i1", "i1e")],
    *map(_by_x, ["zeta", "gammainc", "gammaincc"]),
    Row("linspace", _linspace, sample(normal(), normal(3), 4), bad(ValueError, "0 or more", normal(), normal(), -1)),
    Row(
        "diag",
        lambda x, k=0: torch.diag(x, k),
        sample(normal(3), -2),
        sample(normal(2), 1),
        sample(normal(3, 4), 1),
        bad(ValueError, "a vector or a matrix", normal(2, 2, 2)),
    ),
    Row(
        "searchsorted",
        lambda a, v, side="left": np.searchsorted(a.detach().numpy(), v.detach().numpy(), side),
        sample(np.array([-1, 0, 0, 2, np.nan]), np.array([[-2, 0, 1], [2, 3, np.nan]]), "right"),
        sample(np.array([-1, 0, 0, 2, np.nan]), np.array([-2, 0, 1, 2, 3, np.nan])),
        bad(ValueError, "needs a sorted vector", normal(2, 2), normal(2)),
    ),
]
