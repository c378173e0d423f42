from tests.ops.table import Row, bad, integers, normal, sample, torch


def _dot(a, b):
    return torch.tensordot(a, b, ([-1], [max(b.ndim - 2, 0)])) if a.ndim and b.ndim else a * b


ROWS = [
    Row(
        "matmul",
        lambda a, b: a @ b,
        sample(normal(2, 1, 3, 4), normal(3, 4, 2)),
        sample(normal(2, 3, 4), normal(4, 2)),
        sample(normal(3), normal(3)),
        sample(normal(3), normal(2, 3, 1)),
        sample(normal(2, 2, 3), normal(3)),
        sample(normal(2, 0), normal(0, 3)),
        bad(ValueError, "must agree in the summed axis", normal(2, 3), normal(2, 3)),
        bad(ValueError, "batch axes", normal(2, 1, 1), normal(3, 1, 1)),
        bad(ValueError, "rank 1 or more", normal(), normal(2)),
    ),
    Row(
        "einsum",
        lambda subscripts, *operands: torch.einsum(subscripts, *operands),
        sample("bij,kjb,kl->lbi", normal(2, 3, 4), normal(3, 4, 2), normal(3, 2)),
        sample("...qd, ...kd -> ...qk", normal(2, 1, 3, 2), normal(3, 2, 2)),
        sample("ba,aC", normal(2, 3), normal(3, 4)),
        sample("iij,j->i", normal(3, 3, 2), normal(2)),
        sample("iii", normal(2, 2, 2)),
        sample("ij,k->ki", normal(2, 3), normal(2)),
        sample("ij,ij,ij->i", normal(2, 3), normal(2, 3), normal(2, 3)),
        sample("ij,jk->ik", normal(2, 1), normal(3, 2)),
        sample(",i->i", normal(), normal(3)),
        sample("ij,jk", normal(2, 0), normal(0, 2)),
        sample("ij->j", integers(0, 9, 2, 3)),
        bad(ValueError, "does not fit float32[2, 3], float32[2, 3]", "ij,jk", normal(2, 3), normal(2, 3)),
        bad(ValueError, "does not fit float32[2]", "i->j", normal(2)),
        bad(ValueError, "does not fit float32[2, 2]", "i->i", normal(2, 2)),
        bad(ValueError, "does not fit float32[3]", "i->ii", normal(3)),
        bad(ValueError, "does not fit float32[1, 3]", "ii->i", normal(1, 3)),
        bad(TypeError, "needs a string", normal(2), normal(2)),
    ),
    Row(
        "tensordot",
        lambda a, b, axes=2: torch.tensordot(a, b, axes),
        sample(normal(2, 3, 4), normal(4, 1, 2), ([0, -1], [2, 0])),
        sample(normal(2, 3, 2), normal(3, 2)),
        sample(normal(2), normal(3), 0),
        bad(ValueError, "the same lengths", normal(2), normal(3), 1),
    ),
    Row("dot", _dot, sample(normal(2, 3), normal(2, 3, 4)), sample(normal(3), normal(3)), sample(normal(), normal(2))),
    Row("outer", lambda a, b: a.reshape(-1, 1) * b.reshape(-1), sample(normal(2, 2), normal(3))),
]
