"""A trained model: its figures, its answers and its tables."""

from __future__ import annotations

import functools
import json
import os
from pathlib import Path
from typing import Any, Iterable, Mapping, NamedTuple, Sequence

import numpy as np

import pag_ipu as pag
from pag_ipu.kge import tables
from pag_ipu.kge.files import DataError
from pag_ipu.kge.folder import CHECKPOINT, LOCK, NAMES, RUN, TRIPLES, WEIGHTS, Folder, write_json
from pag_ipu.kge.graph import SPLITS, Graph, Names, renumbered, with_inverses
from pag_ipu.kge.queries import Known, Search
from pag_ipu.kge.reading import read_as_given, read_graph
from pag_ipu.kge.recipe import Recipe, check_number, check_replicas
from pag_ipu.kge.scorers import CUSTOM
from pag_ipu.kge.splits import distinct

# safetensors refuses a header of 100 MB.
_MOST_NAME_BYTES = 90_000_000


class Prediction(NamedTuple):
    entity: str
    score: float


class Model:
    """What `train` and `load` return. As a context manager it frees the device at the end.

    Attributes:
        graph: the names in row order, and the triples of each split.
        recipe: the settings that it was trained with.
    """

    def __init__(self, graph: Graph, recipe: Recipe, trainer: pag.Trainer, replicas: int) -> None:
        self.graph, self.recipe, self._trainer = graph, recipe, trainer
        width = recipe.rank * recipe.scorer.entity_parts
        self._search = Search(trainer.compile, recipe.scorer, len(graph.entities), width, replicas)

    @functools.cached_property
    def _entities(self) -> Names:
        return Names("entity", self.graph.entities)

    @functools.cached_property
    def _relations(self) -> Names:
        return Names("relation", self.graph.relations)

    def weights(self) -> dict[str, np.ndarray]:
        """Copies of "entity", with any features added in, and "relation", whose second half is the inverses."""
        params = self._trainer.params
        return {"entity": tables.embedded(params), "relation": params["relation"]}

    def ranks(self, triples: np.ndarray, also_known: Iterable[np.ndarray] = ()) -> np.ndarray:
        """The filtered rank of each numbered triple's tail and of its head: (2, triples).

        Other answers in `triples`, in `also_known` and in any split are no rivals. A tie gets the mean of its ranks.
        """
        triples = Graph(self.graph.entities, self.graph.relations, {"test": triples}).splits["test"]
        if not len(triples):
            return np.zeros((2, 0))
        queries = with_inverses(triples, len(self.graph.relations))
        known = Known.among([*self.graph.splits.values(), triples, *also_known], queries, len(self.graph.relations))
        return self._search.ranks(queries, known).reshape(2, -1)

    def evaluate(
        self, data: Any = None, *, splits: Sequence[str] = ("valid", "test"), **reading: Any
    ) -> dict[str, Any]:
        """Filtered MRR and Hits@1, 3 and 10 over heads and tails, for the splits that training held out.

        Triples that name something unseen in training are ranked like the others, and `*_mrr_seen` leaves them out.

        Args:
            data: other triples, as `read_graph` takes them, with its options in `reading`. Those of one file are all
                for testing, unless it is the file that was trained on. A name that the model lacks makes a miss.
        """
        if not set(splits) <= set(SPLITS):
            raise ValueError(f"splits must be a list from {', '.join(SPLITS)}, not {splits!r}")
        if data is None and any(value is not None for value in reading.values()):
            raise ValueError("--columns, --header, --encoding and --split say how to read DATA, and none was given")
        given = self.graph.splits if data is None else self._numbered(data, reading)
        usable = {split: triples[(triples >= 0).all(1)] for split, triples in given.items()}
        figures: dict[str, Any] = {"entities": len(self.graph.entities), "relations": len(self.graph.relations)}
        # One search, so that one program serves all the splits.
        ranks = self.ranks(np.concatenate([usable[split] for split in splits]), () if data is None else usable.values())
        for split in splits:
            own, ranks = np.split(ranks, [len(usable[split])], axis=1)
            found = _figures(own, self.graph.seen(usable[split]), len(given[split]))
            figures.update({f"{split}_{name}": value for name, value in found.items()})
        return figures

    def _numbered(self, data: Any, reading: dict[str, Any]) -> dict[str, np.ndarray]:
        """Other data in this model's numbers, with -1 for the names that it lacks."""
        undivided, split = False, reading.pop("split", None)
        if not isinstance(data, Graph):
            data = read_as_given(data, **reading) if split is None else read_graph(data, split=split, **reading)
            undivided = split is None and not len(data.splits["test"])
        if undivided:
            data = Graph(data.entities, data.relations, {"test": distinct(data.splits["train"])})
        rows = self._entities.rows(data.entities), self._relations.rows(data.relations)
        splits = {split: renumbered(triples, *rows) for split, triples in data.splits.items()}
        if not any((triples >= 0).all(1).any() for triples in splits.values()):
            raise DataError("no triple of this data has only names that the model knows; check the file and --columns")
        own = self.graph.splits
        if undivided and len(splits["test"]) == sum(map(len, own.values())):
            same = np.array_equal(distinct(splits["test"]), distinct(np.concatenate(list(own.values()))))
            return dict(own) if same else splits
        return splits

    def predict(
        self, head: str | None = None, relation: str | None = None, tail: str | None = None, **options: Any
    ) -> list[Prediction]:
        """The best tails for a head and a relation, or the best heads for a relation and a tail. See `predict_many`."""
        return self.predict_many([(head, relation, tail)], **options)[0]

    def predict_many(
        self, queries: Iterable[Sequence[str | None]], *, top: int = 10, filter: bool = False
    ) -> list[list[Prediction]]:
        """For each (head, relation, None) or (None, relation, tail), the `top` entities for the gap, best first.

        With `filter`, answers that any split already has are left out.
        """
        check_number("top", top, 1)
        asked = np.array([self._query(*query) for query in queries], np.int32).reshape(-1, 3)
        if not len(asked):
            return []
        known = Known.among(list(self.graph.splits.values()) if filter else [], asked, len(self.graph.relations))
        scores, entities = self._search.top(asked, known, top)
        return [
            [Prediction(self.graph.entities[entity], score) for entity, score in zip(*row) if score > -np.inf]
            for row in zip(entities.tolist(), scores.tolist())
        ]

    def _query(self, head: str | None, relation: str | None, tail: str | None) -> tuple[int, int, int]:
        given = tail if head is None else head
        if relation is None or given is None or (head is not None and tail is not None):
            raise ValueError(f"a query needs a relation and either a head or a tail, but is {(head, relation, tail)}")
        return self._entities.row(given), self._relations.row(relation) + len(self.graph.relations) * (head is None), 0

    def export(self, path: str | os.PathLike[str]) -> dict[str, Any]:
        """Write safetensors with "entity", "relation" and "inverse_relation", and say what went where.

        The metadata has the names in row order, as JSON lists under "entities" and "relations". Names too long for
        that go to a JSON file beside it.
        """
        path, weights = Path(path), self.weights()
        target = path.resolve()
        if target.with_name(RUN).exists() and target.name in (RUN, NAMES, TRIPLES, WEIGHTS, CHECKPOINT, LOCK):
            raise ValueError(f"{path} is part of the model in {target.parent}; name another --out")
        weights["relation"], weights["inverse_relation"] = np.split(weights["relation"], 2)
        names = {"entities": list(self.graph.entities), "relations": list(self.graph.relations)}
        metadata, holder = {kind: json.dumps(listed) for kind, listed in names.items()}, path
        if len(json.dumps(metadata)) > _MOST_NAME_BYTES:
            metadata, holder = (
                {"names_crc32": pag.storage.json_checksum(names)},
                path.with_name(path.name + ".names.json"),
            )
            write_json(holder, names)
        pag.storage.write_arrays(path, weights, {"model": self.recipe.as_json()["model"], **metadata})
        return {"file": str(path), "names": str(holder), **{kind: len(listed) for kind, listed in names.items()}}

    def close(self) -> None:
        self._trainer.close()

    def __enter__(self) -> Model:
        return self

    def __exit__(self, *exception: Any) -> None:
        self.close()


def _figures(ranks: np.ndarray, seen: np.ndarray, count: int) -> dict[str, Any]:
    """Of `count` triples, those without ranks are misses. A mean of nothing is None."""

    def mean(values: np.ndarray, triples: int) -> float | None:
        return float(values.sum() / (2 * triples)) if triples else None

    return {
        "triples": count,
        "unseen": count - int(seen.sum()),
        "mrr": mean(1 / ranks, count),
        **{f"hits_at_{k}": mean(ranks <= k, count) for k in (1, 3, 10)},
        "mrr_seen": mean(1 / ranks[:, seen], int(seen.sum())),
    }


def stored_recipe(place: Any, stored: Mapping[str, Any], model: Any) -> Recipe:
    """The recipe that the folder or checkpoint at `place` has as JSON."""
    settings = dict(stored)
    if settings.get("model") == CUSTOM:
        if model is None or isinstance(model, str):
            raise ValueError(f"{place} was trained with a scorer of your own; pass it from Python, as model=")
        settings["model"] = model
    elif model not in (None, settings.get("model")):
        raise ValueError(f"{place} was trained with --model {settings.get('model')}; match it, or use another")
    if settings.keys() != vars(Recipe()).keys():
        raise DataError(f"{place} is damaged: its recipe has {', '.join(settings) or 'nothing'}")
    return Recipe(**settings)


def from_weights(graph: Graph, recipe: Recipe, weights: Any, replicas: int, remote: bool, device: Any) -> Model:
    # Only a trainer can keep a table off the chip. This one never steps, and SGD gives it no state.
    trainer = pag.Trainer(
        lambda params: 0.0,
        weights,
        pag.optim.SGD(0.0),
        replicas=replicas,
        sharded=["entity"],
        remote=["entity"] if remote else [],
        device=device,
    )
    return Model(graph, recipe, trainer, replicas)


def load(
    path: str | os.PathLike[str], *, replicas: int = 1, remote: bool = False, device: Any = None, model: Any = None
) -> Model:
    """The best model of the run in the folder `path`, on any number of replicas.

    Args:
        remote: keep the entity table off the chip.
        model: the scorer, if it was one of your own. Code is never stored.
    """
    folder = Folder(path)
    recipe, graph = stored_recipe(path, folder.run()["recipe"], model), folder.graph()
    check_replicas(replicas, len(graph.entities))
    weights = folder.weights()[0]
    wanted = tables.shapes(recipe, len(graph.entities), len(graph.relations))
    found = {name: array.shape for name, array in weights.items()}
    if found != wanted:
        raise DataError(f"{folder.path / WEIGHTS} has the shapes {found}, but this model needs {wanted}")
    return from_weights(graph, recipe, weights, replicas, remote, device)
