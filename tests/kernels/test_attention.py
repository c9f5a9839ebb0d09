"""The attention and GELU kernels, against their definitions in float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxnets as jn
from jaxnets_kernels import attention
from jaxnets_kernels.ops import attention as attention_op
from jaxnets_kernels.ops import attention_reference
from jaxnets_kernels.ops.attention import attend
from jaxnets_kernels.ops.attention_mask import Mask
from jaxnets_kernels.ops.gelu import gelu

from .cases import assert_close, every_backend, in_every_instruction_set, needs_native, normal
from .test_recurrence import assert_all_close, examples, in_float64, total, with_gradients
from .test_sharding import every_mode, run, shard

KEY = jax.random.key(0)


def textbook(query, key, value, *, visible, heads, quiet, kept=1.0):
    outputs, group = [], query.shape[-1] // key.shape[-1]
    for head, q in enumerate(jnp.split(query, heads, -1)):
        k, v = (jnp.split(a, heads // group, -1)[head // group] for a in (key, value))
        e = jnp.where(visible, jnp.exp(q @ k.mT / q.shape[-1] ** 0.5), 0)
        weights = e / (e.sum(-1, keepdims=True) + (1 if quiet else 1e-100))
        outputs.append(weights * (kept if np.ndim(kept) == 0 else kept[:, :, head]) @ v)
    return [jnp.concatenate(outputs, -1)]


def mask_and_square(rules, rows, time, length):
    """A mask with the named rules, and the booleans `(rows, time, length)` that they mean."""
    random, fields = np.random.default_rng(4), {}
    i, j = np.arange(time)[:, None], np.arange(length)
    visible = np.ones((rows, time, length), bool)
    if "offset" in rules:
        fields["offset"] = np.resize([length - time, -2, 1], rows)
    if "causal" in rules:
        fields["causal"] = True
        visible &= j <= i + np.reshape(fields.get("offset", 0), (-1, 1, 1))
    if "window" in rules:
        fields["window"] = length // 7 + 1
        visible &= abs(i + np.reshape(fields.get("offset", 0), (-1, 1, 1)) - j) < fields["window"]
    if "keys" in rules:
        fields["keys"] = random.random((rows, length)) < 0.7
        fields["keys"][-1] = False
        visible &= fields["keys"][:, None]
    if "lengths" in rules:
        fields["lengths"] = np.resize([length * 2 // 5, length, 0], rows)
        visible &= j < fields["lengths"][:, None, None]
    if "segments" in rules:  # in runs, but for one row
        ids = [np.sort(random.integers(-1, 3, (rows, n))) for n in (time, length)]
        random.shuffle(ids[1][0])
        fields["segments"], fields["key_segments"] = ids
        visible &= ids[0][:, :, None] == ids[1][:, None, :]
    return Mask(**fields), visible


def problem(rows=2, time=5, length=3, heads=2, size=2, rules="keys", quiet=False, **settings):
    heads, width = heads * (3 if "grouped" in rules else 1), heads * size
    arrays = [
        normal((rows, time, heads * size)),
        *(normal((rows, length, width), i) for i in (1, 2)),
    ]
    mask, visible = mask_and_square(rules, rows, time, length)
    shared = {"heads": heads, "quiet": quiet}

    def ours(*arrays):
        return [attend(*arrays, mask, KEY, **shared, **settings)]

    return ours, functools.partial(textbook, visible=visible, **shared), arrays


def check_values_and_gradients(backend, *shape):
    ours, oracle, arrays = problem(*shape, backend=backend)
    expected, program = in_float64(with_gradients(oracle), *arrays), jax.jit(with_gradients(ours))
    for _ in in_every_instruction_set(backend):
        jax.tree.map(
            functools.partial(np.testing.assert_allclose, atol=5e-5), program(*arrays), expected
        )


@needs_native
@pytest.mark.parametrize(
    "shape",
    [
        (3, 1, 300, 2, 19, "grouped keys", True),
        (2, 3, 5, 3, 8, "", False),
        (2, 2, 9, 1, 4, "causal", False),
    ],
    ids=str,
)
def test_a_few_queries_with_no_gradient(shape):
    ours, oracle, arrays = problem(*shape, backend="native")
    expected, program = in_float64(oracle, *arrays), jax.jit(ours)
    for _ in in_every_instruction_set("native"):
        assert_all_close(program(*arrays), expected)


@every_backend
@pytest.mark.parametrize(
    "shape",
    [
        (2, 1, 1, 1, 2, "keys", False),
        (3, 19, 37, 3, 7, "causal offset keys segments", True),
        (3, 300, 300, 1, 16, "causal lengths", False),
        (3, 101, 530, 2, 32, "causal offset", True),
        (2, 201, 600, 1, 5, "keys segments", False),
        (3, 150, 400, 2, 6, "grouped window offset keys", False),
        (3, 2, 531, 1, 19, "grouped causal window offset keys", True),
    ],
    ids=str,
)
def test_values_and_gradients(backend, shape):
    check_values_and_gradients(backend, *shape)


@needs_native
@pytest.mark.slow
@settings(max_examples=15)
@given(
    st.tuples(*(st.integers(1, most) for most in (3, 150, 600, 3, 40))),
    st.sets(
        st.sampled_from(["causal", "offset", "keys", "lengths", "segments", "window", "grouped"])
    ),
    st.booleans(),
)
def test_any_shape_and_mask(shape, rules, quiet):
    check_values_and_gradients("native", *shape, rules, quiet)


PAIRS = np.random.default_rng(5).random((2, 4, 6, 6)) < 0.6


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({"is_causal": True, "scale": 0.7}, {}),
        ({"mask": np.arange(6) != 2, "window": 2}, {"window": None, "local_window_size": (1, 1)}),
        ({"mask": PAIRS | np.eye(6, dtype=bool), "bias": normal((1, 4, 1, 6))}, {}),
        (
            {"is_causal": True, "offset": 2},
            {"is_causal": None, "offset": None, "mask": np.tri(6, k=2) > 0},
        ),
        (
            {"segments": np.arange(6) // 4},
            {"segments": None, "mask": np.equal.outer(*[np.arange(6) // 4] * 2)},
        ),
    ],
)
def test_the_public_function_agrees_with_jaxs(ours, theirs):
    arrays = [normal((2, 6, heads, 8), i) for i, heads in enumerate((4, 2, 2))]
    theirs = {name: value for name, value in (ours | theirs).items() if value is not None}
    expected = jax.jit(with_gradients(lambda *a: [jax.nn.dot_product_attention(*a, **theirs)]))
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        expected = jax.device_get(expected(*arrays))
    assert_all_close(jax.jit(with_gradients(lambda *a: [attention(*a, **ours)]))(*arrays), expected)


def test_the_public_function_refuses_what_does_not_fit():
    query, key = normal((6, 4, 8)), normal((5, 3, 8))
    with pytest.raises(ValueError, match=r"expected shape \(length, a divisor of 4, 8\)"):
        attention(query, key, key)
    with pytest.raises(ValueError, match="mask: expected a shape that broadcasts to"):
        attention(query, query, query, mask=np.ones((6, 5), bool))
    with pytest.raises(ValueError, match=r"distance_bias: expected shape \(\d, 2 \* reach"):
        attention(query, query, query, distance_bias=np.ones((1, 4)))


def test_forward_mode_takes_many_queries_in_turns(monkeypatch):
    def program():
        ours, _, arrays = problem(2, 500, 64, 2, 3, "causal segments", rate=0.3, backend="xla")
        compiled = jax.jit(lambda *a: jax.jvp(ours, a, a)).lower(*arrays).compile()
        jax.clear_caches()
        return compiled(*arrays), compiled.memory_analysis().temp_size_in_bytes

    expected, at_once = program()
    monkeypatch.setattr(attention_reference, "MOST_LOGITS", 2 * 2 * 64 * 30)
    actual, in_turns = program()
    assert_all_close(actual, jax.device_get(expected))
    assert in_turns < at_once / 3


@needs_native
@pytest.mark.parametrize("quiet", [False, True])
def test_either_back_end_saves_what_gives_the_weights_back(quiet):
    query, key, value = problem(2, 5, 300, 1, 3)[2]
    mask, visible = mask_and_square("causal offset", 2, 5, 300)
    arrays, rules = jax.tree.flatten(mask.aligned(3))
    logits = query.astype(float) @ key.mT / 3**0.5
    e = np.exp(logits) * visible
    for backend in "xla", "native":
        _, top, total = attention_op.OPS.saving(
            *(query, key, value, np.zeros((2, 1, 2), np.uint32), *arrays),
            **{"axes": (2,), "rules": rules, "heads": 1, "quiet": quiet, "rate": 0.0},
            scale=3**-0.5,
            backend=backend,
        )
        assert_close(np.exp(top) * total, (e.sum(-1) + quiet)[:, None])


@every_backend
def test_dropout_is_the_same_forward_backward_and_on_each_back_end(backend):
    shape = rows, time, length, heads, size = 3, 100, 11, 2, 11
    # Equal logits and one value for each key show the factors themselves.
    zeros, each = (
        np.zeros((rows, time, heads * size), "f"),
        np.tile(np.eye(size, dtype="f"), (rows, 1, heads)),
    )
    shown = attend(zeros, each, each, None, KEY, heads=heads, rate=0.25, backend="xla")
    kept = np.asarray(shown).reshape(rows, time, heads, length) > 0
    assert abs(kept.mean() - 0.75) < 0.02
    assert len(np.unique(kept.swapaxes(1, 2).reshape(rows * heads, -1), axis=0)) == rows * heads

    ours, oracle, arrays = problem(*shape, rate=0.25, backend=backend)
    expected = in_float64(with_gradients(functools.partial(oracle, kept=kept / 0.75)), *arrays)
    program = jax.jit(with_gradients(ours))
    for _ in in_every_instruction_set(backend):
        assert_all_close(program(*arrays), expected)


@every_backend
@pytest.mark.parametrize("quiet", [False, True])
def test_huge_logits_a_nan_and_no_keys(backend, quiet):
    f = functools.partial(attend, heads=1, quiet=quiet, backend=backend)
    query, key = np.float32([[1e4, 0], [-1e4, 0], [np.nan, 0]]), np.float32([[1, 0], [2, 0]])
    assert_close(f(query, key, key), np.array([[2, 0], [1 - quiet, 0], [np.nan, np.nan]]))
    assert_close(f(query, key[:0], key[:0]), np.zeros((3, 2)))


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: lambda *a: jax.jvp(f, a, a),
        lambda f: jax.hessian(total(f), 1),
        lambda f: with_gradients(examples(f)),
        lambda f: examples(with_gradients(f)),
    ],
    ids=["jvp", "hessian", "grad of vmap", "vmap of grad"],
)
def test_transformations(transform):
    ours, oracle, arrays = problem(quiet=True)
    assert_all_close(jax.jit(transform(ours))(*arrays), in_float64(transform(oracle), *arrays))


@needs_native
@every_mode
def test_rows_stay_sharded_with_the_same_dropout(mode):
    ours, _, arrays = problem(rows=8, rate=0.5)
    expected = jax.device_get(jax.jit(with_gradients(ours))(*arrays))
    sharded = [shard(array, mode, ("a", "b")) for array in arrays]
    with jax.set_mesh(sharded[0].sharding.mesh):
        actual, text = run(with_gradients(ours), *sharded)
    assert "jaxnets_attention_backward" in text
    assert_all_close(actual, expected)


@every_backend
@pytest.mark.parametrize("rules", ["", "causal", "causal keys segments"])
def test_memory_is_linear_in_the_length(rules, backend):
    def loss(x):
        keys = x[..., 0] > 0 if "keys" in rules else None
        segments = x[..., 1].astype(int) if "segments" in rules else None
        mask = Mask("causal" in rules, keys=keys, segments=segments)
        return attend(x, x, x, mask, KEY, heads=2, rate=0.1, backend=backend).sum()

    x = jax.ShapeDtypeStruct((8, 16_384, 16), "float32")
    program = jax.jit(jax.grad(loss)).lower(x).compile()
    assert program.memory_analysis().temp_size_in_bytes < 10 * 4 * x.size


@every_backend
@pytest.mark.parametrize("time", [1, 3, 4])
def test_huge_logits_give_the_values_a_gradient_that_sums_to_one(backend, time):
    query, key = normal((20, time, 2, 64)) * 3e3, normal((20, 9, 2, 64), 1) * 3e3
    gradient = jax.jit(jax.grad(lambda v: attention(query, key, v, backend=backend).sum()))
    for _ in in_every_instruction_set(backend):
        assert_close(gradient(key).sum(1), np.full((20, 2, 64), time))


def hiding(rule, time):
    """Arguments of `attention` that hide the last of `time` keys from the first query."""
    square = np.tri(time, dtype=bool)
    return {
        "causal": {"is_causal": True},
        "window": {"window": 1},
        "segments": {"segments": np.arange(time) // (time - 1)},
        "mask": {"mask": square},
        "bias": {"bias": np.where(square, 0, -np.inf).astype(np.float32)},
    }[rule]


@pytest.mark.parametrize("time", [2, 70])
@pytest.mark.parametrize(
    ("rule", "backend"),
    [
        *((rule, None) for rule in ("causal", "window", "segments", "mask", "bias")),
        ("segments", "xla"),
    ],
)
def test_a_nan_reaches_only_the_queries_that_see_it(rule, backend, time):
    arrays = [normal((time, heads, 5), i) for i, heads in enumerate((4, 2, 2))]

    @jax.jit
    def results(*arrays):
        f = functools.partial(attention, **hiding(rule, time), backend=backend)
        y, pull = jax.vjp(f, *arrays)
        return y, pull(jnp.ones_like(y))[0]

    for _ in in_every_instruction_set("native"):
        expected = results(*arrays)
        for which, value in (1, np.nan), (2, np.nan), (2, np.inf):
            spoilt = [a.copy() for a in arrays]
            spoilt[which][-1, 1, 3] = value
            for actual, clean in zip(results(*spoilt), expected, strict=True):
                np.testing.assert_array_equal(actual[:-1], clean[:-1])
                np.testing.assert_array_equal(actual[-1, :2], clean[-1, :2])
                assert not np.isfinite(actual[-1, 2:, 3]).any()


@pytest.mark.parametrize(
    ("rule", "backend"),
    [
        ({"mask": np.pad(np.tri(5, dtype=bool), (0, 1))}, None),
        ({"is_causal": True, "offset": -1, "window": 3, "mask": np.arange(6) < 5}, "xla"),
    ],
)
def test_a_nan_that_is_hidden_from_all_queries_reaches_no_gradient(rule, backend):
    arrays = [normal((6, 2, 4), i) for i in range(3)]
    f = jax.jit(with_gradients(lambda *a: [attention(*a, **rule, backend=backend)]))
    expected = jax.device_get(f(*arrays))
    arrays[0][5 if backend is None else 0] = arrays[1][5] = arrays[2][5] = np.nan
    jax.tree.map(np.testing.assert_array_equal, f(*arrays), expected)


@pytest.mark.parametrize("keyword", ["pair_mask", "pair_bias"])
def test_a_step_of_the_context_that_no_query_sees_reaches_no_parameter(keyword):
    layer, x, context = jn.MultiHeadAttention(4, 2), normal((2, 3, 4)), normal((2, 4, 4), 1)
    visible = np.tri(3, 4, dtype=bool)
    pairs = visible if keyword == "pair_mask" else np.where(visible, 0, -np.inf).astype("f")

    @jax.jit
    @jax.grad
    def gradient(params, context, pairs):
        return layer.apply(params, x, context=context, **{keyword: pairs}).sum()

    context[:, 3] = np.nan
    found = gradient(params := layer.init(KEY), context, pairs)
    expected = gradient(params, context[:, :3], pairs[:, :3])
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-5), found, expected)


@every_backend
def test_a_nan_stays_in_its_segment(backend):
    arrays, segments = [normal((12, 2, 4), i) for i in range(3)], np.arange(12) % 3
    f = jax.jit(with_gradients(lambda *a: [attention(*a, segments=segments, backend=backend)[::3]]))
    for _ in in_every_instruction_set(backend):
        expected = jax.tree.leaves(f(*arrays))
        found = jax.tree.leaves(f(*(np.where(segments[:, None, None], np.nan, a) for a in arrays)))
        np.testing.assert_array_equal(found[0], expected[0])
        for actual, clean in zip(found[1:], expected[1:], strict=True):
            np.testing.assert_array_equal(actual[::3], clean[::3])


@pytest.mark.parametrize(
    "ids", [np.array([0, 2**32]), np.array([2**63, 2**40], np.uint64), [-(2**32), 0]], ids=str
)
def test_segments_that_differ_only_beyond_32_bits_are_two(ids):
    x = normal((2, 1, 4))
    assert_close(attention(x, x, x, segments=ids), x)
    layer = jn.MultiHeadAttention(4, 1)
    params = layer.init(KEY)
    assert_close(layer.apply(params, x[:, 0], segments=ids), layer.apply(params, x)[:, 0])


@every_backend
def test_gelu_and_its_derivatives(backend):
    x = np.linspace(-12, 12, 40_001, dtype="f")

    def derivatives(f):
        slope = jax.grad(lambda x: f(x).sum())
        return lambda x: (f(x), slope(x), jax.jvp(f, (x,), (x,))[1], jax.jvp(slope, (x,), (x,))[1])

    expected = in_float64(derivatives(functools.partial(jax.nn.gelu, approximate=False)), x)
    program = jax.jit(derivatives(functools.partial(gelu, backend=backend)))
    for _ in in_every_instruction_set(backend):
        jax.tree.map(assert_close, program(x), expected)


@every_backend
def test_sequences_end_to_end_with_queries_that_need_no_answer(backend):
    lengths = [1, 300, 0, 49, 7, 13]  # the last is padding, and so is the end of the one before
    segments = np.repeat(np.arange(6), lengths)[None]
    kept, arrays = np.arange(370)[None] < 355, [normal((1, 370, 6), i) for i in range(3)]
    visible = (segments[:, :, None] == segments[:, None]) & kept[:, None] & kept[..., None]

    def ours(*arrays):
        mask = Mask(keys=kept, segments=segments, masks_queries=True)
        return [jnp.where(kept[..., None], attend(*arrays, mask, heads=2, backend=backend), 0)]

    oracle = functools.partial(textbook, visible=visible, heads=2, quiet=False)
    expected, program = in_float64(with_gradients(oracle), *arrays), jax.jit(with_gradients(ours))
    for _ in in_every_instruction_set(backend):
        assert_all_close(program(*arrays), expected)
