import dataclasses

import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxnets as jn
from jaxnets._errors import InputError
from jaxnets.cli import main
from tests.layers.support import KEY, normal

MODEL = jn.Sequential(
    words=jn.Embedding(500, 128),
    body=jn.TransformerEncoder(jn.TransformerBlock(128, 4), 1),
    pool=jn.GlobalAvgPool1D(),
    head=jn.Dense(128, 3, bias=False),
)
IDS = np.random.default_rng(0).integers(0, 500, (4, 9))
MASK = np.arange(9) < np.array([[9], [4], [1], [6]])


@pytest.fixture(scope="module")
def both():
    params = jax.jit(MODEL.init)(KEY)
    return jn.Checkpoint(MODEL, params), jn.quantize(MODEL, params)


def outputs(checkpoint):
    return np.asarray(jax.jit(checkpoint.model.apply)(checkpoint.params, IDS, mask=MASK))


@pytest.mark.slow
def test_it_is_near_and_saves_at_about_a_quarter(both, tmp_path):
    exact, rough = map(outputs, both)
    assert 0 < np.abs(rough - exact).max() < 0.1 * exact.std()
    for name, checkpoint in zip("ab", both, strict=True):
        jn.save(tmp_path / name, *checkpoint)
    assert (tmp_path / "b").stat().st_size < 0.28 * (tmp_path / "a").stat().st_size
    assert_array_equal(outputs(jn.load(tmp_path / "b")), rough)


@pytest.mark.slow
@pytest.mark.parametrize("devices", [1, 3])
def test_the_predictor_gives_the_same(both, devices):
    for checkpoint in both:
        predict = jn.Predictor(*checkpoint, devices=jax.devices()[:devices])
        assert_allclose(predict(IDS, MASK), outputs(checkpoint), atol=2e-3)
        with pytest.raises(IndexError, match="got 500"):
            predict(IDS * 0 + 500, MASK)


def test_chosen_layers_and_a_lone_one(both):
    params = jn.quantize(*both[0], at=["!head", "!words"]).params
    assert (list(params["head"]), list(params["words"])) == (["weight"], ["table"])
    assert params["body"]["0"]["4_mlp"]["0"]["int8_weight"].dtype == np.int8
    weight, x = both[0].params["head"], normal(5, 128)
    layer, params, _ = jn.quantize(MODEL["head"], weight)
    assert_allclose(layer.apply(params, x), x @ np.asarray(weight["weight"]), atol=0.05)


@pytest.mark.slow
def test_a_float_head_trains_on_an_int8_body(both):
    model, params, _ = jn.quantize(*both[0], at="!head")
    result = jn.fit(
        model, (IDS, np.arange(4) % 3, MASK), params=params, trainable=["head", "body/0/0_norm"],
        loss=jn.kernels.cross_entropy, optimizer=optax.adam(0.02), key=KEY, epochs=15,
        sparse=True, progress=False, devices=jax.devices()[:1],
    )  # fmt: skip
    assert result.history[-1]["loss"] < 0.1 * result.history[0]["loss"]
    assert np.any(result.params["body"]["0"]["0_norm"]["bias"])


def test_code_that_reads_a_weight_itself_fails_rather_than_misreads():
    @dataclasses.dataclass(frozen=True)
    class Tied(jn.Composite):
        words: jn.Layer

        def forward(self, run, x, mask):
            return run("words", x) @ run.params["words"]["table"].T

    model = Tied(jn.Embedding(500, 8))
    model, params, _ = jn.quantize(model, model.init(KEY))
    with pytest.raises(KeyError, match="table"):
        model.apply(params, IDS)


def test_refusals():
    with pytest.raises(InputError, match="no Dense or Embedding layer"):
        jn.quantize(jn.LayerNorm(2), jn.LayerNorm(2).init(KEY))
    with pytest.raises(InputError, match="not finite"):
        jn.quantize(jn.Dense(1, 1, bias=False), {"weight": np.full((1, 1), np.nan)})
    layer, params, _ = jn.quantize(jn.Dense(2, 1, bias=False), {"weight": np.ones((2, 1))})
    with pytest.raises(TypeError, match="expected int8 weights"):
        layer.apply(params | {"int8_weight": np.ones((2, 1), np.float32)}, np.ones(2))


def test_from_the_shell(tmp_path):
    model, x = jn.MLP([20, 30, 2]), normal(7, 20)
    jn.save(path := tmp_path / "model.safetensors", model, params := model.init(KEY))
    np.save(tmp_path / "x.npy", x)
    files = ["--input", str(tmp_path / "x.npy"), "--output", str(tmp_path / "y.npy")]
    main(["predict", str(path), "--int8", *files])
    assert 0 < np.abs(np.load(tmp_path / "y.npy") - model.apply(params, x)).max() < 0.05
