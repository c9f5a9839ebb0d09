"""Rules for convolution and pooling. ONNX is channels-first; runtimes cancel paired transposes."""

import math
from typing import Any

import numpy as np

from jaxnets.interop._onnx.graph import Graph, Value, is_static
from jaxnets.interop._onnx.rules.shapes import pad, reshape, static_slice, transpose
from jaxnets.interop._onnx.translate import Unsupported, call, rule

_NO_BATCH_OR_CHANNEL_PADS = [(0, 0), (0, 0)]


def _split_padding(edges: Any) -> tuple[list[int], list[Any]]:
    """Splits padding into ONNX's `pads`, which must be static and non-negative, and the rest."""
    own = [[max(int(n), 0) if is_static([n]) else 0 for n in pair] for pair in edges]
    rest = [(a - b, c - d) for (a, c), (b, d) in zip(edges, own, strict=True)]
    return [pair[end] for end in (0, 1) for pair in own], rest


@rule("conv_general_dilated")
def _convolve(
    g: Graph,
    out: Any,
    x: Value,
    weight: Value,
    *,
    window_strides: Any,
    padding: Any,
    lhs_dilation: Any,
    rhs_dilation: Any,
    dimension_numbers: Any,
    feature_group_count: int,
    batch_group_count: int,
    **_: Any,
) -> Value:
    if batch_group_count != 1:
        raise Unsupported("it convolves groups of the batch, which has no translation to ONNX")
    x_order, weight_order, y_order = dimension_numbers
    x, weight = transpose(g, x, x_order), transpose(g, weight, weight_order)
    shape, zero = [out.shape[axis] for axis in y_order], np.zeros((), x.dtype)
    settings = {"dilations": rhs_dilation, "group": feature_group_count}
    if set(lhs_dilation) == {1}:
        pads, rest = _split_padding(padding)
        x = pad(g, x, _NO_BATCH_OR_CHANNEL_PADS + rest, zero)
        y = x.like(g.op("Conv", x, weight, strides=window_strides, pads=pads, **settings), shape)
    else:  # ConvTranspose implicitly pads by the window size minus 1, and its `pads` crop that
        reach = [(n - 1) * d for n, d in zip(weight.shape[2:], rhs_dilation, strict=True)]
        pads, rest = _split_padding(
            [(n - a, n - b) for n, (a, b) in zip(reach, padding, strict=True)]
        )
        (weight,) = call(g, lambda weight: _flipped(weight, feature_group_count), weight)
        y = x.like(
            g.op("ConvTranspose", x, weight, strides=lhs_dilation, pads=pads, **settings), shape
        )
        y = pad(g, y, _NO_BATCH_OR_CHANNEL_PADS + [(-a, -b) for a, b in rest], zero)
        if set(window_strides) != {1}:
            y = static_slice(g, y, [0] * out.ndim, [2**62] * out.ndim, [1, 1, *window_strides])
        y = y.like(y.data, shape)
    return transpose(g, y, np.argsort(y_order).tolist())


def _flipped(weight: Any, groups: int) -> Any:
    """Rearranges `(outputs, inputs / groups, *taps)` as `(inputs, outputs / groups, *flipped)`."""
    outputs, inputs, *taps = weight.shape
    grouped = weight.reshape(groups, outputs // groups, inputs, -1)[..., ::-1]
    return grouped.swapaxes(1, 2).reshape(groups * inputs, outputs // groups, *taps)


def _pool(
    g: Graph,
    out: Any,
    x: Value,
    kind: str,
    fill: float,
    *,
    window_dimensions: Any,
    window_strides: Any,
    padding: Any,
    base_dilation: Any,
    window_dilation: Any,
) -> Value:
    if {*base_dilation, *window_dilation} != {1} or not is_static(window_dimensions):
        raise Unsupported("it pools dilated or varying windows, which has no translation to ONNX")
    if x.dtype.kind != "f":
        raise Unsupported(f"it pools {x.dtype}, which has no translation to ONNX")
    # Pad explicitly, because the operators' own padding must be narrower than the window.
    x = pad(g, x, padding, np.array(fill, x.dtype))
    pooled = [i for i in range(out.ndim) if window_dimensions[i] * window_strides[i] > 1]
    if not pooled:
        return x
    others = [i for i in range(out.ndim) if i not in pooled]
    before, after = ([a.shape[i] for i in (*others, *pooled)] for a in (x, out))
    kept = before[: len(others)]
    planes = [math.prod(kept[:-1]), math.prod(kept[-1:])]
    x = reshape(g, transpose(g, x, others + pooled), planes + before[len(others) :])
    window, strides = ([sizes[i] for i in pooled] for sizes in (window_dimensions, window_strides))
    y = x.like(g.op(kind, x, kernel_shape=window, strides=strides), planes + after[len(others) :])
    return transpose(g, reshape(g, y, after), np.argsort(others + pooled).tolist())


@rule("reduce_window_max")
def _max_pool(g: Graph, out: Any, x: Value, **params: Any) -> Any:
    return _pool(g, out, x, "MaxPool", -np.inf, **params)


@rule("reduce_window_sum")
def _sum_pool(g: Graph, out: Any, x: Value, **params: Any) -> Any:
    mean = _pool(g, out, x, "AveragePool", 0, **params)
    return call(g, lambda mean: mean * math.prod(params["window_dimensions"]), mean)


@rule("reduce_window")
def _mask_pool(g: Graph, out: Any, x: Value, *others: Value, jaxpr: Any, **params: Any) -> Any:
    """Computes `all` or `any` over each window of a boolean mask, by max pooling."""
    names = [equation.primitive.name for equation in jaxpr.eqns]
    if x.dtype != bool or names not in (["and"], ["or"]) or others[0].known != (names == ["and"]):
        raise Unsupported("it uses reduce_window with its own function, which ONNX lacks")
    del params["consts"]
    sign = -1 if names == ["and"] else 1
    (signs,) = call(g, lambda x: x.astype(np.float32) * sign, x)
    peak = _pool(g, out, signs, "MaxPool", min(sign, 0), **params)
    return call(g, lambda peak: peak * sign > 0, peak)
