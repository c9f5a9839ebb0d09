"""Norms and softmax, as people and libraries write them, become one op and keep their values."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxnets as jn
from tests.kernels.cases import normal
from tests.rewrite.support import assert_same, assert_unchanged, in_float64, operations
from tests.support import needs_native

pytestmark = needs_native
X, G, B = normal((3, 12, 12), 1) + 1, normal(12, 2), normal(12, 3)


@pytest.fixture(autouse=True)
def _as_users_write():
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


def mean(x, axis=-1):
    return x.mean(axis, keepdims=True)


def var(x, axis=-1, ddof=0):
    return x.var(axis, keepdims=True, ddof=ddof)


def flax(layer):
    return lambda x, g, b: layer.apply({"params": {"scale": g, "bias": b}}, x)


def equinox(layer):
    def function(x, g, b):
        return jax.vmap(jax.vmap(eqx.tree_at(lambda a: (a.weight, a.bias), layer, (g, b))))(x)

    return function


def by_hand(x, g, b):
    centred = x - jnp.sum(x, -1)[..., None] * (1 / 12)
    return centred * (mean(centred * centred) + 0.1) ** -0.5 * (1 + g)


NORMS = {
    "textbook": lambda x, g, b: g * (x - mean(x)) / jnp.sqrt(var(x) + 0.1) + b,
    "by hand": by_hand,
    "rms": lambda x, g, b: x * (1 / jnp.sqrt(0.1 + mean(x**2.0))) * g,
    "two axes": lambda x, g, b: jax.nn.standardize(x, (1, 2)),
    "one vector": lambda x, g, b: b + (x - x.mean()) * lax.rsqrt(x.var() + 0.1),
    "flax": flax(nn.LayerNorm()),
    "flax, two passes": flax(nn.LayerNorm(use_fast_variance=False)),
    "flax rms": flax(nn.RMSNorm()),
    "equinox": equinox(eqx.nn.LayerNorm(12)),
    "equinox rms": equinox(eqx.nn.RMSNorm(12)),
}


@pytest.mark.parametrize("name", NORMS)
def test_a_norm_is_one_op(name):
    arguments = X[0, 0] if name == "one vector" else X, G, B
    found = operations(NORMS[name], *arguments)
    del found["broadcast_in_dim"]
    assert found == {"normalize": 1} | ({"add": 1} if name == "by hand" else {})
    assert_unchanged(NORMS[name], *arguments)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x - mean(x)) / jnp.sqrt(var(x, ddof=1) + 0.1),
        lambda x: (x - mean(x)) / (jnp.sqrt(var(x)) + 0.1),
        lambda x: (x - mean(x)) * jnp.sqrt(var(x) + 0.1),
        lambda x: (x - mean(x, 1)) / jnp.sqrt(var(x) + 0.1),
        lambda x: (x - mean(x, 1)) / jnp.sqrt(var(x, 1) + 0.1),
        lambda x: (x - mean(x).mT) / jnp.sqrt(var(x) + 0.1),
        lambda x: (x - mean(x)) / jnp.sqrt(x.var(-1)[:, None] + 0.1),
        lambda x: (x - lax.stop_gradient(mean(x))) / jnp.sqrt(var(x) + 0.1),
        lambda x: (x - mean(x)) / jnp.sqrt(mean(x**2) + 0.1),
        lambda x: x / jnp.sqrt(var(x) + 0.1),
        lambda x: x / jnp.sqrt((x**2).sum(-1, keepdims=True) + 0.1),
        lambda x: x / G / jnp.sqrt(mean(x**2) + 0.1),
        lambda x: (e := jnp.exp(x)) / e.sum(-1, keepdims=True),
        lambda x: (e := jnp.exp(x - x.max(1, keepdims=True))) / e.sum(-1, keepdims=True),
        lambda x: (e := jnp.exp(x - x.max(-1, keepdims=True))) / e.sum(-1)[:, None],
        lambda x: x - jnp.log(jnp.exp(x - x.max(-1, keepdims=True)).sum(-1, keepdims=True)),
    ],
)
def test_what_only_looks_like_a_norm_or_a_softmax_is_left_alone(function):
    assert not operations(function, X).keys() & {"normalize", "softmax", "log_softmax"}


def test_a_scale_or_a_bias_that_differs_among_rows_stays_outside():
    def function(x, g, b):
        return (x - mean(x)) * lax.rsqrt(var(x) + 0.1) * g[:, None] + x

    assert operations(function, X, G, B) == {
        "normalize": 1,
        "mul": 1,
        "add": 1,
        "broadcast_in_dim": 2,
    }
    assert_unchanged(function, X, G, B)


def test_flaxs_batch_norm_in_training_takes_its_activation_and_gives_its_statistics():
    def function(x, g, b):
        variables = {"params": {"scale": g, "bias": b}, "batch_stats": {"mean": b, "var": g}}
        y, new = nn.BatchNorm(False, momentum=0.5).apply(variables, x, mutable="batch_stats")
        return jnp.concatenate([a.ravel() for a in (nn.relu(y), *new["batch_stats"].values())])

    found = operations(function, X, G, B)
    assert found["jaxnets_batch_norm"] == 1
    assert not found.keys() & {"reduce_sum", "activation"}
    assert_unchanged(function, X, G, B)


def own_softmax(derivative):
    function = jax.custom_jvp(lambda x: by_maximum(x, -1))
    function.defjvp(lambda x, dx: (y := function(*x), derivative(y, *dx)))
    return function


def by_maximum(x, axis):
    e = jnp.exp(x - x.max(axis, keepdims=True))
    return e / e.sum(axis, keepdims=True)


@pytest.mark.parametrize(
    ("function", "kind"),
    [
        (jax.nn.softmax, "softmax"),
        (jax.vmap(jax.nn.softmax), "softmax"),
        (lambda x: by_maximum(x, (0, 1)), "softmax"),
        (own_softmax(lambda y, dx: y * (dx - (y * dx).sum(-1, keepdims=True))), "softmax"),
        (lambda x: jax.nn.log_softmax(x, 1), "log_softmax"),
    ],
)
def test_a_softmax_is_one_op_with_the_same_infinities(function, kind):
    assert operations(function, X) == {kind: 1}
    assert_unchanged(function, X)
    x = X.copy()
    x[0, 0], x[0, :, 1], x[1, 2, 3], x[1, 4, 5] = -np.inf, -np.inf, np.inf, np.nan
    assert_same(jax.jit(jn.accelerate(function))(x), in_float64(function, x))


@pytest.mark.parametrize(
    "derivative", [lambda y, dx: dx, lambda y, dx: y * (dx - (y * dx).sum(1, keepdims=True))]
)
def test_a_softmax_with_another_derivative_is_left_alone(derivative):
    assert operations(own_softmax(derivative), X) == {"custom_jvp_call": 1}
