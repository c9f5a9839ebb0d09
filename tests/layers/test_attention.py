import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxnets as jn
from tests.layers.sequences import (
    assert_close,
    flax_attention,
    lengths_mask,
    normal,
    random_params,
    value_and_gradients,
)

ATTENTION = jn.MultiHeadAttention(8, 2)
BLOCK = jn.TransformerBlock(8, 2, 6)
BERT = dataclasses.replace(BLOCK, norm="post", eps=1e-12)


def test_causal_self_attention_matches_flax():
    layer, mask = dataclasses.replace(ATTENTION, causal=True), lengths_mask([5, 3], 5)
    visible = mask[:, None, None, :] & np.tri(5, dtype=bool)
    kept = mask[..., None]
    given = normal(2, 5, 8, seed=1), random_params(layer), normal(2, 5, 8)
    assert_close(
        value_and_gradients(lambda p, x: jnp.where(kept, layer.apply(p, x, mask=mask), 0), *given),
        value_and_gradients(
            lambda p, x: jnp.where(kept, flax_attention(p, x, x, visible), 0), *given
        ),
    )


def test_cross_attention_matches_flax_whatever_the_contexts_padding_holds():
    layer, mask = dataclasses.replace(ATTENTION, context_features=3), lengths_mask([7, 2], 7)
    given, context = (
        (normal(2, 5, 8, seed=1), random_params(layer), normal(2, 5, 8)),
        normal(2, 7, 3),
    )
    assert_close(
        value_and_gradients(
            lambda p, x, c: layer.apply(p, x, context=c, context_mask=mask),
            *given,
            np.where(mask[..., None], context, np.nan),
        ),
        value_and_gradients(
            lambda p, x, c: flax_attention(p, x, c, mask[:, None, None, :]), *given, context
        ),
    )


@pytest.mark.parametrize("quiet", [False, True])
def test_matches_float64_numpy(quiet):
    layer = jn.MultiHeadAttention(8, 2, quiet=quiet, bias=False)
    params, x = random_params(layer), normal(5, 8)
    wq, wk, wv, wo = (w.astype(np.float64) for w in jax.tree.leaves(params))
    heads = []
    for columns in (slice(0, 4), slice(4, 8)):
        scores = np.exp((x @ wq[:, columns]) @ (x @ wk[:, columns]).T / 2)
        heads.append(scores / (quiet + scores.sum(1, keepdims=True)) @ x @ wv[:, columns])
    assert_close(jax.jit(layer.apply)(params, x), np.hstack(heads) @ wo, 1e-5)


@pytest.mark.parametrize("layer", [ATTENTION, jn.TransformerEncoder(BLOCK, 1)], ids=repr)
def test_length_128_with_24_tokens_equals_length_24(layer):
    params, x, cotangent = random_params(layer), normal(24, 8), normal(24, 8, seed=1)
    padding = np.resize(np.float32([np.nan, np.inf, -1e30]), (104, 8))
    y, (to_params, to_x) = value_and_gradients(
        lambda p, x: layer.apply(p, x, mask=np.arange(128) < 24)[:24],
        cotangent,
        params,
        np.vstack([x, padding]),
    )
    assert_close(
        (y, (to_params, to_x[:24])), value_and_gradients(layer.apply, cotangent, params, x)
    )
    assert not to_x[24:].any()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layer", "dtype"), [(ATTENTION, np.float32), (BERT, np.float16)], ids=repr
)
def test_a_fully_masked_sequence_is_finite(layer, dtype):
    mask = lengths_mask([3, 0], 3)
    x = np.where(mask[..., None], normal(2, 3, 8), np.nan).astype(dtype)
    params = jax.jit(layer.init)(jax.random.key(0))  # zero biases leave the norms no variance
    results = value_and_gradients(
        lambda p, x: layer.apply(p, x, mask=mask), normal(2, 3, 8, seed=1), params, x
    )
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(results))


def test_a_causal_output_is_the_last_of_a_run_on_its_prefix():
    params, x = random_params(ATTENTION), normal(3, 8)
    prefixes = jax.jit(lambda p: jnp.stack([ATTENTION.apply(p, x[:n])[-1] for n in (1, 2, 3)]))
    causal = dataclasses.replace(ATTENTION, causal=True)
    assert_close(jax.jit(causal.apply)(params, x), prefixes(params))


@pytest.mark.parametrize(
    "layer", [ATTENTION, jn.TransformerEncoder(dataclasses.replace(BERT, causal=True), 2)], ids=repr
)
def test_packed_texts_equal_separate_runs(layer):
    params, texts, key = random_params(layer), normal(2, 3, 8), jax.random.key(0)
    row = np.vstack([*texts, np.full((1, 8), np.nan, np.float32)])
    given = {"segments": np.array([7, 7, 7, -2, -2, -2, 7]), "mask": np.arange(7) < 6}
    packed, _ = jax.jit(layer.apply_train)(params, row, key=key, **given)
    assert_close(np.asarray(packed)[:6].reshape(2, 3, 8), jax.jit(layer.apply)(params, texts))


def test_dropout_falls_on_the_attention_weights():
    layer = jn.MultiHeadAttention(32, 1, dropout=0.25, bias=False)
    eye = np.eye(32, dtype=np.float32)
    params = {name: {"weight": eye} for name in ("1_key", "2_value", "4_output")}
    params |= {"0_query": {"weight": 0 * eye}, "3_dropout": {}}
    weights = np.asarray(jax.jit(layer.apply_train)(params, eye, key=jax.random.key(0))[0])
    assert_close(np.unique(weights), np.array([0, 1 / 32 / 0.75]), 1e-6)
    assert (weights == 0).mean() == pytest.approx(0.25, abs=0.05)


def test_float16_logits_do_not_overflow():
    layer = jn.MultiHeadAttention(4, 1, bias=False)
    params = jax.tree.map(lambda _: np.eye(4, dtype=np.float32), random_params(layer))
    x = 400 * np.eye(4, dtype=np.float16)  # a logit is 80,000
    np.testing.assert_array_equal(jax.jit(layer.apply)(params, x), x, strict=True)


def test_empty_sequences():
    params, apply = random_params(ATTENTION), jax.jit(ATTENTION.apply)
    assert apply(params, normal(2, 0, 8)).shape == (2, 0, 8)
    y = apply(params, normal(1, 8), context=normal(0, 8))
    assert_close(y, params["4_output"]["bias"][None])


@pytest.mark.parametrize(
    ("settings", "given", "message"),
    [
        ({}, {"x": normal(8)}, r"\(..., time, 8\), got \(8,\)"),
        ({}, {"mask": np.ones((2, 5, 5), bool)}, r"mask of shape \(2, 5\), got \(2, 5, 5\)"),
        ({}, {"segments": np.zeros(5, int)}, r"segments of shape \(2, 5\), got \(5,\)"),
        ({}, {"segments": np.zeros((2, 5), bool)}, "integer segments, got dtype bool"),
        ({}, {"context": normal(2, 7, 3)}, r"context of shape \(2, length, 8\), got \(2, 7, 3\)"),
        ({}, {"context": normal(3, 7, 8)}, r"context of shape \(2, length, 8\), got \(3, 7, 8\)"),
        ({}, {"context": normal(2, 7, 8), "context_mask": np.ones((2, 7))}, "boolean mask"),
        ({}, {"context_mask": np.ones((2, 5), bool)}, "expected context="),
        ({"context_features": 3}, {}, "expected context="),
        ({"causal": True}, {"context": normal(2, 7, 8)}, "no context with causal"),
        ({}, {"context": normal(2, 5, 8), "segments": np.zeros((2, 5), int)}, "no context"),
        ({"heads": 3}, {}, "multiple of heads, got 8 features and 3 heads"),
        ({"context_features": 0}, {}, "context_features to be a positive integer, got 0"),
        ({"dropout": 2}, {}, "dropout: expected a number from 0 to 1, got 2"),
    ],
)
def test_errors(settings, given, message):
    def run():
        layer = dataclasses.replace(ATTENTION, **settings)
        return layer.apply(random_params(layer), **{"x": normal(2, 5, 8)} | given)

    with pytest.raises((TypeError, ValueError), match=f"MultiHeadAttention.*{message}"):
        jax.eval_shape(run)
