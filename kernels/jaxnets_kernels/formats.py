"""The formats that weights are stored in, and how each is made, packed and multiplied.

`csrc/formats.h` has the same table. The formats of floats are widened to float32, which is exact,
so the format never changes a product.

Int8 weights have a scale for each output column. Each row of the input is rounded to 256 levels
between its own least and greatest value, so its result does not depend on the other rows. The
products are summed exactly, in 32-bit integers. With 16 input bits, the rounding error is quantised
to a second byte, which takes a second product.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnets_kernels._maths import Axes, keep, product, total, widen
from jaxnets_kernels.native import direct, library
from jaxnets_kernels.native.memory import aligned_empty

STRIP = 16  # the columns of a strip: a cache line of 32-bit words
MOST_INPUTS = 1 << 16  # of an int8 weight; more could overflow the sums
_FEW_ROWS = 32
_TINY = np.finfo(np.float32).tiny


class Format(NamedTuple):
    """A row of the table of formats.

    Attributes:
        number: What the C++ kernels know it by.
        dtype: That of one weight.
        row_group: A packed weight's rows are padded to a multiple of this.
    """

    number: int
    dtype: np.dtype
    row_group: int


FORMATS = {
    "float32": Format(0, np.dtype(np.float32), 1),
    "bfloat16": Format(1, np.dtype(jnp.bfloat16), 2),
    "float16": Format(2, np.dtype(np.float16), 2),
    "int8": Format(3, np.dtype(np.int8), 8),
}
# The dtypes of the formats of floats, float32 first.
FLOAT_DTYPES = [row.dtype for row in FORMATS.values() if jnp.issubdtype(row.dtype, jnp.floating)]


@dataclasses.dataclass(frozen=True)
class Layout:
    """How a weight is packed, as 32-bit words `(strips, words)`.

    A strip has `STRIP` columns. It is one cache line of header, and then `lines` of weights. In a
    line each column has a word, which holds as many of its consecutive rows as fit. The rest
    is zeros.

    Attributes:
        shape: The weight's `(inputs, outputs)`.
        format: The name of the format that it is stored in.
        dtype: The name of its own dtype. That is the format's, or float32 for exact bfloat16.
    """

    shape: tuple[int, int]
    format: str
    dtype: str

    @property
    def per_word(self) -> int:
        return 4 // FORMATS[self.format].dtype.itemsize

    @property
    def lines(self) -> int:
        return (self.shape[0] + -self.shape[0] % FORMATS[self.format].row_group) // self.per_word

    @property
    def packed_shape(self) -> tuple[int, int]:
        return -(-self.shape[1] // STRIP), (1 + self.lines) * STRIP

    def pack(self, weight: Array) -> Array:
        """Defines the words of a weight `(..., inputs, outputs)`. `ops.packing.pack` is faster."""
        leading, strips = weight.shape[:-2], self.packed_shape[0]
        sizes = self.lines * self.per_word, strips * STRIP
        padding = [(0, full - size) for full, size in zip(sizes, self.shape, strict=True)]
        weight = weight.astype(FORMATS[self.format].dtype)
        columns = jnp.pad(weight, [(0, 0)] * len(leading) + padding).mT
        words = columns.view(np.uint32)
        header = _int8_header(columns) if self.format == "int8" else None
        words = jnp.pad(words, [(0, 0)] * (words.ndim - 1) + [(1, 0)])
        words = words if header is None else words.at[..., 0].set(header.view(np.uint32))
        by_strips = words.reshape(*leading, strips, STRIP, 1 + self.lines).mT
        return by_strips.reshape(*leading, *self.packed_shape)

    def unpack(self, words: Any) -> Any:
        """Returns the weight `(..., inputs, outputs)` that some words hold, in NumPy or JAX."""
        leading, strips, n = words.shape[:-2], self.packed_shape[0], words.ndim - 2
        values = words.view(FORMATS[self.format].dtype)
        values = values.reshape(*leading, strips, 1 + self.lines, STRIP, self.per_word)
        values = values[..., 1:, :, :].transpose(*range(n), n + 1, n + 3, n, n + 2)
        values = values.reshape(*leading, self.lines * self.per_word, strips * STRIP)
        return values[..., : self.shape[0], : self.shape[1]]


def _int8_header(columns: Array) -> Array:
    """Twice each column's sum, plus one if it lacks the bound that `quantize_columns` gives."""
    groups = columns.astype(np.int32).reshape(*columns.shape[:-1], columns.shape[-1] // 8, 2, 2, 2)
    sums = groups.sum((-3, -1), np.int32)
    is_unbounded = (abs(groups).sum((-3, -1), np.int32) + abs(sums) > 256).any((-2, -1))
    return 2 * sums.sum((-2, -1), np.int32) + is_unbounded.astype(np.int32)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Packed:
    """A weight in the layout that the C++ products read. `ops.packing.pack` makes one.

    It has no derivative. `shape` and `dtype` are those of the weight as it is stored.
    """

    data: Any
    layout: Layout = dataclasses.field(metadata={"static": True})

    @property
    def shape(self) -> tuple[int, int]:
        return self.layout.shape

    @property
    def dtype(self) -> np.dtype:
        return FORMATS[self.layout.format].dtype

    def unpack(self) -> np.ndarray:
        """Returns a new array with the values and the dtype of the weight that was packed."""
        data = np.asarray(self.data)
        weight = self.layout.unpack(data)
        copy = np.may_share_memory(weight, data) or None
        return np.array(weight, FORMATS[self.layout.dtype].dtype, order="C", copy=copy)


def is_worth_packing(shape: tuple[int, ...]) -> bool:
    """Whether a product with a packed weight of this shape beats XLA's, for any number of rows."""
    return math.prod(shape) >= 1 << 14 and min(shape) >= STRIP


def quantize_columns(weight: Any) -> tuple[np.ndarray, np.ndarray]:
    """Returns int8 `(inputs, outputs)` and float32 scales `(outputs,)` that approximate `weight`.

    Without VNNI, x86 is fastest if it adds four products in 16 bits: those of rows 0, 1, 4 and 5 of
    every eight, and separately those of the other four. The scale is chosen so that the weights of
    one sign in such a group sum to at most 128, which rules out saturation. That costs a third of a
    bit of precision on heavy-tailed weights, and under one bit on any.

    Here and in `quantize_rows`, a weight that is not finite makes its scale so too. The library
    reads an array of any format of floats in place, even a view of a file.
    """
    weight = np.asarray(weight)
    if library.library():
        values, scale = aligned_empty(weight.shape, np.int8), aligned_empty(weight.shape[1])
        _run_on_floats("quantize_columns", weight, [], [values, scale])
        return values, scale
    weight = weight.astype(np.float32, copy=False)
    rows = np.pad(weight, [(0, -len(weight) % 8), (0, 0)]).reshape(-1, 2, 2, 2, weight.shape[1])
    group = [rows[:, half, :, i] for half in (0, 1) for i in (0, 1)]
    with np.errstate(all="ignore"):
        one_sign = (sum(map(np.abs, group)) + np.abs(sum(group))).max((0, 1)) / 2
        return _rounded(weight, one_sign / 126)  # rounding four weights can add 2


def quantize_rows(
    table: Any, moments: tuple[np.ndarray, np.ndarray] | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Returns int8 `(rows, width)` and float32 scales `(rows,)` that approximate `table`.

    With the results of `column_moments`, they approximate `(table - mean) / spread`.
    """
    table = np.asarray(table)
    mean, spread = (np.full(table.shape[1], a, np.float32) for a in moments or (0, 1))
    if library.library():
        values, scale = aligned_empty(table.shape, np.int8), aligned_empty(len(table))
        _run_on_floats("quantize_rows", table, [mean, spread], [values, scale])
        return values, scale
    with np.errstate(all="ignore"):
        table = np.subtract(table, mean, dtype=np.float32)
        table /= np.maximum(spread, _TINY)
        values, scale = _rounded(table, np.maximum(table.max(1), -table.min(1))[:, None] / 127)
    return values, scale[:, 0]


def column_moments(table: Any) -> tuple[np.ndarray, np.ndarray]:
    """Returns the mean and the standard deviation of each column, in float32."""
    table = np.asarray(table)
    if library.library():
        mean, spread = aligned_empty(table.shape[1]), aligned_empty(table.shape[1])
        _run_on_floats("column_moments", table, [], [mean, spread])
        return mean, spread
    table = np.array(table, np.float32, order="C")
    with np.errstate(all="ignore"):
        table -= (mean := table.mean(0))
        return mean, np.sqrt(np.square(table, out=table).mean(0))


def _run_on_floats(kernel: str, matrix: np.ndarray, others: Any, results: Any) -> None:
    if matrix.dtype not in FLOAT_DTYPES:
        matrix = matrix.astype(np.float32)
    direct.run_on_matrix(kernel, matrix, others, results, format=FORMATS[matrix.dtype.name].number)


def _rounded(array: np.ndarray, scale: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    scale = np.maximum(scale, _TINY)
    values = array / scale
    return np.rint(values, out=values).astype(np.int8), scale


def int8_product(
    x: Array, weight: Array, scale: Array, input_bits: int, across: Axes = ()
) -> Array:
    """Approximates `x @ (weight * scale)`, all of one rank. A non-finite row of `x` gives NaN.

    `across` names the mesh axes that split the inputs, if these are shards.
    """
    wide = widen(x)
    below, above = (jnp.max(a, -1, keepdims=True, initial=0) for a in (-wide, wide))
    is_finite = jnp.isfinite(wide).all(-1, keepdims=True)
    if across:
        below, above = lax.pmax(jnp.stack([below, keep(above, is_finite, jnp.inf)]), across)
        is_finite = jnp.isfinite(above)
    gain = 127.5 / jnp.maximum(0.5 * below + 0.5 * above, 1e-30)
    zero = jnp.rint(below * gain)
    levels = jnp.rint(jnp.clip(wide * gain, -zero, 255 - zero)) + zero

    parts = [levels - 128]
    if input_bits > 8:
        parts.append(jnp.rint((wide * gain - (levels - zero)) * 254))
    rows = math.prod(x.shape[:-1])
    if isinstance(rows, int) and rows <= _FEW_ROWS and x.shape[-2] == 1:
        # Reading the weight is all the cost, so one product takes every part. Ones give its sums.
        stacked = jnp.concatenate([*parts, jnp.ones_like(levels)], -2).astype(jnp.int8)
        *found, columns = jnp.split(product(stacked, weight, jnp.int32), len(parts) + 1, -2)
    else:
        found = [product(part.astype(jnp.int8), weight, jnp.int32) for part in parts]
        columns = weight.sum(-2, jnp.int32, keepdims=True)
    sums = total(found[0] - (zero - 128).astype(jnp.int32) * columns, across).astype(wide.dtype)
    if input_bits > 8:
        sums += total(found[1], across).astype(wide.dtype) / 254

    step = jnp.where(is_finite, 1 / gain, jnp.nan)
    return sums * step * scale.astype(wide.dtype)
