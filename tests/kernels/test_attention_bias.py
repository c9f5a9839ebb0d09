"""Attention with a bias, by pairs or by distance, against its definition in float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxnets_kernels import attention

from .cases import every_backend, in_every_instruction_set, needs_native, normal
from .test_recurrence import in_float64, with_gradients

HEADS, SIZE = 4, 5


def problem(time, length, reach, dense_shape=None, has_pairs=False, causal=False, backend=None):
    """Ours and the oracle, of a query, a key, a value and the biases; and those."""
    random, offset = np.random.default_rng(0), np.array([length - time, 1])
    arrays = [normal((2, time, HEADS, SIZE)), *(normal((2, length, 2, SIZE), i) for i in (1, 2))]
    shapes = {"distance_bias": reach is not None and (HEADS, 2 * reach + 1), "bias": dense_shape}
    names = [name for name, shape in shapes.items() if shape]
    arrays += [normal(shapes[name], 3) for name in names]
    mask = random.random((2, *((HEADS, time) if has_pairs else (1, 1)), length)) < 0.8
    after = np.arange(length) - np.arange(time)[:, None] - offset[:, None, None]

    def ours(query, key, value, *biases):
        given = dict(zip(names, biases, strict=True)) | {"mask": mask, "offset": offset}
        return [attention(query, key, value, is_causal=causal, backend=backend, **given)]

    def oracle(query, key, value, *biases):
        given = dict(zip(names, biases, strict=True))
        key, value = (jnp.repeat(a, 2, -2) for a in (key, value))
        logits = jnp.einsum("bqhd,bkhd->bhqk", query, key) / SIZE**0.5 + given.get("bias", 0)
        if reach is not None:
            logits += given["distance_bias"][:, after.clip(-reach, reach) + reach].swapaxes(0, 1)
        e = jnp.where(mask & ((after <= 0) | (not causal))[:, None], jnp.exp(logits), 0)
        return [jnp.einsum("bhqk,bkhd->bqhd", e / (e.sum(-1, keepdims=True) + 1e-100), value)]

    return ours, oracle, arrays


def assert_same(actual, expected):
    jax.tree.map(
        functools.partial(np.testing.assert_allclose, atol=1e-4, rtol=1e-4), actual, expected
    )


@every_backend
@pytest.mark.parametrize(
    "case",
    [
        (2, 9, 0),
        (7, 11, 30, (1, HEADS, 1, 11), True),
        (60, 300, 17, None, False, True),
        (50, 530, 128, (2, 1, 50, 530)),
        (1, 270, None, (2, HEADS, 1, 1), True, True),
    ],
    ids=str,
)
def test_values_and_gradients(case, backend):
    ours, oracle, arrays = problem(*case, backend=backend)
    expected, program = in_float64(with_gradients(oracle), *arrays), jax.jit(with_gradients(ours))
    for _ in in_every_instruction_set(backend):
        assert_same(program(*arrays), expected)


def test_each_example_gets_its_own_gradient_of_a_shared_bias():
    ours, oracle, (query, *others) = problem(5, 6, 2, (1, 1, 5, 6))

    def each(function):
        gradient = jax.grad(lambda *arrays: (function(*arrays)[0] ** 2).sum(), (3, 4))
        return jax.vmap(gradient, (0, None, None, None, None))

    arrays = np.stack([query, -query, 2 * query]), *others
    assert_same(jax.jit(each(ours))(*arrays), in_float64(each(oracle), *arrays))


@needs_native
def test_heads_and_rows_on_several_devices():
    ours, oracle, arrays = problem(6, 8, 3, (1, HEADS, 6, 8))
    mesh = jax.sharding.Mesh(np.reshape(jax.devices(), (2, 2)), ("data", "model"))
    split = jax.NamedSharding(mesh, jax.P("data", None, "model"))
    placed = *jax.device_put(arrays[:3], split), *arrays[3:]
    program = jax.jit(with_gradients(ours)).lower(*placed).compile()
    assert "jaxnets_attention_backward" in program.as_text()
    assert_same(program(*placed), in_float64(with_gradients(oracle), *arrays))


@every_backend
def test_memory_is_linear_with_a_learned_distance_bias(backend):
    def loss(x, bias):
        return attention(x, x, x, distance_bias=bias, backend=backend).sum()

    types = (jax.ShapeDtypeStruct(shape, "float32") for shape in [(16384, 2, 8), (2, 257)])
    program = jax.jit(jax.grad(loss, (0, 1))).lower(*types).compile()
    assert program.memory_analysis().temp_size_in_bytes < 16384**2 // 4
