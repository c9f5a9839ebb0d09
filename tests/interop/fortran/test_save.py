import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numpy.testing import assert_allclose

import jaxnets as jn
from jaxnets._errors import InputError
from jaxnets.layers._dense import Bias
from tests.interop.fortran.support import X, assert_same, fkb, load, run, run_fkb
from tests.layers.support import random_params

RELU, TANH = jn.Activation("relu"), jn.Activation("tanh")


def filled(model):
    random = np.random.default_rng(2)
    state = jax.eval_shape(model.init_state)
    state = jax.tree.map(lambda a: np.float32(random.uniform(0.5, 2, a.shape)), state)
    return jn.Checkpoint(model, random_params(model), state)


def written(folder, checkpoint):
    jn.interop.save_fortran(folder / "saved.txt", *checkpoint)
    return (folder / "saved.txt").read_text()


def test_the_layout(tmp_path):
    params = {"weight": np.float32([[1, 2], [3, 4]]), "bias": np.float32([0.1, -6])}
    assert written(tmp_path, (jn.Dense(2, 2), params)) == (
        "3\ninput\t2\ndense\t2\nlinear\t0\n0.001\n1.00000001e-01\t-6.00000000e+00\n"
        "1.00000000e+00\t3.00000000e+00\t2.00000000e+00\t4.00000000e+00\n"
    )


def test_a_loaded_file_comes_back_the_same(tmp_path):
    loaded = load(tmp_path, fkb("leakyrelu 0.300000012"))
    assert_same(load(tmp_path, written(tmp_path, loaded)), loaded)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@given(data=st.data())
def test_every_finite_number_comes_back_bit_for_bit(dtype, tmp_path_factory, data):
    folder, finite = tmp_path_factory.getbasetemp(), {"allow_nan": False, "allow_infinity": False}
    shape = data.draw(st.tuples(st.integers(1, 4), st.integers(1, 4)))
    weight, bias = (data.draw(arrays(dtype, s, elements=finite)) for s in (shape, shape[1:]))
    text = written(folder, (jn.Dense(*shape), {"weight": weight, "bias": bias}))
    back = load(folder, text, dtype=dtype).params["0"]
    assert np.asarray(back["weight"]).tobytes() == weight.tobytes()
    assert np.asarray(back["bias"]).tobytes() == bias.tobytes()


@pytest.mark.parametrize(
    "layers",
    [
        [jn.MLP([3, 4, 4, 2], "leaky_relu", dropout=0.25)],
        [jn.Sequential(jn.Sequential(jn.Dense(3, 4, bias=False)), TANH), jn.Dense(4, 2), Bias(2)],
        [jn.Standardize(3), jn.Dense(3, 2), RELU, jn.Standardize(2, inverse=True)],
        [jn.BatchNorm(3, eps=0.5), jn.Dense(3, 2), jn.BatchNorm(2)],
        [jn.Dense(3, 4), jn.BatchNorm(4), jn.Dropout(0.5), jn.Standardize(4), TANH, jn.Dense(4, 1)],
        [TANH, jn.Dense(3, 4), jn.Activation("linear"), RELU, jn.BatchNorm(4), TANH, RELU],
        [jn.Dense(3, 3), jn.Activation("gaussian"), jn.Activation("sigmoid")] * 4,
        [jn.Standardize(3)],
    ],
    ids=["mlp", "nested", "scaled", "eps", "folded", "stray activations", "long", "no dense"],
)
def test_fkb_computes_what_the_model_does(layers, tmp_path):
    saved = filled(jn.Sequential(*layers))
    text, expected = written(tmp_path, saved), run(saved)
    assert_allclose(run_fkb(text, X), expected, atol=1e-5, rtol=1e-5)
    assert_allclose(run(load(tmp_path, text)), expected, atol=1e-5, rtol=1e-5)


def test_a_large_offset_and_a_small_variance_lose_no_digits(tmp_path):
    saved = filled(jn.Sequential(jn.Standardize(3), jn.BatchNorm(3, eps=1e-12), jn.Dense(3, 2)))
    saved.state["0"].update(offset=np.float32([1e5] * 3), scale=np.float32([1e5] * 3))
    saved.state["1"].update(mean=np.float32([0] * 3), variance=np.float32([1e-10] * 3))
    back = load(tmp_path, written(tmp_path, saved))
    assert_allclose(run(back, X + 1e5), run(saved, X + 1e5), atol=1e-5)


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (jn.Activation("gelu"), r"layer 1/0, Activation\('gelu'\).*its activations are"),
        (jn.Activation("softsign"), "softsign"),
        (jn.Activation("leaky_relu", slope=2), "slope=2.*at most 1"),
        (jn.LayerNorm(2), r"layer 1/0, LayerNorm\(2\)"),
        (jn.Residual(jn.Dense(2, 2)), "layer 1/0, Residual"),
        (jn.Dense(3, 1), r"Dense\(3, 1\).*follows a layer with 2 outputs"),
    ],
)
def test_what_fkb_cannot_express_is_named_and_the_old_file_kept(layer, message, tmp_path):
    (tmp_path / "saved.txt").write_text("old")
    with pytest.raises(InputError, match=message):
        written(tmp_path, filled(jn.Sequential(jn.Dense(3, 2), jn.Sequential(layer))))
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_other_mistakes(tmp_path):
    model, params, state = filled(jn.Sequential(jn.Dense(3, 2), jn.Standardize(2)))
    with pytest.raises(ValueError, match=r"Standardize\(2\): expected state"):
        written(tmp_path, (model, params))
    with pytest.raises(ValueError, match="expected params"):
        written(tmp_path, (model, {}, state))
    with pytest.raises(TypeError, match=r"expected a jn\.Layer"):
        written(tmp_path, (params, model))
    with pytest.raises(InputError, match="no layer has weights"):
        written(tmp_path, (RELU, {}))
    state["1"]["scale"][0] = 0
    with pytest.raises(InputError, match=r"layer 1, Standardize.*not finite"):
        written(tmp_path, (model, params, state))
