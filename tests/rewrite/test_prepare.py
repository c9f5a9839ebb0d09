"""What depends only on the weights is computed once, shared among programs, and held once."""

import collections
import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_array_equal

import jaxnets as jn
from jaxnets.layers._pass import one_program
from jaxnets_kernels.rewrite.prepare import Weights
from jaxnets_kernels.rewrite.stored import Stored
from tests.kernels.cases import normal
from tests.rewrite.support import assert_same, in_float64
from tests.support import needs_native

pytestmark = needs_native
W, TABLE, X = normal((144, 160), 1) / 12, normal((600, 144), 2) / 12, normal((5, 144), 3)


@pytest.fixture(autouse=True)
def _as_users_write():
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


def staged(weights, function, *arguments):
    with one_program():
        traced = weights.trace(function, *arguments)
    return traced.stage(jax.sharding.make_single_device_sharding(jax.devices()[0]))


def run(program, *arguments):
    return jax.jit(program.run)(program.arrays, *arguments)


def count_primitives(program, *arguments):
    """Looks inside `jit`, which newer versions of JAX inline only when they lower it."""

    def names(jaxpr):
        for eqn in jaxpr.eqns:
            name = eqn.primitive.name
            yield from names(eqn.params["jaxpr"]) if name == "jit" else [name]

    return collections.Counter(names(jax.make_jaxpr(program.run)(program.arrays, *arguments)))


def primitives(program, *arguments):
    return set(count_primitives(program, *arguments))


def size(program):
    return sum(array.nbytes for array in program.arrays)


@pytest.mark.slow
def test_programs_for_two_shapes_share_one_packed_weight_which_is_the_only_copy():
    weights = Weights({"w": W})
    plain = weakref.ref(weights.stored[0].read())
    first, second = (staged(weights, lambda p, x: x @ p["w"], x) for x in (X, X[:1]))
    gc.collect()
    assert plain() is None
    assert first.arrays[0] is second.arrays[0]
    assert first.arrays[0].unsafe_buffer_pointer() == weights.stored[0].held[0].data.ctypes.data
    assert_same(run(second, X[:1]), X[:1].astype(float) @ W)
    assert_array_equal(weights.restore()["w"], W)


@pytest.mark.parametrize(
    "function",
    [
        lambda w, x: x @ w @ w.T,
        lambda w, x: x @ w + w[0],
        lambda w, x: x @ (2 * w) - x @ (3 * w),
        lambda w, x: x @ w.reshape(160, 144).T,
        lambda w, x: jnp.einsum("ri,hid->rhd", x, w.reshape(2, 144, 80)),
        lambda w, x: x @ jnp.linalg.qr(w[:, :144])[1] ** 2,
        lambda w, x: x @ (w / jnp.linalg.norm(w, axis=0)),
        lambda w, x: lax.scan(lambda x, _: (x @ w @ w.T, None), x, length=2)[0],
        lambda w, x: (x @ w, w, jnp.ones(2)),
    ],
)
def test_a_packed_weight_can_be_read_in_any_other_way(function):
    weights = Weights(W)
    packing = staged(weights, lambda w, x: x @ w, X)
    assert_same(run(staged(weights, function, X), X), in_float64(function, W, X))
    assert_same(run(packing, X), X.astype(float) @ W)
    assert_array_equal(weights.restore(), W)


def test_a_batch_norm_is_folded_ahead():
    model, x = (
        jn.Sequential(jn.Conv2D(4, 20, 3), jn.BatchNorm(20), jax.nn.relu),
        normal((2, 6, 6, 4)),
    )
    shapes = jax.eval_shape(lambda: (model.init(jax.random.key(0)), model.init_state()))
    arrays = jax.tree.map(lambda a: abs(normal(a.shape)), shapes)

    def function(arrays, x):
        return model.apply(arrays[0], x, state=arrays[1])

    program = staged(weights := Weights(arrays), function, x)
    assert primitives(program, x) - {"broadcast_in_dim", "reshape"} == {"jaxnets_convolution"}
    assert_same(run(program, x), in_float64(function, arrays, x))
    jax.tree.map(assert_array_equal, weights.restore(), arrays)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float16, np.float32])
@pytest.mark.parametrize("store", [Stored.copy_of, lambda *a: Stored.packed(*a, transposed=True)])
@pytest.mark.parametrize("is_tied", [False, True])
def test_a_table_stays_in_its_stored_bits_and_is_held_once(dtype, store, is_tied):
    table, ids = TABLE.astype(dtype), np.int32([[0, 599, 600], [-1, 7, 7]])

    def function(table, ids):
        rows = table.at[ids].get(mode="fill", wrap_negative_indices=False)
        return jnp.nan_to_num(rows, nan=3) @ table.T if is_tied else rows

    program = staged(weights := Weights(store(table, np.float32)), function, ids)
    assert table.nbytes <= size(program) < 1.1 * table.nbytes
    compiled = jax.jit(program.run).lower(program.arrays, ids).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < table.nbytes / 2
    assert_same(run(program, ids), in_float64(function, table.astype("f"), ids))
    assert_array_equal(weights.restore(), table.astype("f"), strict=True)


def test_a_widened_weight_is_held_in_16_bits_even_beside_another():
    arrays = W.astype(jnp.bfloat16).astype("f"), W

    def function(arrays, x):
        return jax.nn.silu(x @ arrays[0]) * (x @ arrays[1]), -x @ arrays[0] - -x @ arrays[1]

    program = staged(weights := Weights(arrays), function, X)
    assert size(program) < 1.6 * W.nbytes
    assert_same(run(program, X), in_float64(function, arrays, X))
    jax.tree.map(lambda a, b: assert_array_equal(a, b, strict=True), weights.restore(), arrays)


@pytest.mark.slow
def test_what_no_program_needs_is_let_go():
    weights = Weights(TABLE)
    for length in range(1, 20):
        program = staged(weights, lambda table, x: x + table[: len(x)], TABLE[:length])
    gc.collect()
    assert len(weights.results) == 2
    assert size(program) == TABLE[:19].nbytes


def test_an_effect_on_the_weights_happens_in_every_call():
    seen = []
    program = staged(Weights(W), lambda w, x: jax.debug.callback(seen.append, w[0, 0]) or x @ w, X)
    jax.block_until_ready([run(program, X) for _ in range(2)])
    jax.effects_barrier()
    assert seen == [W[0, 0]] * 2


def test_any_leaf_comes_back():
    tree = {"key": jax.random.key(1), "name": "text", "count": 3, "swapped": W.astype(">f4")}
    weights = Weights(tree)
    y = run(
        staged(weights, lambda p, x: p["count"] * x + jax.random.normal(p["key"], x.shape), X), X
    )
    assert_same(y, np.asarray(3 * X + jax.random.normal(tree["key"], X.shape)))
    back = weights.restore()
    assert (back["name"], back["count"], back["key"] == tree["key"]) == ("text", 3, True)
    assert_array_equal(back["swapped"], W, strict=True)


def test_traced_weights_are_packed_before_a_loop():
    def function(w, x):
        program = Weights(w).trace(lambda w, x: jnp.tanh(x @ w)[:, :144], x).stage()
        return lax.fori_loop(0, 3, lambda _, x: program.run(program.arrays, x), x)

    *before, loop = jax.make_jaxpr(function)(W, X).eqns
    assert ("jaxnets_pack" in str(before), "jaxnets_pack " in str(loop)) == (True, False)
    expected = X.astype(float)
    for _ in range(3):
        expected = np.tanh(expected @ W)[:, :144]
    assert_same(jax.jit(function)(W, X), expected)


@pytest.mark.parametrize(
    ("function", "is_stack"),
    [
        (lambda w, x: x @ w, True),
        (lambda w, x: jax.nn.relu((x - w.sum(1)) / 2 @ w + 1) @ w.T, True),
        (lambda w, x: x + x @ w @ w.T, False),
        (lambda w, x: x @ w @ w.T * x, False),
        (lambda w, x: jnp.sin(x) @ w, False),
        (lambda w, x: x * w[:, 0], False),
    ],
)
@pytest.mark.parametrize("rows", [(), (1,), (5,)])
def test_only_a_whole_dense_network_is_a_stack(function, is_stack, rows):
    assert (Weights(W).trace(function, normal((*rows, 144))).as_stack() is not None) == is_stack
