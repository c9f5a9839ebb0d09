"""Rules for jaxnets ops. Where a rule returns None, the op's reference is translated instead."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxnets.interop._onnx.graph import Graph, Value, type_code
from jaxnets.interop._onnx.rules.shapes import reshape
from jaxnets.interop._onnx.translate import call, rule
from jaxnets_kernels import activate_fastest, in_whole_windows, keep, lowest, peak


@rule("jaxnets_dense")
def _dense(
    g: Graph, out: Any, x: Value, weight: Value, *others: Value, axes: Any, form: Any
) -> Any:
    """Drops the op's extra axes, so that runtimes see a plain matrix product and a bias."""
    fused = jax.tree.unflatten(form, others)
    bias = [] if fused.bias is None else [fused.bias]
    is_known = all(a is None or a.known is not None for a in (weight, fused.scale, fused.bias))
    if fused.scale is not None and not (is_known and x.dtype == np.float32):
        return None
    if any(math.prod(a.shape[:-2]) != 1 for a in (weight, *bias)):
        return None
    if fused.mask is not None:
        (x,) = call(g, keep, x, fused.mask)
    rows = reshape(g, x, (*x.shape[:-2], x.shape[-1]))
    factors = rows, reshape(g, weight, weight.shape[-2:])
    shape = *rows.shape[:-1], out.shape[-1]
    if fused.scale is None:
        y = Value(g.op("MatMul", *factors), shape, x.dtype, factors=factors)
        for row in bias:
            y = y.like(g.op("Add", y, reshape(g, row, row.shape[-1:])))
    else:
        y = reshape(g, _int8_dense(g, *factors, fused), shape)
    (y,) = call(g, lambda y: activate_fastest(y, fused.activation, fused.slope), y)
    y = reshape(g, y, out.shape)
    return y if fused.residual is None else g.op("Add", fused.residual, y)


def _int8_dense(g: Graph, x: Value, weight: Value, fused: Any) -> Value:
    """Computes `int8_product` plus the bias in a few passes over memory. The reference takes 20."""
    x = reshape(g, x, (math.prod(x.shape[:-1]), x.shape[-1]))
    values, outputs = np.broadcast_to(weight.known, weight.shape), weight.shape[1]
    scale, bias = (
        np.broadcast_to(0 if a is None else a.known.ravel(), outputs).astype(np.float32)
        for a in (fused.scale, fused.bias)
    )

    def input_quantization(x: Any) -> Any:
        below, above = jnp.maximum(-x.min(1), 0), jnp.maximum(x.max(1), 0)
        step = jnp.maximum(0.5 * below + 0.5 * above, 1e-30) / 127.5
        zero = jnp.rint(below / step)
        # `0 * sum` propagates a NaN or an infinity to the result, which min and max may not do.
        factor = (step + 0 * x.sum(1))[:, None]
        terms = jnp.concatenate([(128 - zero[:, None]) * factor, jnp.ones_like(factor)], 1)
        return step, zero.astype(np.uint8), factor, terms

    # Without VNNI, x86 sums pairs of products with signed weights in 16 bits, which can saturate.
    # If any pair of weights is large enough for that, store the weights unsigned.
    middle, wide = np.uint8(128), values.astype(np.int16)
    is_safe = np.abs(np.add.reduceat(wide, range(0, len(wide), 2))).max() <= 128
    operands = (values, middle) if is_safe else ((wide + 128).astype(np.uint8), middle, middle)

    def product(levels: str) -> str:
        return g.op("Cast", g.op("MatMulInteger", levels, *operands), to=type_code(np.float32))

    step, zero, factor, terms = call(g, input_quantization, x)
    levels = g.op("QuantizeLinear", x, step, zero, axis=0)
    y = product(levels)
    if fused.input_bits > 8:
        remainder = g.op("Sub", x, g.op("DequantizeLinear", levels, step, zero, axis=0))
        fine, middles = call(g, lambda a: (a / 254, jnp.full(a.shape, 128, np.uint8)), step)
        rest = product(g.op("QuantizeLinear", remainder, fine, middles, axis=0))
        y = g.op("Add", y, g.op("Mul", rest, np.float32(1 / 254)))
    # One matrix product of depth 2 adds both the bias and the correction for the rows' zero points.
    offsets = np.stack([values.sum(0, np.int32).astype(np.float32) * scale, bias])
    y = g.op("Gemm", terms, offsets, g.op("Mul", g.op("Mul", y, scale), factor))
    return x.like(y, (x.shape[0], outputs))


def _masked(g: Graph, kind: str, fill: float, x: Value, mask: Any, axis: int) -> Any:
    (x,) = call(g, lambda x, mask=None: keep(x, mask, -np.inf), x, *mask)
    return call(
        g, lambda y, mask=None: keep(y, mask, fill), x.like(g.op(kind, x, axis=axis)), *mask
    )


@rule("jaxnets_softmax")
def _softmax(g: Graph, out: Any, x: Value, *mask: Value, axes: Any, quiet: bool) -> Any:
    return None if quiet or len(axes) != 1 else _masked(g, "Softmax", 0, x, mask, *axes)


@rule("jaxnets_log_softmax")
def _log_softmax(g: Graph, out: Any, x: Value, *mask: Value, axes: Any) -> Any:
    return None if len(axes) != 1 else _masked(g, "LogSoftmax", -np.inf, x, mask, *axes)


@rule("jaxnets_layer_norm")
def _layer_norm(
    g: Graph, out: Any, x: Value, *rows: Value, axes: Any, eps: float, centre: bool
) -> Any:
    if not centre or x.dtype != np.float32 or any(math.prod(row.shape[:-1]) != 1 for row in rows):
        return None
    vectors = (reshape(g, row, row.shape[-1:]) for row in rows)
    return g.op("LayerNormalization", x, *vectors, epsilon=eps)


@rule("jaxnets_gelu")
def _gelu(g: Graph, out: Any, x: Value, *, axes: Any) -> Any:
    """Writes GELU in the order of operations that ONNX Runtime recognises and fuses."""
    root, one, half = (np.array(n, x.dtype) for n in (math.sqrt(2), 1, 0.5))
    share = g.op("Add", g.op("Erf", g.op("Div", x, root)), one)
    return g.op("Mul", g.op("Mul", x, share), half)


@rule("jaxnets_pool")
def _pool(g: Graph, out: Any, x: Value, **settings: Any) -> Any:
    return call(g, functools.partial(in_whole_windows, **settings), x)


@rule("jaxnets_max")
def _max(g: Graph, out: Any, x: Value, *mask: Value, axes: Any) -> Any:
    """Replaces the reference, whose custom reduction function ONNX cannot express."""
    return call(g, lambda x, mask=None: peak(keep(x, mask, lowest(x)), axes), x, *mask)
