import collections

import numpy as np
import pytest

import pag_ipu as pag
from pag_ipu import ops, popxl
from pag_ipu.emulator import inspect
from tests.parallel.harness import Case, Layout, check

SIX_ON_THREE = [0, 1, 2, 0, 1, 2]
TRANSPORTS = ["p2p", "collective"]


def branches(x, ipus, transport, sink=0):
    results = []
    for number, (ipu, copy) in enumerate(zip(ipus, pag.fan_out(x, ipus, transport))):
        with popxl.ipu(ipu):
            results.append(copy * (copy + number))
    return pag.fan_in(results, sink, transport)


def test_fans_equal_one_ipu_on_whole_and_divided_tensors():
    def case(ipus, transport, axis):
        return Case(
            lambda group, x: branches(x, ipus, transport),
            lambda x: sum(x * (x + number) for number in range(len(ipus))),
            [((2, 4), axis)],
            axis,
        )

    placements = [(SIX_ON_THREE, None), ([2, 2, 1], 1), ([0, 0], 0)]
    cases = {f"{way} to {ipus}": case(ipus, way, axis) for way in TRANSPORTS for ipus, axis in placements}
    check(Layout(2, 1, 2), cases)


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_other_sources_sinks_dtypes_and_unused_branches(transport):
    def program(x, flags, empty):
        def from_ipu_1(x):
            (x,) = pag.fan_out(x, [1], transport)
            total = branches(x, [0, 2, 1], transport, sink=3)
            assert total.unwrap().ipu == 3
            return total

        def second_alone(x):
            return pag.fan_in(pag.fan_out(x, [1, 2, 2], transport)[1:2], 0, transport)

        others = [pag.fan_in(pag.fan_out(y, [0, 1, 1], transport), 2, transport) for y in (flags, empty)]
        return pag.value_and_grad(from_ipu_1)(x), pag.grad(second_alone)(x), others

    (value, gradient), unused, (count, empty) = pag.compile(program)(np.float16(2), np.array([True, False]), np.ones(0))
    assert (value, gradient, unused) == (18, 15, 1)
    assert value.dtype == gradient.dtype == np.float16
    assert count.tolist() == [3, 0]
    assert empty.shape == (0,)


def test_each_branch_has_its_own_gradient():
    def program(x):
        tape = pag.Tape()
        x = tape.wrap(x, requires_grad=True)
        first, second = pag.fan_out(x, [0, 0])
        tape.backward(2 * first + 3 * second)
        return [tape.grad(y) for y in (first, second, x)]

    assert pag.compile(program)(1.0) == [2, 3, 5]


def built(transport):
    """The live PopXL ops of a fan-out to six branches on three IPUs, without and with its backward pass."""
    listings = []
    for backward in (False, True):
        ir = popxl.Ir()
        with ir.main_graph, popxl.in_sequence():
            tape = pag.Tape()
            x = tape.wrap(popxl.ops.host_load(popxl.h2d_stream((5,), popxl.float32)), requires_grad=True)
            for ipu, copy in zip(SIX_ON_THREE, pag.fan_out(x, SIX_ON_THREE, transport)):
                with popxl.ipu(ipu):
                    square = copy * copy
                    popxl.ops.host_store(popxl.d2h_stream((5,), popxl.float32), square.unwrap())
                    tape.add_grad(square, square)
            if backward:
                tape.backward()
                popxl.ops.host_store(popxl.d2h_stream((5,), popxl.float32), tape.grad(x).unwrap())
        listings.append(collections.Counter((op.kind, op.ipu) for op in inspect.list_ops(ir, live_only=True)))
    return listings[0], listings[1] - listings[0]


def of_kind(counts, wanted):
    return {ipu: count for (kind, ipu), count in counts.items() if kind == wanted}


@pytest.mark.emulator_only("lists a graph's ops")
def test_six_branches_on_three_ipus_cross_once_each_way():
    forward, backward = built("p2p")
    assert of_kind(forward, "ipu_copy") == {1: 1, 2: 1}
    assert of_kind(backward, "ipu_copy") == {0: 2}
    # Two products for each branch, on the branch's IPU.
    assert of_kind(backward, "mul") == {0: 4, 1: 4, 2: 4}


@pytest.mark.emulator_only("lists a graph's ops")
def test_the_collective_transport_is_one_all_reduce_each_way():
    for counts in built("collective"):
        assert sum(of_kind(counts, "all_reduce").values()) == 1
        assert not of_kind(counts, "ipu_copy")


@pytest.mark.parametrize(
    "call, error, message",
    [
        (lambda x: x + pag.fan_out(x, [1])[0], ValueError, "add: .*IPUs"),
        (lambda x: pag.fan_out(x, 3), TypeError, "fan_out: ipus lists the IPU of each branch"),
        (lambda x: pag.fan_out(x, [0, -1]), ValueError, "fan_out: an IPU is numbered .* -1"),
        (lambda x: pag.fan_out(x, [0], "mpi"), ValueError, "fan_out: transport must be"),
        (lambda x: pag.fan_in(x), TypeError, "fan_in: xs must be a list"),
        (lambda x: pag.fan_in([]), ValueError, "fan_in: needs at least one"),
        (lambda x: pag.fan_in([x, ops.sum(x)]), ValueError, "fan_in: the branches must have one shape"),
        (lambda x: pag.fan_in([x, ops.cast(x, np.float16)]), TypeError, "fan_in: operands must have one dtype"),
    ],
)
def test_bad_input_names_the_op_and_the_line(call, error, message):
    with pytest.raises(error, match=message + r".*test_fan\.py:\d+"):
        pag.compile(call)(np.zeros(3, np.float32))
