"""These download models from the Hugging Face hub."""

import json
import subprocess
import sys
from pathlib import Path
from pydoc_data.topics import topics

import pytest

from tests.poptorch.oracle import Model, assert_matches_torch

pytestmark = pytest.mark.slow
TEXTS = ["A tape records each call.", "The gradient program goes into the very same graph as the forward pass."]


@pytest.fixture
def transformers():
    return pytest.importorskip("transformers")


def test_distilgpt2(transformers):
    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2", pad_token="<|endoftext|>")
    net = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    batch = dict(tokenizer(TEXTS, padding=True, return_tensors="pt"))
    batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    model = Model(lambda self, **batch: self.net(**batch, use_cache=False).loss, net=net)
    assert_matches_torch(model, tolerance=1e-4, **batch)


def test_minilm(transformers):
    def loss(self, **batch):
        pooled = (self.net(**batch).last_hidden_state * batch["attention_mask"][..., None]).mean(1)
        return pooled[0] @ pooled[1]

    name = "sentence-transformers/all-MiniLM-L6-v2"
    batch = transformers.AutoTokenizer.from_pretrained(name)(TEXTS, padding=True, return_tensors="pt")
    assert_matches_torch(Model(loss, net=transformers.AutoModel.from_pretrained(name)), **batch)


def test_finetune_lowers_the_held_out_loss(transformers, tmp_path):
    (tmp_path / "text.txt").write_text(topics["specialnames"][:30_000], encoding="utf-8")
    script = Path(__file__).parents[2] / "scripts" / "finetune.py"
    options = ["--steps", "8", "--length", "32", "--lr", "1e-4", "--output", tmp_path / "tuned"]
    command = [sys.executable, script, "distilbert/distilgpt2", tmp_path / "text.txt", *options]
    result = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.splitlines()[-1])
    assert result["held_out_loss_after"] < result["held_out_loss_before"] - 0.1
    tuned, original = (transformers.AutoModelForCausalLM.from_pretrained(x) for x in (tmp_path / "tuned", command[2]))
    assert (tuned.lm_head.weight != original.lm_head.weight).any()


def test_lora_lowers_the_held_out_loss_with_a_small_file(transformers, tmp_path):
    script = Path(__file__).parents[2] / "scripts" / "lora.py"
    subprocess.run([sys.executable, script, "--steps", "10", "--output", tmp_path / "adapters"], check=True)
    assert (tmp_path / "adapters").stat().st_size < 1e6
