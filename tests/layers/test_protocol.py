"""The contract of `jn.Layer`. Add every new layer to `CASES`."""

import dataclasses

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxnets as jn
from jaxnets.layers import registry
from jaxnets.layers.dense import Bias
from tests.support import Linear

KEY = jax.random.key(0)
IDS = np.random.default_rng(0).integers(0, 7, (2, 3, 5), np.int32)
VECTORS = np.random.default_rng(0).standard_normal((2, 3, 4), np.float32)
CASES = [
    (Bias(4), VECTORS),
    (jn.Dense(4, 2), VECTORS),
    (jn.MLP([4, 5, 2], dropout=0.5), VECTORS),
    (jn.Activation("gelu"), VECTORS),
    (jn.Dropout(0.5), VECTORS),
    (jn.Residual(jn.Dense(4, 4)), VECTORS),
    (Linear(4, 2), VECTORS),
    (jn.EmbeddingBag(7, 4), IDS),
    (jn.Sequential(jn.EmbeddingBag(7, 4, "idf"), jn.Sequential(Bias(4), Linear(4, 2))), IDS),
]


def test_every_built_in_layer_has_a_case():
    ours = {cls for name, cls in registry._CLASSES.items() if name.startswith("jaxnets.")}
    assert ours <= {type(layer) for layer, _ in CASES}


def test_a_layer_must_write_init_and_apply():
    with pytest.raises(TypeError, match=r"apply.*init"):
        type("Empty", (jn.Layer,), {})()


def test_the_defaults_leave_state_and_mask_alone():
    layer, mask, state = Linear(4, 2), np.ones((2, 3), bool), {"kept": 1}
    assert layer.init_state() == {}
    assert layer.output_mask(mask) is mask
    assert layer.apply_train(layer.init(KEY), VECTORS, key=KEY)[1] == {}
    assert layer.apply_train(layer.init(KEY), VECTORS, key=KEY, state=state)[1] == state


def test_bias_adds_and_checks_the_width():
    params = {"bias": np.float32([1, 2, 3, 4])}
    assert_array_equal(Bias(4).apply(params, VECTORS), VECTORS + params["bias"])
    with pytest.raises(ValueError, match=r"\(\.\.\., 4\), got \(2, 3, 1\)"):
        Bias(4).apply(params, VECTORS[..., :1])


@pytest.mark.parametrize(("layer", "x"), CASES, ids=[type(layer).__name__ for layer, _ in CASES])
class TestContract:
    def test_is_a_frozen_value(self, layer, x):
        assert {layer: 1}[registry.from_json(registry.to_json(layer))] == 1
        with pytest.raises(dataclasses.FrozenInstanceError):
            setattr(layer, dataclasses.fields(layer)[0].name, 1)

    def test_takes_any_leading_axes_and_vmap(self, layer, x):
        params, state = layer.init(KEY), layer.init_state()

        def apply(x):
            return layer.apply(params, x, state=state)

        y = jax.jit(apply)(x)
        assert_allclose(jax.jit(apply)(x[1, 2]), y[1, 2], atol=1e-5)
        assert_allclose(jax.jit(jax.vmap(jax.vmap(apply)))(x), y, atol=1e-5)

    def test_training_keeps_the_shapes_of_params_and_state(self, layer, x):
        params, state = layer.init(KEY), layer.init_state()

        def total(params):
            y, new = layer.apply_train(params, x, key=KEY, state=state)
            return y.sum(), new

        after = jax.eval_shape(jax.grad(total, has_aux=True), params)
        assert jax.tree.map(np.shape, after) == jax.tree.map(np.shape, (params, state))

    def test_survives_a_file(self, layer, x, tmp_path):
        params, state = layer.init(KEY), layer.init_state()
        jn.save(tmp_path / "m", layer, params, state)
        loaded, *trees = jn.load(tmp_path / "m")
        assert loaded == layer
        jax.tree.map(assert_array_equal, trees, [params, state])
