"""A function's value and derivatives, from our tape and from PyTorch in float64, and their comparison."""

from __future__ import annotations

from typing import Callable, NamedTuple

import numpy as np

import pag_ipu as pag
from tests.ops.table import torch

# Errors are relative to the largest element of each result. These are about 80 and 4 times the dtypes' spacing at 1.
TOLERANCE = {"float32": 1e-5, "float16": 4e-3}
# Tiny and huge cotangents and tangents. In float32 their squares are out of range.
SCALES = {"float32": [2.0**-83, 2.0**-70, 2.0**70, 2.0**100], "float16": [2.0**-14, 2.0**12, 2.0**15]}


class Case(NamedTuple):
    """`ours` and `oracle` map a list of tensors to a list of tensors."""

    label: str
    ours: Callable
    oracle: Callable
    arrays: list
    tolerance: float = 1


def cases_of(row):
    return [
        Case(
            f"{row.name}-{number}",
            lambda tensors, each=each: each.apply(row.call, tensors),
            lambda tensors, each=each: each.apply(row.oracle, tensors),
            each.arrays,
            row.tolerance,
        )
        for number, each in enumerate(row.samples)
    ]


def direction(shape, seed):
    """A fixed tangent or cotangent that float16 holds exactly, and that is nowhere zero."""
    rng = np.random.default_rng(seed)
    return np.asarray(rng.integers(32, 96, shape) * rng.choice([-1, 1], shape) / 64)


def _directions(tensors, first_seed):
    return [direction(tuple(x.shape), first_seed + position) for position, x in enumerate(tensors)]


def floats_among(tensors):
    return [x for x in tensors if x.dtype.is_floating_point]


def merged(inputs, floats):
    remaining = iter(floats)
    return [next(remaining) if x.dtype.is_floating_point else x for x in inputs]


def _constants(tensors, first_seed, scale):
    directions = [data if scale is None else scale * data for data in _directions(tensors, first_seed)]
    return [pag.ops.cast(data, x.dtype) for data, x in zip(directions, tensors)]


def our_derivatives(function, inputs, first_order=False, scale=None):
    """With u and v the fixed directions times `scale`: f, uJ, Jv, and the derivatives of uJ along v, by x and by u."""
    xs = floats_among(inputs)
    values = function([pag.Tensor(x._value) for x in inputs])
    if not xs or not floats_among(values):
        return {"value": values}
    us, vs = _constants(floats_among(values), 100, scale), _constants(xs, 200, scale)

    def flat(floats):
        return floats_among(function(merged(inputs, floats)))

    def reverse(xs, us):
        return pag.vjp(flat, xs)[1](us)[0]

    def forward(xs):
        return pag.jvp(flat, (xs,), (vs,))[1]

    if first_order:
        return {"value": values, "reverse": reverse(xs, us)}
    gradients, pull_back = pag.vjp(reverse, xs, us)
    by_x, by_u = pull_back(vs)
    tangents, pull_back = pag.vjp(forward, xs)
    return {
        "value": values,
        "reverse": gradients,
        "forward": tangents,
        "reverse over reverse": by_x,
        "reverse over reverse, by the cotangent": by_u,
        "reverse over forward": pull_back(us)[0],
        "forward over reverse": pag.jvp(lambda xs: reverse(xs, us), (xs,), (vs,))[1],
    }


def _torch_gradients(outputs, cotangents, inputs):
    pairs = [(y, u) for y, u in zip(outputs, cotangents) if y.requires_grad]
    if not pairs:
        return [torch.zeros_like(x) for x in inputs]
    ys, us = zip(*pairs)
    return list(torch.autograd.grad(ys, inputs, us, create_graph=True, materialize_grads=True))


def oracle_derivatives(function, arrays):
    inputs = [torch.tensor(array, requires_grad=array.dtype.kind == "f") for array in arrays]
    values = [torch.as_tensor(y) for y in function([x.clone() for x in inputs])]
    xs, ys = floats_among(inputs), floats_among(values)
    results = {"value": values}
    if xs and ys:
        us = [torch.tensor(u, requires_grad=True) for u in _directions(ys, 100)]
        vs = [torch.tensor(v) for v in _directions(xs, 200)]
        results["reverse"] = _torch_gradients(ys, us, xs)
        second = _torch_gradients(results["reverse"], vs, xs + us)
        for kind in ("forward", "reverse over reverse, by the cotangent"):
            results[kind] = second[len(xs) :]
        for kind in ("reverse over reverse", "reverse over forward", "forward over reverse"):
            results[kind] = second[: len(xs)]
    return {kind: [x.numpy(force=True) for x in map(torch.clone, tensors)] for kind, tensors in results.items()}


def in_dtype(arrays, dtype):
    return [array.astype(dtype) if array.dtype.kind == "f" else array for array in arrays]


def run(cases, dtype):
    """Our results for many cases, from one compiled graph: for each, by the scale of the directions."""

    def program(inputs, scale):
        return [our_derivatives(case.ours, xs, scale=scale) for case, xs in zip(cases, inputs)]

    scales, inputs = [1.0, *SCALES[dtype]], [in_dtype(case.arrays, dtype) for case in cases]
    with pag.compile(program) as compiled:
        return [dict(zip(scales, results)) for results in zip(*[compiled(inputs, scale) for scale in scales])]


def run_first_order(cases):
    """Values and reverse gradients alone, in float32."""

    def both(function, inputs):
        def flat(floats):
            values = function(merged(inputs, floats))
            return floats_among(values), values

        outputs, pull_back, values = pag.vjp(flat, floats_among(inputs), has_aux=True)
        return (
            {"value": values, "reverse": pull_back(_constants(outputs, 100, None))[0]} if outputs else {"value": values}
        )

    with pag.compile(lambda inputs: [both(case.ours, xs) for case, xs in zip(cases, inputs)]) as compiled:
        return [{1: results} for results in compiled([case.arrays for case in cases])]


def largest(arrays):
    return max((np.abs(x[np.isfinite(x)]).max(initial=0) for x in arrays if x.dtype.kind == "f"), default=0)


def compare(case, dtype, by_scale):
    ours, expected = by_scale[1], oracle_derivatives(case.oracle, case.arrays)
    tolerance = TOLERANCE[dtype] * case.tolerance
    has_floats = any(array.dtype.kind == "f" for array in case.arrays)
    if len(by_scale) == 1:
        expected = {kind: expected[kind] for kind in ("value", "reverse") if kind in expected}
    assert ours.keys() == expected.keys()
    for kind, wanted in expected.items():
        assert len(ours[kind]) == len(wanted), f"{case.label}: {kind}"
        for position, (got, want) in enumerate(zip(ours[kind], wanted)):
            label = f"{case.label} in {dtype}: {kind}, tensor {position}"
            assert got.shape == want.shape, label
            if want.dtype.kind == "f":
                assert got.dtype == (dtype if has_floats else "float32"), label
                # A second derivative may be the small remainder of terms as large as the first.
                scale = largest([want, *(expected["reverse"] if " over " in kind else [])]) or 1
                np.testing.assert_allclose(got, want, rtol=0, atol=tolerance * scale, err_msg=label)
            else:
                assert (got.dtype.kind == "b") == (want.dtype.kind == "b") and got.dtype.kind != "f", label
                np.testing.assert_array_equal(got, want, err_msg=label)
    if "forward" in ours:
        _check_modes_agree(case, ours, tolerance)
        for scale in SCALES[dtype]:
            _check_scaled(case, dtype, scale, by_scale[scale], expected)


def _check_scaled(case, dtype, scale, ours, expected):
    """First derivatives are linear in the direction, so its scale costs no accuracy where the result fits."""
    limits = np.finfo(dtype)
    # The tangent of a product is the sum of two products, each rounded, and so near the top either may overflow.
    for kind in ("reverse", "forward") if scale * 8 < float(limits.max) else ("reverse",):
        for got, unscaled in zip(ours[kind], expected[kind]):
            want = unscaled * scale
            fits = np.abs(want) < 0.99 * float(limits.max)
            atol = TOLERANCE[dtype] * case.tolerance * (largest([want]) or scale) + float(limits.smallest_subnormal)
            label = f"{case.label} in {dtype}: {kind}, scaled by {scale:.1e}"
            np.testing.assert_allclose(got[fits].astype(float), want[fits], rtol=0, atol=atol, err_msg=label)


def _check_modes_agree(case, ours, tolerance):
    """u(Jv) = (uJ)v, with no oracle involved."""
    forward, reverse = (
        np.concatenate([np.ravel(x * d) for x, d in zip(ours[kind], _directions(ours[kind], seed))])
        for kind, seed in [("forward", 100), ("reverse", 200)]
    )
    size = np.abs(forward).sum() + np.abs(reverse).sum()
    if np.isfinite(size):
        assert abs(forward.sum() - reverse.sum()) <= tolerance * max(size, 1), f"{case.label}: the two modes disagree"
