"""Options that only change where and when things are computed give the losses and weights of one IPU without them."""

import functools

import pytest

from pag_ipu import backend
from tests.graphs import misplaced, step_of
from tests.train.models import assert_close
from tests.train.random_models import FEATURES, RandomModel

# For a model, the options of its trainer.
VARIANTS = {
    "stages": lambda model: {},
    "pipeline": lambda model: {"pipeline": True},
}
MODELS = [RandomModel.draw(seed) for seed in range(6)]


@functools.cache
def expected(model):
    return model.outcome(model.trainer(staged=False))


def check(model, variant):
    trainer = model.trainer(**VARIANTS[variant](model))
    if backend.NAME == "emulator":
        assert not misplaced(step_of(trainer, *model.batch(0)))
    assert_close(model.outcome(trainer), expected(model), model.tolerance)


def test_the_models_have_every_feature_and_lack_it():
    assert all(0 < sum(feature in model.features for model in MODELS) < len(MODELS) for feature in FEATURES)


@pytest.mark.slow
def test_all_features_at_once():
    check(RandomModel.draw(11, FEATURES), "pipeline")


@pytest.mark.slow
@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("model", MODELS, ids=lambda model: str(model.seed))
def test_random_models(model, variant):
    check(model, variant)
