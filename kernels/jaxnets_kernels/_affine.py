"""The two halves of a dense layer, for `jaxnets.layers`.

They are plain JAX going forward. Their parameters' gradients sum over all the rows, which XLA's
CPU code does slowly, so those are kernels.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.interpreters import ad

from jaxnets_kernels import _native
from jaxnets_kernels._maths import product, sum_to, total
from jaxnets_kernels._op import Op
from jaxnets_kernels._reductions import SUM


def project(x: Array, weight: Array) -> Array:
    """`x @ weight`: `(..., inputs)` and `(inputs, outputs)`, of one dtype."""
    return _project(jax.default_matmul_precision.value, x, weight)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _project(precision: str | None, x: Array, weight: Array) -> Array:
    return jnp.dot(x, weight, precision=precision)


@functools.partial(_project.defjvp, symbolic_zeros=True)
def _project_jvp(precision: str | None, primals: Any, tangents: Any) -> tuple[Array, Array]:
    (x, weight), (dx, d_weight) = primals, tangents
    with jax.default_matmul_precision(precision):
        terms = [] if isinstance(dx, SymbolicZero) else [jnp.dot(dx, weight)]
        if not isinstance(d_weight, SymbolicZero):
            terms.append(weight_tangent(x, jnp.expand_dims(d_weight, range(x.ndim - 2))))
        return project(x, weight), sum(terms[1:], terms[0])


def weight_tangent(x: Array, d_weight: Array) -> Array:
    """`x @ d_weight`, where the leading axes of `d_weight` broadcast, transposed by the kernel."""
    rows, d_weight = x[..., None, :], d_weight[..., None, :, :] if x.ndim > 1 else d_weight
    return WEIGHT_TANGENT(rows, d_weight, axes=(), backend=None).squeeze(-2)


def add_bias(x: Array, bias: Array) -> Array:
    """`x + bias`, for a bias of the same dtype that broadcasts to `x`."""
    return ADD(x, jnp.expand_dims(bias, range(x.ndim - bias.ndim)), axes=(), backend=None)


def _weight_gradient(g: Array, x: Array, weight: Array, *, axes: Any) -> Array:
    """`weight` gives only the result's type."""
    return jax.vjp(lambda weight: product(x, weight), weight)[1](g)[0]


def _native_weight_gradient(g: Array, x: Array, weight: Array, *, axes: Any) -> Array:
    leading = _native.group_shape(g, weight, whole=2)
    grouped = [a.reshape(math.prod(leading), -1, a.shape[-1]).astype(jnp.float32) for a in (g, x)]
    result = _native.call("weight_gradient", grouped, _native.typed(leading + weight.shape[-2:]))
    return sum_to(result, weight.shape).astype(weight.dtype)


def _pays(g: Any, x: Any, weight: Any, **settings: Any) -> bool:
    return g.size * x.shape[-1] >= 32 * weight.size and g.size * x.shape[-1] >= 1 << 18


ADD = Op("add_bias", lambda x, bias, axes: x + bias, broadcasts=[1])
WEIGHT_TANGENT = Op("weight_tangent", lambda x, w, axes: product(x, w), broadcasts=[1], whole=2)
WEIGHT_GRADIENT = Op(
    "weight_gradient",
    _weight_gradient,
    {"native": _native_weight_gradient},
    whole=2,
    merge=total,
    pays=_pays,
)


@ADD.define_jvp
def _add_jvp(tangents: Any, x: Array, bias: Array, **params: Any) -> Any:
    return ADD(x, bias, **params), ADD(*tangents, **params)


@ADD.define_transpose
def _add_transpose(g: Array, _: Any, bias: Any, **params: Any) -> Any:
    shape = getattr(bias, "aval", bias).shape
    spread = tuple(d for d, size in enumerate(shape) if size != g.shape[d])
    return g, SUM(g, axes=spread, backend=None).astype(g.dtype)


@WEIGHT_TANGENT.define_transpose
def _weight_transpose(g: Array, x: Array, d_weight: Any, **params: Any) -> Any:
    like = ad.instantiate_zeros(ad.Zero(d_weight.aval))
    gradient = WEIGHT_GRADIENT(g, x, like, axes=(g.ndim - 1,), backend=None)
    return x, gradient  # x only holds its place: it is never the linear operand
