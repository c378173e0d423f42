import numpy as np
import pytest

import pag_ipu as pag
from pag_ipu import ops, parallel, popxl
from pag_ipu.emulator.popxl._analysis import called_graphs
from tests.graphs import building, executable_of, live_ops
from tests.parallel.harness import Case, Layout, check

slow = pytest.mark.slow


def cases(size):
    """Rank k holds `x[k]` of a whole `x`, but for the all-to-all, which moves the divided axis."""

    def stacked(local, whole, shape, result_axis=None):
        return Case(lambda group, x: local(group, ops.reshape(x, shape)), whole, [((size, *shape), 0)], result_axis)

    found = {
        "all_gather": stacked(lambda g, x: ops.all_gather(x, group=g), lambda x: x, (2, 3)),
        "all_gather of a scalar": stacked(lambda g, x: ops.all_gather(x, group=g), lambda x: x, ()),
        "all_gather on an axis": Case(
            lambda g, x: ops.all_gather(x, group=g, axis=-2), lambda x: x, [((2, 3 * size, 2), 1)], None
        ),
        "all_reduce of a scalar": stacked(lambda g, x: ops.all_reduce(x, group=g), lambda x: x.sum(0), ()),
        "broadcast": stacked(lambda g, x: ops.broadcast(x, size - 1, group=g), lambda x: x[-1], (3,)),
        "reduce_scatter on an axis": stacked(
            lambda g, x: ops.reduce_scatter(x, group=g, axis=1), lambda x: x.sum(0), (3, 2 * size, 2), 1
        ),
        "all_to_all": stacked(
            lambda g, x: ops.all_to_all(x, group=g), lambda x: x.transpose(0, 1).reshape(-1, 3), (size, 3), 0
        ),
        "all_to_all between axes": Case(
            lambda g, x: ops.all_to_all(x, group=g, split_axis=-1, concat_axis=1),
            lambda x: x,
            [((2, 3 * size, 2 * size), 1)],
            2,
        ),
    }
    for name, method in {"add": "sum", "mean": "mean", "max": "amax", "min": "amin"}.items():
        found[f"all_reduce {name}"] = stacked(
            lambda g, x, name=name: ops.all_reduce(x, name, group=g), lambda x, m=method: getattr(x, m)(0), (2, 3)
        )
        found[f"reduce_scatter {name} with padding"] = stacked(
            lambda g, x, name=name: ops.reduce_scatter(x, name, group=g),
            lambda x, m=method: getattr(x, m)(0).flatten(),
            (5, 1),
            0,
        )
    return found


@pytest.mark.parametrize(
    "layout",
    [
        Layout(4, 1, 4),
        Layout(4, 2, 2),
        pytest.param(Layout(4, 1, 2), marks=slow),
        pytest.param(Layout(2, 1, 1), marks=slow),
        pytest.param(Layout(12, 2, 3), marks=slow),
        pytest.param(Layout(16, 2, 4), marks=slow),
    ],
    ids=str,
)
def test_collectives_equal_the_unsharded_computation(layout):
    check(layout, cases(layout.size))


@pytest.mark.parametrize("kernels", ["1", "0"])
@pytest.mark.parametrize(
    "layout, rounds",
    [
        (Layout(8, 1, 8), [None, "butterfly", (8, 1)]),
        (Layout(12, 2, 6), [None, (3, 2)]),
        pytest.param(Layout(16, 2, 4), [None], marks=slow),
        pytest.param(Layout(32, 1, 16), [None], marks=slow),
        pytest.param(Layout(36, 1, 36), [None], marks=slow),
        pytest.param(Layout(64, 1, 64), [None, "butterfly"], marks=slow),
    ],
    ids=str,
)
def test_all_to_all_is_the_same_by_kernel_and_by_any_rounds(monkeypatch, kernels, layout, rounds):
    monkeypatch.setenv("PAG_IPU_KERNELS", kernels)
    x = np.arange(layout.replicas * layout.size * 3, dtype=np.float32).reshape(layout.replicas, layout.size, 3)
    x[0, 1, 0], x[1, 0, 2] = np.nan, np.inf
    expected = np.empty_like(x)
    for members in layout.members:
        expected[members] = x[members].swapaxes(0, 1)
    exchange = pag.compile(
        lambda x: [ops.all_to_all(x, group=layout.group, rounds=factors) for factors in rounds], replicas=len(x)
    )
    for result in exchange(x):
        np.testing.assert_array_equal(result, expected)


@pytest.mark.emulator_only("reads the graph's ops")
@pytest.mark.parametrize("replicas", [8, 12, 64])
def test_all_to_all_keeps_to_documented_groupings_unless_asked(replicas):
    def undocumented(group, rounds):
        with building(replicas) as ir:
            x = pag.Tape().wrap(popxl.ops.init((replicas, 2), popxl.float32))
            ops.all_to_all(x, group=group, rounds=rounds)
            parallel.halo_exchange(x, 1, group=group, rounds=rounds)
            parallel.permute(x, [(0, 1)], group=group, rounds=rounds)
            sent, routing = parallel.dispatch(x, np.arange(replicas), replicas, 1, group=group, rounds=rounds)
            parallel.combine(sent, routing, rounds=rounds)
        used = [op.attrs["group"] for graph in called_graphs(ir) for op in graph._ops if "group" in op.attrs]
        assert used
        return [each for each in used if each.stride != 1 and each.stride * each.group_size != replicas]

    for group in (None, pag.Group(size=replicas // 2), pag.Group(stride=2), pag.Group(2, 2)):
        assert not undocumented(group, None)
    assert undocumented(None, "butterfly")


@pytest.mark.emulator_only("reads the graph's ops")
@pytest.mark.parametrize(
    "replicas, rounds, share", [(4, None, 1), (16, None, 3.5), (64, None, 8.75), (16, "butterfly", 2)]
)
def test_the_report_counts_what_the_all_gathers_receive(replicas, rounds, share):
    x = np.zeros((replicas, 64), np.float32)
    gathers = [
        each.outputs[0].shape[0] * each.outputs[0].shape[1] - each.inputs[0].shape[0] * each.inputs[0].shape[1]
        for each in live_ops(executable_of(lambda x: ops.all_to_all(x, rounds=rounds), x, replicas=replicas))
        if each.kind == "replicated_all_gather"
    ]
    (transfer,) = pag.compile(lambda x: ops.all_to_all(x, rounds=rounds), replicas=replicas).report(x).collectives
    assert transfer.bytes == 4 * sum(gathers) == share * x[0].nbytes


def test_gradients_that_other_systems_got_wrong():
    def gradients(x, factor, weights, tied):
        return (
            pag.grad(lambda x: factor * ops.all_reduce(x))(x),
            pag.grad(lambda x: ops.sum(ops.all_gather(x) * weights))(x),
            pag.grad(lambda x: ops.sum(ops.all_reduce(x, "max")) * factor)(tied),
        )

    arrays = [[1, 2], [3, 5], [[1, 2], [10, 20]], [[4, 1], [4, 2]]]
    reduced, gathered, tied = pag.compile(gradients, replicas=2)(*map(np.float32, arrays))
    assert reduced.tolist() == [8, 8]
    assert gathered.tolist() == [11, 22]
    assert tied.tolist() == [[4, 0], [4, 8]]


def test_every_dtype_and_empty_tensors():
    def everything(xs):
        return [
            (ops.all_gather(x), ops.all_to_all(x), ops.broadcast(x, 1), ops.all_reduce(x, "max"))
            + (ops.all_reduce(x), ops.reduce_scatter(x, axis=0))
            for x in xs
        ]

    data = np.array([[[100], [0]], [[101], [1]]])
    arrays = [data.astype(dtype) for dtype in ("bool", "int8", "uint16", "int32", "uint32", "float16")]
    arrays.append(np.zeros((2, 2, 0), np.float32))
    for x, (*moved, summed, scattered) in zip(arrays, pag.compile(everything, replicas=2)(arrays)):
        for found, expected in zip(moved, [[x, x], x.swapaxes(0, 1), x[[1, 1]], [x.max(0)] * 2]):
            assert found.dtype == x.dtype
            np.testing.assert_array_equal(found, expected)
        np.testing.assert_array_equal(summed, [x.sum(0)] * 2)
        np.testing.assert_array_equal(scattered, x.sum(0)[:, np.newaxis])


def test_replica_index_is_the_rank_within_the_group():
    groups = [None, pag.Group(2), pag.Group(size=2), pag.Group(size=1)]
    ranks = pag.compile(lambda: [ops.replica_index(group) for group in groups], replicas=4)()
    assert np.array(ranks).tolist() == [[0, 1, 2, 3], [0, 0, 1, 1], [0, 1, 0, 1], [0, 0, 0, 0]]


def test_collectives_in_a_subgraph_of_the_users_with_popxls_grouping(device):
    ir = popxl.Ir(replication=4)

    def body(x):
        tape = pag.Tape()
        x = tape.wrap(x, requires_grad=True)
        y = ops.all_to_all(x, group=ir.replica_grouping(stride=2))
        tape.backward(ops.sum(y * y * ops.cast(ops.replica_index(), np.float32)))
        return tape.grad(x).unwrap()

    with ir.main_graph, popxl.in_sequence():
        source, sink = popxl.h2d_stream((2,), popxl.float32), popxl.d2h_stream((2,), popxl.float32)
        x = popxl.ops.host_load(source)
        popxl.ops.host_store(sink, popxl.ops.call(ir.create_graph(body, x), x)[0])
    data = np.arange(1, 9, dtype=np.float32).reshape(4, 2)
    with popxl.Session(ir, device) as session:
        np.testing.assert_array_equal(session.run({source: data})[sink], 2 * data * [[0, 2], [1, 3], [0, 2], [1, 3]])


@pytest.mark.parametrize(
    "call, error, message",
    [
        (lambda x: ops.all_to_all(x), ValueError, r"all_to_all: axis 0 of float32\[6\] does not divide .* 4 replicas"),
        (lambda x: ops.all_to_all(x, rounds=(2, 3)), ValueError, r"all_to_all: rounds \(2, 3\) must multiply to"),
        (lambda x: ops.all_to_all(x, rounds="ring"), ValueError, "all_to_all: rounds must be None, 'butterfly' or"),
        (lambda x: ops.reduce_scatter(x, axis=0), ValueError, "reduce_scatter: axis 0 .* does not divide"),
        (lambda x: ops.all_reduce(x, "mul"), ValueError, "all_reduce: op must be one of add, mean, max, min"),
        (lambda x: ops.all_reduce(ops.cast(x, int), "mean"), TypeError, "all_reduce: needs a float tensor"),
        (lambda x: ops.broadcast(x, 2, group=pag.Group(2)), ValueError, "broadcast: root is a rank .* 0 to 1"),
        (lambda x: ops.all_gather(x, group=pag.Group(size=3)), ValueError, "all_gather: groups of 3 .* 4 replicas"),
        (lambda x: ops.all_gather(x, axis=1), ValueError, "all_gather: axis 1 is out of range"),
    ],
)
def test_bad_input_names_the_op_and_the_line(call, error, message):
    with pytest.raises(error, match=message + r".*test_collectives\.py:\d+"):
        pag.compile(call, replicas=4)(np.zeros((4, 6), np.float32))
