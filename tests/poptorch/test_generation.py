"""`from_torch` on plain functions and static caches, and `scripts/generate.py`."""

import numpy as np
import pytest
import torch

import pag_ipu as pag

SMALL = {
    "vocab_size": 50,
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "initializer_range": 1.0,
}
GROUPED = {"intermediate_size": 16, "num_key_value_heads": 1}


def test_plain_functions_and_methods():
    layer, x = torch.nn.Linear(2, 1), torch.ones(2)
    for function, names in [
        (torch.sin, []),
        (lambda x: layer(x) * 2, ["layer.weight", "layer.bias"]),
        (layer.forward, ["weight", "bias"]),
    ]:
        fn, params = pag.from_torch(function, x)
        assert list(params) == names
        np.testing.assert_allclose(fn(params, x.numpy()), function(x).detach(), 1e-6)


def assert_greedy_text_is_the_same(model, prompt, count):
    import generate

    wanted = model.generate(torch.tensor([prompt]), max_new_tokens=count, do_sample=False, eos_token_id=None)
    with generate.decoder(model, len(prompt) + count) as step:
        assert list(generate.continuation(step, prompt, count)) == wanted[0, len(prompt) :].tolist()
        assert any("keys" in name for name in step.state)
        assert [x.bytes for x in step.report().streams] == [4, 4] and not step.report().collectives


@pytest.mark.slow
@pytest.mark.parametrize(
    "name, more", [("Mistral", {**GROUPED, "sliding_window": 4}), ("GPTNeoX", {"intermediate_size": 16})]
)
def test_greedy_tokens_with_random_weights(name, more, quick_compiles):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(getattr(transformers, f"{name}Config")(**SMALL, **more))
    assert_greedy_text_is_the_same(model.eval(), [3, 14, 15], 12)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_greedy_tokens_of_distilgpt2():
    transformers = pytest.importorskip("transformers")
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval()
    assert_greedy_text_is_the_same(model, [464, 3139, 286, 4881, 318], 30)


@pytest.mark.slow
def test_a_cache_that_python_moves_on_is_refused():
    transformers = pytest.importorskip("transformers")
    model = transformers.MistralForCausalLM(transformers.MistralConfig(**SMALL, **GROUPED, sliding_window=4))
    caches = transformers.StaticCache(model.config, 8), transformers.DynamicCache(config=model.config)
    for cache, words in zip(caches, ["keeps cumulative_length_int in Python", "use transformers.StaticCache"]):
        with pytest.raises(Exception, match=words):
            pag.from_torch(model, torch.ones(1, 1, dtype=torch.long), past_key_values=cache)
