import jax
import pytest


@pytest.fixture
def quick_compiles(monkeypatch):
    """For large programs that run once: XLA's passes stay, and LLVM's optimiser is left out."""
    compile = jax.stages.Lowered.compile
    monkeypatch.setattr(
        jax.stages.Lowered,
        "compile",
        lambda self, options: compile(self, {**options, "xla_backend_optimization_level": 0}),
    )


@pytest.fixture
def exhaustive(request):
    return request.config.getoption("--exhaustive")
