"""The rewritten and the prepared program equal the model as it was written, in float64."""

import jax
import numpy as np
import pytest

import jaxnets as jn
from tests.rewrite.random_models import random_case
from tests.rewrite.support import assert_same, in_float64, with_gradients

SEEDS = [pytest.param(seed, marks=[pytest.mark.slow] * (seed >= 6)) for seed in range(30)]


@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS)
@jax.numpy_rank_promotion("allow")
def test_a_random_model(seed):
    model, params, state, x, mask = random_case(seed)

    def apply(params, x):
        own = jax.tree.map(lambda a: a.astype(x.dtype), state)
        return model.apply(params, x, mask=mask, state=own)

    y, gradients = in_float64(with_gradients(apply), params, x)
    assert np.isfinite(y).all()
    assert np.ptp(y) > 0
    assert_same(jn.Predictor(model, params, state)(x, mask), y, 1e-4)
    fast = jn.accelerate(apply) if seed % 4 else apply
    assert_same(jax.jit(with_gradients(fast))(params, x), (y, gradients), 2e-4)


@pytest.mark.parametrize("seed", SEEDS[:2] + SEEDS[6:14])
@jax.numpy_rank_promotion("allow")
def test_a_random_model_in_bfloat16(seed):
    model, params, state, x, mask = random_case(seed)
    y = jn.Predictor(model, params, state)(x, mask)
    assert_same(jn.Predictor(model, params, state, precision="bfloat16")(x, mask), y, 5e-2)
