"""A dense layer's matrix product, fused with its mask, bias, activation and residual.

On CPU, XLA multiplies padded rows too, adds a bias in a separate pass, transposes the cotangent to
form a weight's gradient, and is slow at the column sum that gives a bias's gradient. The ops here
avoid each of those costs.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.interpreters import ad

from jaxnets_kernels import native
from jaxnets_kernels._backends import INTERNAL
from jaxnets_kernels._maths import (
    group_shape,
    in_groups,
    keep,
    product,
    sum_to,
    total,
    typed,
    widen,
)
from jaxnets_kernels.formats import (
    FLOAT_DTYPES,
    FORMATS,
    Layout,
    Packed,
    int8_product,
    is_worth_packing,
)
from jaxnets_kernels.ops.activations import code_of
from jaxnets_kernels.ops.factors import Factors
from jaxnets_kernels.ops.gelu import activate_fastest
from jaxnets_kernels.ops.op import Op, shape_of_like
from jaxnets_kernels.ops.reductions import SUM
from jaxnets_kernels.ops.sharding import Shard, by_name
from jaxnets_kernels.precision import rounds


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Fused:
    """The optional parts of `activation(x @ weight + bias) + residual`.

    Attributes:
        bias: `(outputs,)`.
        scale: `(outputs,)`, for an int8 weight. The arithmetic is then that of `formats.py`.
        mask: Booleans `(..., 1)`. Where it is False, the row of `x` counts as zeros.
        residual: `(..., outputs)`.
        activation: A name from `activations.py`.
        slope: The activation's slope.
        input_bits: The precision, 8 or 16 bits, that `x` is rounded to for an int8 weight.
        layout: Given if the op's weight is the `data` of a `Packed`.
        is_transposed: Whether it is the `array` of a `Transposed`.
    """

    bias: Any = None
    scale: Any = None
    mask: Any = None
    residual: Any = None
    activation: str = dataclasses.field(default="linear", metadata={"static": True})
    slope: float = dataclasses.field(default=0.0, metadata={"static": True})
    input_bits: int = dataclasses.field(default=8, metadata={"static": True})
    layout: Layout | None = dataclasses.field(default=None, metadata={"static": True})
    is_transposed: bool = dataclasses.field(default=False, metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Transposed:
    """A float weight that is stored as `(outputs, inputs)`. The kernel reads it in place."""

    array: Any

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.array.shape[:-2], self.array.shape[-1], self.array.shape[-2]

    @property
    def dtype(self) -> Any:
        return self.array.dtype


Weight = Array | Packed | Transposed


@jax.jit(static_argnames=("activation", "slope", "input_bits", "backend"), inline=True)
def project(
    x: Array,
    weight: Weight,
    bias: Array | None = None,
    scale: Array | None = None,
    *,
    mask: Array | None = None,
    backend: str | None = None,
    **others: Any,
) -> Array:
    """Returns `x @ weight + bias`, for `(..., inputs)` and `(inputs, outputs)`.

    The weight has the dtype of `x` or a narrower one. The other arguments are the fields of
    `Fused`, except that `mask` has shape `(...)`.
    """
    fused = Fused(bias, scale, mask=None if mask is None else mask[..., None], **others)
    return multiply(x, weight, fused, backend=backend)


def multiply(
    x: Array, weight: Weight, fused: Fused | None = None, *, backend: str | None = None
) -> Array:
    """Applies the `PRODUCT` op.

    If `fused` holds at most a mask, the op can be transposed with respect to `x` or `weight`. The
    weight may have leading axes, which broadcast.
    """
    rows = x[..., None, :]
    weight = jax.tree.map(lambda a: a if a.ndim == 2 else a[..., None, :, :], weight)
    arrays = weight, jax.tree.map(lambda a: a[..., None, :], fused or Fused())
    weight, fused = jax.tree.map(lambda a: jnp.expand_dims(a, range(rows.ndim - a.ndim)), arrays)
    return bind_product(rows, weight, fused, backend).squeeze(-2)


def bind_product(x: Array, weight: Any, fused: Fused, backend: str | None = None) -> Array:
    """Like `multiply`, for `x` of shape `(..., 1, inputs)` and other arrays of the same rank."""
    if isinstance(weight, Packed):
        weight, fused = weight.data, dataclasses.replace(fused, layout=weight.layout)
    elif isinstance(weight, Transposed):
        weight, fused = weight.array, dataclasses.replace(fused, is_transposed=True)
    others, form = jax.tree.flatten(fused)
    return PRODUCT(x, weight, *others, axes=(x.ndim - 1,), form=form, backend=backend)


def _operands(weight: Any, others: Sequence[Any], form: Any) -> tuple[Any, Fused]:
    """Undoes what `bind_product` does to the weight and to `fused`."""
    fused = jax.tree.unflatten(form, others)
    weight = Packed(weight, fused.layout) if fused.layout else weight
    weight = Transposed(weight) if fused.is_transposed else weight
    return weight, dataclasses.replace(fused, layout=None, is_transposed=False)


def _unpacked(weight: Weight) -> Array:
    if isinstance(weight, Packed):
        return weight.layout.unpack(weight.data)
    return weight.array.mT if isinstance(weight, Transposed) else weight


def add_bias(x: Array, bias: Array) -> Array:
    """`x + bias`, for a bias of the same dtype that broadcasts to `x`."""
    return ADD(x, jnp.expand_dims(bias, range(x.ndim - bias.ndim)), axes=(), backend=None)


def _product(x: Array, weight: Array, *others: Array, axes: Any, form: Any) -> Array:
    """`axes` may go on with the names of the mesh axes that split the inputs."""
    given, fused = _operands(weight, others, form)
    x, weight = keep(x, fused.mask), _unpacked(given)
    if fused.scale is None:
        y = product(x, weight.astype(x.dtype))
    else:
        y = int8_product(x, weight, fused.scale, fused.input_bits, axes[1:])
    return _finished(y, fused, x.dtype)


def _finished(sums: Array, fused: Fused, dtype: Any) -> Array:
    y = sums if fused.bias is None else sums + fused.bias.astype(sums.dtype)
    y = activate_fastest(y.astype(dtype), fused.activation, fused.slope)
    return y if fused.residual is None else fused.residual + y


def _product_factors(x: Any, weight: Any, *others: Any, axes: Any, form: Any) -> Factors:
    weight, _ = _operands(weight, others, form)
    k, n = "__" if isinstance(weight, Packed) else "kn"
    matrix = f"{n} {k}" if isinstance(weight, Transposed) else f"{k} {n}"
    return Factors([f"_ {k}", matrix, *[f"_ {n}"] * len(others)], [f"_ {n}"], reduced="k")


def _product_on_shard(
    shard: Shard, x: Array, weight: Array, *others: Array, **settings: Any
) -> Any:
    """Where the inputs are split, the shards' sums are added up before anything follows them."""
    given, fused = _operands(weight, others, settings["form"])
    if not shard.across or fused.scale is not None:
        return by_name(shard, x, weight, *others, **settings)
    mask, form = jax.tree.flatten(
        Fused(mask=fused.mask, is_transposed=isinstance(given, Transposed))
    )
    (sums,) = shard.kernel(x, weight, *mask, axes=settings["axes"], form=form)
    return _finished(total(sums, shard.across), fused, x.dtype)


def result_shape(x: Any, weight: Any, *others: Any) -> tuple[int, ...]:
    """Returns the shape of a product. It raises for operands that a kernel must not be given."""
    if x.shape[-1] != weight.shape[-2]:
        raise TypeError(f"expected {weight.shape[-2]} inputs for this weight, got {x.shape[-1]}")
    shape = (*x.shape[:-1], weight.shape[-1])
    for other in jax.tree.leaves(others):
        if other.shape[-1] not in (1, shape[-1]):
            raise TypeError(f"expected an array of {shape[-1]} outputs, got {other.shape[-1]}")
    return shape


def _product_shapes(x: Any, weight: Any, *others: Any, axes: Any, form: Any) -> Any:
    return [result_shape(x, *_operands(weight, others, form))]


def _input_gradient(g: Array, weight: Array, like: Array, mask: Any = None, *, axes: Any) -> Array:
    return keep(jax.vjp(lambda x: product(x, weight.astype(x.dtype)), like)[1](g)[0], mask)


def _weight_gradient(g: Array, x: Array, like: Array, mask: Any = None, *, axes: Any) -> Array:
    return jax.vjp(lambda weight: product(keep(x, mask), weight.astype(x.dtype)), like)[1](g)[0]


def _by_rows(array: Array, x: Array, groups: int) -> Array:
    """Broadcasts `array` to the rows of `x`, and reshapes it to `(groups, rows, width)`."""
    rows, width = x.shape[:-1], array.shape[-1]
    spread = jnp.broadcast_to(array, (*rows, width))
    return spread.reshape(groups, math.prod(rows) // groups, width)


def call_kernel(
    x: Array, layers: Sequence[Any], fused: Fused, *, gated: bool = False
) -> list[Array]:
    """Calls `csrc/ops/dense.h` for layers `(weight, bias, scale)` that share `fused`."""
    operands, widths, numbers = [], [], dict[str, Any]()
    is_int8 = layers[0][2] is not None
    is_rounded = rounds(x) and not is_int8
    for i, (weight, *rows) in enumerate(layers):
        widths.append(width := weight.shape[-1])
        weight = _readable(weight, is_int8, is_rounded)
        numbers[f"format{i}"] = FORMATS[weight.dtype.name].number
        numbers[f"order{i}"] = 2 if isinstance(weight, Packed) else isinstance(weight, Transposed)
        operands += [*jax.tree.leaves(weight), *(_as_floats(row, width) for row in rows)]
    arrays, places = jax.tree.flatten(operands)
    arrays = in_groups(x, *arrays, core_ndim=2)
    own = [x if is_rounded else widen(x), fused.mask, _as_floats(fused.residual, widths[0])]
    own = jax.tree.map(lambda a: _by_rows(a, x, len(arrays[0])), own)
    results = native.call(
        "dense_int8" if is_int8 else "dense",
        [native.ABSENT if a is None else a for a in own + jax.tree.unflatten(places, arrays)],
        [typed((*own[0].shape[:2], width)) for width in widths[: 1 if gated else None]],
        rounds=is_rounded,
        activation=code_of(fused.activation),
        slope=fused.slope,
        input_bits=fused.input_bits,
        gated=gated,
        **numbers,
    )
    return [y.reshape(*x.shape[:-1], y.shape[-1]).astype(x.dtype) for y in results]


def _readable(weight: Weight, is_int8: bool, is_rounded: bool) -> Weight:
    """Returns the weight as it is if the kernel reads that form, and otherwise converts it."""
    if is_int8:
        names = ["int8"]
    elif is_rounded:
        names = ["bfloat16"] + ["float32"] * (not isinstance(weight, Packed))
    else:
        names = [dtype.name for dtype in FLOAT_DTYPES]
    return weight if weight.dtype.name in names else _unpacked(weight).astype(names[0])


def _as_floats(row: Array | None, width: int) -> Array | None:
    if row is None:
        return None
    return jnp.broadcast_to(row.astype(jnp.float32), (*row.shape[:-1], width))


def _native_product(x: Array, weight: Array, *others: Array, axes: Any, form: Any) -> Array:
    given, fused = _operands(weight, others, form)
    return call_kernel(x, [(given, fused.bias, fused.scale)], fused)[0]


def _native_input_gradient(
    g: Array, weight: Array, like: Array, mask: Any = None, *, axes: Any
) -> Array:
    return call_kernel(g, [(Transposed(weight), None, None)], Fused(mask=mask))[0]


def _native_weight_gradient(g: Array, x: Array, like: Array, mask: Any = None, *, axes: Any) -> Any:
    leading = group_shape(g, like, core_ndim=2)
    grouped = jax.tree.map(lambda a: _by_rows(a, g, math.prod(leading)), [g, x, mask])
    types = typed(leading + like.shape[-2:])
    result = native.call("weight_gradient", grouped, types, rounds=rounds(g))
    return sum_to(result, like.shape).astype(like.dtype)


def _is_large(rows: Any, weight: Any, fewest: int) -> bool:
    """Whether the product is large enough, with at least `fewest` rows for each weight matrix."""
    products = math.prod(rows.shape[:-1]) * math.prod(weight.shape[-2:])
    return products >= max(fewest * math.prod(weight.shape), 1 << 18)


def _is_faster_unpacked(x: Any, weight: Any, *others: Any, **settings: Any) -> bool:
    """The kernel works on whole vectors of columns, so it is slow for a narrow weight.

    In bfloat16, XLA would first convert the whole weight, however few the rows.
    """
    if rounds(x) and is_worth_packing(weight.shape[-2:]):
        return True
    return min(weight.shape[-2:]) >= 16 and _is_large(x, weight, 64)


def kernel_is_faster(x: Any, weight: Any, scale: Any) -> bool:
    only_kernel_is_fast = isinstance(weight, Packed) or scale is not None
    return only_kernel_is_fast or _is_faster_unpacked(x, weight)


def _product_is_faster(x: Any, weight: Any, *others: Any, axes: Any, form: Any) -> bool:
    weight, fused = _operands(weight, others, form)
    return kernel_is_faster(x, weight, fused.scale)


def _weight_gradient_is_faster(g: Any, x: Any, like: Any, *mask: Any, axes: Any) -> bool:
    return _is_large(g, like, 32)


PRODUCT = Op(
    "dense",
    _product,
    [native.implementation(_native_product, _product_is_faster)],
    broadcasts=range(1, 6),
    core_ndim=2,
    factors=_product_factors,
    on_shard=_product_on_shard,
    result_shapes=_product_shapes,
)
INPUT_GRADIENT = Op(
    "input_gradient",
    _input_gradient,
    [native.implementation(_native_input_gradient, _is_faster_unpacked)],
    broadcasts=[1, 3],
    core_ndim=2,
    factors=lambda *types, axes: Factors(["_ n", "k n", "_ k", "_ _"][: len(types)], ["_ k"]),
    merge=total,
    like=2,
    result_shapes=shape_of_like,
)
WEIGHT_GRADIENT = Op(
    "weight_gradient",
    _weight_gradient,
    [native.implementation(_native_weight_gradient, _weight_gradient_is_faster)],
    broadcasts=[3],
    core_ndim=2,
    factors=lambda *types, axes: Factors(["_ n", "_ k", "k n", "_ _"][: len(types)], ["k n"]),
    merge=total,
    like=2,
)
ADD = Op("add_bias", lambda x, bias, axes: x + bias, broadcasts=[1])


@functools.partial(PRODUCT.define_jvp, symbolic_zeros=True)
def _jvp(tangents: Any, x: Array, weight: Array, *others: Array, form: Any, **params: Any) -> Any:
    """Skips the products of the tangents that are zero."""
    bind = functools.partial(bind_product, backend=params["backend"])
    dx, d_weight, *rest = (None if type(t) is ad.Zero else t for t in tangents)
    (weight, fused), d = _operands(weight, others, form), jax.tree.unflatten(form, rest)
    is_linear = fused.activation == "linear"
    bare = dataclasses.replace(fused, residual=None, activation="linear")
    y = bind(x, weight, fused if is_linear else bare)
    if isinstance(weight, Transposed):
        d_weight = None if d_weight is None else Transposed(d_weight)
    else:
        weight = _unpacked(weight)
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
    fused = jax.tree.unflatten(form, mask)
    if fused.layout or len(mask) > (fused.mask is not None):  # more is fused in
        return None
    for_input = ad.is_undefined_primal(x)
    like = ad.instantiate_zeros(ad.Zero((x if for_input else weight).aval))
    if not fused.is_transposed:
        op, other = (INPUT_GRADIENT, weight) if for_input else (WEIGHT_GRADIENT, x)
        cotangent = op(g, other, like, *mask, **params)
    elif for_input:
        cotangent = bind_product(g, weight, Fused(mask=fused.mask), params["backend"])
    else:
        cotangent = WEIGHT_GRADIENT(keep(x, fused.mask), g, like, *mask, **params)
    return [cotangent, cotangent]  # JAX uses only the cotangent of the linear operand


@ADD.define_jvp
def _add_jvp(tangents: Any, x: Array, bias: Array, **params: Any) -> Any:
    return ADD(x, bias, **params), ADD(*tangents, **params)


@ADD.define_transpose
def _add_transpose(g: Array, _: Any, bias: Any, **params: Any) -> Any:
    shape = getattr(bias, "aval", bias).shape
    spread = tuple(d for d, size in enumerate(shape) if size != g.shape[d])
    return g, SUM(g, axes=spread, backend=INTERNAL).astype(g.dtype)
