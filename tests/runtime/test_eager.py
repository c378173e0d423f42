"""Values outside any program, under `pag.eager`, and from `ops.print`."""

import math

import numpy as np
import pytest

import pag_ipu as pag
from pag_ipu import ops


def test_ops_and_derivatives_run_at_once_on_arrays():
    x, seen = np.array([1.0, 2.0]), []

    def cube(x):
        seen.append(repr(x))
        return (x**3).sum() if x[0] > 0 else x.sum()

    assert type(ops.square(x)) is np.ndarray and ops.square(x).tolist() == [1, 4]
    assert pag.grad(cube)(x).tolist() == [3, 12] and pag.grad(cube)(-x).tolist() == [1, 1]
    assert seen[0] == "Tensor([1., 2.], float32[2], requires_grad=True)"
    noisy, pull_back = pag.vjp(lambda x: x * pag.random.uniform(2), x)
    assert pull_back(x)[0].tolist() == noisy.tolist() != (x * pag.random.uniform(2)).tolist()
    with pytest.raises(IndexError, match="gather: .*test_eager.py"):
        ops.gather(x, pag.compile(lambda: 2)())
    for lossy, words in (
        (lambda x: ops.sum([x[0], x[1]]), "ops.stack"),
        (lambda x: x[0] * math.exp(x[1]), "no gradient"),
    ):
        with pytest.raises(TypeError, match=words):
            pag.grad(lossy)(x)


def test_an_eager_trainer_sees_each_step_and_ends_where_a_compiled_one_does():
    seen, gradients = [], []

    def loss(w, x, looks):
        def step(h, row):
            h = pag.cond(row > 0, lambda: ops.dropout(h * w, 0.5), lambda: h + pag.random.uniform(2))
            seen.extend([float(row)] if looks else [])
            return h, h

        w.register_hook(lambda g: gradients.append(g.numpy()) if looks else None)
        h, hs = pag.scan(pag.checkpoint(step), ops.ones(2), x)
        h, _, _ = pag.while_loop(lambda h: h.sum() < 9, lambda h: h + w + pag.random.uniform(2), h, 8)
        total = (h + hs.sum() + pag.random.uniform(2)).mean()
        seen.extend([total] if looks else [])
        return total

    x = np.array([1.0, -2, 3, 4, -5, 6, 7, 8])
    compiled, eager = (
        pag.Trainer(
            lambda w, x, looks=looks: loss(w, x, looks), np.ones(2), pag.optim.SGD(0.01), accumulate=2, offload="*"
        )
        for looks in (False, True)
    )
    first, wanted = compiled.gradients(x[:4]), compiled.steps(2, x)
    with pag.eager():
        np.testing.assert_allclose(eager.steps(2, x), wanted, 1e-6)
    np.testing.assert_allclose(eager.params, compiled.params, 1e-6)
    assert [each for each in seen if type(each) is float] == x.tolist()
    # Tensors that were kept still have the values of their own step.
    np.testing.assert_allclose(np.mean([float(seen[2]), float(seen[5])]), wanted[0], 1e-6)
    np.testing.assert_allclose(np.mean(gradients[:2], 0), first, 1e-6)


def test_an_eager_function_moves_its_state_on_and_follows_python_branches():
    def count(total, x):
        _, outputs, steps, _ = pag.loop(lambda i, c: (c, (i * 1, i, i), i < 1), (), 3, ("sum", "all", "last"))
        return (outputs, steps, pag.switch(steps, [ops.neg, ops.abs], x)), total + (x if x > 0 else 0)

    with pag.eager(), pag.compile(count, state=0.0) as counting:
        (total, stack, last), steps, size = [counting(x) for x in (2.0, 3.0, -7.0)][-1]
        assert (counting.state, total, stack.tolist(), last, steps, size) == (5, 1, [0, 1, 0], 1, 2, 7)
        with pytest.raises(ValueError, match="one replica"):
            pag.compile(ops.neg, replicas=2)(np.ones(2))


@pytest.mark.emulator_only("Poplar lays its lines out in its own way")
def test_print_runs_once_for_each_step_and_branch_under_derivatives(capfd):
    def step(h, x):
        ops.print(h, "h")
        return pag.cond(x > 1, lambda: ops.print(h * x, "taken"), lambda: pag.checkpoint(ops.print)(h, "kept")), None

    def f(xs):
        return pag.scan(step, 1.0, pag.vmap(lambda x: ops.print(x, "all"))(xs))[0]

    with pag.compile(pag.grad(f)) as run:
        assert run(np.array([1.0, 2, 3])).tolist() == [0, 3, 2]
    lines = capfd.readouterr().err.replace(".", "").splitlines()
    assert lines == ["all: [1 2 3]", "h: 1", "kept: 1", "h: 1", "taken: 2", "h: 2", "taken: 6"]
