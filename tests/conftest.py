import gc
import os
import tempfile

import pytest

from pag_ipu import backend, passes
from pag_ipu.core.program import verify
from pag_ipu.runtime import executable


def pytest_addoption(parser):
    parser.addoption("--device", choices=executable.DEVICES, default="ipu_model", help="where the graphs run")
    parser.addoption("--exhaustive", action="store_true", help="also try the models, seeds and samples that CI omits")


def verified(program, settings):
    verify(program)
    return program


def pytest_configure(config):
    # Each run starts with an empty cache of compiled code, which its workers and child processes share.
    if not hasattr(config, "workerinput"):
        cache = tempfile.TemporaryDirectory()
        config.add_cleanup(cache.cleanup)
        os.environ["XDG_CACHE_HOME"] = cache.name
    # The verifier runs on the trace, and after each pass.
    passes.PASSES[:] = [verified, *[each for rewrite in passes.PASSES for each in (rewrite, verified)]]
    executable.default_device = config.getoption("--device")
    if backend.NAME == "emulator" and executable.default_device == "ipu_hw":
        raise pytest.UsageError("--device ipu_hw needs the Poplar SDK, and this is the emulator")


def pytest_report_header(config):
    return f"pag_ipu backend: {backend.NAME}, device: {executable.default_device}"


def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("exhaustive") and not config.getoption("--exhaustive"):
            item.add_marker(pytest.mark.skip(reason="needs --exhaustive"))
        marker = item.get_closest_marker("emulator_only")
        if marker is not None and backend.NAME != "emulator":
            item.add_marker(pytest.mark.skip(reason=f"only on the emulator: {marker.args[0]}"))


@pytest.fixture(autouse=True, scope="module")
def _collect_only_what_is_new():
    """A full collection takes half a second once torch and JAX are imported, and a sixth of the tests' time in all."""
    gc.collect()
    gc.freeze()


@pytest.fixture
def device():
    """The device for a test that makes a `popxl.Session` of its own."""
    return executable.default_device


@pytest.fixture
def exhaustive(request):
    return request.config.getoption("--exhaustive")
