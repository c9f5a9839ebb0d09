"""Checks and converts what is handed to a batched function: pytrees of arrays with rows."""

import functools
import numbers
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np

from jaxnets._errors import InputError, notice


def is_table(node: Any) -> bool:
    """Nested lists of numbers are one array, as they are to NumPy."""
    while isinstance(node, list) and node:
        node = node[0]
        if isinstance(node, numbers.Number):
            return True
    return False


def to_array(leaf: Any) -> Any:
    """JAX's arrays stay as they are. A memory map stays on disk."""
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
    """Where a model's inputs stand among a table's columns; None to take all, as they come.

    Args:
        subject: What messages call the table.
        given: Its columns' names.
        wanted: The model's `input_names`, if it has any.
        width: The number of its inputs, if that is known.
    """
    fold = str.casefold if len({*map(str.casefold, wanted)}) == len(wanted) else str  # T and t
    have, want = ([fold(name.strip()) for name in names] for names in (given, wanted))
    if want and all(have.count(name) == 1 for name in want):
        return None if have == want else [have.index(name) for name in want]
    # pandas saves a frame's index under no name, and reads that column back under this one.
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
    """A data frame's columns in the order of a model's inputs. Anything else stays as it is."""
    if not (hasattr(x, "columns") and hasattr(x, "__array__")):
        return x
    given = tuple(map(str, getattr(x, "column_names", x.columns)))
    if (order := column_order("the data frame", given, wanted, width)) is None:
        return x
    return x.iloc[:, order] if hasattr(x, "iloc") else x.select([given[i] for i in order])


def jax_dtype(array: Any) -> Any:
    """What JAX would hold `array` as. It may be big-endian, as from a Fortran program."""
    dtype = (
        array.dtype
        if isinstance(array, jax.Array) or array.dtype.isnative
        else array.dtype.newbyteorder()
    )
    return jax.dtypes.canonicalize_dtype(dtype, allow_extended_dtype=True)


def for_jax(array: Any) -> Any:
    """JAX's own conversion would wrap large integers, and refuse big-endian numbers."""
    return array if isinstance(array, jax.Array) else convert(array, jax_dtype(array))


def convert(rows: np.ndarray, dtype: np.dtype, size: int | None = None) -> np.ndarray:
    """`rows` in `dtype`, filled up to `size` with the last of them, which is sure to be valid."""
    if dtype.kind in "iu" and rows.size and not np.can_cast(rows.dtype, dtype):
        low, high, limits = rows.min(), rows.max(), np.iinfo(dtype)
        if low < limits.min or high > limits.max:
            raise OverflowError(
                f"expected integers that fit {dtype}, got {low} to {high}; "
                'call jax.config.update("jax_enable_x64", True) for more'
            )
    if size is None or len(rows) == size:
        return np.asarray(rows, dtype, order="C")
    filled = np.empty((size, *rows.shape[1:]), dtype)
    filled[: len(rows)], filled[len(rows) :] = rows, rows[-1]
    return filled


def check_out(out: Any, types: Any, rows: int) -> list[np.ndarray]:
    """The arrays of `out`, once they can take this many rows of results of these types."""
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
    """Writes the batches one after another. They must fill `out` exactly."""
    room, start = min((len(a) for a in jax.tree.leaves(out) if np.ndim(a)), default=0), 0
    for batch in batches:
        arrays = jax.tree.leaves(batch)
        end = start + len(arrays[0])
        if end > room:
            raise ValueError(f"out: expected {end} rows or more, got {room}")
        types = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape[1:], a.dtype), batch)
        for target, array in zip(check_out(out, types, room), arrays, strict=True):
            target[start:end] = array
        start = end
    if start != room:
        raise ValueError(f"out: expected the {start} rows that the batches had, got {room}")
    return out


def safe_from(x: np.ndarray, outs: Sequence[np.ndarray]) -> np.ndarray:
    """`x`, copied if writing one row of results could change another row of it."""
    for out in outs:
        if np.may_share_memory(x, out):
            (start, end), (out_start, out_end) = (
                np.lib.array_utils.byte_bounds(a[:1]) for a in (x, out)
            )
            span = max(end, out_end) - min(start, out_start)
            if x.strides[0] != out.strides[0] or span > abs(x.strides[0]):
                return x.copy()
    return x
