"""Several products of one input, against float64 NumPy and against the separate products."""

import functools

import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from jaxnets_kernels.formats import quantize_columns
from jaxnets_kernels.ops.dense import project
from jaxnets_kernels.ops.joint import Projection, project_gated, project_jointly
from jaxnets_kernels.ops.packing import pack

from .cases import assert_close, every_backend, in_every_instruction_set, needs_native, normal
from .test_dense_stack import DEFINITIONS
from .test_sharding import by_rows, every_mode, run


def layers(inputs, widths, dtypes=("float32",), packed=(False,)):
    """The layers take the dtypes and the forms in turn. Every third has no bias."""
    found = []
    for i, width in enumerate(widths):
        weight, dtype = normal((inputs, width), i) / inputs**0.5, dtypes[i % len(dtypes)]
        weight, scale = (
            quantize_columns(weight) if dtype == "int8" else (weight.astype(dtype), None)
        )
        weight = pack(weight) if packed[i % len(packed)] else weight
        found.append(Projection(weight, None if i % 3 == 2 else normal(width, i), scale))
    return found


def exact(x, layer):
    return x @ layer.weight.astype(float) + (0 if layer.bias is None else layer.bias)


@needs_native
@pytest.mark.parametrize(
    ("rows", "inputs", "widths"),
    [(1, 400, (530, 130, 70)), (14, 33, (17, 1, 600, 3, 16, 5, 40, 9)), (200, 21, (300, 300))],
)
@pytest.mark.parametrize("dtypes", [("float32", "bfloat16", "float16"), ("int8",)])
@pytest.mark.parametrize("packed", [(True,), (False, True, False)])
def test_the_results_have_the_bits_of_separate_products(rows, inputs, widths, dtypes, packed):
    x, mask = normal((rows, inputs)), np.arange(rows) % 5 != 1
    x[~mask] = np.nan
    options = {"mask": mask, "input_bits": 16, "backend": "native"}
    joint = layers(inputs, widths, dtypes, packed)
    gated = layers(inputs, widths[:1] * 2, dtypes, packed)

    @jax.jit
    def both_ways(x, joint, gated):
        def alone(layer, **more):
            return project(x, layer.weight, layer.bias, layer.scale, **options, **more)

        together = project_jointly(x, joint, **options)
        together.append(project_gated(x, gated, activation="silu", **options))
        return together, [*map(alone, joint), alone(gated[0], activation="silu") * alone(gated[1])]

    for _ in in_every_instruction_set("native"):
        together, separate = both_ways(x, joint, gated)
        assert all(np.isfinite(y).all() for y in together)
        jax.tree.map(assert_array_equal, together, separate)


@every_backend
@pytest.mark.parametrize("shape", [(9,), (0, 9), (2, 70, 9), (3, 1)])
def test_against_numpy(backend, shape):
    x, (gate, _, up) = normal(shape), (three := layers(shape[-1], (20, 7, 20)))
    mask = np.arange(np.prod(shape[:-1])).reshape(shape[:-1]) % 4 != 1
    clean = x * mask[..., None]
    for y, layer in zip(project_jointly(x, three, mask=mask, backend=backend), three, strict=True):
        assert_close(y, exact(clean, layer))
    y = project_gated(x, [gate, up], activation="gelu", mask=mask, backend=backend)
    assert_close(y, DEFINITIONS["gelu"](exact(clean, gate)) * exact(clean, up))


def test_int8_beside_float():
    x, (coarse, fine) = normal((3, 40)), (pair := layers(40, (20, 20), ("int8", "float32")))
    first, second = project_jointly(x, pair)
    assert_array_equal(first, project(x, coarse.weight, coarse.bias, coarse.scale))
    assert_close(second, exact(x, fine))


@every_backend
def test_vmap_over_the_weights_and_a_gradient(backend):
    x, (gate, up) = normal((2, 5, 9)), layers(9, (20, 20))
    f = functools.partial(project_gated, activation="tanh", backend=backend)
    stacked = jax.tree.map(lambda *pair: np.stack(pair), [gate, up], [up, gate])
    expected = [
        np.tanh(exact(x[i], a)) * exact(x[i], b)
        for i, (a, b) in enumerate([(gate, up), (up, gate)])
    ]
    assert_close(jax.vmap(f)(x, stacked), np.stack(expected))
    opened = np.tanh(exact(x, gate))
    expected = (1 - opened**2) * exact(x, up) @ gate.weight.T + opened @ up.weight.T
    assert_close(jax.grad(lambda x: f(x, [gate, up]).sum())(x), expected)


@needs_native
@every_mode
def test_rows_stay_sharded(mode):
    x, plain = normal((64, 40)), layers(40, (50, 17))
    rows = by_rows(x, mode)
    with jax.set_mesh(rows.sharding.mesh):
        results, text = run(project_jointly, rows, layers(40, (50, 17), packed=(True,)))
    assert text.count('target="jaxnets_dense"') == 1
    for y, layer in zip(results, plain, strict=True):
        assert_close(y, exact(x, layer))
