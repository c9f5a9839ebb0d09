"""`capture` and `replace`."""

import dataclasses

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxnets as jn
from tests.layers.cases import SEQUENCES, VECTORS
from tests.layers.composites import Gated, Siamese
from tests.layers.support import KEY, assert_trees_close, random_params

ENCODER = jn.Sequential(jn.TransformerEncoder(jn.TransformerBlock(4, 2, 5), 2))


def test_capture_gives_what_fusion_would_hide_and_is_pure():
    model = jn.Sequential(jn.MLP([4, 5, 2]), jn.Activation("tanh"))
    params = random_params(model)
    y, found = jax.jit(lambda p, x: jn.capture(model, p, x, ["0/*", "!0/2"]))(params, VECTORS)
    hidden = VECTORS @ params["0"]["0"]["weight"] + params["0"]["0"]["bias"][None, None]
    assert_trees_close(found, {"0/0": hidden, "0/1": np.maximum(hidden, 0)})
    assert_trees_close(y, model.apply(params, VECTORS))


def test_a_layer_that_is_called_twice_gives_both_outputs():
    model = Siamese(jn.Activation("relu"))
    _, found = jn.capture(model, model.init(KEY), tuple(VECTORS), "tower")
    assert_array_equal(found["tower"], np.maximum(VECTORS, 0))


def test_attention_weights_are_those_of_the_formula():
    params, mask = random_params(ENCODER), np.broadcast_to(np.arange(6) < 4, (2, 3, 6))
    patterns = "*/weights", "0/1/*/0_query", "0/1/*/1_key"
    _, found = jn.capture(ENCODER, params, SEQUENCES, patterns, mask=mask)
    assert len(found) == 4
    q, k = (
        np.float64(found[f"0/1/1_attention/{n}"]).reshape(2, 3, 6, 2, 2)
        for n in ("0_query", "1_key")
    )
    scores = np.exp(np.einsum("...qhd,...khd->...hqk", q, k) / 2**0.5) * (np.arange(6) < 4)
    expected = scores / scores.sum(-1, keepdims=True)
    assert_allclose(found["0/1/1_attention/weights"][..., :4, :], expected[..., :4, :], atol=1e-5)


def test_a_pattern_that_matches_nothing_lists_the_paths():
    params, message = random_params(ENCODER), r"'\*/atention' matches nothing.* 0/0/1_attention,"
    with pytest.raises(ValueError, match=message):
        jn.capture(ENCODER, params, SEQUENCES, ["0", "*/atention"])
    with pytest.raises(ValueError, match=message):
        jn.replace(ENCODER, params, at="*/atention", by=jn.Bias(4))


@pytest.mark.parametrize(
    ("model", "x", "at"),
    [
        (jn.MLP([4, 5, 2]), VECTORS, ["0"]),
        (ENCODER, SEQUENCES, ["0/1/4_mlp/0", "0/0/1_attention/2_value"]),
        (Siamese(Gated(4)), tuple(VECTORS), ["tower/dense"]),
        (jn.Residual(jn.Dense(4, 2), shortcut=jn.Dense(4, 2)), VECTORS, ["shortcut"]),
    ],
    ids=["fused", "repeated", "users", "shortcut"],
)
def test_a_replaced_layer_is_used_and_saved(model, x, at, tmp_path):
    """Negating a dense layer's output equals negating its parameters."""

    def negated(layer, params, state):
        flip = {"offset": np.zeros(layer.outputs, "f"), "scale": -np.ones(layer.outputs, "f")}
        return (
            jn.Sequential(layer, jn.Standardize(layer.outputs)),
            {"0": params, "1": {}},
            {"1": flip},
        )

    def flipped(path, leaf):
        return -leaf if "/".join(key.key for key in path[:-1]) in at else leaf

    params, state, before = random_params(model), model.init_state(), jn.summary(model)
    changed = jn.replace(model, params, state, at=at, by=negated)
    assert (changed.model != model, jn.summary(model)) == (True, before)
    jn.save(tmp_path / "model", *changed)
    loaded = jn.load(tmp_path / "model")
    assert loaded.model == changed.model
    assert jax.tree.structure(loaded.model.init(KEY)) == jax.tree.structure(changed.params)
    expected = model.apply(jax.tree.map_with_path(flipped, params), x, state=state)
    assert_trees_close(jn.Predictor(*loaded)(x), expected, 1e-4)


def test_a_new_layer_takes_over_the_arrays_or_needs_a_key():
    model = jn.Sequential(jn.BatchNorm(4), jn.Dense(4, 2))
    arrays = random_params(model), model.init_state()
    slower = jn.replace(model, *arrays, at="0", by=jn.BatchNorm(4, momentum=0.99))
    jax.tree.map(assert_array_equal, (slower.params, slower.state), arrays)
    assert jn.replace(model, *arrays, at="0", by=jn.Sequential()).state == {}
    with pytest.raises(ValueError, match="pass key="):
        jn.replace(model, *arrays, at="1", by=jn.Dense(4, 3))
    wider = jn.replace(model, *arrays, at="1", by=jn.Dense(4, 3), key=KEY)
    assert jn.Predictor(*wider)(VECTORS).shape == (2, 3, 3)


def test_a_field_that_holds_the_child_is_what_changes():
    @dataclasses.dataclass(frozen=True)
    class Stack(jn.Composite):
        blocks: tuple

    model = Stack((jn.Dropout(0.1), jn.Dropout(0.2)))
    changed = jn.replace(model, model.init(KEY), at="blocks_1", by=jn.Dropout(0.5))
    assert changed.model == Stack((jn.Dropout(0.1), jn.Dropout(0.5)))
