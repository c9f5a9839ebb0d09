"""`LSTM` and `GRU` as ONNX's own operators."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxnets as jn
from tests.interop.onnx.support import Own, assert_agrees, export, operators, ragged, run, weights
from tests.layers.support import normal

pytestmark = [pytest.mark.usefixtures("unchecked"), pytest.mark.slow]
X, OPTIONS = np.zeros((1, 2, 4)), {"mask": np.ones((1, 2), bool), "dynamic_axes": (0, 1)}
each_kind = pytest.mark.parametrize("kind", [jn.LSTM, jn.GRU])


@each_kind
def test_holes_nans_and_an_empty_batch(tmp_path, kind):
    model, x, mask = kind(4, 3, bidirectional=True), normal(4, 70, 4), ragged((4, 70))
    path = export(tmp_path, model, X, **OPTIONS)
    assert operators(path).count(kind.__name__) == 2
    assert_agrees(path, model, x, mask)
    assert run(path, x[:0], mask[:0]).shape == (0, 70, 6)
    assert run(path, x[:, :0], mask[:, :0]).shape == (4, 0, 6)
    x = np.array(x)
    x[:, 30, 0] = np.nan
    expected = model.apply(weights(model)[0], x, mask=mask)
    assert_allclose(run(path, x, mask), expected, atol=1e-4, equal_nan=True)


@each_kind
def test_a_carry_goes_in_and_comes_out(tmp_path, kind):
    layer = kind(4, 3)
    params = weights(layer)[0]

    def last_carry(x, w):
        carry = jax.tree.map(lambda a: a + x[:, 0, :3], layer.init_carry(x.shape[:1]))
        last = layer.run(params, x, mask=x[..., 0] > 0, carry=carry)[1]
        return jnp.stack(jax.tree.leaves(last))

    x = np.array(normal(4, 9, 4))
    x[0, :, 0] = -1  # no step is live
    path = export(tmp_path, Own(last_carry), X, dynamic_axes=(0, 1))
    assert kind.__name__ in operators(path)
    assert_agrees(path, Own(last_carry), x)


def test_an_ensemble_is_a_scan(tmp_path):
    layer = jn.GRU(4, 3)
    both = jax.tree.map(lambda a: np.stack([a, -a]), weights(layer)[0])
    model = Own(lambda x, w: jax.vmap(layer.apply, (0, None))(both, x))
    assert_agrees(export(tmp_path, model, X, dynamic_axes=(0, 1)), model, normal(3, 5, 4))


def test_float64_is_a_scan(tmp_path):
    model, path, x = jn.LSTM(4, 3), tmp_path / "a.onnx", normal(3, 2, 4)
    params = weights(model)[0]
    jn.interop.export_onnx(path, model, jax.tree.map(np.float64, params), example=X)
    assert_allclose(run(path, np.float64(x)), model.apply(params, x), atol=1e-5)
