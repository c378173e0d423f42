import functools
import re

import lstm_language_model
import numpy as np
import onnx
import onnxruntime
import optree
import pytest

import pag_ipu as pag
from pag_ipu import ops, popxl
from pag_ipu.cli import transformer
from pag_ipu.core.analyses import size
from pag_ipu.ops.elementwise import elementwise
from tests.ops import harness, table

RNG = np.random.default_rng(0)
WINDOWS = RNG.integers(256, size=(2, 7))
ROWS = [row for row in table.rows(costly=False) if row.name != "dropout"]


def runner(path):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 3, 1
    session = onnxruntime.InferenceSession(path, options)

    def run(args):
        arrays = [ops.operands.device_array(leaf) for leaf in optree.tree_leaves(args)]
        return session.run(None, {spec.name: array for spec, array in zip(session.get_inputs(), arrays, strict=True)})

    return run


def assert_runs_alike(function, args, path):
    pag.export_onnx(function, args, path)
    found = runner(path)(args)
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
        (elementwise("raw", popxl.ops.exp, lambda out, x: out), "'raw' has no ONNX form; give it onnx="),
        (pag.custom_op(lambda x: x + 1, {0: None}), "custom op .* no ONNX form"),
    ],
)
def test_an_op_with_no_onnx_form_is_refused_by_name(function, words, tmp_path):
    with pytest.raises(NotImplementedError, match=words):
        pag.export_onnx(function, (np.ones(2),), tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize(
    "row",
    [x for x in table.rows_in_ci(["linalg.cholesky"]) if getattr(x, "name", "") != "dropout"],
    ids=lambda row: row.name,
)
def test_every_op_and_its_derivatives(row, tmp_path):
    case = harness.cases_of(row)[0]
    assert_runs_alike(lambda xs: harness.our_derivatives(case.ours, xs), (case.arrays,), tmp_path / "model.onnx")


SPECIAL = np.array([np.nan, np.inf, -np.inf, 0.0, -0.0, 1.0, -1.0])
# These hold a sum or an extreme of many elements, and the sign of its zero depends on their order.
REDUCING = re.compile(r"\w+_(norm|pool)|add_to|assign|binary_cross_entropy|einsum|max|min|trace")


def with_special_values(case, rng):
    """Some kinds of special value, in few places or in all, so that a NaN does not hide what an infinity does."""
    kinds, share = rng.choice(SPECIAL, rng.integers(1, 4)), rng.choice([0.05, 0.3, 1])
    arrays = [
        np.where(rng.random(x.shape) < share, rng.choice(kinds, x.shape), x) if x.dtype.kind == "f" else x
        for x in case.arrays
    ]
    if case.label.startswith("conv"):  # Whether a weight meets the zeros between strides is the device's choice.
        arrays[1] = case.arrays[1]
    return arrays


def assert_special_values_agree(cases, path):
    def function(inputs):
        return [harness.our_derivatives(case.ours, xs, first_order=True) for case, xs in zip(cases, inputs)]

    pag.export_onnx(function, [[case.arrays for case in cases]], path)
    run, compiled, rng = runner(path), pag.compile(function), np.random.default_rng(0)
    for _ in range(30):
        inputs = [with_special_values(case, rng) for case in cases]
        paths, leaves, _ = optree.tree_flatten_with_path(compiled(inputs))
        for (number, kind, _), theirs, ours in zip(paths, run(inputs), leaves, strict=True):
            label = cases[number].label
            scale = np.abs(ours[np.isfinite(ours)].astype(float)).max(initial=1)
            assert np.allclose(theirs, ours, rtol=0, atol=1e-4 * scale, equal_nan=True), (label, kind, inputs[number])
            if kind == "value" and ours.dtype.kind == "f" and not REDUCING.fullmatch(label.split("-")[0]):
                zeros = (theirs == 0) & (ours == 0)
                assert np.array_equal(np.signbit(theirs[zeros]), np.signbit(ours[zeros])), (label, inputs[number])


def test_some_ops_on_nan_infinities_and_zeros(tmp_path):
    rows = [row for row in ROWS if row.name in ("max", "argmin", "max_pool", "where", "arctan2", "cast")]
    assert_special_values_agree([harness.cases_of(row)[0] for row in rows], tmp_path / "model.onnx")


@pytest.mark.slow
@pytest.mark.parametrize("start", range(0, len(ROWS), 8))
def test_every_op_on_nan_infinities_and_zeros(start, tmp_path):
    cases = [case for row in ROWS[start : start + 8] for case in harness.cases_of(row)[:2]]
    assert_special_values_agree(cases, tmp_path / "model.onnx")


def test_a_new_primitive_reports_and_exports_from_its_one_place(tmp_path):
    cube = elementwise("cube", lambda x: x * x * x, lambda out, x: 3 * x * x, flops=lambda node: 2 * size(*node.inputs))
    x = np.float32([-2, 0.5, 3])
    assert_runs_alike(pag.value_and_grad(lambda x: cube(x).sum()), (x,), tmp_path / "model.onnx")
    assert pag.compile(lambda x: pag.scan(lambda y, _: (cube(y), None), x, length=5)).report(x).flops["forward"] == 30
