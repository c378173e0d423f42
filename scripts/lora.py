"""LoRA (Hu et al., 2021) on a pretrained GPT-2: train the adapters, save them alone, and sample on the device.

The text is the descriptions of scikit-learn's data sets. It needs torch and transformers.
"""

import argparse
import os

import generate
import numpy as np
import torch
import transformers
from sklearn import datasets

import pag_ipu as pag
from pag_ipu import ops

RANK, BATCH, LENGTH, NEW_TOKENS, ADAPTERS = 8, 4, 32, 12, "*.lora_*"


class Adapted(torch.nn.Module):
    def __init__(self, layer):
        super().__init__()
        inputs, outputs = layer.weight.shape
        self.layer = layer
        self.lora_a = torch.nn.Parameter(torch.randn(inputs, RANK) / inputs**0.5)
        self.lora_b = torch.nn.Parameter(torch.zeros(RANK, outputs))

    def forward(self, x):
        return self.layer(x) + x @ self.lora_a @ self.lora_b


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a GPT-2's name on the hub, or its folder")
    parser.add_argument("--output", default="adapters.safetensors")
    parser.add_argument("--steps", type=int, default=30)
    args = parser.parse_args()

    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    model = transformers.GPT2LMHeadModel.from_pretrained(args.model, use_cache=False).eval()
    for block in model.transformer.h:
        block.attn.c_attn = Adapted(block.attn.c_attn)
    forward, params = pag.from_torch(model, torch.zeros(BATCH, LENGTH, dtype=torch.long))

    def loss(params, tokens):
        return ops.cross_entropy(forward(params, tokens[:, :-1])["logits"], tokens[:, 1:])

    def windows(*names):
        text = " ".join(word for name in names for word in getattr(datasets, f"load_{name}")().DESCR.split())
        return np.lib.stride_tricks.sliding_window_view(tokenizer(text, verbose=False).input_ids, LENGTH + 1)

    rng, train = np.random.default_rng(0), windows("iris", "digits", "diabetes", "breast_cancer", "linnerud")
    held_out = windows("wine")[::LENGTH][: 4 * BATCH]
    trainer = pag.Trainer(loss, params, pag.optim.AdamW(3e-3), trainable=ADAPTERS)
    before = trainer.evaluate(held_out, batch_size=BATCH)
    for _ in range(args.steps):
        trainer.step(rng.choice(train, BATCH))
    trainer.save(args.output, {"base": args.model}, only=ADAPTERS, weights_only=True)

    # Back to the pretrained model, so that all that follows comes from the file.
    trainer.params = params
    trainer.load(args.output, strict=False)
    after = trainer.evaluate(held_out, batch_size=BATCH)
    print(f"held-out loss {before:.3f} before, {after:.3f} with {os.path.getsize(args.output):,} bytes of adapters")
    prompt = tokenizer("**Data Set").input_ids
    with generate.decoder(model, len(prompt) + NEW_TOKENS, temperature=0.7, trainer=trainer) as step:
        for _ in range(3):
            generate.stream(tokenizer, prompt, generate.continuation(step, prompt, NEW_TOKENS))
    assert after < before


if __name__ == "__main__":
    main()
