"""The exact GELU, which is the one activation with an op of its own."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxnets_kernels import native
from jaxnets_kernels._maths import typed
from jaxnets_kernels.ops.activations import PLAIN, activate
from jaxnets_kernels.ops.op import Op


def gelu(x: Array, backend: str | None = None) -> Array:
    return FORWARD(x, axes=tuple(range(x.ndim)), backend=backend)


def activate_fastest(x: Array, name: str, slope: float | None = None) -> Array:
    """Acts as `activate`, but uses the op of an activation that has one (GELU)."""
    return gelu(x) if name == "gelu" else activate(x, name, slope)


def _backward(g: Array, x: Array, *, axes: Any) -> Array:
    return jax.jvp(PLAIN["gelu"], (x,), (g,))[1]


def _op(name: str, reference: Any) -> Op:
    def in_cpp(*arrays: Array, axes: Any) -> Array:
        wide = [array.astype(jnp.float32) for array in arrays]
        return native.call(name, wide, typed(wide[0].shape)).astype(arrays[0].dtype)

    def is_faster(x: Any, *others: Any, axes: Any) -> bool:
        """XLA fuses a small GELU with its neighbours, which beats a kernel call."""
        return x.size >= 1 << 16 and x.dtype == jnp.float32

    # Nothing is reduced, so shards along any axis have nothing to merge.
    kernel = native.implementation(in_cpp, is_faster)
    return Op(name, reference, [kernel], merge=lambda result, axes: result)


FORWARD = _op("gelu", lambda x, axes: PLAIN["gelu"](x))
BACKWARD = _op("gelu_backward", _backward)


@FORWARD.define_jvp
def _jvp(tangents: Any, x: Array, **params: Any) -> Any:
    return FORWARD(x, **params), BACKWARD(tangents[0], x, **params)


@BACKWARD.define_transpose
def _transpose(g: Array, _: Any, x: Array, **params: Any) -> Any:
    return BACKWARD(g, x, **params)
