"""Small programs that each settle one thing that we only infer about the SDK or an IPU.

A probe may hang or crash, so the self-test runs each as `python -m pag_ipu.cli.probes NAME DEVICE RESULT_FILE`.
"""

from __future__ import annotations

import os
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, Callable, NamedTuple, Sequence

import numpy as np

import pag_ipu as pag
from pag_ipu import backend, popxl

raw = popxl.ops
Build = Callable[..., Sequence[Any]]
RIGHT, REFUSED = "gives the right result", "is refused"
ONE_TWO = np.array([1, 2], np.float32)


class Probe(NamedTuple):
    """`observe(device)` says what happened, in words that start with `assumed` if we were right."""

    subject: str
    assumed: str
    # Whether the library goes wrong if we were not.
    relied_on: bool
    observe: Callable[[str], str]


PROBES: dict[str, Probe] = {}


def _probe(subject: str, assumed: str, relied_on: bool = False) -> Callable[[Callable[[str], str]], Any]:
    def add(observe: Callable[[str], str]) -> Callable[[str], str]:
        PROBES[observe.__name__] = Probe(subject, assumed, relied_on, observe)
        return observe

    return add


def _session(device: str, build: Build, arrays: Sequence[Any], replicas: int = 1) -> tuple[Any, Any, list[Any]]:
    """A session that stores what `build` gives for `arrays`, its inputs, and its output streams."""
    ir = popxl.Ir(replication=replicas)
    with ir.main_graph, popxl.in_sequence():
        inputs = {popxl.h2d_stream(x.shape[replicas > 1 :], getattr(popxl, x.dtype.name)): x for x in arrays}
        results = build(*map(raw.host_load, inputs))
        outputs = [popxl.d2h_stream(y.shape, y.dtype) for y in results]
        for stream, y in zip(outputs, results):
            with popxl.ipu(y.ipu):
                raw.host_store(stream, y)
    return popxl.Session(ir, device), inputs, outputs


def _run(device: str, build: Build, *arrays: Any, replicas: int = 1) -> list[np.ndarray]:
    session, inputs, outputs = _session(device, build, arrays, replicas)
    with session:
        results = session.run(inputs)
    return [results[stream] for stream in outputs]


def _judged(found: Sequence[Any], expected: Sequence[Any]) -> str:
    if all(np.array_equal(x, y) for x, y in zip(found, expected)):
        return RIGHT
    return f"gives {[np.asarray(x).tolist() for x in found]}, and not {[np.asarray(y).tolist() for y in expected]}"


def _tried(device: str, build: Build, arrays: Sequence[Any], expected: Sequence[Any], replicas: int = 1) -> str:
    """What becomes of a doubtful program. A plain one runs first, so that a missing device is no refusal."""
    _run(device, lambda x: [-x], np.zeros((replicas, 1), np.float32), replicas=replicas)
    try:
        return _judged(_run(device, build, *arrays, replicas=replicas), expected)
    except Exception as error:
        return f"{REFUSED}: {error}"


def _overflows(device: str, nan_mode: bool) -> str:
    def build(x: Any) -> list[Any]:
        if nan_mode:
            backend.nan_on_overflow(x.ir)
        return [x * x, x @ x, raw.cast(raw.cast(x, popxl.float32) * 300, popxl.float16)]

    found = [f"{y.item():g}" for y in _run(device, build, np.full((1, 1), 300, np.float16))]
    return f"gives {found[0]}" if len(set(found)) == 1 else "varies: mul {}, matmul {}, cast {}".format(*found)


@_probe("a float16 overflow", "gives 65504")
def overflow(device: str) -> str:
    return _overflows(device, nan_mode=False)


@_probe("a float16 overflow under debug.nanOverflowMode", "gives nan")
def overflow_to_nan(device: str) -> str:
    return _overflows(device, nan_mode=True)


@_probe("a mask of float16 -inf under debug.nanOverflowMode", RIGHT)
def infinite_mask(device: str) -> str:
    def build(x: Any, mask: Any) -> list[Any]:
        backend.nan_on_overflow(x.ir)
        return [raw.exp(raw.cast(x + mask, popxl.float32))]

    return _judged(_run(device, build, np.zeros(2, np.float16), np.array([0, -np.inf], np.float16)), [[1, 0]])


@_probe("stochastic rounding", "is unbiased")
def stochastic_rounding(device: str) -> str:
    def build(x: Any, seed: Any) -> list[Any]:
        backend.round_stochastically(x.ir, 1)
        backend.seed_rounding(seed)
        return [raw.cast(x, popxl.float16)]

    (rounded,) = _run(device, build, np.full(4096, 1 + 2**-12, np.float32), np.ones(2, np.uint32))
    share = np.mean(rounded > 1)
    return f"is {'unbiased' if abs(share - 0.25) < 0.04 else 'biased'}: {share:.3f} went up, where 0.25 should"


def _with_cache(times: Callable[[float], Any]) -> str:
    os.environ["POPXL_CACHE_DIR"] = tempfile.mkdtemp()
    first, second = times(2.0), times(3.0)
    return "runs the first's executable" if np.array_equal(first, second) else _judged([second], [3 * ONE_TWO])


@_probe("with POPXL_CACHE_DIR, a PopXL program that differs from another in a constant", "runs the first's executable")
def cache_key(device: str) -> str:
    return _with_cache(lambda factor: _run(device, lambda x: [x * factor], ONE_TWO)[0])


@_probe("the same through pag.compile, which names a tensor after its numbers", RIGHT, relied_on=True)
def cache_key_with_names(device: str) -> str:
    def times(factor: float) -> Any:
        with pag.compile(lambda x: x * (pag.ops.ones(2) * factor), device=device) as compiled:
            return compiled(ONE_TWO)

    return _with_cache(times)


def _either(taken: Any, then: Callable[[Any], Any], otherwise: Callable[[Any], Any], x: Any) -> Any:
    return raw.conditional(taken, x.ir.create_graph(then, x), x.ir.create_graph(otherwise, x), [x], [x])[0]


def _both_branches(x: Any, yes: Any) -> list[Any]:
    return [_either(taken, lambda y: y * 2, lambda y: -y, x + 1) + x for taken in (yes, ~yes)]


@_probe("a conditional with aliasZeroCopy off", RIGHT, relied_on=True)
def conditional(device: str) -> str:
    def build(x: Any, yes: Any) -> list[Any]:
        backend.allow_conditionals(x.ir)
        return _both_branches(x, yes)

    return _tried(device, build, [ONE_TWO, np.array(True)], [[5, 8], [-1, -1]])


@_probe("a conditional under PopXL's default options", REFUSED)
def conditional_by_default(device: str) -> str:
    return _tried(device, _both_branches, [ONE_TWO, np.array(True)], [[5, 8], [-1, -1]])


@_probe("the result of a conditional whose branches are on another IPU", "is on the conditional's own IPU")
def conditional_ipu(device: str) -> str:
    def on_one(y: Any) -> Any:
        with popxl.ipu(1):
            return -y

    with popxl.Ir().main_graph:
        ipu = _either(raw.init((), popxl.bool), on_one, on_one, raw.ipu_copy(raw.init((), popxl.float32), 1)).ipu
    return "is on the branches' IPU" if ipu else "is on the conditional's own IPU"


@_probe("a run after one that left a stream in an untaken branch", RIGHT)
def stream_in_a_branch(device: str) -> str:
    extra = []

    def build(x: Any, taken: Any) -> list[Any]:
        backend.allow_conditionals(x.ir)
        extra.append(popxl.h2d_stream((2,), popxl.float32))
        return [_either(taken, lambda y: y + raw.host_load(extra[0]), lambda y: -y, x)]

    session, (x, taken), (output,) = _session(device, build, [ONE_TWO, np.array(True)])
    with session:
        found = [session.run({x: ONE_TWO, taken: np.array(n > 10), extra[0]: n * ONE_TWO})[output] for n in (10, 20)]
    return _judged(found, [-ONE_TWO, 21 * ONE_TWO])


def _gathered(device: str, *groupings: tuple[int, int]) -> str:
    def build(x: Any) -> list[Any]:
        groups = [x.ir.replica_grouping(*grouping) for grouping in groupings]
        return [raw.collectives.replicated_all_gather(x, group=group) for group in groups]

    expected = [
        [[me + stride * (rank - me // stride % size) for rank in range(size)] for me in range(8)]
        for stride, size in groupings
    ]
    return _tried(device, build, [np.arange(8, dtype=np.float32).reshape(8, 1)], expected, replicas=8)


@_probe("on 8 replicas, an all-gather in each grouping that PopXL's guide allows", RIGHT, relied_on=True)
def groupings(device: str) -> str:
    return _gathered(device, (1, 2), (1, 4), (2, 4), (4, 2))


@_probe("on 8 replicas, an all-gather in pairs of stride 2, which the guide does not allow", REFUSED)
def butterfly_groupings(device: str) -> str:
    return _gathered(device, (2, 2))


@_probe("an add of uint8", REFUSED)
def narrow_integers(device: str) -> str:
    return _tried(device, lambda x: [x + x], [ONE_TWO.astype(np.uint8)], [[2, 4]])


@_probe("a sum of uint32", REFUSED)
def unsigned_sum(device: str) -> str:
    return _tried(device, lambda x: [raw.sum(x)], [ONE_TWO.astype(np.uint32)], [3])


@_probe("a cast between integer types, which should wrap around", RIGHT, relied_on=True)
def integer_casts(device: str) -> str:
    x, names = np.array([-129, -1, 200, 70000], np.int32), ("int8", "uint8", "int16", "uint16", "uint32")

    def build(x: Any) -> list[Any]:
        return [raw.cast(raw.cast(x, getattr(popxl, name)), popxl.int32) for name in names]

    return _tried(device, build, [x], [x.astype(name).astype(np.int32) for name in names])


@_probe("a read and then a write, in sequence but with a constant-folded op between them", REFUSED)
def order_across_folding(device: str) -> str:
    def build(x: Any) -> list[Any]:
        before = -x
        raw.var_updates.copy_var_update_(x, raw.reshape(popxl.constant(np.zeros((1, 2), np.float32)), (2,)))
        return [before]

    return _tried(device, build, [ONE_TWO], [-ONE_TWO])


@_probe("remote loads and stores in sequence, with folded ops kept out of it", RIGHT, relied_on=True)
def remote_order(device: str) -> str:
    def build(x: Any) -> list[Any]:
        buffer, loaded = popxl.remote_buffer((2,), popxl.float32, 1), []
        for factor in (1, 2, 3):
            with popxl.in_sequence(False):
                scale = raw.reshape(popxl.constant(factor, popxl.float32), (1,))
            raw.remote_store(buffer, 0, x * scale)
            loaded.append(raw.remote_load(buffer, 0))
        return loaded

    return _tried(device, build, [ONE_TWO], [ONE_TWO, 2 * ONE_TWO, 3 * ONE_TWO])


def _close(found: Sequence[Any], expected: Sequence[Any]) -> str:
    error = max(float(np.abs(x - y).max() / np.abs(y).max()) for x, y in zip(found, expected))
    return RIGHT if error < 0.01 else f"is off by {error:.2g} of the largest element"


@_probe("in float16, the gradient ops that autodiff gives for graphs of one op", RIGHT, relied_on=True)
def gradient_ops(device: str) -> str:
    ops = pag.ops
    functions = [ops.gelu, lambda x: ops.gelu(x, "tanh"), ops.silu, ops.softmax, lambda x: ops.avg_pool(x[None], 2, 1)]
    # An offset that PopART's variance, a difference of squares, would not survive.
    functions += [lambda x: ops.layer_norm(x + 512), lambda x: ops.batch_norm(x + 512, None, None, training=True)]

    def slopes(x: Any, g: Any) -> list[Any]:
        pulled = [pag.vjp(function, x) for function in functions]
        return [pull_back(g[..., : y.shape[-1]].reshape(y.shape))[0] for y, pull_back in pulled]

    def differences(x: Any, g: Any, steps: Any) -> list[Any]:
        """Central differences in float32, which use no gradient op."""

        def losses(x: Any) -> Any:
            return ops.stack([(y * g[..., : y.shape[-1]]).sum() for y in (function(x) for function in functions)])

        return pag.scan(lambda _, step: (_, (losses(x + step) - losses(x - step)) * 16), 0, steps)[1]

    rng = np.random.default_rng(0)
    x, g = rng.integers(-6, 7, (2, 4, 8)).astype(np.float32) / 2
    steps = np.eye(x.size, dtype=np.float32).reshape(-1, *x.shape) / 32
    with pag.compile(slopes, device=device) as compiled:
        found = compiled(x.astype(np.float16), g.astype(np.float16))
    with pag.compile(differences, device=device) as compiled:
        return _close(found, list(compiled(x, g, steps).T.reshape(-1, *x.shape)))


@_probe("one subgraph that splits a seed and drops elements, called on differently laid out tensors", RIGHT, True)
def shared_masks(device: str) -> str:
    def build(x: Any, *seeds: Any) -> list[Any]:
        graph = x.ir.create_graph(lambda x, seed: raw.dropout(x, raw.split_random_seed(seed)[1], 0.5), x, seeds[0])
        return [raw.call(graph, ones, seed)[0] for ones, seed in zip([x, raw.transpose_(x @ x / 64)], seeds)]

    first, second = _run(device, build, np.ones((64, 64), np.float32), *[np.array([1, 2], np.uint32)] * 2)
    return (
        RIGHT if np.array_equal(first, second) else f"gives two masks, which differ in {np.mean(first != second):.0%}"
    )


@_probe("two stages on two IPUs, with the copy after both", "work at once")
def stages_overlap(device: str) -> str:
    # Long enough on an IPU to hide the host's share, and small enough elsewhere for the IPU Model's four tiles.
    side, cycles = (1024, 2000) if device == "ipu_hw" else (64, 200)

    def seconds(busy: Sequence[int]) -> float:
        def cycle(*inputs: Any) -> list[Any]:
            results = []
            with popxl.in_sequence():
                for ipu, x in enumerate(inputs):
                    with popxl.ipu(ipu):
                        results.append(x @ x if ipu in busy else -x)
                corner = raw.ipu_copy(results[0][:1, :1], 1)
                with popxl.ipu(1):
                    return [results[0], results[1] + corner]

        def build(x: Any) -> list[Any]:
            inputs = [x, raw.ipu_copy(x, 1)]
            last = raw.repeat(x.ir.create_graph(cycle, *inputs), cycles, *inputs)[1]
            with popxl.ipu(1):
                return [raw.sum(last)]

        session, inputs, _ = _session(device, build, [np.zeros((side, side), np.float16)])
        times = []
        with session:
            for _ in range(4):
                start = time.perf_counter()
                session.run(inputs)
                times.append(time.perf_counter() - start)
        return min(times)

    ratio = seconds([0, 1]) / seconds([0])
    return f"{'work at once' if ratio < 1.5 else 'take turns'}: both take {ratio:.2f} times as long as one"


if __name__ == "__main__":
    name, device, result_file = sys.argv[1:]
    Path(result_file).write_text(PROBES[name].observe(device), encoding="utf-8")
