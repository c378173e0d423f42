"""Fine-tune a Hugging Face causal language model on a text file, on two replicas. It needs torch and transformers."""

from __future__ import annotations

import argparse
import json
import sys
from pathlib import Path

import torch
import transformers
from tqdm import trange

from pag_ipu import backend, poptorch

REPLICAS = 2
MOST_HELD_OUT_BATCHES = 16


class WithLoss(torch.nn.Module):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        logits = self.model(tokens[:, :-1], use_cache=False).logits
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", metavar="MODEL", help="a name on the hub, or a folder")
    parser.add_argument("text_file", metavar="TEXT_FILE", type=Path, help="UTF-8; its last tenth is held out")
    parser.add_argument("--output", type=Path, default=Path("finetuned"), help="a new folder for the result")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--batch", type=int, default=2, help="windows for each replica")
    parser.add_argument("--length", type=int, default=64, help="tokens in a window")
    parser.add_argument("--lr", type=float, default=5e-5)
    args = parser.parse_args()
    if min(args.steps, args.batch, args.length) < 1:
        parser.error("--steps, --batch and --length must be at least 1")
    if args.output.exists() and (args.output.is_file() or any(args.output.iterdir())):
        parser.error(f"{args.output} is not empty, and would be overwritten; name another --output")
    return args


def held_out_loss(model: WithLoss, options: poptorch.Options, batches: torch.Tensor) -> float:
    evaluator = poptorch.inferenceModel(model.eval(), options)
    loss = torch.cat([evaluator(batch) for batch in batches]).mean().item()
    evaluator.destroy()
    return loss


def main() -> int:
    args = parse()
    try:
        text = args.text_file.read_text(encoding="utf-8-sig")
        tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
        model = WithLoss(transformers.AutoModelForCausalLM.from_pretrained(args.model).float())
    except UnicodeDecodeError:
        sys.exit(f"finetune: {args.text_file} is not UTF-8 text; save it as UTF-8")
    except (OSError, ValueError) as error:
        sys.exit(f"finetune: {error}")
    tokens, shape = torch.tensor(tokenizer(text, verbose=False).input_ids), (REPLICAS * args.batch, args.length + 1)
    size = shape[0] * shape[1]
    if len(tokens) < 2 * size:
        sys.exit(f"finetune: {args.text_file} has {len(tokens)} tokens, and two batches need {2 * size}")
    kept = min(max(len(tokens) // 10 // size, 1), MOST_HELD_OUT_BATCHES) * size
    windows, held_out = tokens[:-kept].unfold(0, shape[1], 1), tokens[-kept:].reshape(-1, *shape)

    print(f"backend: {backend.describe('ipu_hw')}")
    options = poptorch.Options().replicationFactor(REPLICAS).randomSeed(0)
    before = held_out_loss(model, options, held_out)
    optimizer = poptorch.optim.AdamW(model.parameters(), args.lr, max_grad_norm=1.0)
    trainer = poptorch.trainingModel(model.train(), options, optimizer)
    with trange(args.steps, unit="step", disable=None) as bar:
        for _ in bar:
            bar.set_postfix(loss=f"{trainer(windows[torch.randint(len(windows), shape[:1])]).mean():.3f}")
    trainer.destroy()
    if backend.is_writer():
        model.model.save_pretrained(args.output)
        tokenizer.save_pretrained(args.output)
    print(json.dumps({"held_out_loss_before": before, "held_out_loss_after": held_out_loss(model, options, held_out)}))
    return 0


if __name__ == "__main__":
    sys.exit(main())
