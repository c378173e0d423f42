import numpy as np
import pytest

from pag_ipu import kge
from pag_ipu.kge import queries
from pag_ipu.kge.model import from_weights

ENTITIES = 37


@pytest.fixture(scope="module", params=[(4, False), pytest.param((3, True), marks=pytest.mark.slow)])
def model(request):
    """Small whole numbers make many ties. Several windows and batches are needed, and the last shard is padded."""
    rng = np.random.default_rng(0)
    triples = np.unique(rng.integers([ENTITIES - 1, 2, ENTITIES - 1], size=(300, 3)), axis=0)
    splits = dict(zip(["test", "valid", "train"], np.split(rng.permutation(triples), [20, 30])))
    splits["test"][0, 2] = ENTITIES - 1
    graph = kge.Graph([f"entity {i}" for i in range(ENTITIES)], ["likes", "knows"], splits)
    weights = {name: rng.integers(-2, 3, (rows, 3)) * 1.0 for name, rows in [("entity", ENTITIES), ("relation", 4)]}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(queries, "_MOST_ROWS", 4)
        patch.setattr(queries, "_MOST_QUERIES", 16)
        yield from_weights(graph, kge.Recipe(model="distmult", rank=3), weights, *request.param, None)


def scores_and_answers(model, given, relation, inverse):
    weights, triples = model.weights(), np.concatenate(list(model.graph.splits.values()))
    triples = triples[:, ::-1] if inverse else triples
    scores = weights["entity"] @ (weights["entity"][given] * weights["relation"][relation + 2 * inverse])
    return scores, [t for h, r, t in triples if (h, r) == (given, relation)]


def test_ranks_are_filtered_over_heads_and_tails_and_ties_get_their_mean(model):
    expected = np.zeros((2, 20))
    for position, (head, relation, tail) in enumerate(model.graph.splits["test"]):
        for inverse, (given, answer) in enumerate([(head, tail), (tail, head)]):
            scores, answers = scores_and_answers(model, given, relation, inverse)
            rivals = np.delete(scores, answers)
            expected[inverse, position] = 1 + np.sum(rivals > scores[answer]) + np.sum(rivals == scores[answer]) / 2
    assert (expected % 1).any()
    np.testing.assert_array_equal(model.ranks(model.graph.splits["test"]), expected)
    figures = model.evaluate()
    assert (figures["test_triples"], figures["test_unseen"]) == (20, 1)
    assert figures["test_mrr"] == pytest.approx(np.mean(1 / expected))
    assert figures["test_mrr_seen"] == pytest.approx(np.mean(1 / expected[:, 1:]))
    assert [figures[f"test_hits_at_{k}"] for k in (1, 3, 10)] == [np.mean(expected <= k) for k in (1, 3, 10)]


def test_a_name_that_the_model_lacks_is_a_miss(model):
    graph = model.graph
    rows = [(graph.entities[h], graph.relations[r], graph.entities[t]) for h, r, t in graph.splits["test"]]
    figures = model.evaluate([*rows, ("stranger", "likes", "entity 1")])
    assert (figures["test_triples"], figures["test_unseen"], figures["valid_mrr"]) == (21, 2, None)
    assert figures["test_mrr"] == pytest.approx(model.evaluate()["test_mrr"] * 20 / 21)


@pytest.mark.parametrize("top, filter", [(6, False), (6, True), pytest.param(100, True, marks=pytest.mark.slow)])
def test_top_k_is_that_of_all_the_scores(model, top, filter):
    asked = [(given, given % 2, inverse) for given in range(9) for inverse in (0, 1)]
    named = [(f"entity {e}", model.graph.relations[r], None)[:: 1 - 2 * inverse] for e, r, inverse in asked]
    for query, found in zip(asked, model.predict_many(named, top=top, filter=filter)):
        scores, answers = scores_and_answers(model, *query)
        rows = [model.graph.entities.index(each.entity) for each in found]
        assert [each.score for each in found] == sorted(np.delete(scores, answers * filter), reverse=True)[:top]
        assert [each.score for each in found] == scores[rows].tolist() and len(set(rows)) == len(rows)
        assert not filter or not set(rows) & set(answers)


def test_an_unknown_name_gets_near_matches(model):
    with pytest.raises(kge.DataError, match="no entity 'Entty 12'; the nearest are 'entity 12'"):
        model.predict("Entty 12", "likes")
    with pytest.raises(kge.DataError, match="no relation 'know'; the nearest are 'knows'"):
        model.predict(tail="entity 1", relation="know")
    with pytest.raises(ValueError, match="either a head or a tail"):
        model.predict("entity 1", "likes", "entity 2")


def test_weights_that_are_not_finite_are_not_ranked(model):
    weights = model._trainer.params
    model._trainer.params = {
        **weights,
        "entity": np.where(np.arange(ENTITIES)[:, None] == 30, np.nan, weights["entity"]),
    }
    try:
        with pytest.raises(FloatingPointError, match="diverged"):
            model.evaluate()
    finally:
        model._trainer.params = weights
