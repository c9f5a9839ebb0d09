"""The contestants of the `accelerate` benchmark compute one function, and its check can tell."""

import jax
import pytest

from experiments.bench import accelerate

pytestmark = pytest.mark.once


@pytest.fixture(autouse=True)
def _as_users_write():
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


@pytest.mark.parametrize(
    "make",
    [
        lambda: accelerate._mlp(5, 4, 6, 3),
        lambda: accelerate._resnet_block(2, 5, 4),
        lambda: accelerate._transformer_block(2, 5, 8, 2, True),
    ],
    ids=["mlp", "resnet", "transformer"],
)
def test_the_contestants_agree(make):
    jobs = dict(accelerate.heats(make()))
    assert (len(jobs["prediction"]()), len(jobs["Predictor"]())) == (5, 2)


def test_a_contestant_that_computes_something_else_is_refused():
    network = accelerate._mlp(5, 4, 6, 3)
    wrong = network._replace(in_flax=lambda p, state, x, _: network.in_flax(p, state, x * 1.1, _))
    with pytest.raises(AssertionError, match="Flax disagrees"):
        dict(accelerate.heats(wrong))["gradient"]()
