"""A Trainer's members, read and assigned, against gradient descent in NumPy."""

import numpy as np

import pag_ipu as pag

rng = np.random.default_rng(0)
w, x = rng.normal(size=3), rng.normal(size=(8, 3))


def descend(w, lr):
    return w - lr * 2 * x.T @ (x @ w) / len(x)


def loss_fn(params, state, x, gain):
    out = x @ params["w"] * params["fixed"] * gain
    return (out**2).mean(), {"calls": state["calls"] + 1}, {"out": out, "training": pag.is_training() * 1.0}


def make():
    return pag.Trainer(
        loss_fn=loss_fn,
        params={"w": w, "fixed": np.ones(())},
        optimizer=pag.optim.SGD(lr=0.1, max_grad_norm=1e6),
        replicas=2,
        frozen="fix*",
        state={"calls": np.int32(0)},
        has_aux=True,
        accumulate=2,
        seed=3,
        device="ipu_model",
    )


with make() as trainer:
    assert (trainer.step_count, trainer.skipped_steps, trainer.loss_scale, trainer.grad_norm) == (0, 0, 1, None)
    loss, aux = trainer.step(x, 1.0)
    assert np.isclose(loss, np.mean((x @ w) ** 2)) and np.allclose(aux["out"], x @ w) and aux["training"] == 1
    assert np.allclose(trainer.params["w"], descend(w, 0.1)) and trainer.params["fixed"] == 1
    assert np.isclose(trainer.grad_norm, np.linalg.norm(w - descend(w, 1)))
    assert trainer.state == {"calls": 2} and trainer.step_count == 1 and trainer.lr == 0.1

    # What is read is a copy, and what is assigned is copied.
    trainer.params["w"][:] = 0
    assert np.allclose(trainer.params["w"], descend(w, 0.1))
    given = {"w": np.float32(w), "fixed": 1.0}
    trainer.params, trainer.state, trainer.lr = given, {"calls": np.int32(10)}, 0.05
    given["w"][:] = 0
    loss, aux = trainer.evaluate(x, 1.0)
    assert np.isclose(loss, np.mean((x @ w) ** 2)) and aux["training"] == 0
    assert trainer.state == {"calls": 10} and trainer.step_count == 1

    losses, aux = trainer.steps(2, np.tile(x, (2, 1)), 1.0)
    now = descend(descend(w, 0.05), 0.05)
    assert losses.shape == (2,) and aux["out"].shape == (16,) and np.allclose(trainer.params["w"], now)
    assert trainer.state == {"calls": 14} and trainer.step_count == 3

    # An assigned count moves the schedule, and is saved.
    trainer.lr = lambda step: step / 1000
    trainer.step_count, trainer.skipped_steps = 20, 4
    assert trainer.lr == 0.02
    trainer.step(x, 1.0)
    now = descend(now, 0.02)
    assert np.allclose(trainer.params["w"], now) and (trainer.step_count, trainer.skipped_steps) == (21, 4)

    predict = trainer.compile(lambda params, state, x, power: (x @ params["w"]) ** power, static_argnums=1)
    assert np.allclose(predict(x.reshape(2, 4, 3), 2).ravel(), (x @ now) ** 2, atol=1e-5)
    trainer.configure(lr=0.01)
    trainer.step(x, 1.0)
    now = descend(now, 0.01)
    assert np.allclose(predict(x.reshape(2, 4, 3), 2).ravel(), (x @ now) ** 2, atol=1e-5)
    assert np.allclose(predict.params["w"], now)
    predict.close()

    report = trainer.report()
    assert set(report.flops) >= {"forward", "backward"} and report.ops["update"] > 0 and report.peak_bytes[0] > 0
    kind, size, phase, source = report.collectives[0]
    assert size == report.collectives[0].bytes > 0 and sum(transfer.bytes for transfer in report.streams) > 0
    trainer.save(path="run.safetensors", metadata=[1, "two"])

# A closed trainer keeps its weights, and takes another step.
trainer.close()
assert np.allclose(trainer.params["w"], now)
trainer.step(x, 1.0)
assert np.allclose(trainer.params["w"], descend(now, 0.01))

resumed, warm = make(), make()
assert resumed.load("run.safetensors") == warm.load(path="run.safetensors", weights_only=True) == [1, "two"]
assert (resumed.step_count, resumed.skipped_steps, resumed.lr) == (22, 4, 0.01)
assert (warm.step_count, warm.lr) == (0, 0.1) and np.allclose(warm.params["w"], now)

# Trainers take attributes of the program's own.
warm.best_loss = 0.5
assert warm.best_loss == 0.5
