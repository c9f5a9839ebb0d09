"""JAX's private API still does what we use it for."""

import sys

import jax
import numpy as np

from jaxnets_kernels._compat import tiling_of
from tests.support import run

STARTED = """
import jax
from jaxnets_kernels import has_jax_started
print(has_jax_started(), bool(jax.devices()), has_jax_started())
"""


def test_has_jax_started(tmp_path):
    assert run([sys.executable, "-c", STARTED], tmp_path).stdout == "False True True\n"


def test_tiling_of():
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:2]), ["columns"])
    x = jax.device_put(np.zeros((3, 4)), jax.NamedSharding(mesh, jax.P(None, "columns")))
    assert list(tiling_of(x).tile_assignment_dimensions()) == [1, 2]
