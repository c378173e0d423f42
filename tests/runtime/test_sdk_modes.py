"""What a program asks of the SDK beyond its ops: the device, the cache's key and the rounding."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest

import pag_ipu as pag
from pag_ipu import backend, ops
from tests.graphs import executable_of

X = np.ones((2, 2), np.float32)


@pytest.mark.emulator_only("it stands in for the SDK's list of devices")
def test_the_sdk_takes_ipus_by_default_and_its_model_only_with_a_notice(monkeypatch):
    found = ["an IPU"]
    manager = SimpleNamespace(enumerateDevices=lambda numIpus: found)
    monkeypatch.setitem(sys.modules, "popart", SimpleNamespace(DeviceManager=lambda: manager))
    monkeypatch.setattr(backend, "NAME", "sdk")
    monkeypatch.setattr("pag_ipu.runtime.executable.default_device", None)
    assert executable_of(ops.exp, X).device == "ipu_hw"
    found.clear()
    with pytest.warns(UserWarning, match="4 tiles"):
        assert executable_of(ops.exp, X).device == "ipu_model"
    with pytest.warns(UserWarning, match="same random numbers"):
        executable_of(lambda x: ops.dropout(x, 0.5), X, device="ipu_model")


@pytest.mark.parametrize(
    "function",
    [
        lambda x, n: x * n,
        lambda x, n: x + np.uint8([1, n]).astype(np.float32),
        lambda x, n: pag.scan(lambda c, row: (c * n + row, None), x[0], x)[0],
        lambda x, n: pag.custom_op(lambda y, *, by: y * by, {0: None})(x, by=n),
    ],
)
def test_programs_that_differ_in_a_number_differ_in_a_name(function):
    def names(n):
        tensors = executable_of(lambda x: function(x, n), X).ir.main_graph.tensors
        return sorted(t.name.partition("__t")[0] for t in tensors)

    assert names(2.0) == names(2.0) != names(3.0)


@pytest.mark.emulator_only("only the emulator seeds the rounding afresh in each run")
def test_stochastic_rounding_is_unbiased_and_repeats_by_seed():
    def calls(seed, **options):
        rounded = pag.compile(lambda x: ops.cast(x, np.float16), seed=seed, **options)
        return np.stack([rounded(np.full(4096, 1 + 2**-12, np.float32)) for _ in range(2)])

    first, again, other = (calls(seed, stochastic_rounding=True) for seed in (1, 1, 2))
    assert abs(np.mean(first > 1) - 0.25) < 0.02  # Four standard errors.
    assert (first == again).all() and (first != other).any() and (first[0] != first[1]).any()
    assert (calls(1) == 1).all()
