"""A diffusion model (Ho et al., 2020) of scikit-learn's handwritten digits, which samples with averaged weights."""

import numpy as np
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression

import pag_ipu as pag
from pag_ipu import ops

LEVELS, WIDTH, BATCH, STEPS = 50, 256, 128, 1500
# The share of the signal's variance that is left at each level of noise, on a cosine schedule.
SIGNAL = np.cos(np.linspace(0, 0.98, LEVELS + 1) * np.pi / 2) ** 2


def initial(rng):
    shapes = {"pixels": (64, WIDTH), "hidden": (WIDTH, WIDTH), "out": (WIDTH, 64)}
    params = {name: rng.normal(size=shape) / np.sqrt(shape[0]) for name, shape in shapes.items()}
    return {**params, "level": np.zeros((LEVELS + 1, WIDTH)), "digit": np.zeros((10, WIDTH))}


def denoise(params, noisy, level, digits):
    hidden = ops.silu(noisy @ params["pixels"] + params["level"][level] + params["digit"][digits])
    change = (hidden + ops.silu(hidden @ params["hidden"])) @ params["out"]
    # With little noise the image is nearly its input, which the network then need not learn to copy.
    signal = ops.gather(SIGNAL, level)[..., None]
    return ops.sqrt(signal) * noisy + ops.sqrt(1 - signal) * change


def loss(params, images, digits):
    level = pag.random.randint(len(images), 1, LEVELS + 1)
    signal = ops.gather(SIGNAL, level)[:, None]
    noisy = pag.random.normal(images.shape, ops.sqrt(signal) * images, ops.sqrt(1 - signal))
    return ops.mse_loss(denoise(params, noisy, level, digits), images)


def sample(params, digits):
    def less_noisy(noisy, level):
        now, then = ops.gather(SIGNAL, level), ops.gather(SIGNAL, level - 1)
        kept, clean = now / then, ops.clip(denoise(params, noisy, level, digits), -1, 1)
        mean = (ops.sqrt(then) * (1 - kept) * clean + ops.sqrt(kept) * (1 - then) * noisy) / (1 - now)
        return pag.random.normal(noisy.shape, mean, ops.sqrt(1 - kept) * (level > 1)), None

    return pag.scan(less_noisy, pag.random.normal((len(digits), 64)), np.arange(LEVELS, 0, -1))[0]


def main():
    images, digits = load_digits(return_X_y=True)
    images, rng = images / 8 - 1, np.random.default_rng(0)
    train, test = np.split(rng.permutation(len(images)), [1500])
    trainer = pag.Trainer(loss, initial(rng), pag.optim.AdamW(5e-3, ema=0.99))
    chosen = rng.choice(train, STEPS * BATCH)
    trainer.steps(STEPS, images[chosen], digits[chosen])

    # One seed gives both sets of weights the same noise.
    held_out = np.tile(test, 8)
    last, averaged = (
        pag.compile(loss, params=params)(images[held_out], digits[held_out])
        for params in (trainer.params, trainer.ema_params)
    )
    wanted = np.arange(500) % 10
    samples = pag.compile(sample, params=trainer.ema_params)(wanted)
    recognised = LogisticRegression(max_iter=1000).fit(images, digits).score(samples, wanted)
    spread = np.mean([samples[wanted == d].std(0).mean() / images[digits == d].std(0).mean() for d in range(10)])
    print(f"held-out loss {last:.4f} with the last weights, {averaged:.4f} with their average")
    print(f"{recognised:.1%} of the samples are read as the digit asked for, and vary {spread:.2f} as much as the data")
    assert averaged < last and recognised > 0.9 and 0.7 < spread < 1.3


if __name__ == "__main__":
    main()
