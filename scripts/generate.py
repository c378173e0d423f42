"""Stream text from a Hugging Face causal model, greedily or by sampling. It needs torch and transformers.

The KV cache is device state, and the next token is chosen on the device, so only tokens pass to and from the host.
"""

import argparse
import inspect
import sys

import numpy as np
import torch
import transformers

import pag_ipu as pag
from pag_ipu import ops


def choose(logits, temperature, top_k):
    logits = ops.cast(logits, np.float32)
    if not temperature:
        return ops.argmax(logits, -1)
    if top_k:
        logits = ops.where(logits < ops.topk(logits, min(top_k, logits.shape[-1]))[0][..., -1:], -np.inf, logits)
    return pag.random.categorical(logits / temperature)


def with_cache(model, length):
    """`(next_logits, params, state)`, where `next_logits(params, state, token)` gives the logits and the new state."""
    cache = transformers.StaticCache(config=model.config, max_cache_len=length)
    # A sliding layer counts its tokens in Python. One of full length serves as well, since the mask has the window.
    cache.layers = [transformers.StaticLayer(length) if getattr(x, "is_sliding", False) else x for x in cache.layers]
    example = torch.zeros(1, 1, dtype=torch.long)
    name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    forward, params = pag.from_torch(model, example, use_cache=True, **{name: cache})
    if not forward.state:
        raise ValueError("the model does not use it")

    def next_logits(params, state, token):
        outputs, state = forward.with_buffers(params, state, token.reshape(1, 1), use_cache=True)
        return outputs["logits"][0, -1], state

    return next_logits, params, forward.state


def without_cache(model, length):
    """The same, with the tokens so far as the state. Each step runs the model on all of them."""
    forward, params = pag.from_torch(model, torch.zeros(1, length, dtype=torch.long), use_cache=False)

    def next_logits(params, state, token):
        tokens, place = state
        tokens[0, place] = token
        return forward(params, tokens, use_cache=False)["logits"][0, place], (tokens, place + 1)

    return next_logits, params, (np.zeros((1, length), np.int32), np.int32(0))


def decoder(model, length, temperature=0.0, top_k=0, trainer=None, **options):
    """A compiled function from each token to the next, for `length` tokens. With `trainer`, on its live weights."""
    try:
        next_logits, params, state = with_cache(model, length)
    except Exception as error:
        print(f"no static cache, so each token runs the whole sequence: {error}", file=sys.stderr)
        next_logits, params, state = without_cache(model, length)

    def step(params, state, token):
        logits, state = next_logits(params, state, token)
        return choose(logits, temperature, top_k), state

    if trainer is not None:
        return trainer.compile(step, state=state)
    return pag.compile(step, params=params, state=state, **options)


def continuation(step, prompt, count, stops=()):
    """Up to `count` tokens that follow `prompt`, one at a time. Afterwards `step` is ready for another prompt."""
    start = step.state
    try:
        for token in prompt[:-1]:
            step(token)
        token = prompt[-1]
        for _ in range(count):
            token = int(step(token))
            yield token
            if token in stops:
                return
    finally:
        step.state = start


def stream(tokenizer, prompt, tokens):
    streamer = transformers.TextStreamer(tokenizer, skip_special_tokens=True)
    streamer.put(torch.tensor(prompt))
    for token in tokens:
        streamer.put(torch.tensor([token]))
    streamer.end()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", help="a model's name on the hub, or its folder")
    parser.add_argument("prompt")
    parser.add_argument("--tokens", type=int, default=40, help="the most new tokens")
    parser.add_argument("--temperature", type=float, default=0.0, help="above 0, sample; by default, be greedy")
    parser.add_argument("--top-k", type=int, default=0, help="sample from only so many of the likeliest tokens")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--float16", action="store_true")
    args = parser.parse_args()
    if min(args.tokens - 1, args.temperature, args.top_k, args.seed) < 0:
        parser.error("--tokens must be 1 or more, and --temperature, --top-k and --seed cannot be negative")

    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(args.name)
        dtype = torch.float16 if args.float16 else torch.float32
        model = transformers.AutoModelForCausalLM.from_pretrained(args.name, dtype=dtype).eval()
    except (OSError, ValueError) as error:
        parser.error(f"cannot load {args.name} as a causal model: {error}")
    prompt = tokenizer(args.prompt).input_ids or [tokenizer.bos_token_id]
    length, limit = len(prompt) + args.tokens - 1, getattr(model.config, "max_position_embeddings", None)
    if None in prompt:
        parser.error("the prompt is empty, and this model has no token to start from")
    if limit and length > limit:
        parser.error(f"the prompt's {len(prompt)} tokens and {args.tokens} more pass the model's {limit} positions")
    stops = np.ravel(model.generation_config.eos_token_id).tolist()
    with decoder(model, length, args.temperature, args.top_k, seed=args.seed) as step:
        stream(tokenizer, prompt, continuation(step, prompt, args.tokens, stops))


if __name__ == "__main__":
    main()
