"""JAX's private API still does what we use it for."""

import sys

import jax
import jax.extend
import numpy as np
import pytest
from jax import lax

from jaxnets_kernels._compat import is_used, repeating_transformation, tiling_of
from tests.support import run

MESH = jax.sharding.Mesh(np.array(jax.devices()[:2]), ["columns"])
STARTED = """
import jax
from jaxnets_kernels import has_jax_started
print(has_jax_started(), bool(jax.devices()), has_jax_started())
"""


def test_has_jax_started(tmp_path):
    assert run([sys.executable, "-c", STARTED], tmp_path).stdout == "False True True\n"


def test_tiling_of():
    x = jax.device_put(np.zeros((3, 4)), jax.NamedSharding(MESH, jax.P(None, "columns")))
    assert list(tiling_of(x).tile_assignment_dimensions()) == [1, 2]


@pytest.mark.parametrize(
    ("transform", "name"),
    [
        (jax.vmap, "jax.vmap"),
        (lambda f: lambda x: lax.map(jax.checkpoint(f), x), "lax.scan"),
        (lambda f: lambda x: lax.fori_loop(0, 2, lambda _, x: f(x), x), "lax.fori_loop"),
        (lambda f: lambda x: lax.while_loop(lambda x: x[0] < 0, f, x), "lax.while_loop"),
        (
            lambda f: jax.shard_map(f, mesh=MESH, in_specs=jax.P(), out_specs=jax.P()),
            "jax.shard_map",
        ),
        (jax.checkpoint, None),
        (jax.jit, None),
    ],
)
def test_repeating_transformation(transform, name):
    found = []

    def outer(x):
        outside = jax.extend.core.get_opaque_trace_state()
        return transform(lambda x: found.append(repeating_transformation(outside)) or x)(x)

    jax.eval_shape(lambda x: lax.map(outer, x), np.ones((3, 2), np.float32))
    assert set(found) == {name}


def test_is_used():
    assert is_used(lambda x: jax.jit(lambda a, b: a)(x, 1.0), 2.0)
    assert not is_used(lambda x: jax.jit(lambda a, b: b)(x + 1, 1.0), 2.0)
