"""Finds convolutions and pooling, and fuses a convolution with what follows it."""

import dataclasses
import math
from typing import Any

import jax
from jax import lax

from jaxnets_kernels.ops.convolution import Epilogue, Packed, convolve
from jaxnets_kernels.ops.pooling import pool
from jaxnets_kernels.ops.windows import Window
from jaxnets_kernels.rewrite.dense import precision_of
from jaxnets_kernels.rewrite.graph import Node, call, op, scalar, typed
from jaxnets_kernels.rewrite.passes import FUSE, RECOGNISE
from jaxnets_kernels.rewrite.views import Source, either_way, inverse, reshaped, transposed


@RECOGNISE("conv_general_dilated")
def _convolution(node: Node) -> Node | None:
    (x, weight), params = node.inputs, node.params
    if x.ndim not in (3, 4) or params["batch_group_count"] != 1:
        return None
    x_axes, weight_axes, y_axes = params["dimension_numbers"]
    weight = transposed(weight, [*weight_axes[2:], weight_axes[1], weight_axes[0]])
    names = "window_strides", "padding", "rhs_dilation", "lhs_dilation"
    windows = tuple(map(Window, weight.shape[:-2], *(params[name] for name in names)))
    if not (x.is_float32 and weight.is_float32) or any(
        min(w.stride, w.spread) > 1 for w in windows
    ):
        return None
    try:
        precision = precision_of(node)
    except LookupError:
        return None
    order = [y_axes[0], *y_axes[2:], y_axes[1]]
    y = op(
        convolve,
        transposed(x, [x_axes[0], *x_axes[2:], x_axes[1]]),
        weight,
        epilogue=Epilogue(),
        windows=windows,
        groups=params["feature_group_count"],
        like=typed(node.shape[d] for d in order),
        precision=precision,
    )
    return transposed(y, inverse(order))


@RECOGNISE("jaxnets_convolution")
def _our_convolution(node: Node) -> Node | None:
    (x, *arrays), params = node.inputs, node.params
    weight, epilogue = jax.tree.unflatten(params["form"], arrays)
    if isinstance(weight, Packed):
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
    if sums.kind != "reduce_window_sum" or any(map(any, sums.params["padding"])):
        return None  # our mean leaves padding out of the count
    is_mean = scalar(count) == math.prod(sums.params["window_dimensions"])
    return _pooling(sums, takes_max=False) if is_mean and sums.shape == node.shape else None


def _pooling(node: Node, takes_max: bool) -> Node | None:
    names = "window_dimensions", "window_strides", "padding", "window_dilation", "base_dilation"
    windows = list(map(Window, *(node.params[name] for name in names)))
    moving = [d for d, window in enumerate(windows) if window != Window(1, 1, (0, 0))]
    # Our op gives 0 for a window that holds only padding.
    if any((w.dilation, w.spread) != (1, 1) or not _is_within(w) for w in windows):
        return None
    still = [d for d in range(node.ndim) if d not in moving]
    if len(moving) not in (1, 2) or not still:
        return None
    order = [*still[:-1], *moving, still[-1]]
    y = op(
        pool,
        transposed(node.inputs[0], order),
        windows=tuple(windows[d] for d in moving),
        takes_max=takes_max,
        like=typed(node.shape[d] for d in order),
    )
    return transposed(y, inverse(order)) if node.inputs[0].is_float32 else None


def _is_within(window: Window) -> bool:
    return all(0 <= count < window.taps for count in window.padding)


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
    (y,), windows = node.inputs, node.params["windows"]
    if y.kind != "convolve" or len(y.users) != 1 or len(windows) != len(y.params["windows"]):
        return None
    if (epilogue := y.params["epilogue"]).pooling:
        return None
    epilogue = dataclasses.replace(epilogue, pooling=windows, takes_max=node.params["takes_max"])
    return op(convolve, *y.inputs, like=node, **(y.params | {"epilogue": epilogue}))
