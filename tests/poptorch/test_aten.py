"""What torch's own samples do not show: bad indices, masks, ties, the tails of functions and the size of programs."""

import warnings

import numpy as np
import optree
import pytest
import torch
from torch.nn import functional as F

import pag_ipu as pag
from pag_ipu import poptorch
from pag_ipu.poptorch.rules import sorting
from tests.graphs import executable_of, live_ops
from tests.poptorch.oracle import Model, Scored, assert_matches_torch


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def compiled(function, *args):
    fn, params = pag.from_torch(Model(lambda self, *args: function(*args)), *args)
    return pag.compile(lambda *arrays: fn(params, *arrays))


def run(function, *args):
    return compiled(function, *args)(*[t.numpy() for t in args])


def assert_values_match(function, *args, rtol=1e-5, atol=1e-6):
    found, wanted = optree.tree_leaves(run(function, *args)), optree.tree_leaves(function(*args))
    assert len(found) == len(wanted)
    for place, (ours, theirs) in enumerate(zip(found, wanted)):
        np.testing.assert_allclose(ours, theirs, rtol, atol, err_msg=f"result {place}")


def assert_gradients_match(function, w, *args, **options):
    assert_matches_torch(Scored(Model(lambda self, *args: function(self.w, *args), w=w)), *args, **options)


def put(x, index, value):
    x = x.clone()
    x[index] = value
    return x


@pytest.mark.filterwarnings("ignore:indexing with dtype torch.uint8")
def test_masks_of_either_dtype_on_any_axis():
    def function(w, rows, columns):
        known = torch.tensor([1, 0, 1], dtype=torch.uint8)
        return [
            put(w, rows, w[0] * 2),
            put(w, (slice(None), columns), w[:, :2].sin()),
            put(w, known, w[1] + 5) * w[known].sum(),
            w.index_put((rows.bool(),), w[1], accumulate=True),
            w.masked_scatter(rows.bool()[:, None].expand(3, 4), w.cos()),
        ]

    masks = torch.tensor([0, 0, 1], dtype=torch.uint8), torch.tensor([False, True, False, True])
    assert_gradients_match(function, torch.randn(3, 4), *masks)


def test_a_mask_must_pick_a_place_for_each_value():
    function = compiled(lambda x, mask: put(x, mask, x[:2]), torch.ones(3), torch.ones(3, dtype=bool))
    with pytest.raises(RuntimeError, match="must pick 2 places"):
        function(np.ones(3), np.ones(3, bool))


NEVER_NEGATIVE = [
    lambda x, i: F.embedding(i, x[:, None]),
    lambda x, i: F.embedding_bag(i[None], x[:, None]),
    lambda x, i: x.index_select(0, i),
    lambda x, i: x.gather(0, i),
    lambda x, i: x.scatter(0, i, 1.0),
    lambda x, i: x.scatter_reduce(0, i, x, "amax"),
    lambda x, i: x.index_add(0, i, x[:1]),
    lambda x, i: x.index_copy(0, i, x[:1]),
    lambda x, i: F.one_hot(i, 3),
]


def test_an_index_that_torch_refuses_is_refused():
    x, zeros = torch.ones(3), torch.zeros(len(NEVER_NEGATIVE), 1, dtype=torch.int64)
    together = compiled(lambda x, indices: [f(x, i) for f, i in zip(NEVER_NEGATIVE, indices)], x, zeros)
    together(x.numpy(), zeros.numpy())
    for place, function in enumerate(NEVER_NEGATIVE):
        for bad in (-1, 3):
            with pytest.raises((IndexError, RuntimeError)):
                function(x, torch.tensor([bad]))
            with pytest.raises(IndexError, match="out of range"):
                together(x.numpy(), put(zeros, place, bad).numpy())
    with pytest.raises(IndexError, match="index -1 is out of range"):
        compiled(lambda x: x.gather(0, torch.tensor([-1])), x)
    for dtype in (torch.int8, torch.int16, torch.float32):
        with pytest.raises((IndexError, RuntimeError), match="int"):
            compiled(lambda x, i: x[i], x, torch.zeros(1, dtype=dtype))


def test_scatter_reduce_with_an_expanded_index():
    def function(w, index):
        wide = index[:, None].expand(w.shape)
        reduced = [
            w[:4].cos().scatter_reduce(0, wide, w, how, include_self=how == "prod")
            for how in ("sum", "prod", "mean", "amax", "amin")
        ]
        return [*reduced, w.gather(0, wide)]

    w = torch.randn(6, 3)
    w[0, 0], w[4] = 0, w[1]
    assert_gradients_match(function, w, torch.tensor([2, 0, 2, 2, 0, 3]))


def test_the_greatest_of_rows_has_every_derivative_and_maps():
    def function(self, x, index):
        return x.new_zeros(3, 2).scatter_reduce(0, index[:, None].expand(4, 2), x, "amax", include_self=False)

    x, index = torch.randn(2, 4, 2), torch.tensor([[0, 2, 0, 0], [1, 1, 2, 1]])
    fn, _ = pag.from_torch(Model(function), x[0], index[0])
    pag.check_grads(lambda x: fn({}, x, index[0].numpy()) ** 2, [x[0].numpy()])
    mapped = pag.compile(pag.vmap(lambda *each: fn({}, *each)))(x.numpy(), index.numpy())
    np.testing.assert_array_equal(mapped, torch.stack([function(None, *each) for each in zip(x, index)]))


def test_an_expanded_index_moves_whole_rows():
    def sizes(index):
        x = torch.ones(100, 64)
        function = compiled(lambda x, i: x.scatter_add(0, i.expand(100, 64), x), x, index)
        return function.report(x.numpy(), index.numpy()).ops["forward"]

    assert sizes(torch.zeros(100, 1, dtype=torch.int64)) < sizes(torch.zeros(100, 64, dtype=torch.int64))


def test_ties_go_as_in_torch_although_the_device_breaks_them_otherwise(monkeypatch):
    def backwards(x, axis=-1, descending=False):
        return x.shape[axis] - 1 - argsort(pag.ops.flip(x, axis), axis, descending=descending)

    def function(x):
        pooled = F.max_pool1d(x[None], 3, 2, 1, return_indices=True)
        return [x.sort(stable=True)[1], x.sort(stable=True, descending=True)[1], x.argmax(1), x.min(0)[1], pooled[1]]

    argsort = pag.ops.argsort
    monkeypatch.setattr(sorting.ops, "argsort", backwards)
    assert_values_match(function, torch.tensor([[1, 0, 1, 1, 0, 0], [torch.nan, 2, -0.0, 0, 2, 2]]))


@pytest.mark.slow
def test_a_stable_sort_too_long_for_one_key():
    assert_values_match(lambda x: x.argsort(stable=True), torch.randint(40_000, (50_000,)))


def test_a_factor_of_zero_leaves_its_term_out():
    def function(x, bad):
        return torch.addmv(x, bad[:, None] * x, x, alpha=0), torch.addmv(bad, x[:, None] * x, x, beta=0)

    assert_values_match(function, torch.ones(2), torch.tensor([torch.nan, 1]))


def test_bincount_has_minlength_bins():
    def function(index, x):
        return torch.bincount(index, minlength=4), index.bincount(x, 4)

    index, x = torch.tensor([3, 0, 3]), torch.randn(3)
    assert_values_match(function, index, x)
    with pytest.raises(IndexError, match="out of range"):
        run(function, index + 1, x)


def test_a_transformer_takes_its_mask_as_an_argument():
    net = torch.nn.TransformerDecoder(torch.nn.TransformerDecoderLayer(4, 2, 4, dropout=0.0), 1)
    mask = torch.nn.Transformer.generate_square_subsequent_mask(3)
    assert_matches_torch(Scored(net), torch.randn(3, 1, 4), torch.randn(2, 1, 4), tgt_mask=mask)


def test_integers_are_exact():
    def function(a, b):
        bitwise = [a & b, a | b, a ^ b, ~a, a & 255, a >> (b % 32), a << (b % 32)]
        return [*bitwise, torch.gcd(a, b), (b % 7) ** 11, a[None, :2] @ b[:2, None]]

    a = torch.tensor([2**24 + 1, 3, -(2**31) + 1, 1836311903, -1], dtype=torch.int32)
    assert_values_match(function, a, torch.tensor([3, 5, 31, 1134903170, -7], dtype=torch.int32), rtol=0, atol=0)


@pytest.mark.slow
def test_special_functions_far_out():
    special = torch.special

    def function(x, p):
        both = torch.cat([x, -x[x.argsort()[:30]] - 0.3])
        return [
            *[f(both) for f in (torch.lgamma, torch.digamma, special.i0e, special.i1e, special.log_ndtr)],
            *[special.polygamma(n, x + 0.01) for n in (1, 2)],
            *[special.erfcx(x), special.ndtri(p), special.ndtri(1 - p), torch.erfinv(p), torch.erfinv(p - 1)],
            *[f(x[:45, None], x[:45] * 1.02) for f in (torch.igamma, torch.igammac)],
        ]

    x, p = torch.logspace(-4, 6, 60), torch.logspace(-30, -0.4, 60)
    wanted = function(x.double(), p.double())
    wanted[9], wanted[11] = special.ndtri((1 - p).double()), torch.erfinv((p - 1).double())
    for place, (ours, theirs) in enumerate(zip(run(function, x, p), wanted)):
        np.testing.assert_allclose(ours, theirs, 2e-5, 2e-6 if place in (0, 1, 12, 13) else 1e-30, err_msg=str(place))


@pytest.mark.skipif(not hasattr(torch, "_grouped_mm"), reason="this torch has no such op")
def test_uneven_groups_of_experts():
    def function(w, x, ends):
        return torch._grouped_mm(x.sin() * w[0, 0, 0], w, ends)

    ends = torch.tensor([0, 9, 10, 12], dtype=torch.int32)
    assert_gradients_match(function, torch.randn(4, 4, 8), torch.randn(12, 4), ends)


def test_complex_numbers_inside_a_model():
    def function(w):
        turned = torch.view_as_complex(w.view(2, 35, 2)) * torch.polar(torch.ones(35), torch.arange(35.0))
        spectrum = torch.stft(w, 16, window=torch.hann_window(16), return_complex=True)
        filtered = torch.fft.irfft(torch.fft.rfft(w) * (turned[:, :1].conj() + 1j), 70)
        return [torch.view_as_real(turned), spectrum.abs(), filtered, torch.fft.fft2(w, norm="ortho").real]

    assert_gradients_match(function, torch.randn(2, 70))
    with pytest.raises(poptorch.Error, match="view_as_real"):
        compiled(torch.fft.fft, torch.ones(4))


@pytest.mark.slow
def test_linear_algebra_at_second_order_and_at_singular_matrices():
    def function(self, a):
        spread = a @ a.T + torch.eye(3)
        normal = torch.distributions.MultivariateNormal(a[0], spread)
        return normal.log_prob(a[1]) + torch.linalg.solve(spread + a, a[2]).sum() + a.det()

    a = torch.randn(3, 3)
    fn, _ = pag.from_torch(Model(function), a)
    hessian = pag.compile(pag.hessian(lambda a: fn({}, a)))(a.numpy())
    np.testing.assert_allclose(hessian, torch.autograd.functional.hessian(lambda a: function(None, a), a), atol=1e-4)
    fn, _ = pag.from_torch(Model(lambda self, a: a.det()), torch.ones(2, 2))
    cofactors = pag.compile(pag.grad(lambda a: fn({}, a)))(np.array([[0.0, 2], [0, 3]]))
    np.testing.assert_allclose(cofactors, [[3, 0], [-2, 0]], atol=1e-5)
    for failing, message in (torch.inverse, "singular"), (torch.linalg.cholesky, "not positive definite"):
        with pytest.raises(RuntimeError, match=message):
            run(failing, torch.ones(2, 2))


@pytest.mark.slow
def test_the_backward_ops_of_core_aten():
    aten = torch.ops.aten

    def function(x, w):
        g, geometry = F.conv2d(x, w), ([2, 2], [1, 1], [0, 0])
        pooled, indices = F.max_pool2d(x, *geometry, return_indices=True)
        normal, mean, inverse = torch.native_layer_norm(x, [4], w.flatten()[:4], w.flatten()[4:8], 1e-5)
        grouped = torch.native_group_norm(x, None, None, 1, 2, 16, 2, 1e-5)
        return [
            aten.convolution_backward(g, x, w, [2], [1, 1], [0, 0], [1, 1], False, [0, 0], 1, [True] * 3),
            torch.nn.grad.conv2d_weight(x, w.shape, g),
            aten.avg_pool2d_backward(g, x, *geometry, False, True, None),
            aten._adaptive_avg_pool2d_backward(g, x),
            aten.max_pool2d_with_indices_backward(pooled, x, *geometry, [1, 1], False, indices),
            aten.native_layer_norm_backward(x.sin(), x, [4], mean, inverse, None, None, [True, False, False]),
            aten.native_group_norm_backward(x.sin(), x, *grouped[1:], None, 1, 2, 16, 2, [True, False, False]),
            aten.embedding_dense_backward(x[0, 0, :3], indices[0, 0, 0], 16, -1, False),
        ]

    assert_values_match(function, torch.randn(1, 2, 4, 4), torch.randn(2, 2, 2, 2), atol=1e-5)


def test_cross_entropy_matches_in_every_layout_and_is_one_op():
    def losses(w, labels):
        return [
            F.cross_entropy(w, labels, ignore_index=2),
            F.cross_entropy(w.transpose(0, 2), labels.t(), reduction="none"),
            F.cross_entropy(input=w[0].t(), target=labels[0], reduction="sum"),
            F.cross_entropy(w[0, :, 0], torch.tensor(1)),
            F.cross_entropy(w, labels, torch.arange(4.0), label_smoothing=0.1),
            F.cross_entropy(w[..., 0], labels[:, 0], reduce=False),
        ]

    w, labels = torch.randn(3, 4, 5), torch.randint(4, (3, 5))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*deprecated")
        assert_gradients_match(losses, w, labels)
    with pytest.raises(Exception, match="label|out of range"):
        run(F.cross_entropy, w, labels + 2)
    with pytest.raises((RuntimeError, ValueError), match="size"):
        run(F.cross_entropy, w, labels[:2])
    fn, _ = pag.from_torch(Model(lambda self, *args: F.cross_entropy(*args)), w, labels)
    program = executable_of(lambda *arrays: fn({}, *arrays), w.numpy(), labels.numpy())
    assert any("softmax_loss" in op.graph for op in live_ops(program))


def test_what_torch_2_0_cannot_decompose():
    def function(w):
        normed = [torch._weight_norm(w, w.sum(others, True), dim) for dim, others in ((0, (1, 2)), (2, (0, 1)))]
        return [*normed, F.pixel_shuffle(w, 2), F.pixel_unshuffle(w[None], 2)]

    assert_gradients_match(function, torch.randn(8, 2, 4))
