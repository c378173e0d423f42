import importlib.util

import pytest

from pag_ipu import backend

collect_ignore = [] if importlib.util.find_spec("torch._higher_order_ops") else ["test_newer_torch.py"]


class Built(Exception):
    """A graph has passed the emulator's checks, and cannot be run."""


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """Without JAX, as on the SDK's Python 3.8, a test goes as far as its first session."""
    if backend.NAME == "sdk" or importlib.util.find_spec("jax"):
        return (yield)

    def stop(ir, summaries):
        raise Built

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(backend.popxl._device, "compile", stop)
        try:
            return (yield)
        except Built:
            pytest.skip("its first graph builds; running that needs JAX")


@pytest.fixture
def quick_compiles(monkeypatch):
    """For large programs that run once: XLA's passes stay, and LLVM's optimiser is left out."""
    if not importlib.util.find_spec("jax"):
        return
    from jax.stages import Lowered

    compile = Lowered.compile

    def quickly(self, options=None, **more):
        return compile(self, {**(options or {}), "xla_backend_optimization_level": 0}, **more)

    monkeypatch.setattr(Lowered, "compile", quickly)
