"""Every setting that decides what is learned, and the defaults for a graph of given statistics."""

from __future__ import annotations

import dataclasses
import math
import numbers
from dataclasses import dataclass, field
from typing import Any

from pag_ipu import optim
from pag_ipu.kge.losses import LOSSES
from pag_ipu.kge.scorers import CUSTOM, SCORERS, Scorer, as_scorer, broadcasts

OPTIMIZERS = {"adagrad": optim.Adagrad, "adam": optim.Adam, "sgd": optim.SGD}
SAMPLINGS = ("shared", "unshared", "pooled")
# Past this many entities, a softmax over them all costs more than it gains.
MOST_FOR_FULL_SOFTMAX = 5_000
MOST_REPLICAS = 1024


def _setting(meaning: str, *, least: int = 0, choices: Any = None) -> Any:
    return field(default=None, metadata={"meaning": meaning, "least": least, "choices": choices})


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def check_number(name: str, value: Any, least: int, whole: bool = True) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral if whole else numbers.Real):
        raise TypeError(f"{flag(name)} must be a {'whole ' * whole}number, not {value!r}")
    if not least <= float(value) < math.inf:
        raise ValueError(f"{flag(name)} must be at least {least}, not {value}")


def check_replicas(replicas: Any, entities: int = MOST_REPLICAS) -> None:
    """Batches and programs grow with the square of the replicas, so a slip must be caught before any is made."""
    check_number("replicas", replicas, 1)
    most = min(MOST_REPLICAS, max(entities, 64))
    if replicas > most:
        reason = "" if most == MOST_REPLICAS else f" for {entities:,} entities"
        raise ValueError(f"--replicas can be at most {most:,}{reason}, not {replicas:,}")


def rounded_up(count: int, unit: int) -> int:
    return -(-count // unit) * unit


@dataclass(frozen=True)
class Recipe:
    """The settings of a run. Those left as None are chosen from the counts of entities, relations and triples.

    `model` is a name, a function of (head, relation, tail), or a `Scorer`.
    """

    model: Any = _setting("the scorer; by default complex", choices=tuple(SCORERS))
    loss: str = _setting("by default softmax", choices=tuple(LOSSES))
    rank: int = _setting("the numbers in an entity's row; complex ones for complex and rotate", least=1)
    epochs: int = _setting("passes over the triples and their inverses", least=1)
    batch: int = _setting("triples in a step, over all the replicas", least=1)
    negatives: int = _setting("drawn in a step over all the replicas, or for each triple if unshared; 0 scores all")
    sampling: str = _setting("who shares the negatives: a replica's triples, none, or all", choices=SAMPLINGS)
    optimizer: str = _setting("by default adagrad", choices=tuple(OPTIMIZERS))
    lr: float = _setting("the highest learning rate, which falls in a straight line to 0")
    penalty: float = _setting("the weight of N3 for complex and distmult, and of the squared L2 norm for the others")
    relation_weight: float = _setting("the weight of the loss of naming the relation between two entities")
    margin: float = _setting("of the margin and logsigmoid losses")
    adversarial: float = _setting("how much those two losses favour the negatives that score high; 0 for not at all")
    float16: bool = _setting("compute and exchange rows in float16; the weights stay float32")
    seed: int = _setting("decides the first weights and the batches")
    warmup: float = _setting("the share of the steps over which the learning rate first rises from 0")

    def __post_init__(self) -> None:
        for setting in dataclasses.fields(self):
            name, value, choices = setting.name, getattr(self, setting.name), setting.metadata["choices"]
            if value is None:
                continue
            if name == "model":
                as_scorer(value)
            elif choices and value not in choices:
                raise ValueError(f"{flag(name)} must be one of {', '.join(choices)}, not {value!r}")
            elif not choices:
                if setting.type != "bool":
                    check_number(name, value, setting.metadata["least"], whole=setting.type == "int")
                object.__setattr__(self, name, {"int": int, "float": float, "bool": bool}[str(setting.type)](value))
        if self.warmup is not None and self.warmup >= 1:
            raise ValueError(f"--warmup is a share of the steps, so it must be below 1, not {self.warmup}")
        if self.negatives == 0 and self.loss not in (None, "softmax"):
            raise ValueError(f"--negatives 0 scores all the entities by a softmax, so --loss {self.loss} needs some")

    @property
    def scorer(self) -> Scorer:
        return as_scorer(self.model)

    @property
    def bucketed(self) -> bool:
        """Whether a triple goes to the replica that holds its head."""
        return bool(self.negatives) and self.sampling != "pooled"

    def given(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}

    def as_json(self) -> dict[str, Any]:
        """A scorer of the user's own is code, so it is only noted."""
        return {name: CUSTOM if name == "model" and not isinstance(x, str) else x for name, x in self.given().items()}

    def completed(self, entities: int, triples: int, replicas: int, remote: bool = False, relations: int = 1) -> Recipe:
        """With every setting chosen, and the batch and the negatives rounded up to what the replicas can share."""
        check_replicas(replicas, entities)
        chosen = self.given()
        choose = chosen.setdefault
        scorer, loss = as_scorer(choose("model", "complex")), choose("loss", "softmax")
        sampling, optimizer = choose("sampling", "shared"), choose("optimizer", "adagrad")
        small, slow = entities <= MOST_FOR_FULL_SOFTMAX, broadcasts(scorer)
        if small and loss == "softmax" and self.sampling is None and not (slow or remote):
            choose("negatives", 0)
        each = 64 if slow else min(1024, entities)
        choose("negatives", {"shared": each * replicas, "pooled": each, "unshared": 32}[sampling])
        choose("batch", 500 if not chosen["negatives"] else 256 if small or slow else 1024)
        product, sparse = chosen["model"] in ("complex", "distmult"), triples < 4 * entities
        # Under N3 a higher rank does not overfit, but it gains nothing past the number of entities, and takes time.
        if product and not chosen["negatives"] and small and entities > 1024 and entities * triples <= 2e8:
            choose("rank", 1024)
        choose("rank", 64 if slow else 512 if small else 256 if entities <= 200_000 else 32 if entities > 1e6 else 64)
        # A small graph needs enough steps, and a large one must end.
        steps, affordable = -(-2 * triples // chosen["batch"]), max(round(5.5e6 / triples), 1)
        choose("epochs", min(max(15, 500 // steps), 100, -(-affordable // 4)) if small else min(affordable, 30))

        tuned = product and loss == "softmax" and optimizer == "adagrad" and not small and entities <= 200_000
        # Adagrad first moves every element by the whole rate. That noise sets apart entities with few triples, but it
        # is slow to unlearn, so where there are many triples the rate starts low.
        choose("warmup", 0.1 if tuned and not sparse else 0.0)
        choose("lr", 0.3 if tuned else {"adagrad": 0.1, "adam": 0.003, "sgd": 1.0}[optimizer])
        # Naming the relation teaches more where there are more to choose from.
        naming = min(max(round((relations / 100) ** 2), 0.25), 4) if tuned else 0.125 if small and product else 0.25
        cheap = product or chosen["model"] in ("transe", "transe-l1")
        choose("relation_weight", naming if cheap and loss == "softmax" else 0.0)
        # With few triples for each entity there is more to overfit, and a heavier loss needs a heavier penalty.
        n3 = 0.1 if sparse else 0.01 if small else 0.05 if tuned and chosen["relation_weight"] >= 2 else 0.02
        choose("penalty", 0.0 if not product else n3 if loss == "softmax" else n3 / 10)
        choose("margin", 1.0 if loss == "margin" else 6.0 if scorer.is_distance else 0.0)
        choose("adversarial", 1.0)
        choose("float16", False)
        choose("seed", 0)
        return Recipe(**chosen).shared_out(replicas)

    def shared_out(self, replicas: int) -> Recipe:
        batch = rounded_up(self.batch, replicas**2 if self.bucketed else replicas)
        negatives = rounded_up(self.negatives, replicas**2 if self.sampling == "shared" else replicas)
        return dataclasses.replace(self, batch=batch, negatives=negatives)
