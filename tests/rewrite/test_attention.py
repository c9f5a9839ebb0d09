"""Attention, as people and libraries write it, becomes one op and keeps its values."""

import functools

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxnets as jn
from tests.kernels.cases import in_every_instruction_set, normal
from tests.rewrite.support import (
    assert_same,
    assert_unchanged,
    in_float64,
    operations,
    with_gradients,
)
from tests.support import needs_native

pytestmark = needs_native
LOWEST = float(np.finfo(np.float32).min)
Q, K, V = (normal((2, 6, 4, 6), seed) for seed in range(3))  # batch, time, heads, size
KEPT = np.arange(6) < np.array([[4], [0]])
CAUSAL = np.tri(6, dtype=bool)


@pytest.fixture(autouse=True)
def _as_users_write():
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


def by_einsum(q, k, v, change=lambda logits: logits, drop=lambda weights: weights):
    logits = jnp.einsum("...qhd,...khd->...hqk", q, k) / jnp.sqrt(q.shape[-1])
    return jnp.einsum("...hqk,...khd->...qhd", drop(jax.nn.softmax(change(logits))), v)


def by_matmul(q, k, v):
    q, k, v = (a.swapaxes(1, 2) for a in (q, k, v))
    return (jax.nn.softmax(0.3 * q @ (k * 2).mT) @ v).swapaxes(1, 2)


def keys_first(q, k, v):
    logits = jnp.einsum("kbhd,qbhd->kqbh", k, q)
    e = jnp.exp(logits - logits.max(0))
    return jnp.einsum("kbhd,kqbh->dqbh", v, e / e.sum(0))


def changing(change):
    return functools.partial(by_einsum, change=change)


def grouped(q, k, v):
    mask = KEPT[:, None, None] | (np.arange(4) == 1)[:, None, None]
    return jax.nn.dot_product_attention(q, k[:, :, :2], v[:, :, :2], mask=mask, is_causal=True)


WAYS = {
    "einsum": by_einsum,
    "matmul": by_matmul,
    "keys first": lambda *three: keys_first(*(a.swapaxes(0, 1) for a in three)),
    "one key for all heads": lambda q, k, v: by_matmul(q, k[:, :, :1], v[:, :, :1]),
    "one query": lambda q, k, v: by_einsum(q[:1, :1], *(a.reshape(1, 12, 4, 6) for a in (k, v))),
    "vmap": jax.vmap(by_einsum),
    "jax.nn": grouped,
    "two masks": changing(
        lambda a: jnp.where(~KEPT[:, None, None], -1e9, jnp.where(CAUSAL, a, -1e9)) / 2
    ),
    "a mild fill": changing(lambda a: jnp.where(CAUSAL, a, -1.0)),
    "masked queries": changing(lambda a: jnp.where(KEPT[:, None, :, None], a, LOWEST)),
    "an added mask": changing(lambda a: jnp.where(CAUSAL, 0, -jnp.inf) + a),
    "a learned bias": lambda q, k, v: by_einsum(q, k, v, lambda a: a + v[0].swapaxes(0, 1)),
    "dropout": functools.partial(by_einsum, drop=lambda w: w * np.float32(2 * ~CAUSAL)),
}


@pytest.mark.parametrize("name", WAYS)
def test_it_is_one_op_however_it_is_written(name):
    found = operations(WAYS[name], Q, K, V)
    assert found["attend_explicitly"] == 1
    assert not found.keys() & {"dot_general", "softmax", "mul", "div"}
    assert_unchanged(WAYS[name], Q, K, V)


@pytest.mark.parametrize(
    "function",
    [
        lambda q, k, v: by_einsum(q, k, v[..., :3]),
        changing(jnp.tanh),
        changing(lambda a: jnp.where(CAUSAL, jnp.where(CAUSAL.T, a, -1.0), -2.0)),
        changing(lambda a: jnp.where(CAUSAL, a, -1.0) + CAUSAL.T),
        changing(lambda a: (a + CAUSAL) / 2),
        changing(lambda a: a.reshape(4, 2, 6, 6).swapaxes(0, 1)),
        functools.partial(by_einsum, drop=lambda w: w.mT),
        functools.partial(by_einsum, drop=jax.lax.stop_gradient),
    ],
)
def test_what_the_op_cannot_compute_keeps_its_value(function):
    assert not operations(function, Q, K, V)["attend_explicitly"]
    assert_same(jax.jit(jn.accelerate(function))(Q, K, V), in_float64(function, Q, K, V))


def test_the_queries_may_be_on_the_right():
    assert_unchanged(changing(lambda a: jnp.where(CAUSAL, a.mT, -1e9)), Q, K, V)


def test_weights_that_are_also_returned_are_computed_once():
    def function(q, k, v):
        seen = []
        return by_einsum(q, k, v, drop=lambda w: seen.append(w) or w), seen

    found = operations(function, Q, K, V)
    assert (found["dot_general"], found["softmax"], found["attend_explicitly"]) == (2, 1, 0)


def with_run_time_mask(wrap, fill, adds):
    @jax.jit
    def program(mask, q, k, v, g):
        def change(logits):
            return logits + jnp.where(mask, 0, fill) if adds else jnp.where(mask, logits, fill)

        y, pull_back = jax.vjp(wrap(changing(change)), q, k, v)
        return [jnp.where(jnp.isfinite(a), a, jnp.nan) for a in (y, *pull_back(g))]

    return program


@pytest.mark.parametrize(
    ("fill", "adds"),
    [(LOWEST, False), (-np.inf, False), (-30.0, False), (-np.inf, True), (-1e9, True)],
)
def test_skipping_hidden_keys_changes_nothing(fill, adds):
    """The oracle is float32, since there a logit is lost when -1e9 is added to it."""
    fast, plain = (with_run_time_mask(wrap, fill, adds) for wrap in (jn.accelerate, lambda f: f))
    i, j = np.ogrid[:300, :300]
    masks = [j <= i, (j <= i) & (j > i - 20) & (i != 130), (j < 100) & (i >= 0)]
    clean = [normal((1, 300, 2, 5), seed) for seed in range(4)]
    cases = [(mask, clean) for mask in masks]
    for which, value in (0, np.nan), (1, np.nan), (2, np.inf), (3, np.nan):
        spoilt = [a.copy() for a in clean]
        spoilt[which][0, 7 if which in (0, 3) else 290, 1, 3] = value
        cases.append((masks[0], spoilt))
    for mask, arrays in cases:
        expected = jax.device_get(plain(mask, *arrays))
        for _ in in_every_instruction_set("native"):
            assert_same(fast(mask, *arrays), expected)


def test_logits_below_the_fill_are_not_taken_for_visible():
    function = changing(lambda a: jnp.where(np.tri(60, dtype=bool), a, -1e4))
    q, v = np.full((1, 60, 2, 4), 100, "f"), normal((1, 60, 2, 4))
    assert_same(jax.jit(jn.accelerate(function))(q, -q, v), in_float64(function, q, -q, v))


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: lambda *a: jax.jvp(f, a, a),
        lambda f: with_gradients(
            lambda q, k, v: jax.vmap(f, (0, None, None))(jnp.stack([q, k]), k, v)
        ),
        lambda f: jax.grad(lambda *a: (jax.grad(lambda *a: (f(*a) ** 2).sum())(*a) ** 2).sum()),
    ],
    ids=["jvp", "vmap", "second derivative"],
)
def test_transformations(transform):
    function = WAYS["masked queries"]
    expected = in_float64(transform(function), Q, K, V)
    assert_same(jax.jit(transform(jn.accelerate(function)))(Q, K, V), expected)


def in_linen():
    layer, x = nn.MultiHeadDotProductAttention(3), np.zeros((2, 6, 12), "f")
    mask = nn.combine_masks(nn.make_attention_mask(KEPT, KEPT), nn.make_causal_mask(KEPT))
    return functools.partial(layer.apply, mask=mask), jax.eval_shape(
        layer.init, jax.random.key(0), x
    )


def in_nnx():
    layer = nnx.eval_shape(lambda: nnx.MultiHeadAttention(3, 12, decode=False, rngs=nnx.Rngs(0)))
    graph, state = nnx.split(layer)
    return lambda state, x: nnx.merge(graph, state)(x, mask=KEPT[:, None, None]), state


def in_equinox():
    layer = eqx.filter_eval_shape(eqx.nn.MultiheadAttention, 3, 12, key=jax.random.key(0))
    arrays, others = eqx.partition(layer, lambda a: isinstance(a, jax.ShapeDtypeStruct))

    def function(arrays, x):
        return jax.vmap(lambda x: eqx.combine(arrays, others)(x, x, x, mask=CAUSAL))(x)

    return function, arrays


@pytest.mark.parametrize("make", [in_linen, in_nnx, in_equinox])
def test_a_librarys_layer_and_its_residual_sum_are_three_ops(make):
    layer, shapes = make()
    leaves, tree = jax.tree.flatten(shapes)
    params = jax.tree.unflatten(tree, [normal(a.shape, i) / 3 for i, a in enumerate(leaves)])

    def function(params, x):
        return x + layer(params, -x)

    found = operations(function, params, x := normal((2, 6, 12)))
    for kind in "ne", "and", "bitwise_and", "broadcast_in_dim":  # of the masks
        del found[kind]
    assert found == {"neg": 1, "project_jointly": 1, "attend_explicitly": 1, "project": 1}
    assert_unchanged(function, params, x)
