"""PopTorch's functions, options and loaders."""

import copy
import itertools
import math
import re
import threading
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from pag_ipu import ops, poptorch
from pag_ipu.poptorch import addons
from pag_ipu.poptorch.rules import RULES
from tests.poptorch.oracle import Model


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


class Pair:
    def __init__(self, a, b):
        self.a, self.b = a, b


class PairParser(poptorch.ICustomArgParser):
    def yieldTensors(self, struct):
        yield from (struct.a, struct.b)

    def reconstruct(self, original_structure, tensor_iterator):
        return Pair(next(tensor_iterator), next(tensor_iterator))


def test_parsers_hooks_custom_ops_and_printing(monkeypatch, capfd):
    def forward(self, pair, named):
        (leaky,) = poptorch.custom_op([pair.a], "Leaky", "com.acme", 1, [pair.a], {"alpha": 0.5})
        with poptorch.MultiConv().cycleBackOff(0.1), poptorch.NameScope("scope"):
            return Pair(leaky, poptorch.ipu_print_tensor(pair.b + named["x"] - named["y"], "shown"))

    events, x = [], torch.tensor([-2.0, 4.0])
    poptorch.registerCustomArgParser(Pair, PairParser())
    wrapped = poptorch.inferenceModel(Model(forward), poptorch.Options().deviceIterations(2))
    before, after = poptorch.registerPreCompileHook, poptorch.registerPostCompileHook
    refused = pytest.raises(poptorch.Error, match=r"test_api.py:\d+ is C\+\+.*register_rule")
    with before(lambda: events.append(1)), after(lambda: events.append(2)), refused:
        wrapped(Pair(x, x), {"x": x, "y": x})
    monkeypatch.setitem(RULES, "Leaky", None)
    poptorch.register_rule("Leaky", lambda x, alpha: ops.leaky_relu(x, alpha))
    wrapped(Pair(x, x), {"x": x, "y": x})
    found = wrapped(Pair(x, x), {"y": x, "x": 3 * x})
    assert (found.a.tolist(), found.b.tolist(), events) == ([-1, 4], [-6, 12], [1, 2])
    assert "shown" in "".join(capfd.readouterr())


def regressor():
    return Model(lambda self, x: F.mse_loss(self.linear(x) + self.shift, x), linear=nn.Linear(2, 2))


def test_anchors_buffers_reports_and_the_life_of_a_wrapper():
    model, x = regressor(), torch.randn(4, 2)
    model.register_buffer("shift", torch.zeros(()))
    reference, options = copy.deepcopy(model), poptorch.Options().updatableNamedBuffers(["shift"])
    options.anchorTensor("g", "Gradient___linear.bias").anchorTensor("w", "UpdatedVar___linear.bias")
    options.anchorTensor("y", "linear/output")
    wrapped = poptorch.trainingModel(model, options, poptorch.optim.SGD(model.parameters(), 0.5))
    first = wrapped(x)
    reference(x).backward()
    bias = reference.linear.bias
    assert_close([*map(wrapped.getAnchoredTensor, "gwy")], [bias.grad, bias - bias.grad / 2, reference.linear(x)])
    assert re.search(r"test_api.py:\d+ in forward", str(wrapped.report()))
    deeper = Model(lambda self, x: F.mse_loss(self.net(x), x), net=nn.Sequential(nn.Linear(2, 2), nn.Tanh()))
    assert re.search(r"aten.tanh 'net.1' at \S*test_api.py", str(poptorch.trainingModel(deeper).report(x)))

    model.destroy()
    wrapped = poptorch.trainingModel(model, poptorch.Options().updatableNamedBuffers(["shift"]))
    second = wrapped(x)
    wrapped.copyWeightsToDevice()
    assert wrapped(x) < second != first
    model.shift += 1
    expected = model(x)
    model.linear.bias.data += 100
    wrapped.copyNamedBuffersToDevice()
    assert_close(wrapped(x), expected)
    assert model.copyWeightsToHostIfNeeded() and not model.copyWeightsToHostIfNeeded()
    model.destroy()
    assert not wrapped.isCompiled() and poptorch.trainingModel(model)
    with pytest.raises(poptorch.Error, match="no tensor 'absent'"):
        poptorch.inferenceModel(model, copy.deepcopy(poptorch.Options()).anchorTensor("a", "absent"))(x)


def test_destroy_keeps_what_the_host_has_changed_since_the_last_call():
    model = Model(lambda self, x: F.mse_loss(self.w, x), w=torch.zeros(2))
    wrapped = poptorch.trainingModel(model)
    wrapped(torch.ones(2))
    nn.init.constant_(model.w, 7)
    wrapped.destroy()
    assert model.w.tolist() == [7, 7]


def test_each_wrapper_keeps_its_mode():
    seen = []
    model = Model(lambda self, x: seen.append(self.inner.training) or F.mse_loss(self.inner(x), x), inner=nn.PReLU())
    training, late = poptorch.trainingModel(model), poptorch.inferenceModel(model)
    inference = poptorch.inferenceModel(model.eval())
    training.compile(torch.ones(2)), late.compile(torch.ones(2))
    model.train()
    inference.compile(torch.ones(2))
    assert seen == [True, False, False]


class Noisy(nn.Linear):
    def forward(self, x):
        return poptorch.identity_loss(F.dropout(super().forward(x)), "sum")


def test_a_saved_wrapper_goes_on_as_the_first(tmp_path):
    model, x = Noisy(2, 8), torch.randn(4, 2)
    wrapped = poptorch.trainingModel(model, optimizer=poptorch.optim.Adam(model.parameters(), 0.1))
    wrapped(x)
    wrapped.save(tmp_path / "new" / "saved")
    loaded = poptorch.load(tmp_path / "new" / "saved")
    assert loaded(x) == wrapped(x)
    assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    (tmp_path / "cut").write_bytes((tmp_path / "new" / "saved").read_bytes()[:500])
    with pytest.raises(poptorch.Error, match="Invalid file"):
        poptorch.load(tmp_path / "cut")


def test_a_file_of_format_1_loads():
    assert poptorch.load(Path(__file__).with_name("format1.poptorch"))(torch.ones(2, 1)).tolist() == [[5], [5]]


def test_options_from_files(tmp_path):
    file = tmp_path / "options.conf"
    file.write_bytes(b"\xef\xbb\xbfdeviceIterations(4)\r\n\r\n # Why.\r\noutputMode(poptorch.OutputMode.Sum)\r\n")
    options = poptorch.Options().loadFromFile(file).from_json('{"Training.gradientAccumulation": 3}')
    assert (options.device_iterations, options.output_mode, options.Training.gradient_accumulation) == (4, 3, 3)
    file.write_text("\ndeviceIterations(4")
    with pytest.raises(poptorch.ConfigFileError, match="line 2 of options.conf"):
        options.loadFromFile(file)


@pytest.mark.slow
def test_the_decoder_finds_the_likeliest_labellings():
    probs, lengths = torch.randn(4, 2, 3).log_softmax(2), torch.tensor([4, 3])
    model = Model(lambda self, *xs: poptorch.ctc_beam_search_decoder(*xs, blank=1, beam_width=32, top_paths=3))
    scores, sizes, paths = poptorch.inferenceModel(model)(probs, lengths)
    for row, length in enumerate(lengths.tolist()):
        totals = {}
        for path in itertools.product(range(3), repeat=length):
            labels = tuple(label for label, _ in itertools.groupby(path) if label != 1)
            totals[labels] = totals.get(labels, 0) + probs[range(length), row, path].sum().exp().item()
        best = sorted(totals, key=totals.get, reverse=True)[:3]
        assert [tuple(path[:size].tolist()) for path, size in zip(paths[row], sizes[row])] == best
        assert scores[row].tolist() == pytest.approx([math.log(totals[labels]) for labels in best], abs=1e-5)


def test_points_and_quantisation():
    def forward(self, x, values):
        near = poptorch.nearest(x, x[[1, 4, 5]], [0, 0, 0, 0, 1, 1], [0, 1, 1])
        return poptorch.fps(x, [0, 4, 6], 0.75), near, addons.quantise_fpx(values, 2, 1, "nearest")

    values = torch.tensor([0.1, 0.2, -0.7, 1.25, 1.3, 2.6, -100])
    found = poptorch.inferenceModel(Model(forward))(torch.tensor([0.0, 1, 4, 10, 9, 20]), values)
    assert [x.tolist() for x in found] == [[0, 3, 2, 4, 5], [0, 0, 0, 0, 1, 2], [0, 0.25, -0.75, 1, 1.5, 3, -3]]


class Watched(torch.utils.data.Dataset):
    def __init__(self):
        self.read = [threading.Event() for _ in range(20)]

    def __len__(self):
        return 20

    def __getitem__(self, index):
        self.read[index].set()
        if index == 19:
            raise KeyError("the last is broken")
        return index


def test_the_asynchronous_loader_reads_ahead_and_passes_errors_on():
    data, threads = Watched(), threading.active_count()
    options = poptorch.Options().deviceIterations(2)
    loader = poptorch.DataLoader(options, data, mode=poptorch.DataLoaderMode.Async, async_options={"buffer_size": 3})
    assert next(iter(loader)).tolist() == [0, 1] and data.read[7].wait(30) and not data.read[8].is_set()
    seen = []
    with pytest.raises(KeyError, match="broken"):
        for batch in loader:
            seen += batch.tolist()
    assert seen == list(range(18)) and threading.active_count() <= threads


@pytest.mark.parametrize("drop_last", [True, False])
@pytest.mark.parametrize(
    "how",
    [
        {"batch_sampler": [[0, 1], [2, 3], [4, 5], [6, 7], [8, 9]]},
        {"batch_size": 2, "mode": poptorch.DataLoaderMode.AsyncRebatched, "rebatched_worker_size": 3},
    ],
)
def test_batches_are_joined_and_cut(how, drop_last):
    data = [{"x": number} for number in range(10)]
    loader = poptorch.DataLoader(poptorch.Options().deviceIterations(2), data, drop_last=drop_last, **how)
    expected = [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]][: 3 - drop_last]
    assert [batch["x"].tolist() for batch in loader] == expected and len(loader) == len(expected)
