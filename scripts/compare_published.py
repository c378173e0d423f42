"""Set the report's step times beside runs that Graphcore has published. Nothing is compiled or run.

Those runs were tuned by hand, and none used PopXL. Each is rebuilt here as our own program, of the same sizes.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Iterator

import bert

import pag_ipu as pag
from pag_ipu.kge import tables
from pag_ipu.kge.batches import blank_batch
from pag_ipu.kge.objective import Objective, make_trainer
from pag_ipu.kge.recipe import Recipe
from pag_ipu.runtime.report.estimate import rounded


def transe(entities: int, relations: int, replicas: int, features: int, remote: bool, **settings: Any) -> Any:
    recipe = Recipe(model="transe", batch=512 * replicas, optimizer="adam", float16=True, **settings)
    recipe = recipe.completed(entities, 10 * entities, replicas, remote)
    params = {
        name: pag.ArraySpec(shape) for name, shape in tables.shapes(recipe, entities, relations, features).items()
    }
    trainer = make_trainer(Objective(recipe, entities, replicas), params, 1, remote, None)
    return trainer.report(blank_batch(recipe, replicas), (False, False))


def runs() -> Iterator[tuple[str, float, Any]]:
    """Each with its published seconds a step. The stages and micro-batches are those of graphcore/examples."""
    large = bert.BY_HAND
    base = replace(large, layers=(0, 4, 4, 4), micro_batch=32)
    yield "BERT-Large, 128 tokens, 16 IPUs", 65_280 / 4_527, bert.report_on(large, batch=65_280)
    yield "BERT-Large, 128 tokens, 64 IPUs", 66_560 / 18_199, bert.report_on(large, batch=66_560, ipus=64)
    yield "BERT-Base, 128 tokens, 16 IPUs", 65_536 / 16_391, bert.report_on(base, bert.Sizes(768, 12), 65_536)
    long = bert.report_on(replace(base, micro_batch=8), bert.Sizes(768, 12, length=512, masked=76), 16_384)
    yield "BERT-Base, 512 tokens, 16 IPUs", 16_384 / 3_656, long
    remote = transe(91_230_610, 1_387, 16, 768, True, rank=256, negatives=16 * 1_024)
    yield "TransE, 91 M × 256 in remote memory, 16 IPUs", 6.5e-3, remote
    yield (
        "TransE, 2.5 M × 100 on the chip, 4 IPUs",
        0.48e-3,
        transe(2_500_604, 535, 4, 0, False, rank=100, negatives=512),
    )


def table() -> str:
    rows = ["| Run | Published, ms | Estimate | Its range | Ratio | Ours fits |", "|---|--:|--:|--:|--:|---|"]
    for name, seconds, report in runs():
        timeline = report._estimate.timeline()
        estimate, low, high = (rounded(1e3 * x) for x in (timeline.seconds, *timeline.bounds))
        published = f"{seconds * 1e3:,.0f}" if seconds > 0.1 else f"{seconds * 1e3:g}"
        ratio = report.step_time("bow") / seconds
        rows.append(f"| {name} | {published} | {estimate} | {low} to {high} | {ratio:.2f} | {report.fits('bow')} |")
    return "\n".join(rows)


if __name__ == "__main__":
    print(table())
