"""`jn.accelerate` on plain JAX, Flax and Equinox: what it fuses, and what it leaves alone."""

import dataclasses

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax

import jaxnets as jn
from jaxnets_kernels.ops.activations import NAMES, activate
from tests.kernels.cases import normal
from tests.rewrite.support import assert_same, assert_unchanged, in_float64, operations
from tests.support import needs_native

pytestmark = needs_native
X, W, B = normal((260, 40), 1), normal((40, 40), 2) / 6, normal(40, 3)


@pytest.fixture(autouse=True)
def _as_users_write():
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


def layer(x, w, b):
    return jax.nn.relu(x @ w + b)


@pytest.mark.parametrize(
    "function",
    [
        layer,
        lambda x, w, b: x + jnp.tanh(b + x @ w.T),
        lambda x, w, b: jnp.maximum(0, jnp.einsum("ri,oi->ro", x, w) + b),
        lambda x, w, b: jax.nn.silu(w @ x.T + b[:, None]),
        lambda x, w, b: jax.vmap(lambda row: jax.nn.gelu(w @ row + b) + row)(x),
        lambda x, w, b: jnp.einsum("ri,ihd->rhd", x, w.reshape(40, 5, 8)) + b.reshape(5, 8),
        lambda x, w, b: jnp.einsum("rdh,hdo->ro", x.reshape(-1, 8, 5), w.reshape(5, 8, 40)) + x,
        lambda x, w, b: (x @ w).reshape(2, 130, 40).mT + b[:, None],
        lambda x, w, b: jax.jit(layer)(x[0], w, b),
    ],
)
def test_a_dense_layer_is_one_op_however_it_is_written(function):
    found = operations(function, X, W, B)
    assert found["project"] == 1
    assert set(found) <= {"project", "slice"}
    assert_unchanged(function, X, W, B)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w, b: (x[:40] @ w) + b[:, None],
        lambda x, w, b: (
            (x[:18] @ w[:, :4]).reshape(3, 6, 4).mT.reshape(6, 4, 3).reshape(3, 4, 6) + b[:4, None]
        ),
        lambda x, w, b: (y := x @ w) + jax.nn.relu(y + b),
        lambda x, w, b: (y := x @ w) + y,
        lambda x, w, b: jax.nn.relu(x @ w + x) + b,
        lambda x, w, b: (x @ w[:, :1] + b[0]) + x,
        lambda x, w, b: x @ w + x @ (x @ w)[:40],
        lambda x, w, b: (y := x @ w) * lax.stop_gradient(jax.nn.sigmoid(y)),
        lambda x, w, b: jnp.maximum(x @ w, 0.5) + jnp.where(x @ w > 0, x, 0.1 * x),
    ],
)
def test_what_only_looks_like_a_fused_layer_keeps_its_value(function):
    assert_unchanged(function, X, W, B)


@pytest.mark.parametrize("name", NAMES[1:])
def test_every_activation_is_found(name):
    def function(x, w):
        return jn.Activation(name).apply({}, x @ w)

    assert operations(function, X, W) == {"project": 1}
    expected = in_float64(lambda x, w: activate(x @ w, name), X, W)
    assert_same(jax.jit(jn.accelerate(function))(X, W), expected)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: jax.nn.gelu(x, approximate=False),
        lambda x: 0.5 * x * (1 + jax.scipy.special.erf(x / np.sqrt(2))),
        lambda x: 0.5 * x * (1 + jnp.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))),
        lambda x: x * jax.nn.sigmoid(x),
        lambda x: jax.nn.leaky_relu(x, 0.2),
    ],
)
def test_an_activation_is_found_in_its_usual_formula(function):
    assert operations(lambda x, w: function(x @ w), X, W) == {"project": 1}
    assert_unchanged(lambda x, w: function(x @ w), X, W)


@pytest.mark.parametrize("dtype", [np.int32, bool, jnp.bfloat16])
def test_a_product_of_two_dtypes(dtype):
    x = (3 * X).astype(dtype)
    assert operations(layer, x, W, B)["project"] == 1
    assert_same(jax.jit(jn.accelerate(layer))(x, W, B), np.maximum(x.astype(float) @ W + B, 0))


@pytest.mark.parametrize(
    ("function", "slope"),
    [(jax.nn.relu, 0), (lambda x: jnp.maximum(x, 0), 0.5), (jax.nn.leaky_relu, 1)],
)
def test_the_derivative_at_a_kink_is_the_one_that_was_written(function, slope):
    fast = jn.accelerate(lambda b: function(0 * X @ W + b).sum())
    np.testing.assert_array_equal(jax.jit(jax.grad(fast))(0 * B), np.full(40, slope * len(X)))


def straight_through(function):
    own = jax.custom_jvp(function)
    own.defjvps(lambda g, y, x: g)
    return own


def reversed_gradient(function):
    own = jax.custom_vjp(function)
    own.defvjp(lambda x: (function(x), None), lambda _, g: (-g,))
    return own


@pytest.mark.parametrize("customise", [straight_through, reversed_gradient])
@pytest.mark.parametrize("inner", [jax.nn.relu, jax.nn.relu.fun, lambda y: y @ W])
def test_a_users_derivative_is_never_replaced(customise, inner):
    own, sign = customise(inner), 1 if customise is straight_through else -1
    gradient = jax.jit(jax.grad(jn.accelerate(lambda b: own(X @ W + b).sum())))(B)
    np.testing.assert_array_equal(gradient, np.full(40, sign * len(X)))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w, b: lax.scan(lambda x, w: (layer(x, w, b), None), x, jnp.stack([w, w.T]))[0],
        lambda x, w, b: lax.cond(b[0] > 0, layer, lambda *a: -layer(*a), x, w, b),
        jax.checkpoint(layer),
        jax.jit(lambda x, w, b: sum(layer(x + i, w, b) for i in range(4))),
    ],
    ids=["scan", "cond", "checkpoint", "jit"],
)
def test_it_reaches_inside(function):
    text = str(jax.make_jaxpr(jn.accelerate(function))(X, W, B))
    assert ("jaxnets_dense" in text, "dot_general" in text, "relu" in text) == (True, False, True)
    assert "custom_jvp_call" not in text
    assert_unchanged(function, X, W, B)


def test_it_reaches_inside_a_while_loop_with_a_reference():
    def function(x, w, b):
        state = jax.new_ref(x)

        def step(i):
            state[...] = layer(state[...], w, b)
            return i + 1

        return state[...] + lax.while_loop(lambda i: i < 3, step, 0) * state[...]

    assert "dot_general" not in str(jax.make_jaxpr(jn.accelerate(function))(X, W, B))
    assert_same(jax.jit(jn.accelerate(function))(X, W, B), in_float64(function, X, W, B))


def test_effects_keep_their_order():
    seen = []

    def function(x, w):
        for i in range(3):
            jax.debug.callback(lambda _, i=i: seen.append(i), x @ w if i < 2 else 0, ordered=True)
        return x @ w

    jax.block_until_ready(jax.jit(jn.accelerate(function))(X, W))
    jax.effects_barrier()
    assert seen == [0, 1, 2]


@pytest.mark.parametrize(
    ("function", "x"),
    [
        (lambda x: jax.nn.relu(jnp.where(x > 0, jnp.tanh(x), x.T.T)).sum(0), X),
        (lambda x: jax.nn.relu(x @ x.T), X.astype(jnp.float16)),
        (lambda x: x @ x.T, X.astype(np.int32)),
        (lambda x: jnp.dot(x, x.T, precision="BF16_BF16_F32"), X),
        (lambda x: x[:0] @ x.T, X),
    ],
)
def test_where_nothing_matches_nothing_changes(function, x):
    assert str(jax.make_jaxpr(jn.accelerate(function))(x)) == str(jax.make_jaxpr(function)(x))


def test_for_another_device_nothing_changes(monkeypatch):
    expected = str(jax.make_jaxpr(layer)(X, W, B))
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert str(jax.make_jaxpr(jn.accelerate(layer))(X, W, B)) == expected


def test_outside_jit_values_may_decide():
    fast = jn.accelerate(lambda x: x @ W if x.sum() > 0 else -x)
    assert jax.grad(lambda x: fast(x).sum())(-jnp.ones(40)).tolist() == [-1] * 40


def test_arguments_and_results_may_hold_anything():
    @dataclasses.dataclass
    class Output:
        y: object

    def function(x, how, *, count):
        y = {"z": x @ W, "a": how, "count": count, "one": jnp.asarray(1.0), "none": None}
        return Output(y["z"]) if how == "object" else y

    @jax.jit
    def caller(x):
        y = jn.accelerate(function)(x, "text", count=3)
        assert (list(y), y["a"], y["count"], y["one"].shape) == (
            list(function(x, 0, count=0)),
            "text",
            3,
            (),
        )
        return y["z"], jn.accelerate(function)(x, "object", count=0).y

    assert_same(caller(X), [X.astype(float) @ W] * 2)
    with pytest.raises(TypeError, match="expected a function, got MLP"):
        jn.accelerate(jn.MLP([2, 2]))


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: lambda x, w, b: jax.vmap(f, (None, 0, None))(x, jnp.stack([w, w.T]), b),
        lambda f: (
            lambda x, w, b: jax.vmap(f, (1, None, 0))(x.reshape(-1, 2, 40), w, jnp.stack([b, -b]))
        ),
        lambda f: lambda *a: jax.jvp(f, a, a),
        lambda f: lambda x, w, b: jax.hessian(lambda b: f(x, w, b).sum())(b),
        lambda f: jax.shard_map(
            f,
            mesh=jax.make_mesh([4], ["rows"], (jax.sharding.AxisType.Auto,)),
            in_specs=(jax.P("rows"), jax.P(), jax.P()),
            out_specs=jax.P("rows"),
        ),
    ],
    ids=["ensemble", "vmap", "jvp", "hessian", "shard_map"],
)
def test_transformations_of_every_kind_of_join(transform):
    def function(x, w, b):
        gated = jax.nn.silu(x @ w + b) * (x @ w.T)
        return jnp.tanh(jnp.tanh((gated @ w - gated @ w.T) @ w + b) @ w) + x

    assert {"project_gated", "project_jointly", "dense_stack"} <= {*operations(function, X, W, B)}
    expected = in_float64(transform(function), X, W, B)
    assert_same(jax.jit(transform(jn.accelerate(function)))(X, W, B), expected)


@pytest.mark.slow
@pytest.mark.parametrize("rows", [3, 70])
def test_a_weight_that_is_stored_transposed_is_read_in_place(rows):
    x, w, mask = normal((rows, 130)), normal((2, 140, 130), 1) / 11, np.arange(rows) % 3 > 0

    def function(x, w):
        dense = jn.Dense(130, 140, bias=False)
        masked = dense.apply({"weight": w[0].T}, jnp.where(mask[:, None], x, jnp.nan), mask=mask)
        return masked + jax.nn.silu(x @ w[0].T) * (x @ w[1].T)

    assert operations(function, x, w)["Transposed"] == 3
    assert_unchanged(function, x, w)
    mapped = jax.vmap(jn.accelerate(function), (None, 0))
    assert_unchanged(mapped, x, np.stack([w, -w]))


def test_a_linear_function_can_be_transposed():
    fast = jn.accelerate(lambda x: x @ W + x)
    (y,) = jax.jit(lambda g: jax.linear_transpose(fast, X)(g))(X)
    assert_same(y, X.astype(float) @ W.T + X)


def test_explicit_sharding_is_left_to_jax():
    with jax.set_mesh(jax.make_mesh([4], ["rows"], (jax.sharding.AxisType.Explicit,))):
        y = jax.jit(jn.accelerate(layer))(jax.device_put(X, jax.P("rows")), W, B)
    assert y.sharding.spec[0] == "rows"
    assert_same(y, np.maximum(X.astype(float) @ W + B, 0))


@pytest.mark.slow
def test_an_mlp_of_flax_or_equinox_is_one_op():
    linen = nn.Sequential([nn.Dense(30), nn.gelu, nn.Dense(20), nn.relu, nn.Dense(3)])
    shapes = jax.eval_shape(linen.init, jax.random.key(0), X)
    params = jax.tree.map(lambda a: normal(a.shape) / 4, shapes)
    assert operations(linen.apply, params, X) == {"dense_stack": 1}
    assert_unchanged(linen.apply, params, X)

    arrays, others = eqx.partition(eqx.nn.MLP(40, 3, 30, 2, key=jax.random.key(0)), eqx.is_array)

    def equinox(arrays, x):
        return jax.vmap(eqx.combine(arrays, others))(x)

    assert operations(equinox, arrays, X) == {"dense_stack": 1}
    assert_unchanged(equinox, arrays, X)


@pytest.mark.parametrize(
    "call",
    [
        lambda wrap, model, x: wrap(model)(x),
        lambda wrap, model, x: wrap(model.__call__)(x),
        lambda wrap, model, x: wrap(lambda x, *, net: net(x))(x, net=model),
    ],
    ids=["module", "method", "argument"],
)
def test_an_nnx_module_keeps_what_it_changes(call):
    def two_steps(wrap):
        rngs = nnx.Rngs(0)
        model = nnx.Sequential(
            nnx.Linear(40, 8, rngs=rngs), nnx.BatchNorm(8, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
        )
        step = nnx.jit(nnx.grad(lambda model, x: jnp.sin(call(wrap, model, x)).sum()))
        return step(model, X), step(model, X), nnx.state(model, nnx.BatchStat)

    assert_same(two_steps(jn.accelerate), jax.device_get(two_steps(lambda function: function)))
