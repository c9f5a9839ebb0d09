"""A dense layer's product and bias, for `jaxnets.layers`.

On CPU, XLA adds a bias in a pass of its own, transposes the cotangent to form a weight's gradient,
and is slow at the column sum for a bias's. So each of those has a kernel.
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
from jaxnets_kernels._backends import INTERNAL
from jaxnets_kernels._maths import group_shape, in_groups, product, sum_to, total
from jaxnets_kernels._op import Op
from jaxnets_kernels._reductions import SUM


@jax.jit(static_argnames="backend", inline=True)
def project(
    x: Array, weight: Array, bias: Array | None = None, *, backend: str | None = None
) -> Array:
    """`x @ weight + bias`: `(..., inputs)`, `(inputs, outputs)` and `(outputs,)`, of one dtype."""
    return _project(jax.default_matmul_precision.value, backend, x, weight, bias)


def multiply(
    x: Array, weight: Array, bias: Array | None = None, *, backend: str | None = None
) -> Array:
    """`project`, to be transposed for `x` or for `weight`, whose leading axes may broadcast."""
    rows = x[..., None, :]
    weight = weight if weight.ndim == 2 else weight[..., None, :, :]
    weight, bias = jax.tree.map(
        lambda a: jnp.expand_dims(a, range(rows.ndim - a.ndim)), (weight, bias)
    )
    return PRODUCT(rows, weight, bias, axes=(x.ndim,), backend=backend).squeeze(-2)


def add_bias(x: Array, bias: Array) -> Array:
    """`x + bias`, for a bias of the same dtype that broadcasts to `x`."""
    return ADD(x, jnp.expand_dims(bias, range(x.ndim - bias.ndim)), axes=(), backend=None)


# Unlike an op's rule, this one is told which tangents are zero, and so skips their products.
@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _project(
    precision: str | None, backend: str | None, x: Array, weight: Array, bias: Array | None
) -> Array:
    with jax.default_matmul_precision(precision):
        return multiply(x, weight, bias, backend=backend)


@functools.partial(_project.defjvp, symbolic_zeros=True)
def _project_jvp(
    precision: str | None, backend: str | None, primals: Any, tangents: Any
) -> tuple[Array, Array]:
    (x, weight, _), y = primals, _project(precision, backend, *primals)
    dx, d_weight, d_bias = (None if isinstance(t, SymbolicZero) else t for t in tangents)
    with jax.default_matmul_precision(precision):
        terms = [
            multiply(a, b, backend=backend)
            for a, b in ((dx, weight), (x, d_weight))
            if a is not None and b is not None
        ]
    dy = sum(terms[1:], terms[0]) if terms else jnp.zeros_like(y)
    return y, dy if d_bias is None else add_bias(dy, d_bias)


def _product(x: Array, weight: Array, bias: Array | None = None, *, axes: Any) -> Array:
    return product(x, weight) if bias is None else product(x, weight) + bias


def _input_gradient(g: Array, weight: Array, like: Array, *, axes: Any) -> Array:
    return jax.vjp(lambda x: product(x, weight), like)[1](g)[0]


def _weight_gradient(g: Array, x: Array, like: Array, *, axes: Any) -> Array:
    return jax.vjp(lambda weight: product(x, weight), like)[1](g)[0]


def _native_product(x: Array, *weights: Array, axes: Any, transposed: bool = False) -> Array:
    grouped = in_groups(x, *weights, core_ndim=2)
    arrays = [
        a.astype(jnp.float32) for a in (x.reshape(len(grouped[0]), -1, x.shape[-1]), *grouped)
    ]
    width = weights[0].shape[-2 if transposed else -1]
    result = _native.typed((*arrays[0].shape[:2], width))
    y = _native.call("dense", arrays, result, transposed=transposed)
    return y.reshape(*x.shape[:-1], width).astype(x.dtype)


def _native_input_gradient(g: Array, weight: Array, like: Array, *, axes: Any) -> Array:
    return _native_product(g, weight, axes=axes, transposed=True)


def _native_weight_gradient(g: Array, x: Array, like: Array, *, axes: Any) -> Array:
    leading = group_shape(g, like, core_ndim=2)
    grouped = [a.reshape(math.prod(leading), -1, a.shape[-1]).astype(jnp.float32) for a in (g, x)]
    result = _native.call("weight_gradient", grouped, _native.typed(leading + like.shape[-2:]))
    return sum_to(result, like.shape).astype(like.dtype)


def _repays_packing(rows: Any, weight: Any, fewest: int) -> bool:
    products = math.prod(rows.shape[:-1]) * math.prod(weight.shape[-2:])
    return products >= max(fewest * weight.size, 1 << 18)


def _product_is_faster(x: Any, weight: Any, *others: Any, axes: Any) -> bool:
    """The kernel takes the whole depth at once, and whole vectors of columns."""
    fits = min(weight.shape[-2:]) >= 16 and max(weight.shape[-2:]) <= 2048
    return fits and _repays_packing(x, weight, 256)


def _weight_gradient_is_faster(g: Any, x: Any, like: Any, *, axes: Any) -> bool:
    return _repays_packing(g, like, 32)


PRODUCT = Op(
    "dense",
    _product,
    [_native.implementation(_native_product, _product_is_faster)],
    broadcasts=[1, 2],
    core_ndim=2,
)
INPUT_GRADIENT = Op(
    "input_gradient",
    _input_gradient,
    [_native.implementation(_native_input_gradient, _product_is_faster)],
    broadcasts=[1],
    core_ndim=2,
)
WEIGHT_GRADIENT = Op(
    "weight_gradient",
    _weight_gradient,
    [_native.implementation(_native_weight_gradient, _weight_gradient_is_faster)],
    core_ndim=2,
    merge=total,
)
ADD = Op("add_bias", lambda x, bias, axes: x + bias, broadcasts=[1])


@PRODUCT.define_transpose
def _transpose(g: Array, x: Any, weight: Any, **params: Any) -> Any:
    """A gradient op's `like` gives only its result's type, sharding included."""
    for_input = ad.is_undefined_primal(x)
    op, linear, other = (INPUT_GRADIENT, x, weight) if for_input else (WEIGHT_GRADIENT, weight, x)
    like = ad.instantiate_zeros(ad.Zero(linear.aval))
    return [op(g, other, like, **params)] * 2  # JAX uses only the cotangent of the linear operand


@ADD.define_jvp
def _add_jvp(tangents: Any, x: Array, bias: Array, **params: Any) -> Any:
    return ADD(x, bias, **params), ADD(*tangents, **params)


@ADD.define_transpose
def _add_transpose(g: Array, _: Any, bias: Any, **params: Any) -> Any:
    shape = getattr(bias, "aval", bias).shape
    spread = tuple(d for d, size in enumerate(shape) if size != g.shape[d])
    return g, SUM(g, axes=spread, backend=INTERNAL).astype(g.dtype)
