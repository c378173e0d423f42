import jax
import pytest


@pytest.fixture
def quick_compiles(monkeypatch):
    """For large programs that run once: XLA's passes stay, and LLVM's optimiser is left out."""
    compile = jax.stages.Lowered.compile

    def quickly(self, options=None, **more):
        return compile(self, {**(options or {}), "xla_backend_optimization_level": 0}, **more)

    monkeypatch.setattr(jax.stages.Lowered, "compile", quickly)
