"""Every op and its derivatives build on the emulator's PopXL. It needs neither JAX nor torch, so it runs on 3.8."""

import numpy as np
import pytest

import pag_ipu as pag
from pag_ipu import ops
from pag_ipu.cli import selftest, transformer
from pag_ipu.emulator import inspect
from tests.graphs import executable_of, step_of
from tests.ops import harness, table

pytestmark = pytest.mark.emulator_only("it checks graphs without making a session")
ROWS = table.rows_in_ci(["linalg.cholesky", "linalg.solve", "linalg.eigh"])


@pytest.mark.parametrize("row", ROWS, ids=lambda row: row.name)
def test_op_and_its_derivatives_build(row):
    case = harness.cases_of(row)[0]
    for dtype in ("float32", "float16"):
        executable = executable_of(
            lambda xs: harness.our_derivatives(case.ours, xs), harness.in_dtype(case.arrays, dtype)
        )
        inspect.check(executable.ir)
        assert executable.outputs


@pytest.mark.parametrize("check", selftest.CHECKS, ids=lambda check: check.name)
def test_the_self_tests_build(check):
    inspect.check(executable_of(check.function, np.asarray(check.argument), replicas=check.replicas).ir)


def test_collectives_and_a_training_step_build():
    def loss(params, tokens):
        rows = ops.sharded_gather(params["extra"], tokens)
        mixed = ops.reduce_scatter(ops.broadcast(ops.all_to_all(ops.all_gather(rows))))
        return transformer.loss(params["model"], tokens, heads=2) + ops.mean(mixed)

    params = {"model": transformer.initial(1, 8, 4), "extra": np.ones((256, 2))}
    options = {"sharded": "extra", "remote": "extra", "accumulate": 2, "dtype": np.float16, "shard_optimizer": True}
    trainer = pag.Trainer(loss, params, pag.optim.LAMB(max_grad_norm=1), replicas=2, **options)
    inspect.check(step_of(trainer, np.zeros((4, 5), int)).ir)
    assert trainer.report().flops["backward"] == 2 * trainer.report().flops["forward"]
