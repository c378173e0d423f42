import numpy as np

from pag_ipu import ops
from tests.ops.table import Row, bad, normal, sample, torch

# Each derivative of these is several device loops, so all orders are left to `--exhaustive`. See `test_linalg.py`.
IS_COSTLY = True


def regular(*shape):
    return normal(*shape) / 2 + 3 * np.eye(*shape[-2:])


def pivoted(*shape):
    return regular(*shape)[..., ::-1, :].copy()


def spread(*shape):
    """With well separated eigenvalues and singular values."""
    return normal(*shape) / 4 + np.eye(*shape[-2:]) * np.arange(1, shape[-1] + 1)


def _row(name, oracle, *samples, **options):
    oracle = oracle or (lambda *args, **kwargs: getattr(torch.linalg, name)(*args, **kwargs))
    return Row(f"linalg.{name}", oracle, *samples, tolerance=4, **options)


def _symmetric(a):
    return (a + a.mT) / 2


def _triangular(a, b, lower=False, trans=False, unit_diagonal=False):
    columns = b[:, None] if b.ndim == 1 else b
    x = torch.linalg.solve_triangular(a.mT if trans else a, columns, upper=lower == trans, unitriangular=unit_diagonal)
    return x[..., 0] if b.ndim == 1 else x


def _without_signs(values, vectors):
    """Divided, so that the vectors' own cotangent fits float16 at the largest scale."""
    return values, vectors * vectors[..., :1, :] / 8


def _svd_without_signs(u, s, vh):
    return u * vh[..., None, :, 0] / 8, s, vh * vh[..., :1] / 8


def _lstsq(a, b):
    x = torch.linalg.pinv(a) @ b
    return x, ((a @ x - b) ** 2).sum(0), torch.linalg.matrix_rank(a), torch.linalg.svdvals(a)


ROWS = [
    _row(
        "cholesky",
        lambda a, upper=False: torch.linalg.cholesky(_symmetric(a), upper=upper),
        sample(regular(2, 4, 4)),
        sample(regular(3, 3), upper=True),
        bad(ValueError, "needs a square matrix", normal(2, 3)),
        bad(np.linalg.LinAlgError, "not positive definite", -np.eye(2)),
    ),
    _row(
        "solve",
        None,
        sample(pivoted(2, 1, 4, 4), normal(3, 4, 2)),
        sample(pivoted(2, 3, 3), normal(3)),
        bad(ValueError, "for a stack of vectors", regular(2, 3, 3), normal(2, 3)),
        bad(np.linalg.LinAlgError, "singular", np.ones((2, 2)), normal(2)),
    ),
    _row(
        "solve_triangular",
        _triangular,
        sample(regular(2, 4, 4), normal(4, 2), lower=True, trans=True),
        sample(regular(3, 3), normal(3), unit_diagonal=True),
    ),
    _row(
        "cho_solve",
        lambda pair, b: _triangular(pair[0], _triangular(pair[0], b, pair[1], not pair[1]), pair[1], pair[1]),
        sample((regular(3, 3), True), normal(3)),
        sample((regular(2, 3, 3), False), normal(3, 2)),
        bad(TypeError, "whether it is the lower", regular(2, 2), normal(2)),
    ),
    _row("inv", None, sample(pivoted(2, 3, 3)), sample(regular(1, 1))),
    _row("det", None, sample(pivoted(2, 3, 3))),
    _row("slogdet", None, sample(pivoted(2, 3, 3))),
    _row("lu", None, sample(pivoted(2, 5, 3)), sample(pivoted(3, 5)), sample(pivoted(3, 3))),
    _row(
        "qr",
        None,
        sample(regular(2, 5, 3)),
        sample(regular(3, 5)),
        bad(ValueError, "mode is", normal(2, 2), mode="raw"),
    ),
    _row(
        "eigh",
        lambda a: _without_signs(*torch.linalg.eigh(_symmetric(a))),
        sample(spread(2, 5, 5)),
        sample(spread(2, 2)),
        call=lambda a: _without_signs(*ops.linalg.eigh(a)),
    ),
    _row(
        "eigvalsh",
        lambda a, UPLO: torch.linalg.eigvalsh(a.triu() + a.triu(1).mT),
        sample(spread(4, 4), "U"),
        bad(np.linalg.LinAlgError, "did not converge in 1 sweeps", normal(8, 8), max_sweeps=1),
    ),
    _row(
        "svd",
        lambda a: _svd_without_signs(*torch.linalg.svd(a, False)),
        sample(spread(2, 5, 3)),
        sample(spread(4, 5)),
        call=lambda a: _svd_without_signs(*ops.linalg.svd(a, False)),
    ),
    _row("svdvals", None, sample(spread(3, 4)), bad(ValueError, "needs a matrix", normal(3))),
    _row("pinv", None, sample(2 * np.eye(4, 3)), sample(regular(2, 3, 4))),
    _row("matrix_rank", None, sample(np.arange(12.0).reshape(3, 4))),
    _row("lstsq", _lstsq, sample(spread(5, 3), normal(5, 2))),
    _row("matrix_power", None, sample(regular(3, 3) / 4, 5), sample(regular(2, 2), -2)),
    _row("expm", lambda a: torch.linalg.matrix_exp(a), sample(normal(2, 3, 3))),
    _row(
        "norm",
        lambda x, ord=None, axis=None, keepdims=False: torch.linalg.norm(x, ord, axis, keepdims),
        sample(normal(2, 3, 4), 1, (2, 0), True),
        sample(spread(3, 3), "nuc"),
        sample(normal(2, 3), 3, 1),
        bad(ValueError, "no norm of order 3", normal(2, 2), 3),
    ),
]
