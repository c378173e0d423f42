"""Other people's models, unchanged, against torch's values and gradients."""

import pytest

from tests.poptorch.oracle import assert_matches_torch

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("quick_compiles")]
# The README's tests are installed without these, and still collect this file.
pytest.importorskip("transformers")
pytest.importorskip("torch_geometric")

from tests.poptorch import architectures, graph_layers  # noqa: E402

IN_CI = {"bert", "deberta-v2", "mixtral", "t5", "swin", "resnet", "wav2vec2"}
IN_CI |= {"GCNConv", "GATConv", "GINConv", "PNAConv", "Set2Set", "global_max_pool"}


def check(name, exhaustive, build):
    if not exhaustive and name not in IN_CI:
        pytest.skip("needs --exhaustive")
    model, batch = build()
    assert_matches_torch(model, tolerance=1e-4, **batch)


@pytest.mark.parametrize("name", architectures.ARCHITECTURES)
def test_hugging_face(name, exhaustive):
    inputs, head, settings = architectures.ARCHITECTURES[name]
    check(name, exhaustive, lambda: architectures.build(name, inputs, head, **settings))


@pytest.mark.parametrize("name", graph_layers.LAYERS)
def test_pytorch_geometric(name, exhaustive):
    check(name, exhaustive, lambda: graph_layers.build(*graph_layers.LAYERS[name]))
