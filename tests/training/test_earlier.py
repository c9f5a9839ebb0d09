"""Runs that commit 66fb9e9 left unfinished go on, with the corrections, and say so."""

import shutil

import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxnets as jn
from jaxnets._errors import InputError
from tests.layers.support import assert_trees_close
from tests.support import FIXTURES
from tests.training import earlier_runs
from tests.training.earlier_runs import WEIGHTS, X, Y

pytestmark = pytest.mark.usefixtures("_one_device")


@pytest.fixture
def resume(tmp_path, capsys):
    """Returns the saved arrays, the result of going on, and the notices."""

    def run(name, **options):
        saved = FIXTURES / "unfinished_fits" / f"{name}.safetensors"
        shutil.copy(saved, tmp_path / "checkpoint.safetensors")
        result = earlier_runs.fit(name, tmp_path, **options)
        assert result.history[-1]["step"] == 12
        return jn.load(saved), result, capsys.readouterr().err

    return run


@pytest.mark.parametrize("name", ["plain", "max_steps"])
def test_a_run_whose_steps_were_right_ends_as_an_unbroken_one(resume, name):
    _, result, said = resume(name)
    assert_trees_close(result.params, earlier_runs.fit(name, None, resume=False).params)
    assert ("correction" in said) == ("all of max_steps" in said) == (name == "max_steps")


def test_weights(resume):
    saved, result, said = resume("weights")
    weight, bias = (np.float64(saved.params[name]) for name in ("weight", "bias"))
    orders = [np.random.default_rng([0, 0, epoch]).permutation(16) for epoch in (2, 3)]
    for rows in np.reshape(orders, (8, 4))[2:]:
        errors = (X[rows] @ weight + bias - Y[rows]) * WEIGHTS[rows, None] / WEIGHTS.mean()
        weight, bias = weight - 0.04 * X[rows].T @ errors / 4, bias - 0.04 * errors.mean()
    assert_allclose(result.params["weight"], weight, rtol=1e-4)
    assert "weighted mean over all the data" in said


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("stream", "weighted mean"),
        ("schedule_free", "evaluation parameters"),
        ("sparse", "updates the whole table"),
        ("random_base", "keep the statistics"),
    ],
)
def test_the_correction_is_announced(resume, name, words):
    assert words in resume(name)[2]


def test_the_best_epoch_is_scored_again_without_masked_positions(resume):
    """The saved loss counted them, where the targets are 0, and no later epoch would beat it."""
    _, result, said = resume("mask")
    first, *_, last = (r["validation_loss"] for r in result.history if "validation_loss" in r)
    assert first < last
    assert result.step == 12
    assert "masked positions are left out" in said


@pytest.mark.slow
def test_a_base_that_was_training_is_frozen_and_saved_with_the_adapters(resume, tmp_path, capsys):
    saved, result, said = resume("adapters")
    assert "adapters train alone" in said
    jax.tree.map(assert_array_equal, result.params["0"]["base"], saved.params["0"]["base"])
    jax.tree.map(assert_array_equal, result.last.state, saved.state)
    assert np.any(
        result.last.params["0"]["lora_b"]["weight"] != saved.params["0"]["lora_b"]["weight"]
    )

    jn.save_lora(tmp_path / "adapters", saved.model, result.params, result.state)
    base = earlier_runs.NORMED
    model, params, state = jn.load_lora(tmp_path / "adapters", base, earlier_runs.params_of(base))
    expected = saved.model.apply(result.params, X, state=result.state)
    assert_array_equal(model.apply(params, X, state=state), expected)

    assert earlier_runs.fit("adapters", tmp_path, epochs=4).step == 16
    assert "correction" not in capsys.readouterr().err


def test_int8_scales_and_frozen_statistics_stop_moving(resume):
    saved, result, said = resume("int8")
    assert_array_equal(result.params["scale"], saved.params["scale"])
    assert "int8 scales stay" in said
    saved, result, said = resume("statistics")
    jax.tree.map(assert_array_equal, result.state, saved.state)
    assert "keep the statistics" in said


@pytest.mark.parametrize(
    ("name", "options", "difference"),
    [
        ("adapters", {"optimizer": optax.adam(0.1)}, "optimizer.probe"),
        ("statistics", {"trainable": "2/bias"}, "frozen"),
        ("weights", {"loss": optax.huber_loss}, "loss.probe"),
    ],
)
def test_another_run_is_still_refused(resume, name, options, difference):
    with pytest.raises(InputError, match=f"{difference} was"):
        resume(name, **options)
