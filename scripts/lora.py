"""LoRA (Hu et al., 2021) on a pretrained GPT-2: train the adapters, save them alone, and sample on the device.

The text is the descriptions of scikit-learn's data sets. It needs torch and transformers.
"""

import argparse
import os

import numpy as np
import torch
import transformers
from sklearn import datasets

import pag_ipu as pag
from pag_ipu import ops

RANK, BATCH, LENGTH, ADAPTERS = 8, 4, 32, "*.lora_*"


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

    def sample(params, tokens, start):
        def extend(tokens, place):
            tokens[:, place] = pag.random.categorical(forward(params, tokens)["logits"][:, place - 1] / 0.7)
            return tokens, None

        return pag.scan(extend, tokens, np.arange(start, start + 12))[0][:, : start + 12]

    def windows(*names):
        text = " ".join(word for name in names for word in getattr(datasets, f"load_{name}")().DESCR.split())
        return np.lib.stride_tricks.sliding_window_view(tokenizer(text, verbose=False).input_ids, LENGTH + 1)

    rng, train = np.random.default_rng(0), windows("iris", "digits", "diabetes", "breast_cancer", "linnerud")
    held_out = np.split(windows("wine")[::LENGTH][: 4 * BATCH], 4)
    trainer = pag.Trainer(loss, params, pag.optim.AdamW(3e-3), trainable=ADAPTERS)
    before = np.mean([trainer.evaluate(batch) for batch in held_out])
    for _ in range(args.steps):
        trainer.step(rng.choice(train, BATCH))
    trainer.save(args.output, {"base": args.model}, only=ADAPTERS, weights_only=True)

    # Back to the pretrained model, so that all that follows comes from the file.
    trainer.params = params
    trainer.load(args.output, strict=False)
    after = np.mean([trainer.evaluate(batch) for batch in held_out])
    print(f"held-out loss {before:.3f} before, {after:.3f} with {os.path.getsize(args.output):,} bytes of adapters")
    prompt = tokenizer("**Data Set").input_ids
    tokens = np.tile(np.pad(prompt, (0, LENGTH - len(prompt))), (BATCH, 1))
    print(*map(repr, tokenizer.batch_decode(trainer.compile(sample, static_argnums=1)(tokens, len(prompt)))), sep="\n")
    assert after < before


if __name__ == "__main__":
    main()
