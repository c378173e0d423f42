import functools
from html.parser import HTMLParser

import numpy as np
import pytest

import pag_ipu as pag
from pag_ipu import ops
from pag_ipu.cli import transformer
from pag_ipu.emulator import inspect
from tests.graphs import step_of


def moved(report):
    return [(each.kind, each.phase, each.bytes) for each in report.collectives]


def test_flops_and_bytes_equal_counts_on_paper():
    def loss(w, x):
        hidden = pag.scan(lambda h, _: (ops.tanh(h @ w), None), ops.all_to_all(x), length=10)[0]
        return ops.all_reduce(ops.all_gather(hidden)).sum()

    report = pag.compile(pag.value_and_grad(loss), replicas=4).report(np.ones((4, 5, 5)), np.ones((4, 8, 5)))
    product, x_bytes = 2 * 8 * 5 * 5, 8 * 5 * 4
    assert report.flops == {"forward": 10 * product, "backward": 20 * product}
    assert moved(report) == [
        ("all_to_all", "forward", x_bytes),
        ("all_gather", "forward", 3 * x_bytes),
        ("all_reduce", "forward", 6 * x_bytes),
        ("all_reduce", "backward", 6 * x_bytes),
        ("reduce_scatter", "backward", 3 * x_bytes),
    ]
    assert [stream.bytes for stream in report.streams] == [100, x_bytes, 4, 100]
    assert report.saved[0].tensor == "float32[10, 1, 8, 5]" and "test_report.py" in report.saved[0].source
    assert "estimate" in str(report) and "leaves out code, exchange buffers" in str(report)


def test_a_convolution_and_a_second_ipu():
    def loss(weight, x):
        y = pag.fan_out(ops.conv(x, weight), [1])[0]
        with pag.popxl.ipu(1):
            return y.sum()

    report = pag.compile(pag.value_and_grad(loss, (0, 1))).report(np.ones((4, 2, 3)), np.ones((5, 2, 9)))
    assert report.flops == {"forward": 2 * 5 * 4 * 7 * 6, "backward": 4 * 5 * 4 * 7 * 6}
    assert moved(report) == [("ipu_copy", "forward", 560), ("ipu_copy", "backward", 560)]
    # The loss, its seed of 1, and the gradient of `y`.
    assert report.peak_bytes[1] == 4 + 4 + 560


def mlp():
    def loss(weights, x, labels):
        return ops.cross_entropy(ops.relu(ops.relu(x @ weights[0]) @ weights[1]) @ weights[2], labels)

    weights = [np.ones(shape) for shape in [(784, 1024), (1024, 1024), (1024, 10)]]
    return loss, weights, (np.ones((256, 784)), np.zeros(256, int))


def gpt():
    return functools.partial(transformer.loss, heads=4), transformer.initial(4, 256, 128), (np.zeros((8, 129), int),)


@pytest.mark.emulator_only("it reads XLA's figures")
@pytest.mark.parametrize("model", [mlp, pytest.param(gpt, marks=pytest.mark.slow)])
def test_the_peak_is_within_twice_of_xlas(model):
    loss, params, batch = model()
    trainer = pag.Trainer(loss, params, pag.optim.Adam())
    estimate = trainer.report(*batch).peak_bytes[0]
    xla = inspect.memory_analysis(step_of(trainer, *batch).session)
    actual = xla.argument_size_in_bytes + xla.temp_size_in_bytes + xla.output_size_in_bytes - xla.alias_size_in_bytes
    assert 0.5 < estimate / actual < 2


def test_names_stay_text_on_the_page(tmp_path):
    name = "<img src=x>&\"'"
    report = pag.compile(pag.grad(lambda x: ops.exp(x, name=name).sum())).report(np.ones(3))
    report.save_html(tmp_path / "report.html")
    tags, text, parser = [], [], HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, attributes: tags.append(tag), text.append
    parser.feed((tmp_path / "report.html").read_text())
    assert tags.count("svg") == 4 and not {"img", "script", "link"} & set(tags)
    assert any(name in each for each in text)
