"""A Wasserstein GAN with a gradient penalty (Gulrajani et al., 2017), on scikit-learn's handwritten digits."""

import numpy as np
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression

import pag_ipu as pag
from pag_ipu import ops

NOISE, WIDTH, BATCH, ROUNDS, CRITIC_STEPS = 16, 128, 64, 800, 3


def initial(rng, *sizes):
    return [{"w": rng.normal(size=(m, n)) / np.sqrt(m), "b": np.zeros(n)} for m, n in zip(sizes, sizes[1:])]


def network(layers, x, digits):
    x = ops.concat([x, 3 * ops.one_hot(digits, 10)], axis=1)
    for layer in layers[:-1]:
        x = ops.leaky_relu(x @ layer["w"] + layer["b"], 0.2)
    return x @ layers[-1]["w"] + layers[-1]["b"]


def generate(params, digits):
    return ops.tanh(network(params["generator"], pag.random.normal((len(digits), NOISE)), digits))


def critic_loss(params, real, digits):
    def score(images):
        return network(params["critic"], images, digits).sum()

    fake = generate(params, digits)
    between = real + pag.random.uniform((len(real), 1)) * (fake - real)
    slopes = ops.norm(pag.grad(score)(between), axis=1)
    return (score(fake) - score(real)) / len(real) + 10 * ops.mean((slopes - 1) ** 2)


def generator_loss(params, digits):
    return -network(params["critic"], generate(params, digits), digits).mean()


def main():
    images, digits = load_digits(return_X_y=True)
    images, rng = images / 8 - 1, np.random.default_rng(0)
    params = {"generator": initial(rng, NOISE + 10, WIDTH, WIDTH, 64), "critic": initial(rng, 74, WIDTH, WIDTH, 1)}
    optimizer = pag.optim.Adam(1e-3, betas=(0.5, 0.9))
    critic = pag.Trainer(critic_loss, params, optimizer, trainable="critic.*")
    generator = critic.share(generator_loss, optimizer, trainable="generator.*")
    for _ in range(ROUNDS):
        chosen = rng.integers(len(images), size=CRITIC_STEPS * BATCH)
        critic.steps(CRITIC_STEPS, images[chosen], digits[chosen])
        generator.step(rng.integers(10, size=BATCH))

    wanted = np.arange(500) % 10
    samples = generator.compile(generate)(wanted)
    recognised = LogisticRegression(max_iter=1000).fit(images, digits).score(samples, wanted)
    spread = np.mean([samples[wanted == d].std(0).mean() / images[digits == d].std(0).mean() for d in range(10)])
    print(f"{recognised:.1%} of the samples are read as the digit asked for, and vary {spread:.2f} as much as the data")
    assert recognised > 0.85 and 0.7 < spread < 1.3


if __name__ == "__main__":
    main()
