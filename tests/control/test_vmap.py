"""`pag.vmap` with loops, branches, rules, replicas and randomness. The op table has it for single ops."""

import random

import numpy as np
import optree
import pytest

import pag_ipu as pag
from pag_ipu import ops, popxl
from pag_ipu.emulator import inspect
from tests.control import unrolled
from tests.control.test_random_loops import MEMORY, SHAPE, RandomFunction
from tests.graphs import executable_of, live_ops

RNG = np.random.default_rng(0)


def looped(fn, in_axes=0):
    """What `vmap` must equal, for axes of 0 and None."""

    def mapped(*args):
        axes = in_axes if isinstance(in_axes, tuple) else (in_axes,) * len(args)
        size = next(len(x) for x, axis in zip(args, axes) if axis == 0)
        rows = [fn(*[x if axis is None else x[i] for x, axis in zip(args, axes)]) for i in range(size)]
        return optree.tree_map(lambda *parts: ops.stack(parts), *rows)

    return mapped


def assert_like_a_loop(program, *args, tolerance=2e-5, **options):
    """`program(vmap, *args)` gives the same with either."""
    found, expected = pag.compile(lambda *args: [program(each, *args) for each in (pag.vmap, looped)], **options)(*args)
    unrolled.assert_trees_close(found, expected, tolerance)
    return found


def test_axes_nest_as_the_arguments_do():
    def fn(pair, word, *, scale):
        assert word == "static"
        return {"product": pair["a"] * pair["b"] * scale, "shared": pair["b"], "constant": 2.0}

    def program(a, b, scale):
        mapped = pag.vmap(fn, [{"a": -1, "b": None}, None], {"product": 1, "shared": None, "constant": 0})
        empty = pag.vmap(ops.exp)(a[:0]), pag.jacobian(lambda a: a[:0])(a)
        return mapped({"a": a, "b": b}, "static", scale=scale), empty, pag.vmap(lambda: b, axis_size=4)()

    a, b, scale = RNG.normal(size=(2, 3)), RNG.normal(size=2), RNG.normal(size=3)
    expected = {"product": a * b[:, None] * scale, "shared": b, "constant": np.full(3, 2)}
    empty = np.zeros((0, 3)), np.zeros((0, 3, 2, 3))
    unrolled.assert_trees_close(pag.compile(program)(a, b, scale), (expected, empty, np.tile(b, (4, 1))))


@pytest.mark.parametrize(
    "function, words",
    [
        (lambda x: pag.vmap(ops.add)(x, x.T), r"args\[0\] has 2, args\[1\] has 3"),
        (lambda x: pag.vmap(ops.add)(x, 1.0), r"args\[1\] is float32\[\], which has no axis 0; to share it"),
        (lambda x: pag.vmap(ops.add, (0,))(x, x), "does not nest as args does"),
        (lambda x: pag.vmap(ops.exp, None)(x), "no argument is mapped"),
        (lambda x: pag.vmap(ops.exp, "0")(x), "holds integers and None"),
        (lambda x: pag.vmap(ops.exp, 0, None)(x), "depends on the element"),
        (lambda x: pag.vmap(ops.exp, 0, 2)(x), "out_axes has 2"),
        (lambda x: pag.vmap(lambda row: ops.add_to(x, row))(x), "cannot write to a tensor from outside"),
        (lambda x: pag.jacobian(ops.exp, chunk_size=0)(x), "chunk_size is 0"),
    ],
)
def test_bad_input_names_the_argument_and_the_line(function, words):
    with pytest.raises((TypeError, ValueError), match=words + r".*test_vmap.py:\d+"):
        pag.compile(function)(np.ones((2, 3)))


def test_it_nests_with_itself_and_both_modes():
    def program(vmap, w, xs):
        def loss(w, x):
            return ops.tanh(x @ w).sum() * x[0]

        def inside(w, x):
            return pag.jvp(lambda x: pag.grad(loss)(w, x), (x,), (x * x,))[1]

        def total(w):
            return ops.sin(vmap(vmap(inside, (None, 0)), (0, None))(w, xs)).sum()

        return pag.value_and_grad(total)(w), pag.jvp(total, (w,), (w * w,))[1]

    assert_like_a_loop(program, RNG.normal(size=(2, 3, 2)), RNG.normal(size=(2, 3)))


@pytest.mark.emulator_only("it looks inside the program")
def test_the_number_of_ops_does_not_depend_on_the_batch():
    def loss(w, table, x, label):
        hidden = ops.dropout(ops.layer_norm(x @ w + table[label]), 0.5)
        return ops.cross_entropy(pag.cond(label > 0, pag.checkpoint(ops.tanh), ops.exp, hidden), label)

    def built(size):
        arguments = np.ones((4, 3)), np.ones((3, 3)), np.ones((size, 4)), np.ones(size, int)
        return executable_of(pag.vmap(pag.grad(loss, (0, 1)), (None, None, 0, 0)), *arguments)

    assert len(inspect.list_ops(built(2).ir)) == len(inspect.list_ops(built(200).ir))
    assert "repeat" not in {op.kind for op in live_ops(built(2))}


@pytest.mark.slow
def test_the_side_not_taken_leaks_no_nan_and_trips_no_check():
    def one(w, x, index):
        first = pag.cond(x[0] > 0, lambda: (ops.log(x) @ w).sum() * w[index, 0], lambda: (ops.sqrt(-x) @ w).sum())
        never = pag.cond(x[0] > 99, lambda: (ops.log(-abs(x)) @ w).sum() + w[index + 9, 0], lambda: x[0])
        # A step past the exit would take the root of a negative number.
        (_, total), _, _ = pag.while_loop(
            lambda c: c[0][0] > 0, lambda c: (c[0] - 1, c[1] + (ops.sqrt(c[0]) @ w).sum()), (x, 0.0), 4
        )
        return first + never + total

    def program(vmap, w, xs, indices):
        outside = pag.value_and_grad(lambda w, xs: vmap(one, (None, 0, 0))(w, xs, indices).sum(), (0, 1))(w, xs)
        return outside, vmap(pag.grad(one, (0, 1)), (None, 0, 0))(w, xs, indices)

    xs = np.array([[-1.0, -2], [0.5, 3], [2.5, 4]])
    assert_like_a_loop(program, RNG.normal(size=(2, 2)), xs, np.array([7, 1, 0]), debug_nans=True)


def test_a_fault_of_one_element_is_reported():
    compiled = pag.compile(pag.vmap(lambda x, i: ops.log(x[i])), debug_nans=True)
    assert compiled(np.ones((2, 3)), np.array([0, -3])).tolist() == [0, 0]
    with pytest.raises(IndexError, match="length 3"):
        compiled(np.ones((2, 3)), np.array([3, 0]))
    with pytest.raises(FloatingPointError, match="log"):
        compiled(np.array([[1.0] * 3, [-1] * 3]), np.array([0, 0]))


def _by_norm(g):
    return g / ops.norm(g)


@pytest.mark.slow
def test_custom_rules_and_hooks_see_one_element():
    raw = pag.custom_op(
        lambda x: popxl.ops.sum(x) * x,
        {0: lambda g, out, x: g * x.sum() + (g * x).sum()},
        lambda tangents, out, x: tangents[0] * x.sum() + tangents[0].sum() * x,
    )
    ruled = pag.custom_vjp(
        lambda x, w, i: x * w[i],
        {
            0: lambda g, out, x, w, i: _by_norm(g) * w[i],
            1: lambda g, out, x, w, i: pag.Rows(i.reshape(1), _by_norm(g * x)[None]),
            2: None,
        },
        lambda tangents, out, x, w, i: _by_norm(tangents[0]) + tangents[1][i],
    )

    def one(x, w, i):
        y = ruled(raw(x), w, i)
        y.register_hook(_by_norm)
        return ops.sin(y).sum()

    def program(vmap, xs, ws, ids):
        def total(xs, ws):
            shared = vmap(one, (0, None, 0))(xs, ws[0], ids)
            return (shared * vmap(lambda w: vmap(lambda x: one(x, w, ids[0]))(xs))(ws)).sum()

        inside = vmap(pag.grad(one, (0, 1)))(xs, ws, ids)
        return pag.grad(total, (0, 1))(xs, ws), pag.jvp(total, (xs, ws), (xs * xs, ws))[1], inside

    assert_like_a_loop(program, RNG.normal(size=(2, 3)), RNG.normal(size=(2, 4, 3)), np.array([3, 1]))


def test_rules_and_hooks_on_the_side_not_taken_add_nothing():
    ruled = pag.custom_vjp(lambda x: x, {0: lambda g, out, x: _by_norm(g)})

    def hooked(x):
        y = ops.sin(x)
        y.register_hook(lambda g: g + 1)
        return y

    def one(w, x):
        def side():
            return ruled(x * w) + hooked(x + w) + pag.subgraph(hooked)(x - w)

        return pag.cond(x[0] > 0, side, lambda: x).sum()

    def program(vmap, w, xs):
        return pag.grad(lambda w: vmap(one, (None, 0))(w, xs).sum())(w)

    assert_like_a_loop(program, RNG.normal(size=2), np.array([[1.0, 2], [-1, 3]]))


@pytest.mark.slow
def test_collectives_join_the_same_element_of_each_replica():
    def one(x, table, ids):
        y = ops.all_to_all(x) * ops.all_reduce(x, "max") + ops.all_gather(ops.reduce_scatter(x * x, axis=0), axis=0)
        rows = ops.sharded_gather(table, ids, group=pag.Group())
        return pag.cond(ops.all_reduce(x[0]) > 0, ops.all_reduce, ops.sin, y).sum() * rows.sum()

    def program(vmap, xs, tables, ids):
        def total(xs, tables):
            return (vmap(one)(xs, tables, ids) * vmap(one, (0, None, 0))(xs, tables[0], ids)).sum()

        return pag.value_and_grad(total, (0, 1))(xs, tables)

    xs = RNG.uniform(0.1, 1, (2, 2, 4)) * np.array([[1], [-1]])
    assert_like_a_loop(program, xs, RNG.normal(size=(2, 2, 3, 2)), RNG.integers(6, size=(2, 2, 3)), replicas=2)


@pytest.mark.slow
def test_elements_on_two_ipus():
    def one(x):
        def far(x):
            parts = []
            for ipu, part in enumerate(pag.fan_out(x, [0, 1])):
                with popxl.ipu(ipu):
                    parts.append(ops.sin(part * (ipu + 1)))
            return pag.fan_in(parts, transport="collective")

        return pag.scan(lambda y, _: (pag.cond(y[0] > 0, far, ops.cos, y), None), x, length=2)[0].sum()

    def program(vmap, xs):
        return vmap(pag.grad(one))(xs), pag.grad(lambda xs: vmap(one)(xs).sum())(xs)

    assert_like_a_loop(program, np.array([[1.0, 2], [-1, 3]]))


def test_draws_are_fresh_for_each_element_and_the_same_going_back():
    layer = pag.checkpoint(lambda x: ops.dropout(x, 0.5))

    def noisy(x, go):
        y = pag.cond(go, layer, lambda x: ops.dropout(x, 0.5, seed=pag.next_seed()), x)
        return ops.stack([y, *pag.scan(lambda _, row: (None, layer(row)), None, ops.stack([x, x]))[1]])

    def program(xs, go):
        def mapped(xs):
            return pag.vmap(pag.vmap(noisy), (0, None))(xs, go)

        ys, pull_back = pag.vjp(mapped, xs)
        inside = pag.vmap(pag.grad(lambda x: (layer(x) * x).sum()))(xs[0])
        y, jacobian = pag.jacobian(lambda x: (layer(x),) * 2, has_aux=True)(xs[0, 0])[::-1]
        return ys, pull_back(ops.ones_like(ys))[0], inside, y, jacobian

    compiled = pag.compile(program, replicas=2)
    calls = [compiled(np.ones((2, 2, 3, 64)), np.array([[False, True, True]] * 2)) for _ in range(2)]
    masks = np.concatenate([call[place].reshape(-1, 64) > 0 for call in calls for place in (0, 2)])
    assert len(np.unique(masks, axis=0)) == len(masks) and abs(masks.mean() - 0.5) < 0.03
    ys, gradient, inside, y, jacobian = calls[0]
    np.testing.assert_array_equal(gradient, ys.sum(3))
    assert set(inside.ravel()) == {0, 4}
    np.testing.assert_array_equal(jacobian[0], np.diag(y[0]))


@pytest.mark.emulator_only("it looks inside the program")
def test_each_distribution_is_one_draw_that_differs_by_element():
    def draws(x):
        return [
            pag.random.normal(8, x),
            pag.random.uniform(8, x),
            pag.random.randint(8, 0, 1000),
            pag.random.bernoulli(x + 0.5, 64),
            pag.random.categorical(ops.full((16, 9), x)),
            pag.random.permutation(20),
        ]

    mapped, x = pag.vmap(pag.vmap(draws)), np.zeros((2, 3))
    assert [len(np.unique(each.reshape(6, -1), axis=0)) for each in pag.compile(mapped)(x)] == [6] * 6
    assert "repeat" not in {op.kind for op in live_ops(executable_of(mapped, x))}


@pytest.mark.slow
def test_long_attention():
    def program(vmap, queries, key):
        def loss(query, key):
            return ops.sin(ops.attention(query, key, key, is_causal=True)).sum()

        return vmap(pag.grad(loss, (0, 1)), (0, None))(queries, key)

    def dropped(value):
        y, pull_back = pag.vjp(lambda value: ops.attention(value * 0, value * 0, value, dropout_p=0.5), value)
        return y.sum(), pull_back(ops.ones_like(y))[0].sum()

    assert_like_a_loop(program, RNG.normal(size=(2, 258, 4)), RNG.normal(size=(258, 4)))
    forward, backward = pag.compile(pag.vmap(dropped))(np.ones((3, 258, 2)))
    np.testing.assert_allclose(forward, backward, rtol=1e-5)
    assert len(set(forward)) == 3


@pytest.mark.slow
def test_a_remote_sharded_table_with_a_capacity_for_each_element():
    def trained(vmap):
        def loss(table, ids):
            return vmap(lambda i: ops.sin(ops.sharded_gather(table["rows"], i, capacity=2)).sum())(ids).sum()

        table = {"rows": np.arange(16.0).reshape(8, 2)}
        with pag.Trainer(loss, table, pag.optim.SGD(1), replicas=2, sharded="rows", remote="rows") as trainer:
            trainer.step(np.array([[1, 2, 7], [1, 5, 6], [4, 4, 1], [2, 7, 2]]))
            return trainer.params

    unrolled.assert_trees_close(trained(pag.vmap), trained(looped))


@pytest.mark.slow
def test_stages_and_writes():
    def one(weights, x, place):
        with pag.stage(0):
            h = ops.tanh(x @ weights[0])
            h[place] += 1
        with pag.stage(1):
            return pag.cond(place > 0, lambda: ops.sin(h @ weights[1]).sum(), h.sum)

    def program(vmap, weights, xs, places):
        outside = pag.grad(lambda weights: vmap(one, (None, 0, 0))(weights, xs, places).sum())(weights)
        return outside, vmap(pag.grad(one), (None, 0, 0))(weights, xs, places)

    assert_like_a_loop(program, list(RNG.normal(size=(2, 3, 3))), RNG.normal(size=(2, 3)), np.array([0, 2]))


def test_one_seed_gives_one_mask():
    def program(vmap, xs, seeds):
        def one(x, seed):
            return ops.dropout(x, 0.5, seed=seed)

        return vmap(one)(xs, seeds), vmap(one, (0, None))(xs, seeds[0])

    assert_like_a_loop(program, np.ones((3, 16)), np.uint32([[1, 2], [3, 4], [1, 2]]))


@pytest.mark.parametrize("chunk_size", [None, 4])
def test_jacobians_in_chunks(chunk_size):
    def program(x):
        jacobian = pag.jacobian(lambda x: ops.outer(x, x[:2]), chunk_size=chunk_size)(x)
        return jacobian, pag.hessian(lambda x: x.sum() ** 3, chunk_size=chunk_size)(x)

    x, eye = RNG.normal(size=5), np.eye(5)
    expected = np.einsum("ik,j->ijk", eye, x[:2]) + np.einsum("i,jk->ijk", x, eye[:2])
    unrolled.assert_trees_close(pag.compile(program)(x), (expected, np.full((5, 5), 6 * x.sum())))


def test_chunks_bound_the_memory_of_a_jacobian():
    def peak(chunk_size):
        jacobian = pag.jacobian(
            lambda x: ops.sin(ops.outer(np.arange(64), ops.tile(x, 100))).sum(1), chunk_size=chunk_size
        )
        return pag.compile(jacobian).report(np.ones(2)).peak_bytes[0]

    assert peak(4) * 8 < peak(None)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"dtype": "float16", "loss_scale": 8}, {"remote": ["table"]}], ids=str)
def test_a_sparse_table_trains_as_without_vmap(options):
    def trained(vmap):
        def loss(params, ids):
            def one(params, i):
                return pag.cond(i > 1, lambda: (params["table"][i] ** 2).sum(), lambda: params["table"][i * 0].sum())

            return vmap(one, (None, 0))(params, ids).astype("float32").sum()

        with pag.Trainer(loss, {"table": np.ones((6, 2))}, pag.optim.Adam(0.1), sparse=["table"], **options) as trainer:
            trainer.step(np.array([1, 4, 4]))
            return trainer.params

    found = trained(pag.vmap)
    unrolled.assert_trees_close(found, trained(looped))
    assert np.flatnonzero(found["table"][:, 0] != 1).tolist() == [0, 4]


def check_random_program(seed, depth):
    """Each element starts its counters elsewhere, so the elements take other branches and stop at other steps."""
    rng, size = np.random.default_rng(seed), 3
    axes = tuple(0 if mapped else None for mapped in [True, *(rng.random(3) < 0.5), seed % 4 != 3])

    def loss(a, b, weight, table, index):
        function, rng = RandomFunction(pag, MEMORY[seed % 4], weight, table), random.Random(seed)
        kinds = [function.scan, function.cond, function.while_loop, function.loop, function.call]
        first, second = kinds[seed % 5](rng, a, b, [a * b], index, depth)
        stopped = pag.while_loop(lambda c: c[1] < 2, lambda c: (ops.sin(c[0] @ weight), c[1] + 1), (second, index), 3)
        return ops.sum(first * first + stopped[0][0])

    def one(*args):
        value, gradients = pag.value_and_grad(loss, (0, 1, 2, 3))(*args)
        return value, gradients, pag.jvp(lambda *floats: loss(*floats, args[4]), args[:4], args[:4])[1]

    def program(*args):
        def total(*floats):
            return pag.vmap(loss, axes)(*floats, args[4]).sum()

        outside = pag.grad(total, (0, 1, 2, 3))(*args[:4]), pag.jvp(total, args[:4], args[:4])[1]
        return pag.vmap(one, axes)(*args), outside

    args = [*[rng.uniform(-0.8, 0.8, (size, *shape)) for shape in (SHAPE, SHAPE, (3, 3), (4, 3))], np.arange(size)]
    plain = pag.compile(one)
    rows = [plain(*[x[0 if axis is None else i] for x, axis in zip(args, axes)]) for i in range(size)]
    _, gradients, tangents = inside = optree.tree_map(lambda *parts: np.stack(parts), *rows)
    outside = tuple(g.sum(0) if axis is None else g for g, axis in zip(gradients, axes)), tangents.sum()
    found = pag.compile(program)(*[x[0] if axis is None else x for x, axis in zip(args, axes)])
    unrolled.assert_trees_close(found, (inside, outside), 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(5))
def test_random_programs_equal_a_loop(seed):
    check_random_program(seed, depth=int(seed == 2))
