"""Other people's models, unchanged, against torch's values and gradients."""

import pytest

from tests.marks import in_ci
from tests.poptorch.oracle import assert_matches_torch

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("quick_compiles")]
# The README's tests are installed without these, and still collect this file.
pytest.importorskip("transformers")
pytest.importorskip("torch_geometric")

from tests.poptorch import architectures, graph_layers  # noqa: E402

IN_CI = {"bert", "deberta-v2", "mixtral", "t5", "swin", "resnet", "wav2vec2"}
IN_CI |= {"GCNConv", "GATConv", "GINConv", "PNAConv", "Set2Set", "global_max_pool"}


@pytest.mark.parametrize("name", in_ci(architectures.ARCHITECTURES, IN_CI))
def test_hugging_face(name):
    inputs, head, settings = architectures.ARCHITECTURES[name]
    model, batch = architectures.build(name, inputs, head, **settings)
    assert_matches_torch(model, tolerance=1e-4, **batch)


@pytest.mark.parametrize("name", in_ci(graph_layers.LAYERS, IN_CI))
def test_pytorch_geometric(name):
    model, batch = graph_layers.build(*graph_layers.LAYERS[name])
    assert_matches_torch(model, tolerance=1e-4, **batch)
