"""Check values, gradients and our assumptions on the SDK or the emulator, and write a report to send to us."""

from __future__ import annotations

import argparse
import functools
import importlib.metadata
import json
import os
import platform
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path
from typing import Any, Callable, NamedTuple

import numpy as np

import pag_ipu as pag
from pag_ipu import Tensor, backend, ops, popxl, storage
from pag_ipu.cli.probes import PROBES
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


JOBS: dict[str, Callable[[str], None]] = {
    **{check.name: functools.partial(_run, check) for check in CHECKS},
    "training": _train,
    "training, sparse": functools.partial(_train, sparse="table"),
    "training, remote": functools.partial(_train, remote="table"),
}


def _checked(name: str, device: str) -> dict[str, Any]:
    try:
        JOBS[name](device)
    except Exception:
        return {"name": name, "passed": False, "error": traceback.format_exc()}
    return {"name": name, "passed": True}


def _probed(name: str, device: str, seconds: float) -> dict[str, Any]:
    subject, assumed, relied_on, _ = PROBES[name]
    verdict = "unsettled"
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder, "result")
        command = [sys.executable, "-m", "pag_ipu.cli.probes", name, device, str(result)]
        try:
            child = subprocess.run(command, capture_output=True, timeout=seconds, env={**os.environ, "TMPDIR": folder})
            observed = f"ended with status {child.returncode}: {child.stderr.decode(errors='replace')[-2000:].strip()}"
        except subprocess.TimeoutExpired:
            observed = f"did not end within {seconds:g} s"
        if result.exists():
            observed = result.read_text(encoding="utf-8")
            verdict = "agrees" if observed.startswith(assumed) else "differs"
    return {
        "name": name,
        "subject": subject,
        "assumed": assumed,
        "observed": observed,
        "verdict": verdict,
        "relied_on": relied_on,
    }


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", choices=DEVICES[1:], help="by default, IPUs if there are any")
    parser.add_argument(
        "--json", type=Path, default="pag-ipu-selftest.json", metavar="FILE", help="default: %(default)s"
    )
    parser.add_argument("--time-limit", type=float, default=600, metavar="SECONDS", help="for each probe; default: 600")
    parser.add_argument("--only", nargs="+", choices=[*JOBS, *PROBES], metavar="NAME", help="these checks and probes")


def main(args: argparse.Namespace) -> int:
    device = args.device or backend.default_device()
    system = {
        "pag_ipu": importlib.metadata.version("pag_ipu"),
        "python": platform.python_version(),
        "numpy": np.__version__,
        "system": platform.platform(),
        "backend": backend.describe(device),
        "popxl": popxl.__file__,
    }
    checks: list[dict[str, Any]] = []
    probes: list[dict[str, Any]] = []

    def save() -> None:
        """After each result, since the next may end the process."""
        storage.write_text(args.json, json.dumps({**system, "checks": checks, "probes": probes}, indent=2) + "\n")

    try:
        backend.require_device(device)
        if not 0 < args.time_limit <= 1e6:
            raise ValueError(f"--time-limit must be a positive number of seconds, not {args.time_limit:g}")
        save()
    except (OSError, ValueError) as error:
        print(f"pag-ipu selftest: {error}", file=sys.stderr)
        return 2
    print(*[f"{key}: {value}" for key, value in system.items()], "", sep="\n")

    for name in [name for name in JOBS if name in (args.only or JOBS)]:
        checks.append(check := _checked(name, device))
        print(f"ok      {name}" if check["passed"] else f"FAILED  {name}\n{check['error']}", flush=True)
        save()
    passed = sum(check["passed"] for check in checks)
    print(f"\n{passed} of {len(checks)} checks passed\n")

    for name in [name for name in PROBES if name in (args.only or PROBES)]:
        probes.append(probe := _probed(name, device, args.time_limit))
        print(
            "{verdict:9} {name}: {subject}\n          assumed:  {assumed}\n          observed: {observed}".format(
                **probe
            ),
            flush=True,
        )
        save()
    broken = [probe["name"] for probe in probes if probe["relied_on"] and probe["verdict"] == "differs"]
    print(
        f"\n{sum(probe['verdict'] == 'agrees' for probe in probes)} of {len(probes)} probes agree with what we assumed"
    )
    if broken:
        print(f"FAILED  the library relies on: {', '.join(broken)}")
    if device != "ipu_hw" or backend.NAME == "emulator":
        print("Only the Poplar SDK with --device ipu_hw settles what an IPU does.")
    print(f"The report is in {args.json}")
    return int(passed < len(checks) or bool(broken))
