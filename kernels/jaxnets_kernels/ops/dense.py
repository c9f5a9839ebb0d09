"""A dense layer's matrix product, fused with its mask, bias, activation and residual.

On CPU, XLA multiplies padded rows too, adds a bias in a separate pass, transposes the cotangent to
form a weight's gradient, and is slow at the column sum that gives a bias's gradient. The ops here
avoid each of those costs.
"""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.interpreters import ad

from jaxnets_kernels import native
from jaxnets_kernels._backends import INTERNAL
from jaxnets_kernels._maths import group_shape, in_groups, keep, product, sum_to, total, widen
from jaxnets_kernels.formats import int8_product
from jaxnets_kernels.ops.activations import code_of
from jaxnets_kernels.ops.gelu import activate_fastest
from jaxnets_kernels.ops.op import Op
from jaxnets_kernels.ops.reductions import SUM


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Fused:
    """The optional parts of `activation(x @ weight + bias) + residual`.

    Attributes:
        bias: `(outputs,)`.
        scale: `(outputs,)`, for an int8 weight. The arithmetic is then that of `_int8.py`.
        packed: The weight, the bias and the scale from `_packing.pack`, for the kernel to read.
        mask: Booleans `(..., 1)`. Where it is False, the row of `x` counts as zeros.
        residual: `(..., outputs)`.
        activation: A name from `_activations.py`.
        slope: The activation's slope.
        input_bits: The precision, 8 or 16 bits, that `x` is rounded to for an int8 weight.
    """

    bias: Any = None
    scale: Any = None
    packed: Any = None
    mask: Any = None
    residual: Any = None
    activation: str = dataclasses.field(default="linear", metadata={"static": True})
    slope: float = dataclasses.field(default=0.0, metadata={"static": True})
    input_bits: int = dataclasses.field(default=8, metadata={"static": True})


@jax.jit(static_argnames=("activation", "slope", "input_bits", "backend"), inline=True)
def project(
    x: Array, weight: Array, bias: Array | None = None, scale: Array | None = None,
    *, mask: Array | None = None, backend: str | None = None, **others: Any,
) -> Array:  # fmt: skip
    """Returns `x @ weight + bias`, for `(..., inputs)` and `(inputs, outputs)` of one dtype.

    The other arguments are the fields of `Fused`, except that `mask` has shape `(...)`.
    """
    fused = Fused(bias, scale, mask=None if mask is None else mask[..., None], **others)
    return multiply(x, weight, fused, backend=backend)


def multiply(
    x: Array, weight: Array, fused: Fused | None = None, *, backend: str | None = None
) -> Array:
    """Applies the `PRODUCT` op.

    If `fused` holds at most a mask, the op can be transposed with respect to `x` or `weight`. The
    weight may have leading axes, which broadcast.
    """
    rows = x[..., None, :]
    others, form = jax.tree.flatten(fused or Fused())
    arrays = [weight if weight.ndim == 2 else weight[..., None, :, :]]
    arrays += [a[..., None, :] for a in others]
    arrays = [jnp.expand_dims(a, range(rows.ndim - a.ndim)) for a in arrays]
    return PRODUCT(rows, *arrays, axes=(x.ndim,), form=form, backend=backend).squeeze(-2)


def add_bias(x: Array, bias: Array) -> Array:
    """`x + bias`, for a bias of the same dtype that broadcasts to `x`."""
    return ADD(x, jnp.expand_dims(bias, range(x.ndim - bias.ndim)), axes=(), backend=None)


def _product(x: Array, weight: Array, *others: Array, axes: Any, form: Any) -> Array:
    fused = jax.tree.unflatten(form, others)
    x = keep(x, fused.mask)
    if fused.scale is None:
        y = product(x, weight)
    else:
        y = int8_product(x, weight, fused.scale, fused.input_bits)
    y = y if fused.bias is None else y + fused.bias.astype(y.dtype)
    y = activate_fastest(y.astype(x.dtype), fused.activation, fused.slope)
    return y if fused.residual is None else fused.residual + y


def _input_gradient(g: Array, weight: Array, like: Array, mask: Any = None, *, axes: Any) -> Array:
    return keep(jax.vjp(lambda x: product(x, weight), like)[1](g)[0], mask)


def _weight_gradient(g: Array, x: Array, like: Array, mask: Any = None, *, axes: Any) -> Array:
    return jax.vjp(lambda weight: product(keep(x, mask), weight), like)[1](g)[0]


def _by_rows(array: Array, x: Array, groups: int) -> Array:
    """Broadcasts `array` to the rows of `x`, and reshapes it to `(groups, rows, width)`."""
    width = array.shape[-1]
    return widen(jnp.broadcast_to(array, (*x.shape[:-1], width))).reshape(groups, -1, width)


def _call_dense(x: Array, weight: Array, fused: Fused, transposed: bool = False) -> Array:
    shared = [weight, fused.bias, fused.scale, fused.packed]
    arrays, places = jax.tree.flatten(shared)
    arrays = [widen(array) for array in in_groups(x, *arrays, core_ndim=2)]
    groups, width = len(arrays[0]), weight.shape[-2 if transposed else -1]
    own = jax.tree.map(lambda a: _by_rows(a, x, groups), [x, fused.mask, fused.residual])
    operands = [own[0], *jax.tree.unflatten(places, arrays), *own[1:]]
    if fused.packed is not None:  # then XLA need not compute the weight, if that is a transpose
        operands[1] = None
    y = native.call(
        "dense" if fused.scale is None else "dense_int8",
        [native.ABSENT if operand is None else operand for operand in operands],
        native.typed((*own[0].shape[:2], width)),
        transposed=transposed,
        activation=code_of(fused.activation),
        slope=fused.slope,
        input_bits=fused.input_bits,
    )
    return y.reshape(*x.shape[:-1], width).astype(x.dtype)


def _native_product(x: Array, weight: Array, *others: Array, axes: Any, form: Any) -> Array:
    return _call_dense(x, weight, jax.tree.unflatten(form, others))


def _native_input_gradient(
    g: Array, weight: Array, like: Array, mask: Any = None, *, axes: Any
) -> Array:
    return _call_dense(g, weight, Fused(mask=mask), transposed=True)


def _native_weight_gradient(g: Array, x: Array, like: Array, mask: Any = None, *, axes: Any) -> Any:
    leading = group_shape(g, like, core_ndim=2)
    grouped = jax.tree.map(lambda a: _by_rows(a, g, math.prod(leading)), [g, x, mask])
    result = native.call("weight_gradient", grouped, native.typed(leading + like.shape[-2:]))
    return sum_to(result, like.shape).astype(like.dtype)


def _is_worth_packing(rows: Any, weight: Any, fewest: int) -> bool:
    """Whether the product is large enough, with at least `fewest` rows for each weight matrix."""
    products = math.prod(rows.shape[:-1]) * math.prod(weight.shape[-2:])
    return products >= max(fewest * weight.size, 1 << 18)


def _input_gradient_is_faster(x: Any, weight: Any, *others: Any, axes: Any) -> bool:
    """The kernel works on whole vectors of columns, so it is slow for a narrow weight."""
    return min(weight.shape[-2:]) >= 16 and _is_worth_packing(x, weight, 64)


def _product_is_faster(x: Any, weight: Any, *others: Any, axes: Any, form: Any) -> bool:
    fused = jax.tree.unflatten(form, others)
    only_kernel_is_fast = fused.packed is not None or fused.scale is not None
    return only_kernel_is_fast or _input_gradient_is_faster(x, weight, axes=axes)


def _weight_gradient_is_faster(g: Any, x: Any, like: Any, *mask: Any, axes: Any) -> bool:
    return _is_worth_packing(g, like, 32)


PRODUCT = Op(
    "dense",
    _product,
    [native.implementation(_native_product, _product_is_faster)],
    broadcasts=range(1, 7),
    core_ndim=2,
)
INPUT_GRADIENT = Op(
    "input_gradient",
    _input_gradient,
    [native.implementation(_native_input_gradient, _input_gradient_is_faster)],
    broadcasts=[1, 3],
    core_ndim=2,
)
WEIGHT_GRADIENT = Op(
    "weight_gradient",
    _weight_gradient,
    [native.implementation(_native_weight_gradient, _weight_gradient_is_faster)],
    broadcasts=[3],
    core_ndim=2,
    merge=total,
)
ADD = Op("add_bias", lambda x, bias, axes: x + bias, broadcasts=[1])


@functools.partial(PRODUCT.define_jvp, symbolic_zeros=True)
def _jvp(tangents: Any, x: Array, weight: Array, *others: Array, form: Any, **params: Any) -> Any:
    """Skips the products of the tangents that are zero."""

    def bind(x: Array, weight: Array, fused: Fused) -> Array:
        arrays, form = jax.tree.flatten(fused)
        return PRODUCT(x, weight, *arrays, form=form, **params)

    dx, d_weight, *rest = (None if type(t) is ad.Zero else t for t in tangents)
    fused, d = jax.tree.unflatten(form, others), jax.tree.unflatten(form, rest)
    is_linear = fused.activation == "linear"
    bare = dataclasses.replace(fused, residual=None, activation="linear")
    y = bind(x, weight, fused if is_linear else bare)
    if fused.scale is not None:  # derivatives pass straight through the rounding of `x`
        values = weight.astype(x.dtype)
        weight, d_weight = jax.tree.map(
            lambda scale: values * scale.astype(x.dtype), (fused.scale, d.scale)
        )
    pairs = (dx, weight), (x, d_weight)
    terms = [
        bind(a, b, Fused(mask=fused.mask)) for a, b in pairs if a is not None and b is not None
    ]
    dy = sum(terms[1:], terms[0]) if terms else jnp.zeros_like(y)
    dy = dy if d.bias is None else add_bias(dy, d.bias.astype(dy.dtype))
    if not is_linear:
        y, dy = jax.jvp(lambda y: activate_fastest(y, fused.activation, fused.slope), (y,), (dy,))
        y = y if fused.residual is None else fused.residual + y
    return y, dy if d.residual is None else d.residual + dy


@PRODUCT.define_transpose
def _transpose(g: Array, x: Any, weight: Any, *mask: Array, form: Any, **params: Any) -> Any:
    """The operand `like` only gives the gradient op its result's type, sharding included."""
    if len(mask) > (jax.tree.unflatten(form, mask).mask is not None):  # more is fused in
        return None
    for_input = ad.is_undefined_primal(x)
    op, linear, other = (INPUT_GRADIENT, x, weight) if for_input else (WEIGHT_GRADIENT, weight, x)
    like = ad.instantiate_zeros(ad.Zero(linear.aval))
    cotangent = op(g, other, like, *mask, **params)
    return [cotangent, cotangent]  # JAX uses only the cotangent of the linear operand


@ADD.define_jvp
def _add_jvp(tangents: Any, x: Array, bias: Array, **params: Any) -> Any:
    return ADD(x, bias, **params), ADD(*tangents, **params)


@ADD.define_transpose
def _add_transpose(g: Array, _: Any, bias: Any, **params: Any) -> Any:
    shape = getattr(bias, "aval", bias).shape
    spread = tuple(d for d, size in enumerate(shape) if size != g.shape[d])
    return g, SUM(g, axes=spread, backend=INTERNAL).astype(g.dtype)
