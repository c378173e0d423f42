import numpy as np
import pytest

import pag_ipu as pag
from pag_ipu import ops, popxl


def along(function):
    return lambda x: pag.jvp(function, [x], [1.0])[1]


def test_every_mix_of_modes_at_third_order_and_no_confused_perturbations():
    modes = (pag.grad, along)

    def program(x):
        third = [a(b(c(lambda x: x * ops.exp(x))))(x) for a in modes for b in modes for c in modes]
        return third, [a(lambda x, b=b: x * b(lambda y: x + y)(x))(x) for a in modes for b in modes]

    third, nested = pag.compile(program)(0.5)
    np.testing.assert_allclose(third, 3.5 * np.exp(0.5), rtol=1e-6)
    assert nested == [1] * 4


def test_trees_aux_unused_arguments_jacobians_and_hessians():
    def program(x, unused):
        gradients, aux = pag.grad(lambda p, u: (ops.sum(p["x"] ** 2), p["x"] + 1), (0, 1), True)({"x": x}, unused)
        cubes = lambda x: x[0] * x[1] ** 3  # noqa: E731
        return gradients, aux, pag.jacobian(lambda x: x * x[0])(x), pag.hessian(cubes)(x), pag.hvp(cubes, [x], [x])

    (by_name, zeros), aux, jacobian, hessian, (product,) = pag.compile(program)(np.float32([1, 2]), np.ones(3))
    assert (by_name["x"].tolist(), zeros.tolist(), aux.tolist()) == ([2, 4], [0] * 3, [2, 3])
    assert (jacobian.tolist(), hessian.tolist(), product.tolist()) == ([[2, 0], [2, 1]], [[0, 12], [12, 12]], [24, 36])


def product_and_sum(a, b, c, *, scale):
    return a * b * scale, a + c


def test_custom_op_with_groups_statics_and_second_order():
    def for_both(g, out, a, b, c, scale):
        return g[0] * b * scale + g[1], g[0] * out[0] / b

    def never_needed(*arguments, scale):
        raise AssertionError

    op = pag.custom_op(product_and_sum, {(0, 1): for_both, 2: never_needed})

    def loss(x):
        return op(x, x * x, 1.0, scale=2.0)[0]

    assert pag.compile(lambda x: [pag.grad(loss)(x), pag.grad(pag.grad(loss))(x)])(3.0) == [54, 36]
    with pytest.raises(NotImplementedError, match="'product_and_sum' has none"):
        pag.compile(along(loss))(3.0)


@pytest.mark.parametrize(
    "rules, words",
    [
        ({0: None, 1: None}, "no rule for input 2"),
        ({(0, 1): None, (1, 2): None}, "disjoint"),
        ({(0, 1, 2, 3): None}, "takes 3"),
    ],
)
def test_groups_must_cover_each_input_once(rules, words):
    with pytest.raises(ValueError, match=words):
        pag.custom_op(product_and_sum, rules)


def test_a_custom_op_may_have_the_name_of_one_of_ours():
    def matmul(a, b):
        return a * b

    op = pag.custom_op(matmul, {0: None, 1: lambda g, out, a, b: g * a})
    xs, weight = np.arange(8.0).reshape(2, 2, 2), np.float32([[1, 2], [3, 4]])
    found = pag.compile(lambda xs, w: pag.scan(lambda carry, x: (carry, op(x, w)), (), xs)[1])(xs, weight)
    np.testing.assert_array_equal(found, xs * weight)


def test_a_straight_through_estimator():
    rounded = pag.custom_vjp(lambda x: ops.round(x), {0: lambda g, out, x: g})
    assert pag.compile(pag.value_and_grad(lambda x: rounded(x) ** 2))(2.6) == (9, 6)


def sine(rule):
    return pag.custom_op(lambda x: popxl.ops.sin(x), {0: rule}, lambda tangents, out, x: tangents[0] * ops.cos(x))


POINT = np.random.default_rng(0).normal(size=(3, 3))


@pytest.mark.parametrize(
    "function, words",
    [
        (sine(lambda g, out, x: g * ops.cos(x) * 1.01), "input 0, reverse mode, order 1"),
        (sine(lambda g, out, x: (g * ops.cos(x)).T), "input 0, reverse mode, order 1"),
        (sine(lambda g, out, x: g * ops.stop_gradient(ops.cos(x))), "input 0, reverse over reverse mode, order 2"),
        (
            pag.custom_vjp(lambda x: x * 2, {0: lambda g, out, x: g * 2}, lambda tangents, out, x: tangents[0] * 2.02),
            "input 0, forward mode, order 1",
        ),
    ],
)
def test_check_grads_catches(function, words):
    with pytest.raises(AssertionError, match=words):
        pag.check_grads(function, [POINT])


@pytest.mark.parametrize(
    "function, args",
    [
        (sine(lambda g, out, x: g * ops.cos(x)), [POINT]),
        *[
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                (
                    lambda p, labels: ops.cross_entropy(ops.layer_norm(p["x"] @ p["w"]), labels),
                    [{"x": POINT, "w": POINT.T}, [0, 2, 1]],
                ),
                (lambda x: (ops.log(x) + 1000, ops.dropout(x * x, 0.5)), [np.float32([1e-3, 2e-3, 5e-3])]),
                (lambda x: ops.exp(x * 10) / 1e6, [POINT]),
                (ops.sin, [POINT * 100]),
                (lambda x, unused: x * 3, [0.0, POINT]),
            ]
        ],
    ],
)
def test_check_grads_passes_right_rules(function, args):
    assert pag.check_grads(function, args) is None
