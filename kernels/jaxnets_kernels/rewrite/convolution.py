"""Finds convolutions and pooling, and fuses a convolution with what follows it."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnets_kernels._maths import typed
from jaxnets_kernels.ops.convolution import Epilogue, PackedFilters, convolve
from jaxnets_kernels.ops.pooling import MOST_SLICES, kernel_is_faster, pool
from jaxnets_kernels.ops.windows import Window, Windows
from jaxnets_kernels.rewrite.dense import precision_of
from jaxnets_kernels.rewrite.graph import Node, call, op, scalar
from jaxnets_kernels.rewrite.passes import FUSE, RECOGNISE, SIMPLIFY
from jaxnets_kernels.rewrite.views import (
    Source,
    before_reshapes,
    either_way,
    inverse,
    is_reshape,
    reshaped,
    transposed,
)


@RECOGNISE("conv_general_dilated")
def _convolution(node: Node) -> Node | None:
    (x, weight), params = node.inputs, node.params
    if x.ndim not in (3, 4) or params["batch_group_count"] != 1:
        return None
    x_axes, weight_axes, y_axes = params["dimension_numbers"]
    weight = transposed(weight, [*weight_axes[2:], weight_axes[1], weight_axes[0]])
    names = "window_strides", "padding", "rhs_dilation", "lhs_dilation"
    windows = tuple(map(Window, weight.shape[:-2], *(params[name] for name in names)))
    fits = x.dtype == weight.dtype == node.dtype and x.size and weight.size
    if not fits or any(min(w.stride, w.spread) > 1 for w in windows):
        return None
    order = [y_axes[0], *y_axes[2:], y_axes[1]]
    y = op(
        convolve,
        transposed(x, [x_axes[0], *x_axes[2:], x_axes[1]]),
        weight,
        epilogue=Epilogue(),
        windows=windows,
        groups=params["feature_group_count"],
        like=typed((node.shape[d] for d in order), node.dtype),
        precision=precision_of(node),
    )
    return transposed(y, inverse(order))


@RECOGNISE("jaxnets_convolution")
def _our_convolution(node: Node) -> Node | None:
    (x, *arrays), params = node.inputs, node.params
    weight, epilogue = jax.tree.unflatten(params["form"], arrays)
    if isinstance(weight, PackedFilters):
        return None
    vectors = [a for a in (epilogue.scale, epilogue.shift) if a]
    is_mapped = any(math.prod(a.shape[:-2]) != 1 for a in (weight, *vectors))
    if is_mapped or params["backend"] or epilogue.residual:
        return None
    taps = [window.taps for window in params["windows"]]
    return op(
        convolve,
        x,
        reshaped(weight, [*taps, weight.shape[-2] // math.prod(taps), weight.shape[-1]]),
        epilogue=jax.tree.map(lambda a: reshaped(a, a.shape[-1:]), epilogue),
        like=node,
        **{name: params[name] for name in ("windows", "groups", "precision")},
    )


@RECOGNISE("jaxnets_pool")
def _our_pooling(node: Node) -> Node | None:
    settings = {name: node.params[name] for name in ("windows", "takes_max")}
    return None if node.params["backend"] else op(pool, *node.inputs, like=node, **settings)


@RECOGNISE("reduce_window_max")
def _max_pooling(node: Node) -> Node | None:
    return _pooling(node, takes_max=True)


@RECOGNISE("div")
def _mean_pooling(node: Node) -> Node | None:
    sums, count = node.inputs
    source = Source.of(sums, "reduce_window_sum")
    if not source or sums.shape != node.shape or any(map(any, source.op.params["padding"])):
        return None  # our mean leaves padding out of the count
    is_mean = scalar(count) == math.prod(source.op.params["window_dimensions"])
    if not (is_mean and (means := _pooling(source.op, takes_max=False))):
        return None
    source.op.replace_by(means)
    return node.inputs[0]


@RECOGNISE("reduce_window_sum")
def _sum_pooling(node: Node) -> Node | None:
    means = _pooling(node, takes_max=False)
    sizes = node.inputs[0].shape
    return means and call(_times_counts, means, sizes=sizes, windows=_windows(node), like=node)


def _times_counts(means: Array, sizes: Sequence[int], windows: Windows) -> Array:
    """Multiplies each mean by the number of elements of its window that are not padding."""
    counts = jnp.ones((1,) * means.ndim, np.float32)
    for d, (size, (taps, stride, (before, _), *_)) in enumerate(zip(sizes, windows, strict=True)):
        if taps > 1:
            shape = [length if i == d else 1 for i, length in enumerate(means.shape)]
            starts = lax.broadcasted_iota(np.int32, shape, d) * stride - before
            counts *= (jnp.minimum(starts + taps, size) - jnp.maximum(starts, 0)).astype(np.float32)
    return means * counts


def _windows(node: Node) -> Windows:
    names = "window_dimensions", "window_strides", "padding", "window_dilation", "base_dilation"
    return tuple(map(Window, *(node.params[name] for name in names)))


def _pooling(node: Node, takes_max: bool) -> Node | None:
    windows = _windows(node)
    moving = [d for d, window in enumerate(windows) if window != Window(1, 1, (0, 0))]
    still = [d for d in range(node.ndim) if d not in moving]
    if len(moving) not in (1, 2) or not still or not all(map(_is_plain, windows)):
        return None
    if moving == [node.ndim - 1]:  # XLA does that faster than it transposes the array for us
        return None
    order = [*still[:-1], *moving, still[-1]]
    x, windows = transposed(node.inputs[0], order), tuple(windows[d] for d in moving)
    # Without the kernel, our op gathers a long window, which takes more memory than XLA does.
    is_small = all(window.taps <= MOST_SLICES for window in windows)
    if not x.is_float32 or not (is_small or kernel_is_faster(x, windows=windows)):
        return None
    like = typed(node.shape[d] for d in order)
    return transposed(op(pool, x, windows=windows, takes_max=takes_max, like=like), inverse(order))


def _is_plain(window: Window) -> bool:
    """Our pooling has no dilation, and gives 0 for a window that holds only padding."""
    is_within = all(0 <= count < window.taps for count in window.padding)
    return is_within and window.dilation == window.spread == 1


@SIMPLIFY("transpose")
@FUSE("transpose")
def _transposes_around_unit_axes(node: Node) -> Node | None:
    """Joins two transposes that have only axes of size 1 added or dropped between them.

    Layers that take one example, as Equinox's do, put those around each convolution and pooling.
    """
    middle = node.inputs[0]
    first = before_reshapes(middle)
    own, theirs = ([d for d, size in enumerate(a.shape) if size != 1] for a in (middle, first))
    is_alike = [middle.shape[d] for d in own] == [first.shape[d] for d in theirs]
    if first is middle or first.kind != "transpose" or not is_alike:
        return None
    order = [theirs[own.index(d)] for d in node.params["permutation"] if d in own]
    units = [d for d in range(first.ndim) if d not in theirs]
    return reshaped(transposed(first, units + order), node.shape)


def _unfinished(node: Node) -> Source | None:
    """Returns the convolution that gives `node`, if it has no activation or pooling yet."""
    source = Source.of(node, "convolve")
    epilogue = source and source.op.params["epilogue"]
    return source if epilogue and epilogue.activation == "linear" and not epilogue.pooling else None


def _extend(source: Source, **fields: Any) -> Node:
    source.op.update(epilogue=dataclasses.replace(source.op.params["epilogue"], **fields))
    return source.end


@FUSE("add", "sub", "mul", "div")
def _scaling_or_residual(node: Node) -> Node | None:
    """Folds a bias or a batch norm into the scale and the shift, one operation at a time."""
    for y, other in either_way(node):
        source = _unfinished(y)
        if (
            not source
            or y.shape != node.shape
            or (epilogue := source.op.params["epilogue"]).residual
        ):
            continue
        if vector := source.per_channel(other):
            function = getattr(lax, node.kind)
            shift = epilogue.shift and call(function, epilogue.shift, vector, like=vector)
            if node.kind in ("add", "sub"):
                alone = vector if node.kind == "add" else call(lax.neg, vector, like=vector)
                return _extend(source, shift=shift or alone)
            scale = epilogue.scale and call(function, epilogue.scale, vector, like=vector)
            alone = vector if node.kind == "mul" else call(lax.reciprocal, vector, like=vector)
            return _extend(source, scale=scale or alone, shift=shift)
        if node.kind == "add" and (residual := source.like_op(other)):
            return _extend(source, residual=residual)
    return None


@FUSE("activation")
def _activation(node: Node) -> Node | None:
    source = _unfinished(node.inputs[0])
    return source and _extend(source, activation=node.params["name"], slope=node.params["slope"])


@FUSE("pool")
def _pooled(node: Node) -> Node | None:
    source, windows = Source.of(node.inputs[0], "convolve"), node.params["windows"]
    if not source or not all(map(is_reshape, source.views)):
        return None
    y, core_ndim = source.op, len(windows) + 1
    is_same_image = y.shape[-core_ndim:] == source.end.shape[-core_ndim:]
    epilogue = y.params["epilogue"]
    if epilogue.pooling or len(y.params["windows"]) != len(windows) or not is_same_image:
        return None
    epilogue = dataclasses.replace(epilogue, pooling=windows, takes_max=node.params["takes_max"])
    like = typed(y.shape[:-core_ndim] + node.shape[-core_ndim:])
    fused = op(convolve, *y.inputs, like=like, **(y.params | {"epilogue": epilogue}))
    return reshaped(fused, node.shape)
