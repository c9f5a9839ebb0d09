"""The arithmetic of int8 layers, which `csrc/gemm_int8.h` follows.

Weights have a scale for each output column. Each row of the input is rounded to 256 levels between
its own least and greatest value, so its result does not depend on the other rows. The products are
summed exactly, in 32-bit integers. With 16 input bits, the rounding error is quantised to a second
byte, which takes a second product.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxnets_kernels._maths import product, widen

MOST_INPUTS = 1 << 16  # more could overflow the sums


def quantize_columns(weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns int8 `(inputs, outputs)` and float32 scales `(outputs,)` that approximate `weight`.

    Without VNNI, x86 is fastest if it adds four products in 16 bits: those of rows 0, 1, 4 and 5 of
    every eight, and separately those of the other four. The scale is chosen so that the weights of
    one sign in such a group sum to at most 128, which rules out saturation. That costs a third of a
    bit of precision on heavy-tailed weights, and under one bit on any.
    """
    filled = np.pad(weight, [(0, -len(weight) % 8), (0, 0)]) if len(weight) % 8 else weight
    groups = filled.reshape(-1, 2, 2, 2, weight.shape[1])
    one_sign = (np.abs(groups).sum((1, 3)) + np.abs(groups.sum((1, 3)))) / 2
    return _rounded(weight, one_sign.max((0, 1)) / 126)  # rounding four weights can add 2


def quantize_rows(table: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns int8 `(rows, width)` and float32 scales `(rows,)` that approximate `table`."""
    values, scale = _rounded(table, np.maximum(table.max(1), -table.min(1))[:, None] / 127)
    return values, scale[:, 0]


def _rounded(array: np.ndarray, scale: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    scale = np.maximum(scale, np.finfo(np.float32).tiny)
    values = array / scale
    return np.rint(values, out=values).astype(np.int8), scale


def int8_product(x: Array, weight: Array, scale: Array, input_bits: int) -> Array:
    """Approximates `x @ (weight * scale)`, all of one rank. A non-finite row of `x` gives NaN."""
    wide = widen(x)
    below, above = (jnp.max(a, -1, keepdims=True, initial=0) for a in (-wide, wide))
    gain = 127.5 / jnp.maximum(0.5 * below + 0.5 * above, 1e-30)
    zero = jnp.rint(below * gain)
    levels = jnp.rint(jnp.clip(wide * gain, -zero, 255 - zero)) + zero

    def multiply(values: Array) -> Array:
        return product(values.astype(jnp.int8), weight, jnp.int32)

    offsets = (zero - 128).astype(jnp.int32) * weight.sum(-2, jnp.int32, keepdims=True)
    sums = (multiply(levels - 128) - offsets).astype(wide.dtype)
    if input_bits > 8:
        sums += multiply(jnp.rint((wide * gain - (levels - zero)) * 254)).astype(wide.dtype) / 254

    step = jnp.where(jnp.isfinite(wide).all(-1, keepdims=True), 1 / gain, jnp.nan)
    return sums * step * scale.astype(wide.dtype)
