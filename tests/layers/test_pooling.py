"""Pooling sequences that lie end to end in one row."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxnets as jn
from jaxnets.layers._pooling import SentencePooling
from tests.layers.support import normal

X, STARTS = normal(2, 12, 3), np.array([[0, 4, 4, 9], [2, 3, 8, 12]])
MASK = np.arange(12) < np.array([[11], [12]])
MODES = {
    "cls": lambda x, ranks: x[0],
    "max": lambda x, ranks: x.max(0),
    "mean": lambda x, ranks: x.mean(0),
    "mean_sqrt_len_tokens": lambda x, ranks: x.sum(0) / len(x) ** 0.5,
    "weightedmean": lambda x, ranks: ranks @ x / ranks.sum(),
    "lasttoken": lambda x, ranks: x[-1],
}


def expected(mode, skipped=0):
    found = np.zeros((2, 4, 3))
    for row, i in np.ndindex(2, 4):
        part = slice(STARTS[row, i], [*STARTS[row], 12][i + 1])
        if len(x := X[row, part][MASK[row, part]][skipped:]):
            found[row, i] = MODES[mode](x, np.arange(len(x)) + 1 + skipped)
    return found


def pooled(layer, **keywords):
    x = np.where(MASK[..., None], X, np.float32([np.nan]))
    return jax.jit(layer.apply)({}, x, mask=MASK, starts=STARTS, **keywords)


@pytest.mark.parametrize(
    ("layer", "mode"),
    [(jn.FirstStep(), "cls"), (jn.GlobalMaxPool1D(), "max"), (jn.GlobalAvgPool1D(), "mean")],
)
def test_each_sequence_is_pooled_alone(layer, mode):
    assert_allclose(pooled(layer), expected(mode), atol=1e-6)


@pytest.mark.parametrize("skipped", [0, 2])
def test_the_modes_of_sentence_transformers(skipped):
    found = pooled(SentencePooling(tuple(MODES)), prompt_length=skipped)
    assert_allclose(found, np.concatenate([expected(m, skipped) for m in MODES], -1), atol=1e-6)


def test_wrong_starts():
    with pytest.raises(ValueError, match=r"expected starts of shape \(2, sequences\), got \(4,\)"):
        jn.FirstStep().apply({}, X, starts=STARTS[0])
    with pytest.raises(TypeError, match="expected integer starts"):
        jn.FirstStep().apply({}, X, starts=STARTS / 1)


def test_a_padded_row_is_one_sequence():
    found = SentencePooling(tuple(MODES)).apply({}, X, mask=MASK, prompt_length=2)[0]
    each = [mode(X[0, 2:11], np.arange(3, 12)) for mode in MODES.values()]
    assert_allclose(found, np.concatenate(each), atol=1e-6)
