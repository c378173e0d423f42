import numpy as np
import pytest
import torch
import torch.nn.functional as F

import pag_ipu as pag
from pag_ipu import ops, parallel
from tests.parallel.harness import Case, Layout, check

slow = pytest.mark.slow
IDS = np.array([[10, 0, 3], [3, 7, 5]])
LABELS = np.array([[10, -100, 3], [0, 7, 7]])


def layer_cases(size):
    def mlp(group, x, up, up_bias, down, down_bias):
        hidden = ops.tanh(parallel.column_parallel_linear(x, up, up_bias, group=group))
        return parallel.row_parallel_linear(hidden, down, down_bias, group=group)

    def cross_entropy(**options):
        def whole(logits):
            losses = F.cross_entropy(logits.flatten(0, 1), torch.from_numpy(LABELS).flatten(), **options)
            return losses.reshape(LABELS.shape) if losses.ndim else losses

        def local(group, logits):
            return parallel.vocab_parallel_cross_entropy(logits, LABELS, group=group, vocab_size=11, **options)

        return Case(local, whole, [((2, 3, 11), 2)], None)

    width = 2 * size
    return {
        "column then row": Case(
            mlp,
            lambda x, up, up_bias, down, down_bias: torch.tanh(x @ up + up_bias) @ down + down_bias,
            [((2, 3, 4), None), ((4, width), 1), ((width,), 0), ((width, 3), 0), ((3,), None)],
            None,
        ),
        "gathered columns": Case(
            lambda group, x, w: parallel.column_parallel_linear(x, w, group=group, gather_output=True),
            torch.matmul,
            [((3, 4), None), ((4, width), 1)],
            None,
        ),
        "local block": Case(lambda group, x: parallel.local_block(x, 1, group=group), lambda x: x, [((2, 5), None)], 1),
        "embedding": Case(
            lambda group, table: parallel.vocab_parallel_embedding(table, IDS, group=group, vocab_size=11),
            lambda table: table[torch.from_numpy(IDS)],
            [((11, 2), 0)],
            None,
        ),
        "cross-entropy": cross_entropy(),
        "smoothed cross-entropy": cross_entropy(reduction="none", label_smoothing=0.2),
    }


def expert_cases(size):
    experts, count = 2 * size, 5
    choices = np.argsort(np.random.default_rng(0).random((size * count, experts)), 1)[:, :2]

    def case(capacity):
        def local(group, tokens, gates, weights):
            mine = parallel.local_block(choices, group=group)
            inputs, routing = parallel.dispatch(tokens, mine, experts, capacity, group=group)
            return parallel.combine(ops.cos(inputs @ weights), routing, gates)

        kept = np.zeros(choices.shape)
        for rank in range(size):
            room = [capacity] * experts
            for choice, token in np.ndindex(2, count):
                expert = choices[rank * count + token, choice]
                kept[rank * count + token, choice] = room[expert] > 0
                room[expert] -= 1
        assert kept.all() == (capacity == count)

        def whole(tokens, gates, weights):
            outputs = torch.cos(torch.einsum("td,tkdf->tkf", tokens, weights[torch.from_numpy(choices)]))
            return torch.einsum("tk,tkf->tf", gates * torch.from_numpy(kept), outputs)

        return Case(local, whole, [((size * count, 3), 0), ((size * count, 2), 0), ((experts, 3, 2), 0)], 0)

    return {"no drops": case(count), "drops": case(1)}


def neighbour_cases(size):
    def halo(before, after, periodic):
        def whole(x):
            padded = F.pad(x[None], (before, after), mode="circular" if periodic else "constant")[0]
            return padded.unfold(1, before + 3 + after, 3).flatten(1)

        def local(group, x):
            return parallel.halo_exchange(x, before, after, axis=1, group=group, periodic=periodic)

        return Case(local, whole, [((2, 3 * size), 1)], 1)

    def conv(space, kernel, axis, **options):
        return Case(
            lambda group, *arrays: parallel.spatial_conv(*arrays, axis=axis, group=group, **options),
            lambda *arrays: getattr(F, f"conv{len(kernel)}d")(*arrays, **options),
            [((2, 2, *space), axis), ((4, 2 // options.get("groups", 1), *kernel), None), ((4,), None)],
            axis,
        )

    def permute(pairs):
        def whole(x):
            senders = {destination: source for source, destination in pairs}
            return torch.stack([x[senders[rank]] if rank in senders else 0 * x[0] for rank in range(size)])

        return Case(lambda group, x: parallel.permute(x, pairs, group=group), whole, [((size, 5), 0)], 0)

    return {
        "shift": permute([(rank, (rank + 1) % size) for rank in range(size)]),
        "one sender": permute([(0, rank) for rank in range(1, size)]),
        "halo": halo(2, 1, periodic=False),
        "periodic halo": halo(0, 3, periodic=True),
        "strided conv": conv((3, 4 * size), (2, 3), 3, stride=(1, 2), padding=1),
        "even kernel": conv((3 * size, 3), (2, 2), 2, padding="same", dilation=(3, 1), groups=2),
        "no overlap": conv((6 * size,), (2,), 2, stride=3),
    }


@pytest.mark.filterwarnings("ignore:Using padding='same' with even kernel")
@pytest.mark.parametrize("cases", [layer_cases, expert_cases, neighbour_cases])
@pytest.mark.parametrize(
    "layout",
    [
        Layout(4, 2, 2),
        pytest.param(Layout(8, 1, 4), marks=slow),
        pytest.param(Layout(6, 2, 3), marks=slow),
        pytest.param(Layout(1, 1, 1), marks=slow),
    ],
    ids=str,
)
def test_patterns_equal_their_unsharded_models(layout, cases):
    check(layout, cases(layout.size))


def test_dropped_tokens_are_counted_and_give_zero():
    def program(tokens, experts):
        inputs, routing = parallel.dispatch(tokens, experts, 2, 2)
        # An unused slot gives infinity, which must reach no token.
        return parallel.combine(1 / inputs, routing), routing.kept, routing.dropped

    tokens = np.float16([[1, 2, 4, 8], [8, 4, 2, 1]])[..., np.newaxis]
    outputs, kept, dropped = pag.compile(program, replicas=2)(tokens, np.array([[0, 0, 0, 0], [1, 0, 1, 1]]))
    assert outputs.dtype == np.float16
    assert outputs[..., 0].tolist() == [[1, 0.5, 0, 0], [0.125, 0.25, 0.5, 0]]
    assert kept.tolist() == [[True, True, False, False], [True, True, True, False]]
    assert dropped.tolist() == [2, 1]


def test_cross_entropy_with_huge_logits_a_masked_rank_and_bad_labels():
    loss = pag.compile(pag.value_and_grad(parallel.vocab_parallel_cross_entropy), replicas=2)
    logits = np.float16([[[-np.inf, -np.inf], [5, 1]], [[60000, 60000], [3, 0]]])
    value, gradient = loss(logits, np.array([[2, -100]] * 2))
    np.testing.assert_allclose(value, np.log(2), rtol=1e-3)
    assert gradient.tolist() == [[[0, 0], [0, 0]], [[-1, 1], [0, 0]]]
    for label in (4, -1):
        with pytest.raises(IndexError, match="vocab_parallel_cross_entropy: a label is out of range"):
            loss(logits, np.array([[label, 0]] * 2))


def test_an_id_in_the_padding_is_an_error():
    lookup = pag.compile(lambda table, ids: parallel.vocab_parallel_embedding(table, ids, vocab_size=3), replicas=2)
    with pytest.raises(IndexError, match="an id is out of range for an axis of length 3"):
        lookup(np.ones((2, 2, 1), np.float32), np.array([3, 3]))


def routed(x):
    return parallel.dispatch(x, [0, 1, 2, 3], 4, 2)


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda x: parallel.row_parallel_linear(x, x, np.ones(2)), "row_parallel_linear: the bias must have .* 4"),
        (lambda x: parallel.column_parallel_linear(x, np.ones(4)), "the weight must be a matrix"),
        (lambda x: parallel.vocab_parallel_embedding(x, [0], vocab_size=20), "20 over 2 replicas .* blocks of 4"),
        (lambda x: parallel.vocab_parallel_cross_entropy(x, [0]), r"labels of shape \(1,\) do not match"),
        (lambda x: parallel.dispatch(x, [0, 1, 2, 0], 3, 2), "3 experts do not divide"),
        (lambda x: parallel.dispatch(x, [0, 1], 2, 2), r"needs tokens \(T, D\) and experts"),
        (lambda x: parallel.dispatch(x, [0, 1, 0, 1], 2, 1.25), "capacity must be a positive integer"),
        (lambda x: parallel.combine(x, routed(x)[1]), r"the outputs must have shape \(2, 4, width\)"),
        (lambda x: parallel.combine(*routed(x), x), "gates must have the experts' shape"),
        (lambda x: parallel.permute(x, [(0, 1), (1, 1)]), "rank 1 is the destination of two pairs"),
        (lambda x: parallel.permute(x, [(0, 2)]), "ranks from 0 to 1"),
        (lambda x: parallel.halo_exchange(x, 5), "0 to 4 wide"),
        (lambda x: parallel.spatial_conv(x.reshape(1, 4, 4), np.ones((1, 4, 3))), "6 outputs .* pad by 1"),
        (lambda x: parallel.spatial_conv(x.reshape(1, 4, 4), np.ones((1, 4, 3)), stride=3), "multiple of the stride"),
    ],
)
def test_bad_input_names_the_cause_and_the_line(call, message):
    with pytest.raises(ValueError, match=message + r".*test_patterns\.py:\d+"):
        pag.compile(call, replicas=2)(np.zeros((2, 4, 4), np.float32))
