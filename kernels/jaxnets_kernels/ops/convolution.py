"""Convolution in one or two dimensions, with what follows it.

The ops take the weight as a matrix `(taps * inputs / groups, outputs)`, with the rank of `x`.
"""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.interpreters import ad

from jaxnets_kernels import formats, native, precision
from jaxnets_kernels._backends import Rule
from jaxnets_kernels._maths import group_shape, in_groups, sum_to, total, typed, widen
from jaxnets_kernels.ops import packing
from jaxnets_kernels.ops.activations import code_of
from jaxnets_kernels.ops.dense import add_bias
from jaxnets_kernels.ops.factors import Factors
from jaxnets_kernels.ops.gelu import activate_fastest
from jaxnets_kernels.ops.op import Op, shape_of_like
from jaxnets_kernels.ops.pooling import pool
from jaxnets_kernels.ops.windows import (
    Window,
    Windows,
    as_images,
    as_operand,
    image_shape,
    last_axes,
    output_shape,
)

_LAYOUTS = {1: ("NWC", "WIO", "NWC"), 2: ("NHWC", "HWIO", "NHWC")}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Epilogue:
    """What follows a convolution `y`: parts of `pool(activation(y * scale + shift + residual))`.

    Attributes:
        scale: `(outputs,)`.
        shift: `(outputs,)`.
        activation: A name from `activations.py`.
        slope: The activation's slope.
        residual: Shaped like `y`.
        pooling: The windows of `pool`, or none.
        takes_max: As for `pool`.
    """

    scale: Any = None
    shift: Any = None
    activation: str = dataclasses.field(default="linear", metadata={"static": True})
    slope: float = dataclasses.field(default=0.0, metadata={"static": True})
    residual: Any = None
    pooling: Windows = dataclasses.field(default=(), metadata={"static": True})
    takes_max: bool = dataclasses.field(default=False, metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PackedFilters:
    """A float32 weight in the layout that the kernel reads, from `pack`.

    Attributes:
        matrix: The groups' matrices side by side, each padded to whole strips.
        shape: That of the weight.
        groups: As for `convolve`.
    """

    matrix: formats.Packed
    shape: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    groups: int = dataclasses.field(metadata={"static": True})

    @property
    def dtype(self) -> np.dtype[np.float32]:
        return np.dtype(np.float32)

    def unpack(self) -> np.ndarray:
        """Returns the weight that was packed."""
        return self.without_padding(self.matrix.unpack()).reshape(self.shape)

    def without_padding(self, matrix: Any) -> Any:
        """Returns the weight as a matrix, given the unpacked `matrix` in NumPy or JAX."""
        by_group = matrix.reshape(*matrix.shape[:-1], self.groups, -1)
        return by_group[..., : self.shape[-1] // self.groups].reshape(*matrix.shape[:-1], -1)


@jax.jit(static_argnames=("windows", "groups", "backend"), inline=True)
def convolve(
    x: Array,
    weight: Array | PackedFilters,
    epilogue: Epilogue | None = None,
    *,
    windows: Windows,
    groups: int = 1,
    backend: str | None = None,
) -> Array:
    """Convolves `(..., *sizes, inputs)` to `(..., *new sizes, outputs)`.

    `windows` has a `Window` for each spatial axis. The weight is
    `(*taps, inputs / groups, outputs)`, of the dtype of `x`.
    """
    matrix = weight if isinstance(weight, PackedFilters) else weight.reshape(-1, weight.shape[-1])
    matrix, steps = jax.tree.map(
        lambda a: jnp.expand_dims(a, range(x.ndim - a.ndim)), (matrix, epilogue or Epilogue())
    )
    settings = {"windows": windows, "groups": groups, "backend": backend}
    return _bind(x, matrix, steps, axes=last_axes(x, windows), **settings)


def pack(
    weight: np.ndarray, *, windows: Windows, groups: int = 1, rounds: bool = False
) -> PackedFilters | None:
    """Packs a float32 weight on the host. A depthwise one needs no packing, and gives None.

    For a convolution in bfloat16, it must be packed with `rounds`.
    """
    if weight.shape[-2:] == (1, groups) or not weight.size:
        return None
    weight = weight.astype(jnp.bfloat16).astype(np.float32) if rounds else weight
    by_group = weight.reshape(-1, groups, weight.shape[-1] // groups)
    if groups > 1:
        by_group = np.pad(by_group, [(0, 0), (0, 0), (0, -by_group.shape[-1] % formats.STRIP)])
    return PackedFilters(packing.pack(by_group.reshape(len(by_group), -1)), weight.shape, groups)


def _bind(x: Array, weight: Array | PackedFilters, epilogue: Epilogue, **params: Any) -> Array:
    arrays, form = jax.tree.flatten((weight, epilogue))
    return FORWARD(x, *arrays, form=form, **params)


def _pooled(y: Array, epilogue: Epilogue) -> Array:
    return pool(y, epilogue.pooling, takes_max=epilogue.takes_max) if epilogue.pooling else y


def _with_each_weight(f: Rule, mapped: Rule, windows: Windows, images: Any, shared: Any) -> Array:
    """Applies `f(images, shared)` to two trees, of batches of images and of matrices.

    If `vmap` has batched a matrix, `mapped(f)` runs each set of them on its own examples.
    """
    core_ndim, x = len(windows) + 1, jax.tree.leaves(images)[0]
    leading, matrices = x.shape[:-core_ndim], jax.tree.leaves(shared)
    matrices = [
        a.reshape(len(a), *a.shape[-2:]) for a in in_groups(x, *matrices, core_ndim=core_ndim)
    ]
    count = len(matrices[0])
    sizes = (math.prod(leading),) if count == 1 else (count, math.prod(leading) // max(count, 1))
    batches = [a.reshape(*sizes, *a.shape[-core_ndim:]) for a in jax.tree.leaves(images)]
    form = jax.tree.structure((images, shared))

    def run(*arrays: Array) -> Any:
        return f(*jax.tree.unflatten(form, arrays))

    y = run(*batches, *(a[0] for a in matrices)) if count == 1 else mapped(run)(*batches, *matrices)
    return y.reshape(*leading, *y.shape[-core_ndim:])


def _spread_and_padded(x: Array, windows: Windows) -> Array:
    """It does without `lax.pad`'s padding between elements, which ONNX lacks."""

    def padded(x: Array, axis: int, before: int, after: int) -> Array:
        edges = [(before, after, 0) if i == axis else (0, 0, 0) for i in range(x.ndim)]
        return lax.pad(x, jnp.zeros((), x.dtype), edges)

    for axis, window in enumerate(windows, 1):
        (before, after), gap = window.padding, window.spread - 1
        shape = *x.shape[:axis], x.shape[axis] * window.spread, *x.shape[axis + 1 :]
        x = padded(jnp.expand_dims(x, axis + 1), axis + 1, 0, gap).reshape(shape)
        x = padded(x, axis, before, after - gap)
    return x


def _plain(x: Array, weight: Array, *, windows: Windows, groups: int) -> Array:
    taps, strides, padding, dilations, spreads = zip(*windows, strict=True)
    # On CPU, XLA reads outside the input of a convolution whose leading padding is negative. The
    # gradient's is negative wherever this one's is a whole window or more. So such padding is
    # applied beforehand. Negative padding is cropped afterwards, unless there is a stride.
    is_misread = any(w.padding[0] >= w.span or (w.padding[0] < 0 and w.stride > 1) for w in windows)
    # In JAX 0.12.1, compiling a padded convolution with both kinds of dilation may never end. The
    # gradient of one with a stride is such a convolution.
    may_hang = any(w.dilation > 1 and w.stride * w.spread > 1 for w in windows)
    if is_misread or may_hang:
        x = _spread_and_padded(x, windows)
        padding, spreads = ((0, 0),) * len(windows), (1,) * len(windows)
    stays_exact = precision.is_marked() and x.shape[-1] == weight.shape[-1] == groups  # depthwise
    return lax.conv_general_dilated(
        x,
        weight.reshape(*taps, -1, weight.shape[-1]),
        strides,
        [(max(before, 0), after) for before, after in padding],
        lhs_dilation=spreads,
        rhs_dilation=dilations,
        dimension_numbers=_LAYOUTS[len(windows)],
        feature_group_count=groups,
        precision="highest" if stays_exact else None,
    )[:, *(slice(max(-before, 0), None) for before, _ in padding)]


def _linear(x: Array, weight: Array, *, axes: Any, windows: Windows, groups: int) -> Array:
    plain = functools.partial(_plain, windows=windows, groups=groups)
    return _with_each_weight(plain, jax.vmap, windows, x, weight)


def _forward(x: Array, *arrays: Array, form: Any, **settings: Any) -> Array:
    weight, epilogue = jax.tree.unflatten(form, arrays)
    if isinstance(weight, PackedFilters):
        weight = weight.without_padding(weight.matrix.layout.unpack(weight.matrix.data))
    return _finished(_linear(x, weight.astype(x.dtype), **settings), epilogue)


def _finished(sums: Array, epilogue: Epilogue) -> Array:
    y = widen(sums)
    y = y if epilogue.scale is None else y * epilogue.scale.astype(y.dtype)
    y = y if epilogue.shift is None else y + epilogue.shift.astype(y.dtype)
    y = y if epilogue.residual is None else y + epilogue.residual.astype(y.dtype)
    y = activate_fastest(y, epilogue.activation, epilogue.slope).astype(sums.dtype)
    return _pooled(y, epilogue)


def _input_gradient(g: Array, weight: Array, like: Array, **settings: Any) -> Array:
    return jax.vjp(lambda x: _linear(x, weight, **settings), like)[1](g)[0]


def _weight_gradient(g: Array, x: Array, like: Array, **settings: Any) -> Array:
    return jax.vjp(lambda weight: _linear(x, weight, **settings), like)[1](g)[0]


def _may_use_winograd() -> bool:
    return jax.default_matmul_precision.value != "highest"


def _call(
    x: Array,
    weight: Array | PackedFilters,
    epilogue: Epilogue,
    shape: tuple[int, ...],
    *,
    windows: Windows,
    groups: int,
    transposed: bool = False,
) -> Array:
    """Calls the C++ convolution, whose result has shape `shape`."""
    example = shape[-len(windows) - 1 :]

    def run(images: Any, shared: Any) -> Array:
        x = images[0].reshape(image_shape(images[0].shape, windows))
        residual = None if images[1] is None else as_images(images[1], windows)
        plain, *others = shared
        arrays = None if plain is None else plain.astype(x.dtype), *jax.tree.map(widen, others)
        y = native.call(
            "convolution",
            [
                x,
                as_operand(windows, epilogue.pooling),
                *(native.ABSENT if array is None else array for array in (*arrays, residual)),
            ],
            typed(image_shape((len(x), *example), windows)),
            rounds=precision.rounds(x),
            groups=groups,
            transposed=transposed,
            winograd=_may_use_winograd(),
            activation=code_of(epilogue.activation),
            slope=epilogue.slope,
            takes_max=epilogue.takes_max,
        )
        return y.reshape(len(x), *example).astype(images[0].dtype)

    weights = (None, weight.matrix.data) if isinstance(weight, PackedFilters) else (weight, None)
    residual = None if epilogue.residual is None else jnp.broadcast_to(epilogue.residual, shape)
    shared = *weights, epilogue.scale, epilogue.shift
    return _with_each_weight(run, native.sequential_vmap, windows, (x, residual), shared)


def kernel_pools(y: Any, epilogue: Epilogue, windows: Windows, groups: int) -> bool:
    """Whether the kernel can pool its result `y`: in whole windows that tile Winograd's 4x4."""
    if not epilogue.pooling or epilogue.residual is not None or y.shape[-1] < 8 * groups:
        return False
    sizes = y.shape[-len(windows) - 1 : -1]
    return all(
        own.spread == 1
        and w.taps == w.stride in (1, 2, 4)
        and w.padding[0] == 0
        and (size + w.padding[1]) // w.taps == size // w.taps
        for own, w, size in zip(windows, epilogue.pooling, sizes, strict=True)
    )


def _native_forward(x: Array, *arrays: Array, axes: Any, form: Any, **settings: Any) -> Array:
    weight, epilogue = jax.tree.unflatten(form, arrays)
    y = typed(output_shape(x, settings["windows"], weight.shape[-1]))
    if kernel_pools(y, epilogue, **settings):
        shape = output_shape(y, epilogue.pooling, y.shape[-1])
        return _call(x, weight, epilogue, shape, **settings)
    unpooled = dataclasses.replace(epilogue, pooling=())
    return _pooled(_call(x, weight, unpooled, y.shape, **settings), epilogue)


def _adjoint(windows: Windows) -> Windows:
    """Returns the windows of the convolution that gives the input's gradient.

    Their trailing padding is left at 0, since the kernel infers it from the shapes.
    """
    return tuple(
        w._replace(stride=w.spread, spread=w.stride, padding=(w.span - 1 - w.padding[0], 0))
        for w in windows
    )


def _native_input_gradient(
    g: Array, weight: Array, like: Array, *, axes: Any, windows: Windows, groups: int
) -> Array:
    settings: Any = {"windows": _adjoint(windows), "groups": groups, "transposed": True}
    return _call(g, weight, Epilogue(), like.shape, **settings)


def _native_weight_gradient(
    g: Array, x: Array, like: Array, *, axes: Any, windows: Windows, groups: int
) -> Array:
    def call(g: Array, x: Array, windows: Windows) -> Array:
        images = [a.reshape(image_shape(a.shape, windows)) for a in (x, g)]
        operands = images[0], as_operand(windows), images[1]
        taps = math.prod(window.taps for window in windows)
        name, shape = "convolution_weight_gradient", (taps, x.shape[-1] // groups, g.shape[-1])
        settings: Any = {"groups": groups, "winograd": _may_use_winograd()}
        return native.call(name, operands, typed(shape), rounds=precision.rounds(x), **settings)

    def run(g: Array, x: Array) -> Array:
        # The kernel is vectorised along the outputs. With few of those, it is faster to take the
        # gradient of the adjoint convolution, which has the same weights flipped and transposed.
        if groups == 1 and g.shape[-1] < min(x.shape[-1], 16):
            return call(x, g, _adjoint(windows))[::-1].mT
        return call(g, x, windows)

    leading = group_shape(g, like, core_ndim=len(axes))
    batches = (a.reshape(math.prod(leading), -1, *a.shape[-len(axes) :]) for a in (g, x))
    result = native.sequential_vmap(run)(*batches).reshape(leading + like.shape[-len(axes) :])
    return sum_to(result, like.shape).astype(like.dtype)


def _is_faster(
    x: Any, weight: Any, *others: Any, windows: Windows, groups: int, **settings: Any
) -> bool:
    """XLA is as fast for a tiny convolution, and for a 1-D one of one channel (one SIMD lane).

    So it is for a pointwise one, a plain matrix product, with very few rows or columns.
    """
    pixels, (depth, outputs) = math.prod(x.shape[:-1]), weight.shape[-2:]
    is_filter = len(windows) == x.shape[-1] == outputs == 1
    is_pointwise = all(w == Window(1, 1, (0, 0)) for w in windows)
    is_product = is_pointwise and math.prod(weight.shape[:-2]) == groups == 1
    is_thin = is_product and min(pixels, outputs) <= 2
    return pixels * depth * outputs >= 1 << 12 and not (is_filter or is_thin)


def _forward_is_faster(x: Any, *arrays: Any, form: Any, **settings: Any) -> bool:
    weight, _ = jax.tree.unflatten(form, arrays)
    return isinstance(weight, PackedFilters) or _is_faster(x, weight, **settings)


def _weight_gradient_is_faster(g: Any, x: Any, like: Any, **settings: Any) -> bool:
    return x.shape[-1] * g.shape[-1] > 4 and _is_faster(x, like, **settings)


def _forward_shapes(x: Any, *arrays: Any, form: Any, windows: Windows, **settings: Any) -> Any:
    weight, epilogue = jax.tree.unflatten(form, arrays)
    y = typed(output_shape(x, windows, weight.shape[-1]))
    return [output_shape(y, epilogue.pooling, y.shape[-1])]


def _op(
    name: str, reference: Rule, in_cpp: Rule, is_faster: Rule, *, of: str, **options: Any
) -> Op:
    """`of` has a letter for the channels of the first two operands, the others, and the result.

    Only the outputs, `o`, can be split among devices. Before JAX 0.12, XLA's own convolution is
    wrong where an image is split by height or width and the weight is split too.
    """

    def factors(*types: Any, windows: Windows, groups: int, form: Any = None, axes: Any) -> Factors:
        is_packed = form and isinstance(jax.tree.unflatten(form, types[1:])[0], PackedFilters)
        words = ["_ " * len(windows) + ("_" if groups > 1 or is_packed else own) for own in of]
        return Factors([*words[:2], *words[2:3] * (len(types) - 2)], words[3:])

    kernel = native.implementation(in_cpp, is_faster)
    return Op(name, reference, [kernel], core_ndim=None, factors=factors, merge=total, **options)


FORWARD = _op(
    "convolution",
    _forward,
    _native_forward,
    _forward_is_faster,
    of="_ooo",
    broadcasts=range(1, 5),
    result_shapes=_forward_shapes,
)
INPUT_GRADIENT = _op(
    "convolution_input_gradient",
    _input_gradient,
    _native_input_gradient,
    _is_faster,
    of="oo__",
    broadcasts=[1],
    like=2,
    result_shapes=shape_of_like,
)
WEIGHT_GRADIENT = _op(
    "convolution_weight_gradient",
    _weight_gradient,
    _native_weight_gradient,
    _weight_gradient_is_faster,
    of="o_oo",
    like=2,
    result_shapes=shape_of_like,
)


@functools.partial(FORWARD.define_jvp, symbolic_zeros=True)
def _jvp(tangents: Any, x: Array, *arrays: Array, form: Any, **params: Any) -> Any:
    """Skips the work for the tangents that are zero."""
    bind: Rule = functools.partial(_bind, **params)
    dx, *rest = (None if type(t) is ad.Zero else t for t in tangents)
    (weight, epilogue), (d_weight, d) = (jax.tree.unflatten(form, a) for a in (arrays, rest))
    if isinstance(weight, PackedFilters):
        raise TypeError("a convolution with a packed weight has no derivative")
    # ReLU's derivative can be read from its output, so it stays in the kernel.
    inside = "relu" if epilogue.activation == "relu" else "linear"
    first_steps = dataclasses.replace(epilogue, activation=inside, pooling=())
    sums = None if d.scale is None else bind(x, weight, Epilogue())
    y = bind(x, weight, first_steps) if sums is None else _finished(sums, first_steps)
    pairs = (dx, weight), (x, d_weight)
    terms = [bind(a, b, Epilogue()) for a, b in pairs if a is not None and b is not None]
    if epilogue.scale is not None:
        terms = [term * epilogue.scale.astype(y.dtype) for term in terms]
    if d.scale is not None:
        terms.append(sums * d.scale.astype(y.dtype))
    if d.residual is not None:
        terms.append(jnp.broadcast_to(d.residual, y.shape).astype(y.dtype))
    dy = sum(terms[1:], terms[0]) if terms else jnp.zeros_like(y)
    dy = dy if d.shift is None else add_bias(dy, d.shift.astype(dy.dtype))
    if inside == "relu":
        dy = jnp.where(y > 0, dy, 0)
    else:
        y, dy = jax.jvp(
            lambda y: activate_fastest(y, epilogue.activation, epilogue.slope), (y,), (dy,)
        )
    return jax.jvp(lambda y: _pooled(y, epilogue), (y,), (dy,))


@FORWARD.define_transpose
def _transpose(g: Array, x: Any, weight: Any, *others: Any, form: Any, **params: Any) -> Any:
    """The gradient op's last operand only gives it its result's type, sharding included."""
    if others or jax.tree.unflatten(form, [weight])[1].pooling:
        return None
    for_input = ad.is_undefined_primal(x)
    op, linear, other = (INPUT_GRADIENT, x, weight) if for_input else (WEIGHT_GRADIENT, weight, x)
    cotangent = op(g, other, ad.instantiate_zeros(ad.Zero(linear.aval)), **params)
    return cotangent, cotangent  # JAX uses only the cotangent of the linear operand
