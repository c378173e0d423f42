"""IPUs run out, as a machine's do, under `PAG_IPU_EMULATED_IPUS`."""

import gc

import numpy as np
import pytest

import pag_ipu as pag
from pag_ipu.emulator import popxl
from tests.emulator.graphs import build, f32

pytestmark = pytest.mark.emulator_only("a machine has the IPUs that it has")


@pytest.fixture
def two_ipus(monkeypatch):
    monkeypatch.setattr(popxl._ipus, "_held", type(popxl._ipus._held)())  # Other tests leave sessions attached.
    monkeypatch.setenv("PAG_IPU_EMULATED_IPUS", "2")
    gc.disable()
    yield
    gc.enable()


def session(replicas):
    return popxl.Session(build(popxl.ops.exp, np.ones((replicas, 1), np.float32), replicas=replicas)[0], "ipu_model")


def test_a_session_holds_its_ipus_while_it_is_attached(two_ipus):
    small, large = session(1), session(2)
    with small, small, pytest.raises(RuntimeError, match=r"1 by the session attached at .*test_ipus.py:\d+"), large:
        pass
    with large:
        pass
    with pytest.raises(RuntimeError, match="device with 4 IPUs"):
        session(3)


def test_a_function_frees_its_ipus_when_it_is_closed_or_dropped(two_ipus):
    first, second = (pag.compile(lambda x: x + 1, replicas=2) for _ in range(2))
    first(f32(1, 2))
    with pytest.raises(RuntimeError, match="close"):
        second(f32(1, 2))
    first.close()
    assert second(f32(1, 2)).tolist() == [2, 3]
    del second
    assert first(f32(1, 2)).tolist() == [2, 3]


def test_a_bad_count_is_named(monkeypatch):
    monkeypatch.setenv("PAG_IPU_EMULATED_IPUS", "-1")
    with pytest.raises(ValueError, match="PAG_IPU_EMULATED_IPUS is '-1'"):
        session(1)
