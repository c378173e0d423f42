"""Other people's models, unchanged, against torch's values and gradients."""

import pytest

from tests.poptorch.architectures import ARCHITECTURES, build_architecture
from tests.poptorch.graph_layers import LAYERS, build_layer
from tests.poptorch.oracle import assert_matches_torch

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("quick_compiles")]
IN_CI = "bert deberta-v2 llama mixtral t5 swin resnet clip wav2vec2 whisper"


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_hugging_face(name, exhaustive):
    if not exhaustive and name not in IN_CI.split():
        pytest.skip("needs --exhaustive")
    model, batch = build_architecture(name)
    assert_matches_torch(model, tolerance=1e-4, **batch)


@pytest.mark.parametrize("name", LAYERS)
def test_pytorch_geometric(name):
    model, batch = build_layer(name)
    assert_matches_torch(model, tolerance=1e-4, **batch)
