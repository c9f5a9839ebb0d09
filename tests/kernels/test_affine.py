"""A dense layer's gradients, against float64 NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxnets_kernels.ops.dense import project

from .cases import assert_close, in_every_instruction_set, needs_native, normal
from .test_sharding import every_mode, run, shard


def dense(x, weight, bias):
    return project(x, weight, bias)


def gradients(x, weight, bias, g):
    return jax.vjp(dense, x, weight, bias)[1](g)


def problem(leading, inputs, outputs, dtype="float32"):
    shapes = (*leading, inputs), (inputs, outputs), (outputs,), (*leading, outputs)
    return [normal(shape, seed, dtype) for seed, shape in enumerate(shapes)]


def check(actual, x, weight, bias, g):
    x, weight, g = (a.astype(float) for a in (x, weight, g))
    rows = g.reshape(-1, g.shape[-1])
    expected = g @ weight.T, x.reshape(len(rows), x.shape[-1]).T @ rows, rows.sum(0)
    for pair in zip(actual, expected, strict=True):
        assert_close(*pair)


@needs_native
@pytest.mark.parametrize(
    ("leading", "inputs", "outputs", "dtype"),
    [
        ((3, 211), 53, 19, "float32"),
        ((33,), 97, 2101, "float32"),
        ((300_007,), 1, 2, "float32"),
        ((700,), 48, 257, "bfloat16"),
    ],
)
def test_the_kernel(leading, inputs, outputs, dtype):
    arrays = problem(leading, inputs, outputs, dtype)
    program = jax.jit(gradients).lower(*arrays).compile()
    assert "jaxnets_weight_gradient" in program.as_text()
    for _ in in_every_instruction_set("native"):
        check(program(*arrays), *arrays)


@needs_native
@pytest.mark.parametrize(
    ("leading", "inputs", "outputs", "dtype"),
    [((3, 211), 53, 19, "float32"), ((257,), 1100, 333, "float32"), ((700,), 48, 256, "bfloat16")],
)
def test_the_kernels_for_the_product_and_the_inputs_gradient(leading, inputs, outputs, dtype):
    x, weight, bias, _ = arrays = problem(leading, inputs, outputs, dtype)
    program = jax.jit(lambda *a: (dense(*a[:3]), gradients(*a))).lower(*arrays).compile()
    name = "jaxnets_dense" + "_bfloat16" * (dtype == "bfloat16")
    assert program.as_text().count(f'target="{name}"') == 2
    for _ in in_every_instruction_set("native"):
        y, pulled = program(*arrays)
        assert_close(y, x.astype(float) @ weight.astype(float) + bias.astype(float))
        check(pulled, *arrays)


def test_an_ensemble_and_a_gradient_for_the_bias_alone():
    x, weight, bias, g = problem((300,), 40, 50)
    y = jax.jit(jax.vmap(dense, (None, 0, 0)))(
        x, np.stack([weight, -weight]), np.stack([bias, 0 * bias])
    )
    assert_close(y, np.stack([x.astype(float) @ weight + bias, x.astype(float) @ -weight]))
    assert_close(jax.vjp(lambda b: dense(x, weight, b), bias)[1](g)[0], g.sum(0, float))


@pytest.mark.parametrize("leading", [(), (1,), (0,), (2, 3)])
def test_few_rows(leading):
    arrays = problem(leading, 4, 3)
    check(jax.jit(gradients)(*arrays), *arrays)


def test_vmap_inside_and_outside_the_gradient():
    x, weight, bias, g = problem((3, 300), 40, 50)
    each = jax.jit(jax.vmap(gradients, (0, None, None, 0)))(x, weight, bias, g)
    check([a[1] for a in each], x[1], weight, bias, g[1])

    def pull(in_axes, *arrays):
        return jax.jit(lambda *a: jax.vjp(jax.vmap(dense, in_axes), *a)[1](g))(*arrays)

    check(pull((0, None, None), x, weight, bias), x, weight, bias, g)
    own = pull(0, x, np.stack([weight, -weight, weight]), np.stack([bias] * 3))
    check([a[1] for a in own], x[1], -weight, bias, g[1])


def test_second_derivatives():
    x, weight, bias, _ = problem((5,), 2, 3)

    def hessian(f):
        return jax.jit(jax.hessian(lambda *a: jnp.sin(f(*a)).sum(), (0, 1, 2)))(x, weight, bias)

    jax.tree.map(assert_close, hessian(dense), hessian(lambda x, w, b: x @ w + b[None]))


@needs_native
@every_mode
def test_rows_stay_sharded(mode):
    x, weight, bias, g = arrays = problem((800,), 40, 50)
    x, g = (shard(a, mode, ("a", "b")) for a in (x, g))
    with jax.set_mesh(x.sharding.mesh):
        actual, text = run(gradients, x, weight, bias, g)
    assert "jaxnets_weight_gradient" in text
    check(actual, *arrays)


def test_a_sharded_weight():
    x, weight, bias, g = arrays = problem((800,), 40, 50)
    mode = jax.sharding.AxisType.Explicit
    weight, bias, g = (
        shard(weight, mode, None, "b"),
        shard(bias, mode, "b"),
        shard(g, mode, "a", "b"),
    )
    with jax.set_mesh(g.sharding.mesh):
        check(jax.jit(gradients)(shard(x, mode, "a"), weight, bias, g), *arrays)
