"""Sequences of many lengths: padded where that changes nothing, and otherwise within a bound."""

import dataclasses
import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxnets as jn
from jaxnets.layers._positions import TokenTypes
from jaxnets.predictor import _batched, _program
from tests.layers.support import random_params
from tests.support import compilations

pytestmark = pytest.mark.usefixtures("_one_device")
WORDS, BLOCK = jn.Embedding(9, 4), jn.TransformerBlock(4, 2, 4)


def batch(length):
    ids = np.random.default_rng(length).integers(0, 9, (2, length))
    return ids, np.arange(length) < np.array([[length], [length // 2]])


def check(model, predict, length, **keywords):
    ids, mask = batch(length)
    expected = jax.jit(model.apply)(random_params(model), ids, mask=mask, **keywords)
    close = lambda a, b: assert_allclose(a, b, atol=2e-5, strict=True)  # noqa: E731
    jax.tree.map(close, predict(ids, mask, **keywords), expected)


@pytest.mark.slow
def test_a_cross_encoder_needs_few_programs_for_all_lengths():
    front = WORDS, TokenTypes(2, 4), jn.LearnedPositions(40, 4), jn.TransformerEncoder(BLOCK, 1)
    model = jn.Sequential(*front, jn.FirstStep(), jn.Dense(4, 1))
    predict = jn.Predictor(model, random_params(model))
    with compilations() as seen:
        for length in range(20, 41):
            ids, mask = batch(length)
            predict(ids, mask, types=ids % 2)
    assert len(seen) == 3  # the first length, 32, and the model's limit
    check(model, predict, 33, types=batch(33)[0] % 2)
    with pytest.raises(ValueError, match="at most 40 positions, got 41"):
        predict(*batch(41))


@pytest.mark.slow
def test_sequences_with_no_mask_are_padded_too():
    model = jn.Sequential(WORDS, BLOCK, jn.Parallel(jn.GlobalAvgPool1D(), jn.GlobalMaxPool1D()))
    predict = jn.Predictor(model, params := random_params(model))
    found = [predict(batch(length)[0]) for length in range(1, 17)]
    assert len(predict._batched._program._compiled) == 3  # 1, 16, and the others padded to 16
    assert_allclose(found[4], jax.jit(model.apply)(params, batch(5)[0]), atol=2e-5)


@pytest.mark.parametrize("is_host_memory", [True, False], ids=["as on CPU", "as on a GPU"])
def test_only_the_results_that_have_a_length_are_cut_back(is_host_memory, monkeypatch):
    monkeypatch.setattr(_batched, "_is_host_memory", lambda devices: is_host_memory)
    both = jn.Parallel(jn.GlobalAvgPool1D(), jn.Activation("tanh"), merge=None)
    model = jn.Sequential(WORDS, jn.GRU(4, 8, bidirectional=True), both)  # 16 features, as padded
    predict = jn.Predictor(model, random_params(model))
    predict(*batch(16))
    check(model, lambda *given: predict(*jax.device_put(given)), 5)
    out = np.empty((2, 16), np.float32), np.empty((2, 5, 16), np.float32)
    check(model, lambda *given: predict(*given, out=out), 5)
    assert len(predict._batched._program._compiled) == 1


@dataclasses.dataclass(frozen=True)
class Scaled(jn.Dense):
    def apply(self, params, x, *, mask=None, state=None):
        return super().apply(params, x, mask=mask) / x.shape[-2]


@pytest.mark.parametrize(
    "layer",
    [
        jn.Lambda(lambda x: jnp.cos(x).mean(-2)),
        Scaled(4, 4),
        jn.Flatten(2),
        jn.MaxPool1D(2),
        jn.TransformerBlock(4, 2, 4, activation=jn.MultiHeadAttention(4, 1))._with_child(
            "0_norm", jn.MultiHeadAttention(4, 1)
        ),
    ],
    ids=["no mask", "a subclass", "flat", "windows", "a child without the mask"],
)
def test_a_model_that_may_notice_padding_gets_none(layer):
    model = jn.Sequential(WORDS, layer)
    predict = jn.Predictor(model, random_params(model))
    predict._lengths.padded(*batch(3), {})
    check(model, predict, 5)


@pytest.mark.slow
def test_compiled_programs_are_bounded_apart_from_those_of_warmup(monkeypatch):
    for module in _program, _batched:
        monkeypatch.setattr(module, "MOST_PROGRAMS", 3)
    predict, client = jn.Predictor(jn.Lambda(jnp.cumsum), {}, chunk_size=1), jax.devices()[0].client
    predict.warmup(np.ones((1, 99)))
    gc.collect()
    before = len(client.live_executables())
    for length in 1, 2, 3, 4, 5, 6, 4, 7:
        assert predict(np.ones((1, length)))[0, -1] == length
    gc.collect()
    assert len(client.live_executables()) - before <= 3
    with compilations() as seen:
        for length in 99, 4, 6, 7:
            predict(np.ones((1, length)))
    assert seen == []
