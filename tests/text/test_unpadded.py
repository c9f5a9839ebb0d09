"""Texts laid end to end give what padded ones do."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import jaxnets as jn
from jaxnets.text._batching import unpadded
from tests.layers.support import KEY, assert_trees_close, random_params
from tests.support import SAMPLE, needs_native
from tests.text.test_bucketing import sequences, some_lengths

FRONT = jn.Embedding(9, 8), jn.LearnedPositions(70, 8), jn.TransformerBlock(8, 2)
MODEL = jn.Sequential(*FRONT, jn.GlobalAvgPool1D(), jn.Dense(8, 2))


def epoch(lengths, size, seed=0):
    rows = np.arange(len(lengths))
    examples = unpadded.LabelledRows(sequences(lengths), rows, rows, size)
    return [examples.batch(own, size) for own in examples.order(np.random.default_rng(seed), size)]


@given(some_lengths, st.integers(1, 9))
def test_an_epoch_has_each_text_once_and_whole_in_one_shape(lengths, size):
    batches = epoch(lengths, size)
    assert len(batches) == -(-len(lengths) // size)
    assert len({str(jax.tree.map(np.shape, batch)) for batch in batches}) == 1
    assert sorted(row for b in batches for row in b.y[b.weights]) == [*range(len(lengths))]
    for batch in batches:
        rows = batch.y[batch.weights]
        assert_array_equal(batch.x[batch.mask], np.repeat(rows + 1, lengths[rows]))


def test_there_is_little_padding_and_each_epoch_has_other_batches():
    lengths = np.random.default_rng(0).lognormal(3, 0.6, 2000).astype(int) + 2
    first, second = epoch(lengths, 32), epoch(lengths, 32, seed=1)
    assert np.mean([batch.mask for batch in first]) > 0.97
    assert not {frozenset(b.y) for b in first} & {frozenset(b.y) for b in second}


@given(st.lists(st.integers(0, 1100), min_size=1, max_size=30) | st.just([1] * 300), st.booleans())
def test_prediction_has_every_text_in_rows_of_one_size(lengths, many):
    given = sequences(lengths)
    batches = [(rows, *row.arguments()) for rows, row in unpadded.batches(given, many)]
    assert_array_equal(np.concatenate([rows for rows, *_ in batches]), range(len(lengths)))
    assert_array_equal(np.concatenate([x[mask] for _, x, mask, _ in batches]), given.ids)
    [size] = {len(x) for _, x, *_ in batches}
    assert size in (*unpadded.CAPACITIES, 2048)[3 * many :]


@pytest.mark.slow
def test_the_gradient_is_that_of_a_padded_batch():
    lengths, params = np.array([5, 1, 70, 12]), random_params(MODEL)
    (batch,) = epoch(lengths, 6)
    ids, mask = sequences(lengths).pad(batch.y, 4, 70)

    @jax.jit
    @jax.value_and_grad
    def loss(params, x, mask, keywords):
        return jax.numpy.sin(MODEL.apply(params, x, mask=mask, **keywords)).sum()

    assert_trees_close(
        loss(params, batch.x, batch.mask, batch.keywords), loss(params, ids, mask, {}), 2e-4
    )


@needs_native
def test_only_models_that_are_known_to_keep_texts_apart_suit_it():
    devices, pool = jax.devices()[:1], jn.GlobalAvgPool1D()
    assert unpadded.supports_sequence_packing(MODEL, devices)
    assert unpadded.supports_sequence_packing(jn.quantize(MODEL, MODEL.init(KEY)).model, devices)
    for layers in ([], [jn.Conv1D(8, 8, 3), pool], [jn.LSTM(8, 8), pool], [jax.nn.relu, pool]):
        assert not unpadded.supports_sequence_packing(jn.Sequential(*FRONT, *layers), devices)


@pytest.mark.slow
@needs_native
@pytest.mark.usefixtures("_one_device")
def test_a_short_run_compiles_one_step_without_padding(monkeypatch):
    shapes, real, data = [], jn.Trainer._step, jn.datasets.ag_news(SAMPLE)
    monkeypatch.setattr(jn.Trainer, "_step", lambda *a: shapes.append(a[2].x.shape) or real(*a))
    fitted = jn.text.Classifier.fit(*data.train, "transformer", max_steps=90, progress=False)
    ids, mask = fitted.encode(data.test.texts)
    [(tokens,)] = shapes
    assert tokens < 1.03 * 32 * fitted.encode(data.train.texts)[1].sum(1).mean()
    expected = jax.nn.softmax(jax.jit(fitted.model.apply)(fitted.params, ids, mask=mask))
    assert_allclose(fitted.probabilities(data.test.texts), expected, atol=1e-5)
    assert np.mean(np.array(fitted.predict(data.test.texts)) == data.test.labels) > 0.5
