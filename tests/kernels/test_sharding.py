import functools

import jax
import numpy as np
import pytest
from jax.sharding import AxisType

import jaxnets_kernels as kernels

from .cases import BY_NAME, CASES, assert_close, every_op, layer_norm, needs_native, normal

pytestmark = needs_native
X = normal((64, 200))
every_mode = pytest.mark.parametrize("mode", [AxisType.Auto, AxisType.Explicit], ids=str)


def shard(x, mode, *spec):
    mesh = jax.make_mesh((2, 2), ("a", "b"), axis_types=(mode, mode))
    return jax.device_put(x, jax.NamedSharding(mesh, jax.P(*spec)))


def by_rows(x, mode):
    mesh = jax.make_mesh((4,), ("data",), axis_types=(mode,))
    return jax.device_put(x, jax.NamedSharding(mesh, jax.P("data")))


def run(f, *args):
    """The result and the compiled program, which must gather nothing."""
    program = jax.jit(f).lower(*args).compile()
    assert "all-gather" not in program.as_text()
    return program(*args), program.as_text()


@every_op
@every_mode
def test_rows_stay_sharded(case, mode):
    x, f = (
        shard(X, mode, ("a", "b")),
        functools.partial(case, backend=None if case in CASES else "native"),
    )
    y, text = run(f, x)
    assert 'custom_call_target="jaxnets_' in text
    assert y.addressable_shards[0].data.shape[0] == 16
    assert_close(y, case.expected(X))
    with jax.set_mesh(x.sharding.mesh):
        gradient, _ = run(jax.grad(lambda x: (f(x) ** 2).sum()), x)
    direction = normal(X.shape, 1)
    expected = (2 * case.expected(X) * case.slope(X, direction)).reshape(64, -1).sum(1)
    assert_close((np.asarray(gradient, float) * direction).sum(1), expected, "float32", slack=30)


@pytest.mark.parametrize("name", [name for name, case in BY_NAME.items() if case.any_axis])
@every_mode
@pytest.mark.parametrize("axis", [0, None])
def test_working_along_a_sharded_axis(name, mode, axis):
    case = BY_NAME[name]
    where = normal((64, 1), 1) > 0 if case.takes_mask else None
    y, _ = run(lambda x: case(x, axis, where, backend="native"), shard(X, mode, "a", "b"))
    assert_close(y, case.expected(X, axis, where), slack=5)


@every_mode
def test_a_nan_crosses_shards(mode):
    x = X.copy()
    x[40, 3] = np.nan
    y, _ = run(lambda x: kernels.max(x, 0), shard(x, mode, "a"))
    assert_close(y, x.max(0))


@every_mode
@pytest.mark.parametrize("manual", [False, True], ids=["jit", "shard_map"])
def test_parameter_gradients_are_summed_over_shards(mode, manual):
    x, g = shard(X, mode, "a"), normal(X.shape, 1)
    f = kernels.layer_norm
    if manual:
        f = jax.shard_map(f, in_specs=(jax.P("a"), jax.P(), jax.P()), out_specs=jax.P("a"))
    with jax.set_mesh(x.sharding.mesh):
        (dscale, dbias), text = run(jax.grad(lambda *a: (f(*a) * g).sum(), (1, 2)), x, X[0], X[1])
    assert "jaxnets_layer_norm_backward" in text
    assert_close(dscale, (g * layer_norm(X.astype(float), 1, 0)).sum(0))
    assert_close(dbias, g.sum(0, float))


@every_mode
@pytest.mark.parametrize("name", ["cross_entropy", "layer_norm"])
def test_an_op_on_whole_rows_is_right_where_rows_are_split(mode, name):
    case = BY_NAME[name]
    assert_close(case(shard(X, mode, "a", "b"), backend=None), case.expected(X))


def test_rows_that_do_not_divide_among_the_devices():
    x = shard(X, AxisType.Auto, ("a", "b"))
    assert_close(
        jax.jit(lambda x: kernels.logsumexp(x[:61], 0))(x), BY_NAME["logsumexp"].expected(X[:61], 0)
    )


@every_mode
def test_vmap_over_a_sharded_axis(mode):
    x = shard(X, mode, "a")
    with jax.set_mesh(x.sharding.mesh):
        y, _ = run(jax.vmap(functools.partial(BY_NAME["cross_entropy"], backend=None)), x)
    assert_close(y, [BY_NAME["cross_entropy"].expected(row) for row in X])


@pytest.mark.parametrize("spec", [("b", "a"), (("b", "a"),), (None, "b"), ()], ids=str)
def test_any_use_of_the_mesh(spec):
    y, text = run(lambda x: kernels.sum(x, 0), shard(X, AxisType.Auto, *spec))
    assert "jaxnets_sum" in text
    assert_close(y, X.sum(0, float))


def test_lowering_on_an_abstract_mesh():
    sharding = jax.NamedSharding(jax.sharding.AbstractMesh((8,), ("a",)), jax.P("a"))
    traced = jax.jit(kernels.softmax).trace(
        jax.ShapeDtypeStruct(X.shape, X.dtype, sharding=sharding)
    )
    assert "custom_call" not in traced.lower(lowering_platforms=("cpu",)).as_text()
