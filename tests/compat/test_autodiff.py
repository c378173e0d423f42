"""What `transforms.autodiff` promises of its graphs, how it crosses replicas and IPUs, and what it refuses."""

import subprocess
import sys

import numpy as np
import pytest

import pag_ipu as pag
from pag_ipu.emulator import inspect, popxl
from pag_ipu.emulator.popxl.errors import popart_exception
from tests.compat.harness import autodiff, gradients, graph_of, ops, weights_like
from tests.emulator.graphs import build, floats, i32, run

pytestmark = pytest.mark.emulator_only("the SDK has an autodiff of its own")

Fwd, FwdGrad = popxl.transforms.ExpectedConnectionType
collectives = ops.collectives
X, W = floats(2, 4), floats(4, 4, seed=1)


@pytest.fixture
def x():
    with popxl.Ir().main_graph:
        yield popxl.variable(X, name="x")


def layer(x, w):
    return ops.tanh(x @ w)


def test_connections_are_in_the_order_asked_for(x):
    graph = graph_of(lambda a, b: (ops.sin(a * b), a + b), x, x)
    (a, b), outputs = graph.inputs, graph.outputs
    earlier = ops.call_with_info(graph, x, y := ops.exp(x))
    with popxl.name_scope("elsewhere"), popxl.io_tiles():
        info = autodiff(graph, outputs[::-1], [b, a])

    assert info.forward_graph == graph and info.outputs == (b, a) and info.inputs[:2] == outputs[::-1]
    assert [c.connection_type for c in info.expected_inputs] == [FwdGrad, FwdGrad, Fwd, Fwd, Fwd]
    assert [t.spec for t in info.graph.inputs] == [t.spec for t in info.inputs]
    assert [(t.name, t.tile_set) for t in info.graph.outputs] == [(f"Gradient___{n}", "compute") for n in "ba"]
    # The product is saved, and a call that was made before gives it too.
    assert graph.outputs[:2] == outputs and len(graph.outputs) == len(earlier.outputs) == 3
    saved = info.inputs_dict(earlier)
    assert list(saved) == list(info.graph.inputs[2:]) and set(saved.values()) == {x, y, earlier.outputs[2]}

    call = ops.call_with_info(info.graph, x, x, inputs_dict=saved)
    assert info.fwd_graph_ins_to_grad_parent_outs(call) == dict(zip([b, a], call.outputs))
    assert info.fwd_parent_ins_to_grad_parent_outs(earlier, call) == dict(zip([y, x], call.outputs))
    with pytest.raises(TypeError, match="does not match"):
        info.inputs_dict(call)


def test_only_what_the_required_gradients_read_is_saved(x):
    graph = graph_of(lambda a, b: ops.sin(ops.exp(a)) + 2 * b, x, x)
    info = autodiff(graph, grads_required=graph.inputs[1:])
    assert len(graph.outputs) == len(info.graph.inputs) == 1


def test_a_callee_is_differentiated_once_and_can_be_supplied(x):
    w = popxl.variable(W)
    inner = graph_of(layer, x, w)
    first, second = (graph_of(lambda a, b: ops.call(inner, ops.call(inner, a, b)[0], b)[0], x, w) for _ in range(2))
    infos = autodiff(first, return_all_grad_graphs=True)
    outputs = inner.outputs
    again = autodiff(second, called_graphs_grad_info={inner: infos[inner]}, return_all_grad_graphs=True)
    assert list(infos) == [inner, first] and again[inner] is infos[inner] and inner.outputs == outputs
    assert infos[first].graph.called_graphs == again[second].graph.called_graphs == (infos[inner].graph,)


def test_values():
    def program(x, w, n):
        # A supplied gradient graph decides: this one leaves the weights out.
        inner = graph_of(layer, x, w)
        supplied = {inner: autodiff(inner, grads_required=inner.inputs[:1])}
        _, frozen = gradients(lambda a, b: ops.call(inner, a, b)[0] @ b, x, w, called_graphs_grad_info=supplied)

        middle = []
        graph = graph_of(lambda a: middle.append(a * 3) or middle[0] * middle[0], x)
        info = autodiff(graph, grads_required=middle)
        (of_middle,) = ops.call(info.graph, x, inputs_dict=info.inputs_dict(ops.call_with_info(graph, x)))

        graph = graph_of(lambda a: a * a + a, n)
        info = autodiff(graph)
        (of_integers,) = ops.call(info.graph, n, inputs_dict=info.inputs_dict(ops.call_with_info(graph, n)))

        # Our own ops, whose tuned kernels must keep their outputs.
        _, (of_ours,) = gradients(lambda a: pag.ops.softmax(pag.ops.layer_norm(a)).unwrap(), x)
        tape = pag.Tape()
        leaf = tape.wrap(x, requires_grad=True)
        (by_tape,) = tape.gradients(pag.ops.softmax(pag.ops.layer_norm(leaf)), [leaf], weights_like(X.shape))
        return *frozen, of_middle, of_integers, of_ours, by_tape.unwrap()

    dx, dw, of_middle, of_integers, of_ours, by_tape = run(program, X, W, i32(2, -3))
    hidden, g = np.tanh(X @ W), weights_like(X.shape)
    np.testing.assert_allclose(dx, (g @ W.T * (1 - hidden**2)) @ W.T, atol=1e-5)
    np.testing.assert_allclose(dw, hidden.T @ g, atol=1e-5)
    np.testing.assert_allclose(of_middle, 6 * X * X, atol=1e-5)
    assert of_integers.tolist() == [10, 15]
    np.testing.assert_allclose(of_ours, by_tape, atol=1e-6)


def test_gathering_and_slicing_undo_each_other_with_no_sum():
    def program(x, odd):
        group = popxl.gir().replica_grouping(stride=2)
        shard = collectives.replica_sharded_slice(odd, group)
        cases = [
            (lambda a: collectives.replicated_all_gather(a, 1, group), x),
            (lambda a: collectives.replicated_all_gather(a, 0, group, "new_axis"), x),
            (lambda a: collectives.replicated_all_gather(a * 2, group=group), shard),
            (lambda a: collectives.replicated_slice(a, 1, group), x),
            (lambda a: collectives.replicated_slice(a, 0, group), x),
            (lambda a: collectives.replica_sharded_slice(a, group), odd),
        ]
        return [gradients(function, t)[1][0] for function, t in cases]

    found = run(program, floats(4, 2, 4), floats(4, 3, 3), replicas=4)
    for replica, rank in enumerate([0, 0, 1, 1]):
        expected = [
            np.split(weights_like((2, 8)), 2, 1)[rank],
            weights_like((2, 2, 4))[rank],
            2 * np.append(weights_like((3, 3)), 0).reshape(2, 5)[rank],
            np.tile(weights_like((2, 2)), 2),
            np.tile(weights_like(4), (2, 1)),
            np.tile(weights_like(5), 2)[:9].reshape(3, 3),
        ]
        for a, b in zip(found, expected):
            np.testing.assert_array_equal(a[replica], b)


def test_reductions_between_ipus():
    def squares(reduce):
        def function(*xs):
            outputs = []
            for ipu, total in enumerate(reduce(list(xs), [0, 1])):
                with popxl.ipu(ipu):
                    outputs.append(total * total)
            return outputs

        return function

    def program(x):
        results = []
        for name in ("all_reduce", "all_reduce_identical_inputs", "all_reduce_identical_grad_inputs"):
            _, (first, second) = gradients(squares(getattr(collectives, name)), x, ops.ipu_copy(x, 1))
            assert (first.ipu, second.ipu) == (0, 1)
            results += [first, ops.ipu_copy(second, 0)]
        return results

    g, h = weights_like(X.shape, 0), weights_like(X.shape, 1)
    expected = [4 * (g + h), 4 * (g + h), 2 * (g + h), 2 * (g + h), 4 * g, 4 * h]
    np.testing.assert_allclose(run(program, X), X * expected, rtol=1e-6)


def test_a_gradient_is_printed_on_request(capfd):
    def function(x):
        return ops.print_tensor(ops.print_tensor(x, "quiet"), "loud", print_self=False, print_gradient=True)

    run(lambda x: gradients(function, x)[1], X)
    printed = capfd.readouterr().err
    assert "loud_gradient" in printed and "quiet" in printed and "quiet_gradient" not in printed


def by_reference(a: popxl.TensorByRef):
    return a * 2


def through(function):
    return lambda x: ops.call(graph_of(function, x), x)


def image(x):
    return x.reshape((1, 1, 2, 4))


def values_and_lookups(x):
    values, indices = ops.topk(x.flatten(), 2, 0, True, True)
    return values, ops.gather(x.flatten(), indices)


# Each is refused by itself, and also where another path would hide that a part of the gradient is missing.
WITHOUT_GRADIENT = {
    "reshape_": lambda x: x.reshape_((8,)),
    "transpose_": lambda x: x.T_,
    "scaled_add": lambda x: ops.scaled_add(x, x),
    "ipu_copy": lambda x: ops.ipu_copy(ops.ipu_copy(x, 1, 0), 0),
    "replicated_all_reduce": collectives.replicated_all_reduce,
    "conv_transpose": lambda x: ops.conv_transpose(image(x), image(x)),
    "nll_loss_with_softmax_grad": lambda x: ops.nll_loss_with_softmax_grad(x, popxl.constant([0, 1]))[0],
    "lamb_square": ops.lamb_square,
    "repeat": lambda x: ops.repeat(graph_of(ops.sin, x), 2, x)[0],
    "is a gradient graph": lambda x: ops.call(autodiff(graph_of(ops.sin, x)).graph, x, x)[0],
    "fmod": lambda x: 3 % x,
    "linear": lambda x: ops.interpolate(x, (1, 2), "linear"),
    "other elements": lambda x: ops.interpolate(x, (1, 2), nearest_mode="ceil"),
    "reshape_ at": lambda x: through(lambda a: ops.exp(a.reshape_((8,))))(ops.sin(x))[0],
}


@pytest.mark.parametrize("words", WITHOUT_GRADIENT)
def test_an_op_without_a_gradient_is_named(x, words):
    function = WITHOUT_GRADIENT[words]
    with pytest.raises(popart_exception, match=f"Unable to provide required gradient.*{words}"):
        autodiff(graph_of(function, x))
    with pytest.raises(popart_exception, match=f"silently leave a part out.*{words}"):
        autodiff(graph_of(lambda a: (function(a), a * a), x))
    autodiff(graph_of(lambda a: (function(a.detach()), a * a), x))


def test_a_callees_missing_gradient_matters_only_where_it_is_needed(x):
    inner = graph_of(lambda a, b: (a * b.T_.T, a.T_), x, x)
    outer = graph_of(lambda a, b: ops.call(inner, a, b)[0], x, x)
    assert len(autodiff(outer, grads_required=outer.inputs[:1]).outputs) == 1


def in_place(x):
    x += 1
    return x


REFUSED = {
    "an in-place op": (in_place, "contains a modifying op: add_"),
    "an in-place op in a callee": (through(in_place), "in_place_subgraph.* contains a modifying op"),
    "an in-place op off the path": (lambda x: [ops.relu_(x * 2), x * 3][1:], "modifying op: relu_"),
    "a call by reference": (through(by_reference), "modifying op: call"),
    "a sliced view": (lambda x: ops.slice_(x, 0, 1), "slice_ at .* Use `slice`"),
    "a comparison": (lambda x: (x * 2, ops.greater(x, x)), "greater at .* a gradient reaches it"),
    "a comparison as a condition": (
        lambda x: ops.conditional(ops.equal(x[0, 0], x[0, 1]), graph_of(ops.exp, x), graph_of(ops.sin, x), [x], [x]),
        "equal at .* Detach",
    ),
    "a reduce-scatter": (collectives.replicated_reduce_scatter, "replicated_reduce_scatter at"),
    "batch norm": (lambda x: ops.batch_norm_inference(x, *[x[0]] * 4), "batch_norm_inference at"),
    "such a result in a callee, for an output that the caller ignores": (
        lambda x: through(lambda a: [t + a[0, 0] for t in values_and_lookups(a)])(x)[0],
        "silently.* skips all of topk",
    ),
    "a detached input": (ops.detach, "no provided gradient leads to it"),
    "a result that is used and has no gradient": (values_and_lookups, "silently.* skips all of topk"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_refused(x, name):
    function, words = REFUSED[name]
    graph = graph_of(function, x)
    with pytest.raises(popart_exception, match=words):
        autodiff(graph)


def test_bad_arguments(x):
    middle = []
    inner = graph_of(lambda a: middle.append(a * 2) or ops.exp(middle[0]), x)
    outer = graph_of(lambda a: ops.call(inner, a), x)
    for options, words in [
        ({"grads_required": [x]}, "not a tensor of"),
        ({"grads_provided": outer.outputs * 2}, "twice"),
        ({"called_graphs_grad_info": {inner: autodiff(graph_of(ops.exp, x))}}, "the gradient graph of"),
        ({"called_graphs_grad_info": {inner: autodiff(inner, grads_required=middle)}}, "cannot be connected"),
    ]:
        with pytest.raises(popart_exception, match=words):
            autodiff(outer, **options)
    with pytest.raises(TypeError, match="cannot be constructed"):
        popxl.transforms.GradGraphInfo()


def test_a_branch_keeps_its_outputs():
    def program(x):
        then, otherwise = graph_of(lambda a: ops.sin(a * a), x), graph_of(ops.exp, x)
        gradients(lambda a: ops.conditional(popxl.constant(True), then, otherwise, [a], [a]), x)
        assert len(then.outputs) == 1
        return ops.conditional(popxl.constant(False), then, otherwise, [x], [x])

    inspect.check(build(program, X)[0])


PROGRAM = """
import popxl
from popxl.transforms.autodiff import ExpectedConnectionType, autodiff

ir = popxl.Ir()
graph = ir.create_graph(popxl.ops.sin, popxl.TensorSpec((2,), popxl.float32))
print([connection.connection_type.name for connection in autodiff(graph).expected_inputs])
"""


@pytest.mark.slow
def test_a_program_that_imports_popxl(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    command = [sys.executable, "-m", "pag_ipu", "run", str(tmp_path / "program.py")]
    assert subprocess.check_output(command, text=True, timeout=120).strip() == "['FwdGrad', 'Fwd']"
