import numpy as np
import pytest
from safetensors.numpy import load_file

import pag_ipu as pag
from pag_ipu import optim
from tests.train import models
from tests.train.models import assert_close, batch, trained


def other_loss(params, ids, targets):
    return models.loss(params, ids, -targets)


@pytest.mark.parametrize(
    "options",
    [
        {},
        pytest.param({"replicas": 2, "sharded": "table", "remote": "table"}, marks=pytest.mark.slow),
        pytest.param({"replicas": 2, "shard_optimizer": True, "dtype": np.float16}, marks=pytest.mark.slow),
    ],
)
def test_sharing_equals_handing_the_weights_to_and_fro(options, tmp_path):
    def second_optimizer():
        return optim.RMSprop(optim.linear_schedule(0.05, 4), momentum=0.5)

    first = models.trainer(frozen="head.b", **options)
    first.step(*batch(9))
    second = first.share(other_loss, second_optimizer(), trainable=["table", "head.b"])
    one = models.trainer(frozen="head.b", **options)
    two = pag.Trainer(other_loss, models.initial(), second_optimizer(), frozen="head.w", **options)
    one.step(*batch(9))
    for step in range(3):
        two.params = one.params
        assert_close(second.step(*batch(step)), two.step(*batch(step)))
        one.params = two.params
        assert_close(first.step(*batch(step)), one.step(*batch(step)))
    two.params = one.params
    assert (first.step_count, second.step_count) == (4, 3)
    for shared, alone in ((first, one), (second, two)):
        shared.save(tmp_path / "shared")
        alone.save(tmp_path / "alone")
        assert_close(load_file(tmp_path / "shared"), load_file(tmp_path / "alone"))
    third = second.share(other_loss, second_optimizer(), frozen="head.w")
    third.load(tmp_path / "alone")
    assert (first.step_count, third.step_count, third.lr) == (4, 3, two.lr)


def test_a_sharer_has_the_state_but_its_own_random_numbers():
    def loss(w, calls):
        return w * pag.random.normal(()), calls + 1

    first = pag.Trainer(loss, np.array(1.0), optim.SGD(0), state=np.int32(0))
    second = first.share(loss, optim.SGD(0))
    assert first.step() != second.step()
    assert first.state == second.state == 2
    with pytest.raises(TypeError, match="replicas= belongs to the weights"):
        first.share(loss, optim.SGD(), replicas=2)


def test_part_of_a_model_is_trained_saved_and_resumed(tmp_path):
    def make(**options):
        return models.trainer(optim.Adam(0.05, ema=0.5), **options)

    tuned, path = make(trainable="head.*", frozen="*.b"), tmp_path / "head"
    start = tuned.params
    trained(tuned, range(2))
    assert_close([tuned.params["table"], tuned.params["head"]["b"]], [start["table"], start["head"]["b"]], 0)
    tuned.save(path, only="head.w", weights_only=True)
    assert list(load_file(path)) == ["params/head.w"]
    tuned.save(path, {"base": "initial"}, only="head.w")
    assert all(name.endswith(("/head.w", "/updates")) for name in load_file(path))

    whole, resumed = make(), make(trainable="head.w")
    with pytest.raises(ValueError, match="it lacks .*strict=False"):
        resumed.load(path)
    assert resumed.load(path, strict=False) == whole.load(path, strict=False) == {"base": "initial"}
    # The file has no optimiser state for most of this one, so it starts afresh from the weights.
    assert_close([whole.step_count, whole.params, whole.ema_params], [0, tuned.params, tuned.params], 0)
    assert_close(trained(resumed, range(2, 4)), trained(tuned, range(2, 4)), 0)
    assert_close(resumed.ema_params, tuned.ema_params, 0)


@pytest.mark.parametrize(
    "params, message",
    [({"head": {"w": np.zeros((2, 3))}}, r"float32\[3, 2\] there"), ({"w": np.zeros((3, 2))}, "none of this trainer")],
)
def test_a_loose_load_still_refuses_what_cannot_be_meant(params, message, tmp_path):
    models.trainer().save(tmp_path / "run")
    with pytest.raises(ValueError, match=message):
        pag.Trainer(models.loss, params, optim.Adam()).load(tmp_path / "run", strict=False)
