"""The attention and GELU kernels, against their definitions in float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxnets_kernels._attention import attend
from jaxnets_kernels._gelu import gelu

from .cases import assert_close, every_backend, in_every_instruction_set, needs_native, normal
from .test_recurrence import assert_all_close, examples, in_float64, total, with_gradients
from .test_sharding import every_mode, run, shard

KEY = jax.random.key(0)


def textbook(query, key, value, *, visible, heads, quiet, kept=1.0):
    outputs = []
    for head, (q, k, v) in enumerate(
        zip(*(jnp.split(a, heads, -1) for a in (query, key, value)), strict=True)
    ):
        e = jnp.where(visible, jnp.exp(q @ k.mT / q.shape[-1] ** 0.5), 0)
        weights = e / (e.sum(-1, keepdims=True) + (1 if quiet else 1e-100))
        outputs.append(weights * (kept if np.ndim(kept) == 0 else kept[:, :, head]) @ v)
    return [jnp.concatenate(outputs, -1)]


def problem(rows=2, time=5, length=3, heads=2, size=2, lines=1, quiet=False, **settings):
    arrays = [normal((rows, n, heads * size), i) for i, n in enumerate((time, length, length))]
    visible = normal((rows, lines, length), 4) > -0.6
    visible[-1, 0] = False
    shared = {"heads": heads, "quiet": quiet}

    def ours(*arrays):
        return [attend(*arrays, visible, KEY, **shared, **settings)]

    return ours, functools.partial(textbook, visible=visible, **shared), arrays


@every_backend
@pytest.mark.parametrize(
    "shape",
    [(2, 1, 1, 1, 2, 1, False), (3, 19, 37, 3, 7, 19, True), (2, 201, 130, 2, 32, 1, False)],
)
def test_values_and_gradients(backend, shape):
    ours, oracle, arrays = problem(*shape, backend=backend)
    expected, program = in_float64(with_gradients(oracle), *arrays), jax.jit(with_gradients(ours))
    for _ in in_every_instruction_set(backend):
        jax.tree.map(
            functools.partial(np.testing.assert_allclose, atol=3e-5), program(*arrays), expected
        )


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
    f = functools.partial(attend, visible=None, heads=1, quiet=quiet, backend=backend)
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


@needs_native
def test_memory_is_linear_in_the_length():
    x = jax.ShapeDtypeStruct((1, 4096, 16), "float32")
    gradient = jax.jit(jax.grad(lambda x: attend(x, x, x, None, KEY, heads=2, rate=0.1).sum()))
    assert gradient.lower(x).compile().memory_analysis().temp_size_in_bytes < 10 * 4 * x.size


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
