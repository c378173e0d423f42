"""What it costs for programs to share one set of weights, and to save them: a sparse table with Adam's state."""

import pathlib
import tempfile

import numpy as np

WIDTH = 128
IDS = np.arange(0, 6400, 25)


def _trainer(rows, **options):
    import pag_ipu as pag

    # The caller's own array takes no memory, so that the peak is the library's.
    table = np.broadcast_to(np.linspace(-1, 1, WIDTH, dtype=np.float32), (rows, WIDTH))
    options = {"sparse": "table", **options}
    return pag.Trainer(lambda p, ids: (p["table"][ids] ** 2).mean(), {"table": table}, pag.optim.Adam(), **options)


def turns(factor, shared):
    """A step and an evaluation, of one trainer or of two."""
    stepped = _trainer(100_000)
    evaluated = stepped if shared else _trainer(100_000)
    return lambda: (stepped.step(IDS), evaluated.evaluate(IDS))[0]


def shapes(factor, count):
    """Ten steps, with batches of `count` shapes. A small table takes the rest, so there are always ten programs."""
    trainer, small = _trainer(100_000), _trainer(IDS[-1] + 1)
    for size in range(count, 10):
        small.step(np.tile(IDS, 1 + size))
    return lambda kept=small: [trainer.step(np.tile(IDS, 1 + step % count)) for step in range(10)]


def resumed(factor, saves):
    trainer, folder = _trainer(500_000), tempfile.TemporaryDirectory()

    def step():
        if saves:
            trainer.save(pathlib.Path(folder.name, "run"))
            trainer.load(pathlib.Path(folder.name, "run"))
        return trainer.step(IDS)

    return step


def remote(factor, rows):
    trainer = _trainer(rows, remote="table")
    return lambda: trainer.step(IDS)
