"""`train`: from triples to a folder that can be resumed, evaluated and queried."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import tempfile
import zipfile
from typing import Any, Mapping

import numpy as np

from pag_ipu.kge.files import DataError, normalised
from pag_ipu.kge.folder import Folder, checksum, names_checksum
from pag_ipu.kge.graph import Graph, Names
from pag_ipu.kge.model import Model, load, stored_recipe
from pag_ipu.kge.reading import read_graph
from pag_ipu.kge.recipe import Recipe, check_number, flag
from pag_ipu.kge.training import Training


def train(
    data: Any,
    out: str | os.PathLike[str] | None = None,
    *,
    replicas: int = 1,
    features: Any = None,
    remote: bool = False,
    validate_every: int | None = None,
    patience: int = 5,
    checkpoint: str | os.PathLike[str] | None = None,
    device: Any = None,
    progress: bool = True,
    **settings: Any,
) -> Model:
    """Train on a `Graph`, or on what `read_graph` takes, and return the model that did best on the validation split.

    Args:
        out: the folder to write. If it has a run, that goes on with the settings it had, on any number of replicas.
        features: a mapping from names of entities to vectors, or an .npz file with the arrays "names" and "features".
            A learned projection of them is added to the entities' rows. An entity that has none gets zeros.
        remote: keep the entity table, its optimiser state and the features off the chip.
        validate_every: so many epochs; by default about 15 times in all. With 0, the last model is kept.
        patience: stop after so many validations in a row that are not the best; 0 for never.
        checkpoint: the file to resume from and save to, if not the one in `out`.
        progress: print the graph, the recipe, a bar and each epoch's loss.
        settings: the fields of a `Recipe`, such as `model`, `rank` and `epochs`.
    """
    asked, say = Recipe(**settings), print if progress else lambda line: None
    check_number("validate_every", validate_every or 0, 0)
    check_number("patience", patience, 0)
    graph = data if isinstance(data, Graph) else read_graph(data)
    for line in (*graph.notes, graph):
        say(line)
    if not len(graph.splits["train"]):
        raise DataError("there are no triples to train on")

    with tempfile.TemporaryDirectory() if out is None else contextlib.nullcontext(out) as path:
        folder = Folder(path)
        resuming = folder.has_run()
        sizes = len(graph.entities), len(graph.splits["train"])
        recipe = _resumed(folder, asked, replicas) if resuming else asked.completed(*sizes, replicas, remote)
        graph = graph.balanced() if recipe.bucketed else graph
        table = None if features is None else _feature_table(features, graph, say)
        sums = {"names": names_checksum(graph), "triples": checksum(graph.splits)}
        sums["features"] = None if table is None else checksum({"features": table})
        for kind, value in sums.items() if resuming else ():
            if folder.run()["data"].get(kind) != value:
                raise ValueError(f"{path} has a run on other {kind}; give it the same data, or name a new --out")

        steps = -(-2 * len(graph.splits["train"]) // recipe.batch)
        training = Training(
            graph, recipe, replicas=replicas, features=table, remote=remote, device=device, steps_per_epoch=steps
        )
        say(" ".join(_spelled(name, value) for name, value in training.recipe.as_json().items() if value is not False))
        checkpoint = checkpoint or (folder.checkpoint if out is not None else None)
        if resuming and not os.path.exists(checkpoint or folder.checkpoint) and folder.weights()[1] > 1:
            raise ValueError(f"{path} has a model but there is no {checkpoint} to go on from; name a new --out")
        if checkpoint and os.path.exists(checkpoint):
            training.resume(checkpoint)
            say(f"resuming from step {training.trainer.step_count}")
        done, every = training.trainer.step_count, -(-recipe.epochs // 15) if validate_every is None else validate_every
        if done > recipe.epochs * steps:
            raise ValueError(f"{path} is already past epoch {recipe.epochs}; ask for more --epochs, or a new --out")

        def keep(epoch: int) -> None:
            folder.write_weights(training.model.weights(), epoch)

        if resuming:
            folder.write_run(recipe.as_json(), sums)
        else:
            folder.start(graph, recipe.as_json(), sums)
            if done:
                keep(done // steps)
        with training.model:
            training.run(checkpoint=checkpoint, validate_every=every, patience=patience, keep=keep, progress=progress)
        folder.tidy()
        training = table = graph = None  # type: ignore[assignment]  # The best weights need the room.
        return load(path, replicas=replicas, remote=remote, device=device, model=recipe.model)


def _spelled(name: str, value: Any) -> str:
    return flag(name) if value is True else f"{flag(name)} {value}"


def _resumed(folder: Folder, asked: Recipe, replicas: int) -> Recipe:
    """The stored recipe. Only the number of epochs may change."""
    stored = stored_recipe(folder, asked.model)
    wanted = dataclasses.replace(stored, **asked.given())
    for name, value in wanted.shared_out(replicas).as_json().items():
        if name != "epochs" and value != stored.shared_out(replicas).as_json()[name]:
            had = getattr(stored, name)
            raise ValueError(f"{folder.path} has a run with {flag(name)} {had}; match it, or name a new --out")
    return dataclasses.replace(stored, epochs=wanted.epochs)


def _feature_table(features: Any, graph: Graph, say: Any) -> np.ndarray:
    """A row for each entity."""
    try:
        if isinstance(features, Mapping):
            names, vectors = list(features), np.array(list(features.values()), np.float32)
        else:
            with np.load(features) as file:
                names, vectors = file["names"].astype(str).tolist(), file["features"].astype(np.float32, copy=False)
    except (KeyError, ValueError, TypeError, AttributeError, EOFError, zipfile.BadZipFile) as error:
        raise DataError(
            f'--features must be an .npz file with "names" as strings and "features" as numbers, or in Python a '
            f"mapping from names to vectors of one length: {error}"
        ) from None
    if vectors.ndim != 2 or len(vectors) != len(names) or not vectors.size or not np.isfinite(vectors).all():
        raise DataError(f"the features must be a row of finite numbers for each of {len(names)} names: {vectors.shape}")
    rows = Names("entity", [normalised(str(name)) for name in names]).rows(graph.entities)
    if (rows < 0).all():
        raise DataError(f"the features name no entity: they have {names[0]!r}, and the graph {graph.entities[0]!r}")
    if (rows < 0).any():
        say(f"{np.count_nonzero(rows < 0):,} entities have no features, and get zeros")
    table = vectors[rows]
    table[rows < 0] = 0
    return table
