"""PopTorch's ops on clouds of points, which stand for those of `torch_cluster`."""

from __future__ import annotations

import math
from typing import Any, Sequence

import torch

from pag_ipu.poptorch.errors import Error
from pag_ipu.poptorch.ops import for_loop


def _farthest(points: torch.Tensor, count: int, random_start: bool) -> torch.Tensor:
    def choose(turn: torch.Tensor, chosen: torch.Tensor, latest: torch.Tensor, gaps: torch.Tensor) -> list[Any]:
        gaps = torch.minimum(gaps, (points - points.index_select(0, latest.reshape(1))).square().sum(1))
        return [turn + 1, torch.where(torch.arange(count) == turn, latest, chosen), gaps.argmax(), gaps]

    first = torch.rand(len(points)).argmax() if random_start else torch.tensor(0)
    start = [torch.tensor(0), torch.zeros(count, dtype=torch.long), first, torch.full((len(points),), math.inf)]
    return for_loop(count, choose, start)[1]


def fps(src: torch.Tensor, ptr: Sequence[int], ratio: float = 0.5, random_start: bool = False) -> torch.Tensor:
    """From each cloud `src[ptr[i]:ptr[i + 1]]`, the rows of a share of its points, each farthest from those before."""
    bounds = list(zip(ptr, ptr[1:]))
    if not bounds or ptr[0] != 0 or ptr[-1] != len(src) or any(a > b for a, b in bounds) or not 0 < ratio <= 1:
        raise Error(f"fps needs a `ptr` that rises from 0 to {len(src)} and a `ratio` in (0, 1], not {ptr} and {ratio}")
    points = src.detach().reshape(len(src), -1).float()
    return torch.cat([a + _farthest(points[a:b], math.ceil((b - a) * ratio), random_start) for a, b in bounds if a < b])


def nearest(x: torch.Tensor, y: torch.Tensor, batch_x: Any = None, batch_y: Any = None) -> torch.Tensor:
    """For each point of `x`, the row of the nearest point of `y` in the same cloud."""
    x, y = (points.detach().reshape(len(points), -1).float() for points in (x, y))
    clouds = [
        torch.zeros(len(points)) if batch is None or not len(batch) else torch.as_tensor(batch)
        for points, batch in ((x, batch_x), (y, batch_y))
    ]
    gaps = torch.cdist(x, y, compute_mode="donot_use_mm_for_euclid_dist")
    return gaps.masked_fill(clouds[0][:, None] != clouds[1], math.inf).argmin(1)
