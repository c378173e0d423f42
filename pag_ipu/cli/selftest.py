"""Check values and gradients on the SDK or the emulator, and print a report to send to us."""

from __future__ import annotations

import argparse
import importlib.metadata
import platform
import sys
import traceback
from typing import Any, Callable, NamedTuple

import numpy as np

import pag_ipu as pag
from pag_ipu import Tensor, backend, ops, popxl
from pag_ipu.runtime.executable import DEVICES


class Check(NamedTuple):
    """Each check is a program of its own, so that one failure hides no other. `expected` is worked out in NumPy."""

    name: str
    function: Callable[[Tensor], Tensor]
    argument: Any
    expected: Any
    replicas: int | None = None


def _slope(function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    return pag.grad(lambda x: ops.sum(function(x)))


def _fifth_power(**memory: Any) -> Callable[[Tensor], Tensor]:
    return lambda x: pag.scan(lambda carry, _: (carry * x, None), x, length=4, **memory)[0]


def _doubled_until_large(x: Tensor) -> Tensor:
    return pag.while_loop(lambda y: ops.max(y) < 10, lambda y: y * 2, x, 8)[0]


def _branch(x: Tensor) -> Tensor:
    return pag.cond(x[0, 0] > 0, lambda y: y * y, lambda y: ops.sqrt(-y), x)


def _dropout_error(x: Tensor) -> Tensor:
    dropped, pull_back = pag.vjp(lambda y: ops.dropout(y, 0.5), x)
    return dropped - pull_back(x)[0]


def _on_two_ipus(x: Tensor) -> Tensor:
    branches = []
    for ipu, part in enumerate(pag.fan_out(x, [0, 1])):
        with popxl.ipu(ipu):
            branches.append(part * part)
    return pag.fan_in(branches)


X = np.array([[0.5, 1, 1.5], [2, 2.5, 3]], np.float32)
_SOFTMAX = np.exp(X) / np.exp(X).sum(1, keepdims=True)
_NORMAL = (X - X.mean(1, keepdims=True)) / np.sqrt(X.var(1, keepdims=True) + 1e-5)
_PAIR = np.array([[1, 2], [3, 4]], np.float32)

CHECKS = [
    Check("elementwise", _slope(lambda x: ops.sin(x) * ops.log1p(x)), X, np.cos(X) * np.log1p(X) + np.sin(X) / (1 + X)),
    Check("float16", _slope(ops.sigmoid), X.astype(np.float16), np.exp(-X) / (1 + np.exp(-X)) ** 2),
    Check("matmul", _slope(lambda x: x @ x.T), X, 2 * X.sum(0) * np.ones((2, 1))),
    Check("second order", _slope(_slope(lambda x: x**3)), X, 6 * X),
    Check("forward mode", lambda x: pag.jvp(ops.exp, [x], [x])[1], X, X * np.exp(X)),
    Check("ties", _slope(ops.max), np.array([4, 1, 4], np.float32), [0.5, 0, 0.5]),
    Check(
        "discarded NaN", _slope(lambda x: ops.where(x > 0, ops.sqrt(x), 0)), np.array([-1, 4], np.float32), [0, 0.25]
    ),
    Check("slices", _slope(lambda x: x[::-1, ::2] * [[1, 2], [3, 4]]), X, [[3, 0, 4], [1, 0, 2]]),
    Check("lookup", _slope(lambda x: x[ops.argmax(x, 0)]), X, [[0] * 3, [3] * 3]),
    Check("sort", _slope(lambda x: ops.sort(-x) * [1, 2, 3]), X, [[-3, -2, -1]] * 2),
    Check("softmax", ops.softmax, X, _SOFTMAX),
    Check("cross-entropy", _slope(lambda x: ops.cross_entropy(x, [0, 1])), X, (_SOFTMAX - np.eye(2, 3)) / 2),
    Check("layer norm", ops.layer_norm, X, _NORMAL),
    Check("convolution", _slope(lambda x: ops.conv(x, x[..., :2])), X[:1, None], [[[2, 4, 1]]]),
    Check("pooling", _slope(lambda x: ops.max_pool(x, 2, 1) + ops.avg_pool(x, 2, 1)), X[:1, None], [[[0.5, 2, 1.5]]]),
    Check("distance", _slope(lambda x: ops.l1_distance(x, x)), X, [[-2] * 3, [2] * 3]),
    Check("dropout", _dropout_error, X, 0 * X),
    Check("scan", _slope(_slope(_fifth_power())), X, 20 * X**3),
    Check("scan with checkpoints", _slope(_fifth_power(checkpoint_every=2)), X, 5 * X**4),
    Check("scan with remote buffers", _slope(_fifth_power(swap_interval=2)), X, 5 * X**4),
    Check("cond", _slope(_branch), X, 2 * X),
    Check("while_loop", _slope(_doubled_until_large), X, 4 + 0 * X),
    Check("checkpoint", _slope(pag.checkpoint(lambda x: ops.exp(x) * x)), X, np.exp(X) * (1 + X)),
    Check("two IPUs", _slope(_on_two_ipus), X, 4 * X),
    Check("all_reduce", _slope(lambda x: ops.all_reduce(x) * x), _PAIR, [[8, 12]] * 2, 2),
    Check("all_gather", _slope(lambda x: ops.all_gather(x) * _PAIR), _PAIR, 2 * _PAIR, 2),
    Check("reduce_scatter", ops.reduce_scatter, X, [[2.5, 3.5], [4.5, 0]], 2),
    Check("all_to_all", ops.all_to_all, _PAIR, _PAIR.T, 2),
]


def _run(check: Check, device: str) -> None:
    with pag.compile(check.function, replicas=check.replicas, device=device) as compiled:
        found = compiled(check.argument)
    np.testing.assert_allclose(found, check.expected, rtol=4e-3 if found.dtype == np.float16 else 1e-5, atol=1e-6)


def _train(device: str, **options: Any) -> None:
    """Two steps of gradient descent, which each halve the rows that they look up."""

    def loss(params: Any, rows: Tensor) -> Tensor:
        return ops.mean(params["table"][rows] ** 2)

    optimizer = pag.optim.SGD(lr=0.5)
    with pag.Trainer(loss, {"table": np.ones((3, 1))}, optimizer, replicas=2, device=device, **options) as trainer:
        trainer.steps(2, np.array([0, 1, 0, 2]))
        np.testing.assert_allclose(trainer.params["table"].ravel(), [0.25, 0.5, 0.5])


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", choices=DEVICES[1:], default="ipu_model")


def main(args: argparse.Namespace) -> int:
    try:
        backend.require_device(args.device)
    except ValueError as error:
        print(f"pag-ipu selftest: {error}", file=sys.stderr)
        return 2
    print(
        f"pag_ipu {importlib.metadata.version('pag_ipu')}, Python {platform.python_version()}, NumPy {np.__version__}"
    )
    print(f"system: {platform.platform()}\nbackend: {backend.describe(args.device)}\npopxl: {popxl.__file__}\n")
    jobs: dict[str, Any] = {check.name: lambda check=check: _run(check, args.device) for check in CHECKS}
    jobs["training"] = lambda: _train(args.device)
    jobs["training, sparse"] = lambda: _train(args.device, sparse="table")
    jobs["training, remote"] = lambda: _train(args.device, remote="table")
    failed = 0
    for name, job in jobs.items():
        try:
            job()
            print(f"ok      {name}", flush=True)
        except Exception:
            failed += 1
            print(f"FAILED  {name}\n{traceback.format_exc()}", flush=True)
    print(f"\n{len(jobs) - failed} of {len(jobs)} checks passed")
    return int(failed > 0)
