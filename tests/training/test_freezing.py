"""A frozen layer does not change, and normalises as at inference, however it is wired in."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxnets as jn
from jaxnets._errors import InputError
from tests.layers.support import KEY, assert_trees_close, normal

pytestmark = pytest.mark.usefixtures("_one_device")
X, Y = np.asarray(normal(8, 5, 3)) + 2, np.asarray(normal(8, 5, 2))
USUAL = {"loss": optax.squared_error, "optimizer": optax.sgd(0.1)}


def fit(model, data=(X, Y), **options):
    return jn.fit(model, data, **USUAL | {"key": KEY, "progress": False} | options)


@dataclasses.dataclass(frozen=True)
class Centre(jn.Layer):
    """A user's normalisation, with statistics and no parameters."""

    def init(self, key):
        return {}

    def init_state(self):
        return {"seen": {"mean": jnp.zeros(3)}}

    def apply(self, params, x, *, mask=None, state=None):
        return x - state["seen"]["mean"][None, None]

    def apply_train(self, params, x, *, key, mask=None, state=None):
        return x - x.mean((0, 1), keepdims=True), {"seen": {"mean": x.mean((0, 1))}}


@dataclasses.dataclass(frozen=True)
class CentringComposite(jn.Composite):
    inner: jn.Layer

    def init_state(self):
        return {"mean": jnp.zeros(3)}

    def forward(self, run, x, mask):
        if run.training:
            run.state["mean"] = x.mean((0, 1))
        return run("inner", x - run.state["mean"][None, None])


@dataclasses.dataclass(frozen=True)
class WiredByHand(jn.Layer):
    norm = jn.BatchNorm(3)
    head = jn.Dense(3, 2)

    def init(self, key):
        return {"body": self.norm.init(key), "head": self.head.init(key)}

    def init_state(self):
        return {"body": self.norm.init_state()}

    def apply(self, params, x, *, mask=None, state=None):
        x = self.norm.apply(params["body"], x, state=state["body"])
        return self.head.apply(params["head"], x)

    def apply_train(self, params, x, *, key, mask=None, state=None):
        normalise = jax.checkpoint(self.norm.apply_train)
        x, new = normalise(params["body"], x, key=key, state=state["body"])
        return self.head.apply(params["head"], x), {"body": new}


def headed(body):
    return jn.Sequential(body=body, head=jn.Dense(3, 2))


@pytest.mark.parametrize(
    "model",
    [
        headed(jn.BatchNorm(3)),
        headed(jn.Sequential(jn.Conv1D(3, 3, 3), jn.BatchNorm(3), jn.Activation("relu"))),
        headed(jn.Residual(jn.Parallel(jn.BatchNorm(3), Centre(), merge="add"))),
        headed(CentringComposite(jn.Dense(3, 3))),
        WiredByHand(),
    ],
    ids=["bare", "fused", "nested", "composite", "by-hand"],
)
def test_the_head_is_trained_on_what_the_frozen_body_gives_at_inference(model):
    params, state = model.init(KEY), jax.tree.map(lambda a: a + 0.5, model.init_state())
    gradients = jax.grad(lambda p: ((model.apply(p, X, state=state) - Y) ** 2).mean())(params)
    head = jax.tree.map(lambda a, g: a - 0.1 * g, params["head"], gradients["head"])
    trainer = jn.Trainer(model, **USUAL, trainable="head")
    stepped, _ = jax.jit(trainer.step)(trainer.init(KEY, params, state), (X, Y), KEY)
    for result in stepped, fit(model, params=params, state=state, trainable="head"):
        assert_trees_close(result.params, params | {"head": head})
        jax.tree.map(assert_array_equal, result.state, state)


@pytest.mark.parametrize(
    ("trainable", "moved"),
    [("!0", {"1", "2"}), ("*/bias", {"0", "1"}), (["2", "3"], {"2"}), (["3", "1/scale"], {"1"})],
)
def test_the_statistics_of_other_layers_move(trainable, moved):
    model = jn.Sequential(jn.BatchNorm(3), jn.BatchNorm(3), Centre(), jn.Dense(3, 2))
    before = jax.tree.map(lambda a: a + 0.5, model.init_state())
    after = fit(model, state=before, trainable=trainable).state
    changes = optax.tree.sub(after, before)
    assert {name for name in changes if optax.tree.norm(changes[name])} == moved


def test_dropout_in_a_frozen_part_stays_on_and_initial_statistics_are_pointed_out(capsys):
    model = headed(jn.Sequential(jn.BatchNorm(3), jn.Dropout(0.5)))
    options = {"trainable": "head", "optimizer": optax.sgd(0.0), "validation": (X, Y)}
    (record,) = fit(model, **options).history
    assert record["loss"] > 1.1 * record["validation_loss"]
    assert "frozen layer body/0 keeps its initial statistics" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("trainable", "expected"),
    [
        (None, {"1/scale", "1/bias", "2/bias"}),
        (["0", "2/*"], {"2/bias"}),
        ("!1", {"2/bias"}),
        (["2", "2/scale"], {"2/scale", "2/bias"}),
    ],
)
def test_int8_scales_stay_unless_named(trainable, expected):
    floats = jn.Sequential(jn.Embedding(8, 3), jn.LayerNorm(3), jn.Dense(3, 2))
    model, params, _ = jn.quantize(floats, floats.init(KEY), input_bits=16)
    after = fit(model, (np.arange(8), Y[:, 0]), params=params, trainable=trainable).params
    pairs = ((layer, name) for layer in params for name in params[layer])
    assert {f"{a}/{b}" for a, b in pairs if np.any(after[a][b] != params[a][b])} == expected


def test_random_weights_are_not_frozen_under_adapters_or_as_int8():
    base = jn.Dense(3, 2)
    adapted = jn.lora(base, base.init(KEY), rank=1, key=KEY).model
    for model, options, source in [
        (adapted, {}, "jn.lora"),
        (adapted, {"trainable": "*lora*"}, "jn.lora"),
        (jn.quantize(base, base.init(KEY)).model, {}, "jn.quantize"),
    ]:
        with pytest.raises(InputError, match=f"pass the params that {source} returned"):
            fit(model, **options)
        with pytest.raises(InputError, match="would be random"):
            jn.Trainer(model, **USUAL, **options).init(KEY)
    from_scratch = fit(adapted, trainable="*").params["base"]["bias"]
    assert_allclose(from_scratch, fit(adapted, trainable="base").params["base"]["bias"], 1e-5)
