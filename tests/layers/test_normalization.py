import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxnets as jn
from tests.layers.support import KEY, assert_trees_close, normal, random_params

STEPS = [-1.3416, -0.4472, 0.4472, 1.3416]
STATE = {"mean": np.float32([1, -2]), "variance": np.float32([4, 0.25])}
PLAIN = {"scale": np.ones(2, np.float32), "bias": np.zeros(2, np.float32)}


def new(layer, x):
    return jax.jit(lambda x: layer.apply(layer.init(KEY), x))(x)


@functools.partial(jax.jit, static_argnums=0)
def train(layer, x, mask=None):
    return layer.apply_train(PLAIN, x, key=KEY, mask=mask, state=STATE)


def test_layer_norm_of_a_large_offset_and_of_a_constant():
    assert_allclose(new(jn.LayerNorm(4), np.arange(40000, 40004.0)), STEPS, atol=1e-4)
    assert_array_equal(new(jn.LayerNorm(256), np.full(256, 1234.0)), np.zeros(256))


@pytest.mark.parametrize("kind", [jn.LayerNorm, jn.RMSNorm])
def test_float16_squares_do_not_overflow_and_a_nan_stays_in_its_row(kind):
    y = new(kind(2), np.float16([[-60000, 60000], [np.nan, 1]]))
    assert_array_equal(y, np.float16([[-1, 1], [np.nan, np.nan]]), strict=True)


@pytest.mark.parametrize("kind", [jn.LayerNorm, jn.RMSNorm, jn.BatchNorm])
def test_the_least_eps_gives_finite_gradients_where_all_is_masked(kind):
    with pytest.raises(ValueError, match=rf"{kind.__name__}'s eps: expected a number from 1e-24"):
        kind(2, eps=0)
    layer = kind(2, eps=1e-24)

    def total(params, x):
        given = {"key": KEY, "mask": np.zeros(3, bool), "state": layer.init_state()}
        return layer.apply_train(params, x, **given)[0].sum()

    gradients = jax.jit(jax.grad(total, (0, 1)))(random_params(layer), normal(3, 2))
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradients))


def test_batch_norm_at_inference_uses_the_state_and_no_other_row():
    x = np.float32([[3, -1], [np.nan, 1e9]])
    y = jax.jit(jn.BatchNorm(2).apply)(PLAIN, x, state=STATE)
    assert_allclose(np.asarray(y)[0], [1, 2], rtol=1e-4)


def test_batch_norm_loses_nothing_to_a_large_offset():
    x = normal(5000, 2) + np.float32([1e6, -4e4])
    y, state = train(jn.BatchNorm(2, momentum=0), x)
    mean, variance = x.mean(0, np.float64), x.var(0, np.float64)
    assert_trees_close(state, {"mean": mean, "variance": variance}, 1e-6)
    assert_trees_close(y, (x - mean) / np.sqrt(variance + 1e-5))


def test_batch_norm_takes_bfloat16_statistics_in_float32():
    x = (normal(3001, 2) + 8).astype(jnp.bfloat16)
    _, state = train(jn.BatchNorm(2, momentum=0), x, np.ones(3001, bool))
    assert_trees_close(state, {"mean": np.float64(x).mean(0), "variance": np.float64(x).var(0)})


@pytest.mark.parametrize("rows", [0, 3])
def test_a_batch_with_nothing_kept_leaves_the_state_alone(rows):
    y, state = train(jn.BatchNorm(2), np.full((rows, 2), np.nan), np.zeros(rows, bool))
    jax.tree.map(assert_array_equal, state, STATE)
    assert np.isfinite(y).all()


def by_vmap(f):
    def mapped(params, x, mask):
        pieces = jax.tree.map(lambda a: a.reshape(4, -1, *a.shape[1:]), (x, mask))
        y, state = jax.vmap(f, (None, 0, 0), (0, None), axis_name="data")(params, *pieces)
        return y.reshape(x.shape), state

    return mapped


def by_shard_map(f):
    mesh, rows = jax.sharding.Mesh(np.array(jax.devices("cpu")), ("data",)), jax.P("data")
    return jax.shard_map(f, mesh=mesh, in_specs=(jax.P(), rows, rows), out_specs=(rows, jax.P()))


@pytest.mark.parametrize("split", [by_vmap, by_shard_map])
@pytest.mark.parametrize(
    "mask",
    [pytest.param(None, marks=pytest.mark.slow), np.array([0, 0, 1, 0, 1, 1, 1, 1], bool)],
    ids=["whole", "uneven"],
)
def test_axis_name_joins_the_pieces_of_a_batch(split, mask):
    def step(axis_name, params, x, mask):
        layer = jn.BatchNorm(2, axis_name=axis_name)
        return layer.apply_train(params, x, key=KEY, mask=mask, state=STATE)

    def outcome(f):
        def loss(params, x):
            y, state = f(params, x, mask)
            return (y * normal(8, 2, seed=3)).sum(), (y, state)

        return jax.jit(jax.grad(loss, (0, 1), has_aux=True))(PLAIN, normal(8, 2))

    pieces, whole = split(functools.partial(step, "data")), functools.partial(step, None)
    assert_trees_close(outcome(pieces), outcome(whole))
