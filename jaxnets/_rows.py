"""Checks and converts what is handed to a batched function: pytrees of arrays with rows."""

import functools
import numbers
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np

from jaxnets._errors import InputError, notice
from jaxnets_kernels import aligned_empty

_MOST_UNALIGNED = 1 << 15  # bytes


def is_table(node: Any) -> bool:
    """Whether `node` is nested lists of numbers, which count as one array, as they do in NumPy."""
    while isinstance(node, list) and node:
        node = node[0]
        if isinstance(node, numbers.Number):
            return True
    return False


def to_array(leaf: Any) -> Any:
    """Converts a leaf to an array. A JAX array is left as it is, and a memory map stays on disk."""
    if isinstance(leaf, jax.Array):
        return leaf
    if type(leaf) in (int, float, complex):
        return jax.device_put(leaf)  # weakly typed, as under `jit`
    try:
        array = np.asarray(leaf)
    except ValueError:
        shapes = sorted({np.shape(np.array(row, object)) for row in leaf})
        raise ValueError(f"expected rows of one shape, got shapes {shapes}") from None
    if array.dtype.kind in "OSUMm":
        raise TypeError(
            f"expected arrays of numbers, got {type(leaf).__name__} of dtype {array.dtype}. "
            "Convert a table with x.astype(float), and pass batches as iter(batches)."
        )
    return array


def to_arrays(tree: Any) -> Any:
    return jax.tree.map(to_array, tree, is_leaf=is_table)


@functools.lru_cache(64)  # so that a loop of calls gives a notice once
def column_order(
    subject: str, given: tuple[str, ...], wanted: tuple[str, ...], width: int | None
) -> list[int] | None:
    """Returns the indices of a model's inputs among a table's columns, or None for all in order.

    `given` has the names of the columns, and messages call the table `subject`. `wanted` is the
    model's `input_names`, if it has any, and `width` is its number of inputs, if that is known.
    """
    # Case is ignored, unless the model has names that differ only by case, such as T and t.
    fold = str.casefold if len({*map(str.casefold, wanted)}) == len(wanted) else str
    have, want = ([fold(name.strip()) for name in names] for names in (given, wanted))
    if want and all(have.count(name) == 1 for name in want):
        return None if have == want else [have.index(name) for name in want]
    # pandas saves a frame's index under no name, and reads it back as "Unnamed: 0".
    has_index = len(have) > 1 and have[0].lower() in ("", "unnamed: 0") and all(have[1:])
    have = have[has_index:]
    if has_index and width not in (None, len(have)):
        raise InputError(
            f"{subject}: expected {width} columns beside the unnamed index, got {len(have)}; "
            "if the first column is an input, give it a name"
        )
    if any(name in want and want[i : i + 1] != [name] for i, name in enumerate(have)):
        raise InputError(
            f"{subject}: expected the columns {', '.join(wanted):.300}, "
            f"got {', '.join(given):.300}; give each of the model's names to one column"
        )
    if has_index:
        notice(f"{subject}: the unnamed first column is taken for an index, and left out.")
    if want and have != want:
        notice(f"{subject}: the columns are taken in order, as {', '.join(wanted):.300}.")
    return list(range(1, len(given))) if has_index else None


def select_columns(x: Any, wanted: tuple[str, ...], width: int | None) -> Any:
    """Orders a data frame's columns as the model's inputs. Other input is left as it is."""
    if not (hasattr(x, "columns") and hasattr(x, "__array__")):
        return x
    given = tuple(map(str, getattr(x, "column_names", x.columns)))
    if (order := column_order("the data frame", given, wanted, width)) is None:
        return x
    return x.iloc[:, order] if hasattr(x, "iloc") else x.select([given[i] for i in order])


def jax_dtype(array: Any) -> Any:
    """Returns the dtype that JAX would give `array`, which may be big-endian, as from Fortran."""
    dtype = (
        array.dtype
        if isinstance(array, jax.Array) or array.dtype.isnative
        else array.dtype.newbyteorder()
    )
    return jax.dtypes.canonicalize_dtype(dtype, allow_extended_dtype=True)


def for_jax(array: Any) -> Any:
    """Converts to JAX's dtype. JAX itself would wrap large integers and refuse big-endian data."""
    return array if isinstance(array, jax.Array) else convert(array, jax_dtype(array))


def convert(rows: np.ndarray, dtype: np.dtype, shape: tuple[int, ...] | None = None) -> np.ndarray:
    """Returns `rows` in `dtype`, padded to `shape`.

    Each row is lengthened with zeros, and then the last row is repeated, as it is a valid input.
    """
    if dtype.kind in "iu" and rows.size and not np.can_cast(rows.dtype, dtype):
        low, high, limits = rows.min(), rows.max(), np.iinfo(dtype)
        if low < limits.min or high > limits.max:
            raise OverflowError(
                f"expected integers that fit {dtype}, got {low} to {high}; "
                'call jax.config.update("jax_enable_x64", True) for more'
            )
    if shape is None or (shape == rows.shape and _is_ready(rows, dtype)):
        return np.asarray(rows, dtype, order="C")
    filled = (
        aligned_empty(shape, dtype) if rows.nbytes > _MOST_UNALIGNED else np.empty(shape, dtype)
    )
    if shape[1:] != rows.shape[1:]:
        filled.fill(0)
    filled[*map(slice, rows.shape)] = rows
    filled[len(rows) :] = filled[len(rows) - 1]
    return filled


def _is_ready(rows: np.ndarray, dtype: np.dtype) -> bool:
    """Whether rows need no aligned copy. XLA would make one itself, several times as slowly."""
    is_plain = rows.dtype == dtype and rows.flags.c_contiguous
    return rows.nbytes <= _MOST_UNALIGNED or (is_plain and not rows.ctypes.data % 64)


def check_out(out: Any, types: Any, rows: int) -> list[np.ndarray]:
    """Checks that `out` can hold `rows` results of these `types`, and returns its arrays."""
    expected = jax.tree.map(lambda row: (rows, *row.shape), types)
    if (actual := jax.tree.map(np.shape, out, is_leaf=is_table)) != expected:
        raise ValueError(f"out: expected shape {expected}, got {actual}")
    arrays = jax.tree.leaves(out, is_leaf=is_table)
    for array, row in zip(arrays, jax.tree.leaves(types), strict=True):
        if not (isinstance(array, np.ndarray) and array.flags.writeable):
            kind = "read-only one" if isinstance(array, np.ndarray) else type(array).__name__
            raise TypeError(f"out: expected a writable NumPy array, got a {kind}")
        if not np.can_cast(row.dtype, array.dtype, "same_kind"):
            raise TypeError(f"out: expected a dtype that can hold {row.dtype}, got {array.dtype}")
    return arrays


def gather_into(out: Any, batches: Iterable[Any]) -> Any:
    """Writes the batches into `out` one after another. They must fill it exactly."""
    capacity, start = min((len(a) for a in jax.tree.leaves(out) if np.ndim(a)), default=0), 0
    for batch in batches:
        arrays = jax.tree.leaves(batch)
        end = start + len(arrays[0])
        if end > capacity:
            raise ValueError(f"out: expected {end} rows or more, got {capacity}")
        types = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape[1:], a.dtype), batch)
        for target, array in zip(check_out(out, types, capacity), arrays, strict=True):
            target[start:end] = array
        start = end
    if start != capacity:
        raise ValueError(f"out: expected the {start} rows that the batches had, got {capacity}")
    return out


def copy_if_overlapping(x: np.ndarray, outs: Sequence[np.ndarray]) -> np.ndarray:
    """Returns `x`, or a copy if writing one row of `outs` could change another row of `x`."""
    for out in outs:
        if np.may_share_memory(x, out):
            (start, end), (out_start, out_end) = (
                np.lib.array_utils.byte_bounds(a[:1]) for a in (x, out)
            )
            span = max(end, out_end) - min(start, out_start)
            if x.strides[0] != out.strides[0] or span > abs(x.strides[0]):
                return x.copy()
    return x
