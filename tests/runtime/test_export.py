import functools

import lstm_language_model
import numpy as np
import onnx
import onnxruntime
import optree
import pytest

import pag_ipu as pag
from pag_ipu import ops, popxl
from pag_ipu.cli import transformer
from tests.ops import harness, table

RNG = np.random.default_rng(0)
WINDOWS = RNG.integers(256, size=(2, 7))
ROWS = [row for module in table.families().values() for row in module.ROWS if row.name != "dropout"]


def assert_runs_alike(function, args, path):
    pag.export_onnx(function, args, path)
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(path, options)
    arrays = [ops.operands.device_array(leaf) for leaf in optree.tree_leaves(args)]
    found = session.run(None, {spec.name: array for spec, array in zip(session.get_inputs(), arrays, strict=True)})
    for theirs, ours in zip(found, optree.tree_leaves(pag.compile(function)(*args)), strict=True):
        assert (theirs.dtype, theirs.shape) == (ours.dtype, ours.shape)
        scale = np.abs(ours[np.isfinite(ours)].astype(float)).max(initial=1)
        np.testing.assert_allclose(theirs, ours, rtol=0, atol=scale * (2e-3 if ours.dtype == np.float16 else 1e-5))


def test_the_transformer_and_its_gradient(tmp_path):
    loss = functools.partial(transformer.loss, heads=2)
    assert_runs_alike(pag.value_and_grad(loss), (transformer.initial(1, 8, 6), WINDOWS), tmp_path / "model.onnx")


def test_the_lstm_and_its_gradient_stay_loops(tmp_path):
    path = tmp_path / "model.onnx"
    assert_runs_alike(pag.value_and_grad(lstm_language_model.loss), (lstm_language_model.initial(4), WINDOWS), path)
    assert [node.op_type for node in onnx.load(path).graph.node].count("Loop") == 2


def test_branches_subgraphs_and_float16(tmp_path):
    def loss(x):
        layer = pag.checkpoint(lambda y: pag.cond(y[0] > 1, lambda y: y * 2, lambda y: ops.exp(y), y))
        return pag.while_loop(lambda y: y[0] < 5, layer, x, 6, checkpoint_every=2)[0].sum()

    assert_runs_alike(pag.value_and_grad(loss), (np.float16([0.5, 0.25]),), tmp_path / "model.onnx")


def test_a_fan_out_is_one_identity_for_each_branch(tmp_path):
    def branches(x):
        parts = []
        for ipu, part in zip([0, 1, 1], pag.fan_out(x, [0, 1, 1])):
            with popxl.ipu(ipu):
                parts.append(ops.exp(part))
        return pag.fan_in(parts)

    assert_runs_alike(branches, (np.ones(2),), tmp_path / "model.onnx")
    nodes = onnx.load(tmp_path / "model.onnx").graph.node
    assert [node.op_type for node in nodes if "input.0" in node.input] == ["Identity"] * 3


@pytest.mark.parametrize(
    "function, words",
    [
        (ops.all_reduce, "all_reduce: .*no ONNX form"),
        (pag.custom_op(lambda x: x + 1, {0: None}), "custom op .* no ONNX form"),
    ],
)
def test_an_op_with_no_onnx_form_is_refused_by_name(function, words, tmp_path):
    with pytest.raises(NotImplementedError, match=words):
        pag.export_onnx(function, (np.ones(2),), tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize("row", ROWS, ids=lambda row: row.name)
def test_every_op_and_its_derivatives(row, tmp_path):
    case = harness.cases_of(row)[0]
    assert_runs_alike(lambda xs: harness.our_derivatives(case.ours, xs), (case.arrays,), tmp_path / "model.onnx")
