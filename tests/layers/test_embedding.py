import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxnets as jn
from jaxnets.layers._embedding import PackedBags

TABLE = np.random.default_rng(0).standard_normal((6, 3), np.float32)
IDF = np.float32([1, 2, 0, 0.5, 3, 1.5])
PARAMS = {"table": TABLE}
BAGS = [[1, 1, 4, 5], [0], [], [2], [3, 0, 1]]  # the fourth has no weight under "idf"
MASK = np.array([[i < len(bag) for i in range(4)] for bag in BAGS])
IDS = np.int32([bag + [99, -1, 5, 0][len(bag) :] for bag in BAGS])
poolings = pytest.mark.parametrize("pooling", ["sum", "mean", "idf"])


def weights(pooling):
    """The matrix that takes the table to the bags."""
    matrix = np.zeros((len(BAGS), len(TABLE)))
    for row, bag in zip(matrix, BAGS, strict=True):
        each = IDF[bag].astype(float) if pooling == "idf" else np.ones(len(bag))
        scale = {"sum": 1, "mean": len(bag), "idf": np.linalg.norm(each)}[pooling]
        np.add.at(row, bag, each / (scale or 1))
    return matrix


def apply(pooling, ids, mask=None, params=PARAMS):
    state = {"idf": IDF} if pooling == "idf" else None
    return jn.EmbeddingBag(6, 3, pooling).apply(params, ids, mask=mask, state=state)


jitted = jax.jit(apply, static_argnums=0)


@poolings
def test_matches_numpy_whatever_the_padding_holds(pooling):
    expected = weights(pooling) @ TABLE
    assert_allclose(apply(pooling, IDS, MASK), expected, atol=1e-6)
    one_by_one = jax.jit(jax.vmap(lambda ids, mask: apply(pooling, ids, mask)))
    assert_allclose(one_by_one(IDS, MASK), expected, atol=1e-6)
    assert_allclose(jitted(pooling, IDS[0]), expected[0], atol=1e-6)


@poolings
def test_packed_bags_equal_padded_ones(pooling):
    order = np.random.default_rng(1).permutation(10)
    ids, mask = IDS.reshape(10, 2)[order], MASK.reshape(10, 2)[order]
    packed = PackedBags(ids, np.int32(order // 2), len(BAGS))
    assert_allclose(jitted(pooling, packed, mask), weights(pooling) @ TABLE, atol=1e-6)


@poolings
def test_grad_is_an_ordinary_dense_array(pooling):
    g = np.random.default_rng(2).standard_normal((len(BAGS), 3), np.float32)
    grad = jax.jit(jax.grad(lambda params: (apply(pooling, IDS, MASK, params) * g).sum()))(PARAMS)
    assert_allclose(grad["table"], weights(pooling).T @ g, atol=1e-6)


def test_bags_of_length_zero_are_zeros():
    assert_array_equal(jitted("mean", np.zeros((2, 0), np.int32)), np.zeros((2, 3)))


def test_bfloat16_rows_are_summed_in_float32():
    params = {"table": jnp.ones((6, 3), jnp.bfloat16)}
    y = jitted("sum", np.zeros(1024, np.uint8), None, params)
    assert (y.dtype, y.tolist()) == (jnp.bfloat16, [1024] * 3)


@pytest.mark.parametrize("bad", [-1, 6])
def test_a_bad_id_raises_or_under_jit_spoils_its_own_bag(bad):
    ids = np.int32([[0, bad], [1, 2]])
    with pytest.raises(IndexError, match=f"from 0 to 5, got {bad}"):
        apply("mean", ids)
    assert np.isnan(jitted("mean", ids)).tolist() == [[True] * 3, [False] * 3]


@pytest.mark.parametrize("state", [None, {}])
def test_missing_state_is_an_error(state):
    with pytest.raises(ValueError, match=r"state=model.init_state\(\)"):
        jn.EmbeddingBag(6, 3, "idf").apply(PARAMS, IDS[0], state=state)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: apply("sum", np.zeros(2, np.float32)), "integer ids"),
        (lambda: apply("sum", np.int32(1)), r"\(\.\.\., length\)"),
        (lambda: apply("sum", IDS, MASK.astype(np.int32)), "boolean mask"),
        (lambda: apply("sum", IDS, MASK[0]), r"shape \(5, 4\), got \(4,\)"),
        (lambda: apply("sum", IDS, MASK, {"table": TABLE.T}), r"\(6, 3\).*got.*\(3, 6\)"),
        (lambda: jn.EmbeddingBag(0, 3), "vocabulary to be a positive integer"),
        (lambda: jn.EmbeddingBag(6, 3, "max"), "pooling to be one of"),
    ],
)
def test_mistakes(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


@pytest.mark.parametrize("scale", [0.0, 0.1])
def test_init_scale_is_the_standard_deviation(scale):
    table = jn.EmbeddingBag(500, 8, init_scale=scale).init(jax.random.key(0))["table"]
    assert np.std(table) == pytest.approx(scale, rel=0.05)


def test_embedding_reads_rows_and_gives_zeros_where_masked():
    expected = TABLE[np.where(MASK, IDS, 0)] * MASK[..., None]
    assert_array_equal(jax.jit(jn.Embedding(6, 3).apply)(PARAMS, IDS, mask=MASK), expected)


@pytest.mark.parametrize("bad", [np.int32(-1), np.int32(6), np.int8(-128), np.uint32(2**32 - 1)])
def test_embedding_never_reads_another_row(bad):
    layer, ids = jn.Embedding(6, 3), np.array([5, bad], bad.dtype)
    with pytest.raises(IndexError, match=rf"Embedding\(6, 3\).*from 0 to 5, got {bad}"):
        layer.apply(PARAMS, ids)
    assert_array_equal(jax.jit(layer.apply)(PARAMS, ids), [TABLE[5], [np.nan] * 3])


def test_embedding_gives_bfloat16_and_sums_its_gradient_in_float32():
    layer, ids = jn.Embedding(6, 3, dtype=jnp.bfloat16), np.zeros(1001, np.int32)
    assert layer == jn.Embedding(6, 3, dtype="bfloat16")
    assert jax.eval_shape(layer.apply, PARAMS, ids).dtype == jnp.bfloat16
    gradient = jax.jit(jax.grad(lambda params: layer.apply(params, ids).sum()))(PARAMS)["table"]
    assert (gradient.dtype, gradient.tolist()[0]) == (np.float32, [1001] * 3)
    with pytest.raises(ValueError, match=r"Embedding: expected dtype .*got 'int8'"):
        jn.Embedding(6, 3, dtype="int8")


def trained_table(layer, optimizer, ids=IDS, **options):
    return jn.fit(
        jn.Sequential(layer, jn.GlobalAvgPool1D()),
        (ids, np.int32([0, 1, 2, 0, 1]), MASK),
        loss=jn.kernels.cross_entropy,
        optimizer=optimizer,
        key=jax.random.key(0),
        epochs=2,
        params={"0": {"table": np.tile(TABLE, (2, 1))}, "1": {}},
        progress=False,
        **options,
    ).params["0"]["table"]


@pytest.mark.parametrize("dtype", [None, pytest.param("bfloat16", marks=pytest.mark.slow)])
def test_embedding_trains_only_the_rows_that_it_reads(dtype):
    layer = jn.Embedding(12, 3, dtype=dtype)
    decaying = optax.chain(optax.add_decayed_weights(0.1), optax.sgd(0.5))
    sparse, dense = (np.asarray(trained_table(layer, decaying, sparse=s)) for s in (True, False))
    assert_allclose(sparse[:6], dense[:6], atol=1e-6)
    assert_array_equal(sparse[6:], TABLE)
    assert_allclose(dense[6:], TABLE * 0.95**2, atol=1e-6)
    with pytest.raises(IndexError, match=r"from 0 to 11, got 1[2-7]"):
        trained_table(layer, decaying, IDS + 12)
