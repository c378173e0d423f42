"""A dataclass serves wherever a dict does, and custom rules take trees."""

import dataclasses

import numpy as np
import pytest

import pag_ipu as pag
from pag_ipu import ops, popxl


@dataclasses.dataclass(frozen=True)
class Layer:
    w: np.ndarray
    b: np.ndarray
    activation: str = dataclasses.field(default="tanh", metadata={"static": True})

    def __post_init__(self):
        assert isinstance(self.w, np.ndarray)

    def __call__(self, x):
        return getattr(ops, self.activation)(x * self.w + self.b)


@dataclasses.dataclass
class Pair:
    a: object
    b: object


def test_dataclasses_through_transforms_and_a_trainer(tmp_path):
    def loss(params, batch):
        stack = pag.checkpoint(lambda p: p)(params.a)
        out, _ = pag.scan(lambda h, layer: (Pair(layer(h.a), h.b + 1), None), Pair(batch.a, 0), stack)
        out = pag.cond(out.b > 0, lambda p: p, lambda p: p, out)
        errors = pag.vmap(lambda p: (p.a - p.b) ** 2, (Pair(0, None),))(Pair(out.a, batch.b))
        return errors.mean(), Pair(out.a, out.b)

    params, batch = Pair(Layer(np.ones(2), np.zeros(2), "sin"), None), Pair(np.arange(4.0), 0.5)
    trainer = pag.Trainer(loss, params, pag.optim.SGD(0.1), frozen="a.b", has_aux=True, replicas=2)
    _, aux = trainer.step(batch)
    np.testing.assert_allclose(aux.a, np.sin(np.sin(batch.a)), 1e-6)
    trainer.save(tmp_path / "run")
    trainer.params = params
    trainer.load(tmp_path / "run")
    layer = trainer.params.a
    assert (type(layer), layer.activation, layer.b.tolist()) == (Layer, "sin", [0, 0]) and (layer.w != 1).all()


def test_custom_rules_take_and_give_trees():
    vjps = {0: lambda g, out, p, c: Pair(g["y"] * p.b * c[0], None), 1: None}

    def jvp(tangents, out, p, c):
        return {"y": tangents[0].a * p.b * c[0]}

    ruled = pag.custom_vjp(lambda p, c: {"y": p.a * p.b * c[0]}, vjps, jvp)
    raw = pag.custom_op(lambda p, c: {"y": popxl.ops.mul(p.a, p.b) * c[0]}, vjps, jvp)

    def derivatives(p, c):
        functions = [lambda p, f=f: f(p, (c, c))["y"] for f in (ruled, raw)]
        return [(pag.grad(f)(p), pag.jvp(f, [p], [Pair(1.0, 1.0)])) for f in functions]

    assert pag.compile(derivatives)(Pair(2.0, 3.0), 5.0) == [(Pair(15, 0), (30, 15))] * 2
    wrong = pag.custom_vjp(lambda p: p["a"], {0: lambda g, out, p: {"b": g}})
    with pytest.raises(TypeError, match=r"the rule for input 0 must return \{'a': \*\}"):
        pag.compile(pag.grad(wrong))({"a": 1.0})
