"""What a user's own layer inherits from `jn.Layer`."""

import dataclasses

import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxnets as jn
from tests.layers.cases import VECTORS
from tests.layers.support import KEY, random_params
from tests.support import Linear


def test_a_layer_must_write_init_and_apply():
    with pytest.raises(TypeError, match=r"apply.*init"):
        type("Empty", (jn.Layer,), {})()


def test_the_defaults_leave_state_and_mask_alone():
    layer, mask, state = Linear(4, 2), np.ones((2, 3), bool), {"kept": 1}
    assert layer.init_state() == {}
    assert layer.output_mask(mask) is mask
    assert layer.apply_train(layer.init(KEY), VECTORS, key=KEY)[1] == {}
    assert layer.apply_train(layer.init(KEY), VECTORS, key=KEY, state=state)[1] == state


def test_a_users_layer_saves_and_loads_once_it_is_registered(tmp_path):
    @dataclasses.dataclass(frozen=True)
    class Gain(jn.Layer):
        power: int

        def init(self, key):
            return {"gain": np.float32(1)}

        def apply(self, params, x, *, mask=None, state=None):
            return params["gain"] * x**self.power

    model, path = jn.Sequential(Gain(2)), tmp_path / "model"
    params = random_params(model)
    with pytest.raises(ValueError, match=r"Gain is not registered.*@jn\.register"):
        jn.save(path, model, params)
    jn.register(Gain)
    jn.save(path, model, params)
    loaded = jn.load(path)
    expected = params["0"]["gain"] * VECTORS**2
    assert_allclose(loaded.model.apply(loaded.params, VECTORS), expected, rtol=1e-6)
