import dataclasses

import jax
import numpy as np
import pytest
from flax import nnx

import jaxnets as jn
from tests.layers.sequences import (
    assert_close,
    flax_attention,
    normal,
    random_params,
    value_and_gradients,
)


def flax_norm(params, x):
    module = nnx.LayerNorm(8, epsilon=0.1, rngs=nnx.Rngs(0))
    module.scale, module.bias = nnx.Param(params["scale"]), nnx.Param(params["bias"])
    return module(x)


def flax_block(params, x, norm):
    def attend(x):
        return flax_attention(params["1_attention"], x, x, None)

    def transform(x):
        first, last = params["4_mlp"]["0"], params["4_mlp"]["3"]
        x = nnx.gelu(x @ first["weight"] + first["bias"][None], approximate=False)
        return x @ last["weight"] + last["bias"][None]

    if norm == "pre":
        x += attend(flax_norm(params["0_norm"], x))
        return x + transform(flax_norm(params["3_norm"], x))
    x = flax_norm(params["3_norm"], x + attend(x))
    return flax_norm(params["6_norm"], x + transform(x))


@pytest.mark.slow
@pytest.mark.parametrize("norm", ["pre", "post"])
def test_an_encoder_matches_flax(norm):
    encoder = jn.TransformerEncoder(jn.TransformerBlock(8, 2, 6, norm=norm, eps=0.1), 1)

    def reference(params, x):
        x = flax_block(params["0"], x, norm)
        return flax_norm(params["1"], x) if norm == "pre" else x

    given = normal(5, 8, seed=1), random_params(encoder), normal(5, 8)
    assert_close(value_and_gradients(encoder.apply, *given), value_and_gradients(reference, *given))


def test_each_dropout_is_in_its_place():
    block, x = jn.TransformerBlock(8, 2), normal(5, 8)
    params = random_params(block)

    def train(params, **settings):
        layer = dataclasses.replace(block, **settings)
        return jax.jit(layer.apply_train)(params, x, key=jax.random.key(0))[0]

    np.testing.assert_array_equal(train(params, dropout=1.0), x)  # both branches are gone
    dropped = train(params, hidden_dropout=1.0)
    params["4_mlp"]["3"]["weight"][:] = 0
    assert_close(dropped, train(params))


def test_a_block_hands_its_settings_to_its_attention():
    settings = {"causal": True, "quiet": True, "dropout": 0.1}
    children = jn.TransformerBlock(8, 2, **settings)._children
    assert children["1_attention"] == jn.MultiHeadAttention(8, 2, **settings)


def test_parameter_counts_are_those_of_bert_and_of_burns_example():
    def count(encoder):
        return sum(a.size for a in jax.tree.leaves(jax.eval_shape(encoder.init, jax.random.key(0))))

    assert count(jn.TransformerEncoder(jn.TransformerBlock(768, 12, norm="post"), 1)) == 7_087_872
    assert count(jn.TransformerEncoder(jn.TransformerBlock(256, 8, 1024), 4)) == 4 * 789_760 + 512


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: jn.TransformerBlock(8, 3), "TransformerBlock.*8 features and 3 heads"),
        (lambda: jn.TransformerBlock(8, 2, 0), "hidden to be a positive integer, got 0"),
        (lambda: jn.TransformerBlock(8, 2, norm=True), r"\['pre', 'post'\], got True"),
        (lambda: jn.TransformerBlock(8, 2, activation="gleu"), "got 'gleu'"),
        (lambda: jn.TransformerBlock(8, 2, eps=0), "TransformerBlock's eps"),
        (lambda: jn.TransformerEncoder(8, 2), "expected a block or a tuple of blocks, got 8"),
        (lambda: jn.TransformerEncoder(jn.TransformerBlock(8, 2), 0), "layers to be a positive"),
    ],
)
def test_wrong_settings(build, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build()


def test_post_norm_refuses_pre_norms_parameters():
    params = random_params(jn.TransformerBlock(8, 2))
    with pytest.raises(ValueError, match=r"TransformerBlock.*6_norm.*got.*0_norm"):
        jn.TransformerBlock(8, 2, norm="post").apply(params, normal(5, 8))


@pytest.mark.slow
def test_a_pairwise_mask_or_bias_reaches_every_block():
    causal = jn.TransformerEncoder(jn.TransformerBlock(4, 2, causal=True), 2)
    plain = jn.TransformerEncoder(jn.TransformerBlock(4, 2), 2)
    params, x, earlier = random_params(plain), normal(2, 5, 4), np.tri(5, dtype=bool)
    expected, apply = jax.jit(causal.apply)(params, x), jax.jit(plain.apply)
    assert_close(apply(params, x, pair_mask=earlier), expected)
    bias = np.where(earlier, 3, -np.inf).astype(np.float32)
    assert_close(apply(params, x, pair_bias=bias[None, None]), expected)
    assert np.isfinite(
        slope := jax.jit(jax.grad(lambda b: apply(params, x, pair_bias=b)[0, -1, 0]))(bias)
    ).all()
    assert ((slope != 0) == earlier)[1:].all()
    with pytest.raises(ValueError, match=r"expected pair_mask of shape \(5, 5\) or \(2, 2, 5, 5\)"):
        apply(params, x, pair_mask=np.stack([earlier] * 2))
