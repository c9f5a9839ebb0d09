"""`apply`, `Predictor` and `generate` with parameters that are split over a mesh."""

import contextlib
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType

import jaxnets as jn
from jaxnets._transforms.layout import Layout
from tests.layers.cases import CASES
from tests.layers.support import KEY, assert_trees_close, normal, random_params
from tests.layers.test_contract import each, mask_for

every_mode = pytest.mark.parametrize("mode", [AxisType.Auto, AxisType.Explicit], ids=str)
IDS = np.random.default_rng(0).integers(0, 24, (4, 5))
BLOCK = jn.TransformerBlock(16, 4, causal=True, rotary=True, kv_heads=2)
MODEL = jn.LanguageModel(jn.Embedding(24, 16), jn.Scan(BLOCK, 2))
PARAMS = random_params(MODEL)


def mesh(mode=AxisType.Explicit):
    return jax.make_mesh((2, 2), ("data", "model"), (mode, mode))


def put(array, *spec, mode=AxisType.Explicit):
    return jax.device_put(array, jax.NamedSharding(mesh(mode), P(*spec)))


def split(model, params, sharding, mode=AxisType.Explicit):
    layout = Layout(model, mesh(mode), sharding)
    return jax.device_put(params, layout.shardings(layout.specs(params), layout.mesh))


@each(CASES)
def test_every_layer_differentiates_on_an_explicit_mesh(case):
    layer, state = case.layer, case.layer.init_state()
    params = split(layer, random_params(layer), "fsdp")

    def loss(params, x, mask):
        y, new = layer.apply_train(params, x, key=KEY, mask=mask, state=state)
        assert jax.typeof(y).sharding.spec[0] == "data"
        return y.sum() + layer.apply(params, x, mask=mask, state=new).sum()

    with jax.set_mesh(mesh()):
        gradient = jax.grad(loss, allow_int=True)
        jax.jit(gradient).lower(params, put(case.x, "data"), put(mask_for(case), "data"))


@pytest.mark.parametrize("context", [contextlib.nullcontext, lambda: jax.set_mesh(mesh())])
@pytest.mark.parametrize("wrap", [jax.jit, lambda function: function], ids=["jit", "eager"])
def test_a_dense_layers_output_follows_its_weight(context, wrap):
    layer, x = jn.Dense(8, 8), normal(4, 8)
    params = random_params(layer)
    for weight, of_x, of_y in (P(None, "model"), None, "model"), (P("model"), "model", None):
        with context():
            y = wrap(layer.apply)(split(layer, params, {"weight": weight}), put(x, "data", of_x))
        assert y.sharding == jax.NamedSharding(mesh(), P("data", of_y))
        assert_trees_close(np.asarray(y), x @ params["weight"] + params["bias"])


class Explicit(jn.Composite):
    def children(self):
        return {"up": jn.Dense(8, 8), "down": jn.Dense(8, 8)}

    def forward(self, run, x, mask):
        hidden = jnp.tanh(run("up", x))
        assert jax.typeof(hidden).sharding.spec == P("data", "model")
        return x + run("down", hidden)


def test_a_users_forward_keeps_its_explicit_axes():
    model, x = jn.Sequential(Explicit()), normal(4, 8)
    params = random_params(model)
    sharded = split(model, params, {"*/up/weight": P(None, "model"), "*/down/weight": P("model")})
    (up, down), y = (
        (params["0"][n] for n in ("up", "down")),
        jax.jit(model.apply)(sharded, put(x, "data")),
    )
    hidden = np.tanh(x @ up["weight"] + up["bias"])
    assert_trees_close(np.asarray(y), x + hidden @ down["weight"] + down["bias"])


@pytest.mark.slow
@every_mode
def test_tensor_parallelism_gathers_nothing(mode):
    def loss(params, ids):
        return jn.kernels.cross_entropy(MODEL.apply(params, ids), ids).mean()

    arguments = split(MODEL, PARAMS, "tensor", mode), put(IDS, "data", mode=mode)
    with jax.set_mesh(mesh(mode)):
        program = jax.jit(jax.grad(loss)).lower(*arguments).compile()
    assert "all-gather" not in program.as_text()
    assert_trees_close(
        jax.device_get(program(*arguments)), jax.jit(jax.grad(loss))(PARAMS, IDS), 2e-4
    )


@pytest.mark.slow
@every_mode
def test_predictor_generate_and_capture(mode):
    params, expected = (
        split(MODEL, PARAMS, ["tensor", "fsdp"], mode),
        jax.jit(MODEL.apply)(PARAMS, IDS),
    )
    with jax.set_mesh(mesh(mode)):
        predict, rows = jn.Predictor(MODEL, params), put(IDS, "data", mode=mode)
        assert_trees_close(predict(IDS[:3]), np.asarray(expected)[:3], 2e-4)
        assert predict(rows).sharding == rows.sharding
        tokens = jn.generate(MODEL, params, rows, max_tokens=4)
        captured = jax.jit(lambda params: jn.capture(MODEL, params, IDS, "body/4_mlp")[1])(params)
    assert captured["body/4_mlp"].shape == (2, 4, 5, 16)
    assert np.array_equal(tokens, jn.generate(MODEL, PARAMS, IDS, max_tokens=4))
    held = [own.held[0] for own in predict._weights.stored if len(own.shape) == 3]
    assert {a.size // a.addressable_shards[0].data.size for a in held} == {4}
    assert_trees_close(pickle.loads(pickle.dumps(predict))(IDS), expected, 2e-4)
