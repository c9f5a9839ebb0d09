"""The time loop, against the textbook's equations in float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxnets_kernels.ops.recurrence import recur

from .cases import assert_close, every_backend, in_every_instruction_set, needs_native, normal
from .test_sharding import by_rows, every_mode, run

every_cell = pytest.mark.parametrize("cell", ["lstm", "gru"])


def textbook(projected, carry, weight, bias, *, mask, cell, reverse=False):
    def step(old, slices):
        x, live = slices
        h, n = old[:, 0], len(weight)
        a, b = x + bias[None, : x.shape[1]], h @ weight
        gate = [jax.nn.sigmoid((a + b)[:, i * n : (i + 1) * n]) for i in range(4)]
        if cell == "lstm":
            c = gate[1] * old[:, 1] + gate[0] * jnp.tanh((a + b)[:, 2 * n : 3 * n])
            new = jnp.stack([gate[3] * jnp.tanh(c), c], 1)
        else:
            fresh = jnp.tanh(a[:, 2 * n :] + gate[0] * (b[:, 2 * n :] + bias[None, 3 * n :]))
            new = ((1 - gate[1]) * fresh + gate[1] * h)[:, None]
        return jnp.where(live[:, None, None], new, old), jnp.where(live[:, None], new[:, 0], 0)

    carry, outputs = jax.lax.scan(step, carry, (projected.swapaxes(0, 1), mask.T), reverse=reverse)
    return [outputs.swapaxes(0, 1), carry]


def fused(projected, carry, weight, bias, *, mask, **settings):
    return recur(projected, carry, weight, mask, bias, **settings)


def problem(cell, rows=3, steps=4, width=5, backend=None, reverse=False):
    """Ours, the oracle, and their arguments."""
    gated, parts = (4 * width, 2) if cell == "lstm" else (3 * width, 1)
    shapes = (rows, steps, gated), (rows, parts, width), (width, gated), (4 * width,)
    arrays = [normal(shape, seed) for seed, shape in enumerate(shapes)]
    arrays[2] /= width**0.5
    settings = {"mask": normal((rows, steps), 7) > -0.7, "cell": cell, "reverse": reverse}
    ours = functools.partial(fused, backend=backend, **settings)
    return ours, functools.partial(textbook, **settings), arrays


def in_float64(f, *arrays):
    with jax.enable_x64():
        return jax.device_get(jax.jit(f)(*(a.astype(float) for a in arrays)))


def with_gradients(f):
    def both(*arrays):
        results, pull = jax.vjp(f, *arrays)
        return results, pull([jnp.cos(3 * result) for result in results])

    return both


def assert_all_close(actual, expected):
    jax.tree.map(functools.partial(assert_close, slack=5), actual, expected)


@every_cell
@pytest.mark.parametrize(
    ("backend", "rows", "steps", "width", "reverse"),
    [
        ("xla", 3, 4, 5, True),
        *(
            pytest.param("native", *shape, marks=needs_native)
            for shape in [
                (1, 1, 1, False),
                (11, 9, 37, True),
                (101, 7, 32, False),
                (2, 3, 301, False),
            ]
        ),
    ],
)
def test_values_and_gradients(cell, backend, rows, steps, width, reverse):
    ours, oracle, arrays = problem(cell, rows, steps, width, backend, reverse)
    expected, program = in_float64(with_gradients(oracle), *arrays), jax.jit(with_gradients(ours))
    for _ in in_every_instruction_set(backend):
        assert_all_close(program(*arrays), expected)


def total(f):
    return lambda *arrays: sum(jnp.sin(result).sum() for result in f(*arrays))


def ensemble(f):
    return lambda *a: jax.vmap(f, (None, None, 1, None))(*a[:2], jnp.stack([a[2], -a[2]], 1), a[3])


def examples(f):
    return lambda x, *rest: jax.vmap(lambda x: f(x, *rest), 2)(jnp.stack([x, -x], 2))


TRANSFORMATIONS = {
    "jvp": lambda f: lambda *a: jax.jvp(f, a, a),
    "hessian": lambda f: jax.hessian(total(f), 3),
    "grad of grad": lambda f: jax.grad(total(jax.grad(total(f), (0, 2))), (1, 2)),
    "checkpoint": lambda f: with_gradients(jax.checkpoint(f)),
    "grad of vmap over weights": lambda f: with_gradients(ensemble(f)),
    "grad of vmap over inputs": lambda f: with_gradients(examples(f)),
    "vmap of grad": lambda f: examples(with_gradients(f)),
}


@pytest.mark.parametrize("cell", ["gru", pytest.param("lstm", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_transformations(cell, name):
    (ours, oracle, arrays), transform = problem(cell, width=3), TRANSFORMATIONS[name]
    assert_all_close(jax.jit(transform(ours))(*arrays), in_float64(transform(oracle), *arrays))


@every_cell
@every_backend
def test_extreme_and_tiny_sums_and_a_nan(cell, backend):
    ours, oracle, (x, carry, weight, bias) = problem(cell, 5, 2, backend=backend)
    x *= np.float32([1e-12, 1e4, np.inf, 1, 1])[:, None, None]
    x[3] = np.nan
    arrays = x, 0 * carry, weight, 0 * bias
    actual, expected = ours(*arrays)[1], in_float64(oracle, *arrays)[1]
    assert np.isnan(actual).any((1, 2)).tolist() == [False, False, False, True, False]
    np.testing.assert_allclose(actual[0], expected[0], rtol=1e-5)
    assert_close(actual, expected)


@every_backend
@pytest.mark.parametrize(("rows", "steps"), [(0, 4), (3, 0)])
def test_nothing_to_do_keeps_the_carry(backend, rows, steps):
    ours, _, arrays = problem("lstm", rows, steps, backend=backend)
    outputs, carry = ours(*arrays)
    assert outputs.shape == (rows, steps, 5)
    np.testing.assert_array_equal(carry, arrays[1])


@needs_native
@every_mode
def test_rows_stay_sharded(mode):
    _, _, (x, *rest) = problem("gru", rows=16)
    ours = with_gradients(functools.partial(fused, mask=None, cell="gru"))
    oracle = functools.partial(textbook, mask=np.ones((16, 4), bool), cell="gru")
    sharded = by_rows(x, mode)
    with jax.set_mesh(sharded.sharding.mesh):
        actual, text = run(ours, sharded, by_rows(rest[0], mode), *rest[1:])
    assert "jaxnets_gru_backward" in text
    assert_all_close(actual, in_float64(with_gradients(oracle), x, *rest))
