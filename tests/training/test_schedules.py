import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxnets.training.schedules import noam, warmup_cosine

COUNTS = np.arange(40, dtype=np.int32)


def rates(schedule):
    with jax.numpy_dtype_promotion("standard"):  # which optax needs
        return jax.jit(jax.vmap(schedule))(COUNTS)


def test_noam_peaks_at_the_last_step_of_warm_up():
    step = COUNTS + 1
    expected = 2 / np.sqrt(64 * 9) * np.where(step < 9, step / 9, np.sqrt(9 / step))
    assert_allclose(rates(noam(64, 9, factor=2)), expected, rtol=1e-6)


@pytest.mark.parametrize("warmup", [0, 10])
def test_warmup_cosine(warmup):
    falling = (1 + np.cos(np.pi * np.minimum((COUNTS - warmup) / (30 - warmup), 1))) / 2
    expected = 0.5 * np.where(warmup > COUNTS, COUNTS / 10, falling)
    assert_allclose(rates(warmup_cosine(0.5, 30, warmup)), expected, atol=1e-6)


def test_a_run_may_end_within_its_warm_up():
    assert_allclose(rates(warmup_cosine(1.0, 3, 10))[:3], [0, 0.1, 0.2], atol=1e-6)


def test_mistakes():
    with pytest.raises(ValueError, match="warmup_steps: expected a positive"):
        noam(64, 0)
    with pytest.raises(ValueError, match="warmup_steps: expected 0 or more"):
        warmup_cosine(1.0, 10, -1)
