"""`train`: from triples to a folder that can be resumed, evaluated and queried."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import os
import tempfile
import zipfile
from typing import Any, Mapping

import numpy as np

from pag_ipu import parallel
from pag_ipu.kge import migration
from pag_ipu.kge.files import DataError, normalised
from pag_ipu.kge.folder import Folder, checksum, names_checksum
from pag_ipu.kge.graph import Graph, Names
from pag_ipu.kge.model import Model, load, stored_recipe
from pag_ipu.kge.reading import read_graph
from pag_ipu.kge.recipe import Recipe, check_number, check_replicas, flag
from pag_ipu.kge.training import Training, saved_with


def train(
    data: Any,
    out: str | os.PathLike[str] | None = None,
    *,
    replicas: int = 1,
    columns: Any = None,
    header: bool | None = None,
    split: Any = None,
    encoding: str | None = None,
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
            One run holds a folder at a time.
        columns, header, split, encoding: as for `read_graph`.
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
    check_replicas(replicas)
    reading = {"columns": columns, "header": header, "split": split, "encoding": encoding}
    if isinstance(data, Graph) and any(value is not None for value in reading.values()):
        raise ValueError("columns, header, split and encoding say how to read data, and a Graph is already read")
    # Of the processes of one run, the first holds the folder and writes it. With no folder, each makes its own.
    writes = out is None or parallel.is_writer()

    with contextlib.ExitStack() as stack:
        folder = Folder(stack.enter_context(tempfile.TemporaryDirectory()) if out is None else out)
        # A new folder is made only once nothing is left to refuse.
        held = folder.path.exists()
        if writes and held:
            stack.enter_context(folder.held())
        stored = folder.run() if held and folder.has_run() else None
        graph = data if isinstance(data, Graph) else read_graph(data, **reading)
        for line in (*graph.notes, graph, *graph.examples()):
            say(line)
        if not len(graph.splits["train"]):
            raise DataError("there are no triples to train on")
        check_replicas(replicas, len(graph.entities))

        checkpoint = checkpoint or (folder.checkpoint if out is not None else None)
        saved = saved_with(checkpoint) if checkpoint and os.path.exists(checkpoint) else None
        graph, recipe = _settled(graph, asked, replicas, remote, out if stored else checkpoint, stored, saved, say)
        table = None if features is None else _feature_table(features, graph, say)
        sums = {"names": names_checksum(graph), "triples": checksum(graph.splits)}
        sums["features"] = None if table is None else checksum({"features": table})
        for kind, value in sums.items():
            if stored and stored["data"].get(kind) != value:
                raise ValueError(f"{out} has a run on other {kind}; give it the same data, or name a new --out")

        steps = -(-2 * len(graph.splits["train"]) // recipe.batch)
        training = Training(
            graph, recipe, replicas=replicas, features=table, remote=remote, device=device, steps_per_epoch=steps
        )
        say(" ".join(_spelled(name, value) for name, value in training.recipe.as_json().items() if value is not False))
        if stored and saved is None and folder.weights()[1] > 1:
            raise ValueError(f"{out} has a model but there is no {checkpoint} to go on from; name a new --out")
        if checkpoint and saved is not None:
            training.resume(checkpoint, afresh=not stored)
            say(f"resuming from step {training.trainer.step_count}, at a learning rate of {training.trainer.lr:.3g}")
        done, every = training.trainer.step_count, -(-recipe.epochs // 15) if validate_every is None else validate_every
        if done > recipe.epochs * steps:
            raise ValueError(
                f"{checkpoint} is already past epoch {recipe.epochs}; ask for more --epochs, or a new --out"
            )
        run = {"recipe": recipe.as_json(), "data": sums}

        def keep(epoch: int) -> None:
            weights = training.model.weights()  # Every process has a part in reading them.
            if writes:
                folder.write_weights(weights, epoch, run)

        parallel.wait_for_writer()
        if writes and not held:
            stack.enter_context(folder.held())
        if writes and stored:
            folder.go_on(run)
        elif writes:
            folder.start(graph, run)
        if done and not stored:
            keep(done // steps)
        with training.model:
            training.run(checkpoint=checkpoint, validate_every=every, patience=patience, keep=keep, progress=progress)
        training = table = graph = None  # type: ignore[assignment]  # The best weights need the room.
        parallel.wait_for_writer()
        return load(folder.path, replicas=replicas, remote=remote, device=device, model=recipe.model)


def _settled(
    graph: Graph, asked: Recipe, replicas: int, remote: bool, place: Any, stored: Any, saved: Any, say: Any
) -> tuple[Graph, Recipe]:
    """The rows and the recipe: those of the folder's run if there is one, or else the checkpoint's, or else new."""
    names = stored["data"].get("names") if stored else (saved or {}).get("entities and relations")
    if names and not all(graph.seen(graph.splits[split]).all() for split in ("valid", "test")):
        seen = migration.script_graph(graph)
        if names == names_checksum(seen):
            say(f"this run leaves out the triples that name something unseen in training: {seen}")
            graph = seen
    if stored or (saved and "recipe" in saved):
        recipe = _resumed(place, stored_recipe(place, (stored or saved)["recipe"], asked.model), asked, replicas)
    else:
        asked = migration.with_former_defaults(asked, saved, len(graph.entities)) if saved else asked
        sizes = len(graph.entities), len(graph.splits["train"])
        recipe = asked.completed(*sizes, replicas, remote, len(graph.relations))
    return graph.balanced() if recipe.bucketed else graph, recipe


def _spelled(name: str, value: Any) -> str:
    return flag(name) if value is True else f"{flag(name)} {value}"


def _resumed(place: Any, stored: Recipe, asked: Recipe, replicas: int) -> Recipe:
    """The stored recipe. Only the number of epochs may change."""
    wanted = dataclasses.replace(stored, **asked.given())
    for name, value in wanted.shared_out(replicas).as_json().items():
        if name != "epochs" and value != stored.shared_out(replicas).as_json()[name]:
            had = getattr(stored, name)
            raise ValueError(f"{place} has a run with {flag(name)} {had}; match it, or name a new --out")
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
    names = [normalised(str(name)).strip() for name in names]
    if len(set(names)) < len(names):
        raise DataError(f"the features have two rows for {collections.Counter(names).most_common(1)[0][0]!r}")
    rows = Names("entity", names).rows(graph.entities)
    if (rows < 0).all():
        raise DataError(f"the features name no entity: they have {names[0]!r}, and the graph {graph.entities[0]!r}")
    if (rows < 0).any():
        say(f"{np.count_nonzero(rows < 0):,} entities have no features, and get zeros")
    table = vectors[rows]
    table[rows < 0] = 0
    return table
