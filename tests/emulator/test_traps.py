"""What PopXL refuses or computes oddly is reproduced, and what an IPU gets silently wrong is refused."""

import typing

import numpy as np
import pytest

from pag_ipu.emulator import inspect, popxl
from pag_ipu.emulator.popxl.errors import popart_exception
from tests.emulator.graphs import build, f32, floats, i32, load, run, store

ops = popxl.ops
collectives = ops.collectives
X = floats(2, 3, 4)


def graph(function, *inputs):
    return popxl.gir().create_graph(function, *inputs)


def same_twice(x):
    y = -x
    return y, y


def remote_read_across_conv_transpose(x):
    buffer, kernel = popxl.remote_buffer(x.shape, x.dtype, 1), x[0].reshape((3, 2, 2))
    old = ops.remote_load(buffer, 0)
    ops.conv_transpose(x, kernel, (1,), (0, 0), (1,))
    ops.remote_store(buffer, 0, x)
    return old


REFUSED = {
    "no promotion": (lambda x: x + ops.cast(x, popxl.float16), "does not promote"),
    "comparisons do not promote": (lambda x: ops.greater(x, ops.cast(x, popxl.int32)), "does not promote"),
    "an integer exponent": (lambda x: x**2, "does not promote"),
    "maximum does not broadcast": (lambda x: ops.maximum(x, x[0]), "does not broadcast"),
    "functions take only tensors": (lambda x: ops.add(x, 1.0), "not a Tensor"),
    "no comparison operators": (lambda x: x < x, "not supported"),
    "no None in an index": (lambda x: x[None], "index|Index"),
    "x[-1]": (lambda x: x[-1], "slice|negative|backwards"),
    "a step of 2": (lambda x: ops.slice(x, 0, 4, step=2, axis=2), "step"),
    "a negative axis in slice": (lambda x: ops.slice(x, 0, 1, axis=-1), "axis"),
    "a negative axis in gather": (lambda x: ops.gather(x, popxl.constant([0]), -1), "negative axis"),
    "a negative axis in topk": (lambda x: ops.topk(x, 1, -1, True, True), "axis"),
    "a negative axis in all_gather": (lambda x: collectives.replicated_all_gather(x, -1), "negative axis"),
    "a reversed constant": (lambda x: popxl.constant([1, 2])[::-1], "constant"),
    "an empty reshape": (lambda x: ops.reshape(x, (0, 24)), "0|zero"),
    "uneven split": (lambda x: ops.split(x, 2, 1), "split|divi"),
    "the mul reduction": (lambda x: collectives.replicated_all_reduce(x, "mul"), "mul"),
    "a bool collective": (lambda x: collectives.replicated_all_reduce(ops.greater(x, x)), "bool"),
    "64 bits": (lambda x: ops.cast(x, popxl.float64), "an IPU has no"),
    "no capture": (lambda x: graph(lambda: -x), "cannot capture"),
    "a variable in a subgraph": (lambda x: graph(lambda: popxl.variable(1.0)), "main graph"),
    "one tensor twice into repeat": (lambda x: ops.repeat(graph(lambda a, b: a + b, x, x), 2, x, x), "passed twice"),
    "one tensor twice out of repeat": (
        lambda x: ops.repeat(graph(lambda a, b: same_twice(a), x, x), 2, x, -x),
        "twice",
    ),
    "a carry that changes shape": (lambda x: ops.repeat(graph(lambda a: a[0], x), 2, x), "feeds an input"),
    "a call with another shape": (lambda x: ops.call(graph(ops.exp, x), x[0]), "was given"),
    "branches of unlike types": (
        lambda x: ops.conditional(popxl.constant(True), graph(ops.exp, x), graph(ops.sum, x), [x], [x]),
        "different types",
    ),
    "a write to a constant": (lambda x: ops.add_(popxl.constant(X), x), "writes to the constant"),
    "a dilated conv_transpose": (
        lambda x: ops.conv_transpose(x, x[0].reshape((3, 2, 2)), (1,), (0, 0), (2,)),
        "dilation",
    ),
    "a stream moved twice": (lambda x: [ops.host_load(s) for s in [popxl.h2d_stream((), popxl.int32)] * 2], "2 times"),
    "uint8 arithmetic": (lambda x: ops.cast(x, popxl.uint8) - 1, "no codelet for uint8"),
    "a sum of uint32": (lambda x: ops.sum(ops.cast(x, popxl.uint32)), "no codelet for uint32"),
    "a tensor and a number as factors": (lambda x: ops.scaled_add(x, x, a=ops.sum(x)), "both be tensors"),
    "a number and a tensor as factors": (lambda x: ops.scaled_add_(x, -x, 0.5, ops.sum(x)), "both be tensors"),
    "16-bit zeros": (lambda x: ops.init((2,), popxl.int16), "no codelet for int16"),
    "an order that folding cuts": (
        lambda x: [-x, ops.var_updates.copy_var_update_(x, popxl.constant(X.T).T)],
        "ambiguity.* The SDK erases transpose",
    ),
    "an order that conv_transpose cuts": (remote_read_across_conv_transpose, "remote buffer.* erases conv_transpose"),
    "float8": (lambda x: ops.pow2scale_cast_to_fp8(x, x, popxl.float8_143), "float8"),
    "a private attribute": (lambda x: x._pb_tensor, "public API"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_refused(name):
    function, words = REFUSED[name]
    with pytest.raises(Exception, match=words):
        inspect.check(build(function, np.stack([X, X]), replicas=2)[0])


def test_oddities_are_reproduced():
    def program(x, n, seed):
        written = ops.identity(n)
        seen, view, copy = written, written.reshape_((2, 1)), written.reshape((2, 1))
        written += 1
        written -= 100
        ones = ops.init((64,), popxl.float32) + 1
        masks = [ops.dropout(ones, seed, 0.5) for _ in range(2)]
        return ops.softmax(x, 1), n * 0.5, n % 2, ops.mean(n), seen, view, copy, *masks

    softmax, halved, remainder, mean, seen, view, copy, *masks = run(program, X, i32(-3, 8), np.uint32([1, 2]))
    np.testing.assert_allclose(softmax, np.exp(X) / np.exp(X).sum((1, 2), keepdims=True), rtol=1e-6)
    assert (halved.tolist(), remainder.tolist(), mean) == ([0, 0], [-1, 0], 2)
    assert (seen.tolist(), view.tolist(), copy.tolist()) == ([-2, 9], [[-2], [9]], [[-3], [8]])
    assert (masks[0] != masks[1]).any()


def test_reduce_scatter_is_flat_and_padded():
    assert run(collectives.replicated_reduce_scatter, np.ones((2, 1, 3), np.float32), replicas=2).tolist() == [
        [2, 2],
        [2, 0],
    ]


def test_an_unordered_write_fails_when_the_session_is_made():
    ir = popxl.Ir()
    with ir.main_graph:
        weight = popxl.variable(1.0)
        store(weight * 2)
        weight += 1
    with pytest.raises(popart_exception, match=r"Inplacing ambiguity.*test_traps.py"):
        popxl.Session(ir)


def test_a_folded_op_outside_the_sequence_leaves_it_whole():
    def program(x):
        old = -x
        with popxl.in_sequence(False):
            new = popxl.constant(np.uint8([1, 2])) * 2
            new = ops.cast(new, popxl.float32)
        return old, ops.var_updates.copy_var_update_(x, new)

    assert np.array_equal(run(program, f32(5, 6)), [[-5, -6], [2, 4]])


def test_a_conditionals_results_are_on_its_own_ipu():
    with popxl.Ir().main_graph:
        x = ops.ipu_copy(load(X)[1], 1)
        with popxl.ipu(1):
            branch = graph(ops.exp, x)
        assert ops.call(branch, x)[0].ipu == 1
        assert ops.conditional(popxl.constant(True), branch, branch, [x], [x])[0].ipu == 0


def test_inputs_on_different_ipus_are_refused():
    with popxl.Ir().main_graph, pytest.raises(ValueError, match="different IPUs"):
        x = load(X)[1]
        ops.add(x, ops.ipu_copy(x, 1))


@pytest.mark.parametrize(
    "name, function",
    [
        ("gather", ops.gather),
        ("scatter", lambda x, i: ops.scatter(x, i, x[:1])),
        ("dynamic_slice", lambda x, i: ops.dynamic_slice(x, i, [0], [1], False)),
        ("sparse_accumulate_", lambda x, i: ops.var_updates.sparse_accumulate_(x, x[:1], i)),
        ("remote_load", lambda x, i: ops.remote_load(popxl.remote_buffer((), popxl.float32, 2), i)),
    ],
)
def test_an_index_out_of_range_names_the_op_and_the_line(name, function):
    ir, inputs, _ = build(function, f32(1, 2), i32(1))
    with popxl.Session(ir) as session:
        session.run(inputs)
        for index in (2, -1):
            with pytest.raises(popart_exception, match=rf"{name} at .*py:\d+: the index {index} is out of range"):
                session.run(dict(zip(inputs, [f32(1, 2), i32(index)])))


def test_a_collective_that_only_some_replicas_reach_is_an_error_and_no_hang():
    def program(x, taken):
        return ops.conditional(taken, graph(collectives.replicated_all_reduce, x), graph(ops.negate, x), [x], [x])

    assert run(program, f32(1, 2), np.array([True, True]), replicas=2).tolist() == [3, 3]
    with pytest.raises(popart_exception, match="1 of 2 replicas took the then branch"):
        run(program, f32(1, 2), np.array([True, False]), replicas=2)


def test_a_branch_may_leave_a_stream_unmoved_but_not_move_it_again():
    def program(x, taken, twice):
        stream = popxl.d2h_stream(x.shape, x.dtype)
        branches = graph(lambda y: ops.host_store(stream, y) or -y, x), graph(ops.exp, x)
        return [ops.conditional(flag, *branches, [x], [x])[0] for flag in (taken, twice)]

    assert run(program, f32(0), np.array(False), np.array(False)) == [1, 1]
    with pytest.raises(popart_exception, match="moved the stream .* 2 times"):
        run(program, f32(0), np.array(True), np.array(True))


def test_sessions_are_as_strict_as_the_sdks():
    ir = popxl.Ir()
    with ir.main_graph:
        stream, x = load(np.float16(1))
        weight, unused = popxl.variable(np.float16(1)), popxl.variable(0.0)
        weight += x
    session = popxl.Session(ir)
    with pytest.raises(ValueError, match="Must be attached"):
        session.run({stream: np.float16(1)})
    with session:
        with pytest.raises(popart_exception, match="carries float16"):
            session.run({stream: np.float32(1)})
        with pytest.raises(ValueError, match="Missing"):
            session.run({})
        session.run({stream: np.float16(2)})
    assert session.get_tensor_data(weight) == 3
    with pytest.raises(popart_exception, match="the SDK deletes it"):
        session.get_tensor_data(unused)


def test_compiled_programs_are_cached_and_a_damaged_entry_is_rebuilt(tmp_path, monkeypatch):
    monkeypatch.setenv("POPXL_CACHE_DIR", str(tmp_path))
    x = floats(128, 128)
    expected = run(lambda x: x @ x, x)
    (entry,) = tmp_path.iterdir()
    first = entry.stat().st_ino
    np.testing.assert_array_equal(run(lambda x: x @ x, x), expected)
    assert entry.stat().st_ino == first
    entry.write_bytes(entry.read_bytes()[:100])
    np.testing.assert_array_equal(run(lambda x: x @ x, x), expected)
    assert entry.stat().st_size > 100


def test_a_program_that_the_sdks_cache_would_mistake_for_another_is_noticed(tmp_path, monkeypatch, recwarn):
    monkeypatch.setenv("POPXL_CACHE_DIR", str(tmp_path))
    run(lambda x: x * 2, X), run(lambda x: x * 2, X), run(lambda x: x * popxl.constant(3.0, name="three"), X)
    assert not recwarn
    with pytest.warns(UserWarning, match="only in a constant's data"):
        np.testing.assert_array_equal(run(lambda x: x * 3, X), X * 3)


def test_calls_by_reference_need_no_order_among_themselves():
    # Another object than `List[TensorByRef]` gave earlier, as when typing's cache has been emptied.
    def bump(totals: typing.List[popxl.TensorByRef].copy_with((popxl.TensorByRef,))):
        ops.var_updates.accumulate_(totals[0], popxl.constant(1.0))

    ir = popxl.Ir()
    with ir.main_graph:
        total = popxl.variable(0.0)
        graph = ir.create_graph(bump, [total])
        ops.call(graph, total), ops.call(graph, total)
    with pytest.warns(UserWarning, match="in either order"), popxl.Session(ir) as session:
        session.run()
    assert session.get_tensor_data(total) == 2
