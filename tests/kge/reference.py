"""The scorers and losses from their papers, in PyTorch and with no thought for cost, and a graph to try them on."""

import torch


def as_complex(x):
    return torch.complex(*x.chunk(2, -1))


def rotate(h, r, t, p):
    gap = as_complex(h) * torch.exp(1j * r) - as_complex(t)
    return -torch.linalg.vector_norm(torch.view_as_real(gap), p, dim=(-2, -1))


def transh(h, r, t):
    shift, normal = r.chunk(2, -1)
    normal = torch.nn.functional.normalize(normal, dim=-1)
    gap = h - t
    return -(gap - (gap * normal).sum(-1, keepdim=True) * normal + shift).norm(dim=-1)


SCORES = {
    "complex": lambda h, r, t: (as_complex(h) * as_complex(r) * as_complex(t).conj()).real.sum(-1),
    "distmult": lambda h, r, t: (h * r * t).sum(-1),
    "transe": lambda h, r, t: -(h + r - t).norm(dim=-1),
    "transe-l1": lambda h, r, t: -(h + r - t).abs().sum(-1),
    "transh": transh,
    "rotate": lambda h, r, t: rotate(h, r, t, 2),
    "rotate-l1": lambda h, r, t: rotate(h, r, t, 1),
}


def penalty(model, h, r, t):
    if model in ("complex", "distmult"):
        return sum(((as_complex(x) if model == "complex" else x).abs() ** 3).sum() for x in (h, r, t))
    return sum((x**2).sum() for x in ((h, t) if model.startswith("rotate") else (h, r, t)))


def triple_loss(recipe, entity, relation, triple, negatives, counts):
    """`counts` says for how many entities each of the `negatives` stands."""
    score, (h, r, t) = SCORES[recipe.model], (entity[triple[0]], relation[triple[1]], entity[triple[2]])
    true, false, counts = score(h, r, t), score(h, r, entity[negatives]), torch.tensor(counts)
    weights = counts * torch.exp(recipe.adversarial * false.detach())
    weights = weights / weights.sum()
    if recipe.loss == "softmax":
        loss = torch.log(true.exp() + (counts * false.exp()).sum()) - true
    elif recipe.loss == "margin":
        loss = (weights * torch.relu(recipe.margin - true + false)).sum()
    else:
        against = (weights * torch.log(1 - torch.sigmoid(recipe.margin + false))).sum()
        loss = -(torch.log(torch.sigmoid(recipe.margin + true)) + against) / 2
    naming = -torch.log_softmax(score(h, relation, t), 0)[triple[1]]
    return loss + recipe.relation_weight * naming + recipe.penalty * penalty(recipe.model, h, r, t)


def write_ring(folder):
    """101 entities in a ring, with relations that step around it."""
    folder.mkdir(exist_ok=True)
    triples = [f"e{i}\tplus {step}\te{(i + step) % 101}\n" for i in range(101) for step in (1, 2, 3)]
    for split, rows in {"valid": triples[::20], "test": triples[1::20] + ["e1\tplus 1\tnew\n"]}.items():
        (folder / f"{split}.txt").write_text("".join(rows))
    (folder / "train.tsv").write_text("".join(row for i, row in enumerate(triples) if i % 20 > 1))
    return folder
