"""The training loop: progress, validation, the best model, early stopping, and resuming."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import sys
import threading
import time
from typing import Any, Callable, Iterator

import numpy as np
from tqdm import tqdm

from pag_ipu import storage
from pag_ipu.kge import tables
from pag_ipu.kge.batches import Batches, BucketedBatches
from pag_ipu.kge.files import DataError
from pag_ipu.kge.folder import checksum, names_checksum
from pag_ipu.kge.graph import Graph, with_inverses
from pag_ipu.kge.model import Model
from pag_ipu.kge.objective import Objective, make_trainer
from pag_ipu.kge.recipe import Recipe, check_number, flag

_SECONDS_BETWEEN_SAVES = 600
# Validation while training takes at most so many triples, and so many of them times the entities.
_MOST_TRIPLES, _MOST_SCORES = 5_000, 1 << 30


@contextlib.contextmanager
def _deferring_ctrl_c() -> Iterator[threading.Event]:
    """The first Ctrl-C only sets the event, and a second acts at once."""
    pressed, first = threading.Event(), 0.0
    if threading.current_thread() is not threading.main_thread():
        yield pressed
        return

    def note(*_: Any) -> None:
        nonlocal first
        # A launcher may pass on the signal that the terminal also sent.
        if pressed.is_set() and time.monotonic() > first + 1:
            raise KeyboardInterrupt
        first = time.monotonic()
        pressed.set()

    previous = signal.signal(signal.SIGINT, note)
    try:
        yield pressed
    finally:
        signal.signal(signal.SIGINT, previous)


def saved_with(checkpoint: str | os.PathLike[str]) -> dict[str, Any]:
    """The metadata of a checkpoint, before there is a trainer to load it. The trainer then reports any damage."""
    with open(checkpoint, "rb") as file, contextlib.suppress(ValueError, LookupError, TypeError):
        return dict(json.loads(storage.Reader(checkpoint, file).metadata["pag_ipu"])["metadata"])
    return {}


class Training:
    """One run on a graph whose rows stay as they are numbered. `train` is this, with a folder around it.

    Args:
        features: a row of numbers for each entity.
        steps_per_epoch: by default, enough to see each triple and its inverse once.

    Attributes:
        recipe: with every setting chosen.
        trainer: the `pag.Trainer`.
        model: a `Model` on its live weights.
    """

    def __init__(
        self,
        graph: Graph,
        recipe: Recipe,
        *,
        replicas: int = 1,
        features: np.ndarray | None = None,
        remote: bool = False,
        device: Any = None,
        steps_per_epoch: int | None = None,
    ) -> None:
        entities, relations = len(graph.entities), len(graph.relations)
        if not len(graph.splits["train"]):
            raise DataError("there are no triples to train on")
        self.recipe = recipe = recipe.completed(entities, len(graph.splits["train"]), replicas, remote, relations)
        triples = with_inverses(graph.splits["train"], relations)
        self.steps_per_epoch = steps = steps_per_epoch or -(-len(triples) // recipe.batch)
        self._batches = (
            BucketedBatches(triples, entities, recipe, steps, replicas)
            if recipe.bucketed
            else Batches(triples, entities, recipe, steps)
        )
        params = tables.initial(recipe, entities, relations, features)
        self.trainer = make_trainer(
            Objective(recipe, entities, replicas), params, recipe.epochs * steps, remote, device
        )
        self.model = Model(graph, recipe, self.trainer, replicas)
        self._identity = {
            "entities and relations": names_checksum(graph),
            "triples": checksum({"train": graph.splits["train"]}),
            "features": None if features is None else checksum({"features": features}),
            "--model": recipe.as_json()["model"],
            # Other replicas may round the batch otherwise, and the steps still mean the same.
            "--batch": f"1/{steps} of an epoch" if steps_per_epoch else recipe.batch,
            "--seed": recipe.seed,
        }
        self._best, self._stale = -1.0, 0

    def resume(self, checkpoint: str | os.PathLike[str], *, afresh: bool = False) -> None:
        """Go on from a file that `run` saved, on any number of replicas. If it is refused, nothing changes.

        With `afresh`, forget how well it had validated, as when the weights that did best are not at hand.
        """
        saved, settings = saved_with(checkpoint), self.recipe.as_json()
        if not saved:
            with open(checkpoint, "rb") as file:
                storage.Reader(checkpoint, file)
            raise ValueError(f"{checkpoint} is damaged, or is not the checkpoint of a knowledge graph")
        # Earlier releases saved neither the recipe nor the data's checksums.
        found = {"triples": self._identity["triples"], "features": self._identity["features"], **saved}
        if found.get("--batch") == self.recipe.batch:
            found["--batch"] = self._identity["--batch"]
        others = [name for name, value in self._identity.items() if found.get(name) != value]
        changed = [name for name, value in saved.get("recipe", {}).items() if settings.get(name) != value]
        others += [flag(name) for name in changed if name not in ("epochs", "batch", "negatives")]
        if others:
            raise ValueError(f"{checkpoint} was trained with other {others[0]}; match it, or name a new file")
        self.trainer.load(checkpoint)
        self._best, self._stale = (-1.0, 0) if afresh else (saved.get("best", -1.0), saved.get("stale", 0))

    def run(
        self,
        *,
        checkpoint: str | os.PathLike[str] | None = None,
        validate_every: int = 0,
        patience: int = 0,
        keep: Callable[[int], None] = lambda epoch: None,
        progress: bool = True,
    ) -> None:
        """Train to the last epoch. Ctrl-C ends the step, saves, and raises `KeyboardInterrupt`.

        Args:
            checkpoint: saved after each epoch, and every ten minutes.
            validate_every: so many epochs, and after the last, rank a sample of the validation split.
            patience: stop after so many validations in a row that are not the best; 0 for never.
            keep: called with the epoch when the weights are the best so far, or without validation the last.
        """
        check_number("validate_every", validate_every, 0)
        check_number("patience", patience, 0)
        trainer, steps, last = self.trainer, self.steps_per_epoch, self.recipe.epochs
        validating = validate_every and len(self.model.graph.splits["valid"])
        losses, saved = [], time.monotonic()
        bar = tqdm(total=last * steps, initial=trainer.step_count, unit="step", disable=None if progress else True)

        def say(line: str) -> None:
            if progress:
                bar.write(line)
                sys.stdout.flush()

        with bar, _deferring_ctrl_c() as pressed:
            for batch in self._batches.starting_at(trainer.step_count):
                if patience and self._stale >= patience:
                    say(f"stopping early: {patience} validations in a row were no better than {self._best:.4f}")
                    break
                # These wishes go through the device, so that all the processes of a run act at the same step.
                loss, (stop, due) = trainer.step(
                    batch, (pressed.is_set(), time.monotonic() > saved + _SECONDS_BETWEEN_SAVES)
                )
                if not np.isfinite(loss) and not (self.recipe.float16 and trainer.loss_scale > 1):
                    raise FloatingPointError(f"the loss is {loss} at step {trainer.step_count}; lower --lr")
                losses.append(loss)
                bar.set_postfix(loss=f"{loss:.3f}", refresh=False)
                bar.update()
                epoch, within = divmod(trainer.step_count, steps)
                line = f"epoch {epoch}: loss {np.mean(losses):.5f}" if not within else ""
                if not within and validating and (epoch % validate_every == 0 or epoch == last):
                    line += f", valid MRR {self._validate(keep, epoch):.4f}"
                elif not within and not validating and epoch == last:
                    keep(epoch)
                if checkpoint and (stop or due or not within):
                    progress_made = {"recipe": self.recipe.as_json(), "best": self._best, "stale": self._stale}
                    trainer.save(checkpoint, {**self._identity, **progress_made})
                    saved = time.monotonic()
                if line:
                    say(line)
                    losses.clear()
                if stop:
                    kept = f"saved to {checkpoint}" if checkpoint else "not saved, for want of --checkpoint"
                    raise KeyboardInterrupt(f"interrupted at step {trainer.step_count}; {kept}")

    def _validate(self, keep: Callable[[int], None], epoch: int) -> float:
        valid, entities = self.model.graph.splits["valid"], len(self.model.graph.entities)
        count = min(_MOST_TRIPLES, max(_MOST_SCORES // entities, 256))
        mrr = float(np.mean(1 / self.model.ranks(valid[np.random.RandomState(0).permutation(len(valid))[:count]])))
        self._stale += 1
        if mrr >= self._best:
            keep(epoch)
        if mrr > self._best:
            self._best, self._stale = mrr, 0
        return mrr
