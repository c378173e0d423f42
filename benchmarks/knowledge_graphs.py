"""Knowledge graphs: a step on a large table, and an epoch beside PyKEEN's."""

import argparse
import itertools
import statistics
import time

import numpy as np

from pag_ipu import kge

RELATIONS = 100


def synthetic(entities, count):
    """Heads take the entities in turn. A few tails are far commoner than the rest, and others for each relation."""
    rng = np.random.default_rng(0)
    relations = rng.integers(RELATIONS, size=count)
    tails = ((entities ** rng.random(count)).astype(int) + relations * (entities // RELATIONS)) % entities
    return np.stack([rng.permutation(count) % entities, relations, tails], 1)


def in_turns(contenders, rounds):
    """Prints the median wall and CPU time of each function, after a first call, and their ratios to the last one's."""
    times = {name: [] for name in contenders}
    for _, (name, run) in itertools.product(range(rounds + 1), contenders.items()):
        start = np.array([time.perf_counter(), time.process_time()])
        run()
        times[name].append([time.perf_counter(), time.process_time()] - start)
    medians = {name: np.array(list(map(statistics.median, zip(*taken[1:])))) for name, taken in times.items()}
    last = list(medians.values())[-1]
    for name, median in medians.items():
        print(f"{name:<28}wall {median[0]:8.3f} s, CPU {median[1]:8.3f} s; ratios {np.round(median / last, 2)}")


def stepping(training, steps=None):
    """A function that takes so many steps, or an epoch, with the making of their batches."""
    batches = training._batches.starting_at(0)

    def run():
        for batch in itertools.islice(batches, steps or training.steps_per_epoch):
            training.trainer.step(batch, (False, False))

    return run


def scale(args):
    """Time 40 steps of one recipe on 5,000,000 entities and on 50,000."""
    recipe, contenders = kge.Recipe(rank=32, batch=1024, negatives=2048, epochs=100), {}
    for entities in (5_000_000, 50_000):
        names = [list(map(str, range(count))) for count in (entities, RELATIONS)]
        graph = kge.Graph(*names, {"train": synthetic(entities, entities)}).balanced()
        training = kge.Training(graph, recipe, replicas=args.replicas, remote=args.remote)
        contenders[f"{entities:,} entities"] = stepping(training, 40)
    in_turns(contenders, args.rounds)


def pykeen(args):
    """Time an epoch of ComplEx at rank 512, with N3, Adagrad and 500 softmaxes over all the entities in a step."""
    import torch
    from pykeen.models import ComplEx
    from pykeen.training import LCWATrainingLoop
    from pykeen.triples import CoreTriplesFactory

    graph = kge.read_graph(args.path)
    recipe = kge.Recipe(rank=512, batch=500, negatives=0, penalty=0.01, relation_weight=0, epochs=args.rounds + 1)
    # PyKEEN scores heads some 30 times as slowly as tails, so it too is given inverse relations.
    forwards = graph.splits["train"].astype(np.int64)
    both = np.concatenate([forwards, forwards[:, ::-1] + [0, len(graph.relations), 0]])
    triples = CoreTriplesFactory.create(torch.from_numpy(both))
    # Its epoch has a softmax for each distinct query, and ours takes as many steps.
    steps = -(-len(np.unique(both[:, :2], axis=0)) // 500)
    penalty = {"regularizer": "powersum", "regularizer_kwargs": {"p": 3, "weight": 0.01}}
    model = ComplEx(triples_factory=triples, embedding_dim=512, loss="crossentropy", random_seed=0, **penalty)
    optimizer = torch.optim.Adagrad(model.parameters(), 0.1)
    loop = LCWATrainingLoop(
        model=model, triples_factory=triples, optimizer=optimizer, automatic_memory_optimization=False
    )
    epochs = itertools.count(1)

    def theirs():
        epoch = next(epochs)
        loop.train(triples, num_epochs=epoch, batch_size=500, continue_training=epoch > 1, use_tqdm=False)
        assert len(loop.losses_per_epochs) == epoch

    runs = {n: kge.Training(graph, recipe, replicas=n) for n in {1, args.replicas}}
    ours = {f"pag_ipu, {n} replicas": stepping(training, steps) for n, training in runs.items()}
    in_turns({**ours, "PyKEEN": theirs}, args.rounds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for run in (scale, pykeen):
        command = commands.add_parser(run.__name__, help=run.__doc__)
        command.set_defaults(run=run)
        if run is scale:
            command.add_argument("--remote", action="store_true")
        else:
            command.add_argument("path")
        command.add_argument("--replicas", type=int, default=2)
        command.add_argument("--rounds", type=int, default=9 if run is scale else 3)
    args = parser.parse_args()
    args.run(args)


if __name__ == "__main__":
    main()
