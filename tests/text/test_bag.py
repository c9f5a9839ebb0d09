import functools

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxnets as jn
from jaxnets.text._recipes import bag
from tests.support import SAMPLE, needs_native, real_data


@pytest.fixture(scope="module")
def traced():
    """The step as the default model's training traced it, and that model's prediction."""
    calls, real = [], jn.Trainer._step

    def spy(trainer, *arrays):
        shapes = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), arrays)
        calls.append((functools.partial(real, trainer), shapes))
        return real(trainer, *arrays)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jn.Trainer, "_step", spy)
        fitted = jn.text.Classifier.fit(
            *jn.datasets.ag_news(SAMPLE).train, max_steps=9, batch_size=256
        )
    [(advance, (training, batch, rows, key))] = calls  # one program serves every batch
    assert batch.y.shape == (bag.BATCH_SIZES[1],)  # as on the whole set
    runner = fitted._runner(4, jn.kernels.softmax)
    predicting = runner._outputs.trace(runner._arrays, batch.x, batch.mask, {})
    return jax.jit(advance).trace(training, batch, rows, key), predicting


@needs_native
def test_training_runs_through_the_native_kernels(traced):
    text = traced[0].lower(lowering_platforms=("cpu",)).as_text()
    assert "custom_call @jaxnets_sum(" in text
    assert "custom_call @jaxnets_cross_entropy(" in text
    assert "custom_call @jaxnets_cross_entropy_backward(" in text


def test_nothing_native_is_lowered_for_cuda(traced):
    for program in traced:
        text = program.lower(lowering_platforms=("cuda",)).as_text()
        assert "stablehlo.exponential" in text
        assert "custom_call @jaxnets_" not in text


def test_idf_counts_texts_and_ignores_what_was_never_seen():
    fitted = jn.text.Classifier.fit(["a a", "a", "b", ""], list("xxyy"), max_steps=1)
    ids, mask = fitted.encode(["a", "b", "c"])
    idf = np.asarray(fitted.state["0"]["idf"])[ids[:2, 0]]
    assert_allclose(idf, [np.log(5 / 3) + 1, np.log(5 / 2) + 1], rtol=1e-6)
    assert not mask[2].any()


def test_the_table_stays_small_with_many_classes():
    sizes = {classes: 4 * classes * bag.most_rows(classes) for classes in (2, 14, 200, 5000)}
    assert max(sizes[2], sizes[14]) < 28e6
    assert sizes[200] < 50e6
    assert sizes[5000] < 100e6


@pytest.mark.once
def test_accuracy_on_the_real_data(tmp_path):
    folder, data = real_data("ag_news"), jn.datasets.ag_news()
    assert data.folder.resolve() == folder
    fitted = jn.text.Classifier.fit(*data.train)
    assert np.mean(np.equal(fitted.predict(data.test.texts), data.test.labels)) > 0.9
    fitted.save(tmp_path / "run")
    assert (tmp_path / "run" / "model.safetensors").stat().st_size < 30e6
