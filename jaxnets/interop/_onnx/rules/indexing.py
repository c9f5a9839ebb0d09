"""Rules for gathers, scatters and dynamic slices."""

import functools
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxnets.interop._onnx.graph import Graph, Value, type_code
from jaxnets.interop._onnx.rules.shapes import reshape, static_slice, transpose
from jaxnets.interop._onnx.translate import call, rule

_FILL = lax.GatherScatterMode.FILL_OR_DROP


def _window(g: Graph, x: Value, axes: Any, starts: Any, sizes: Any) -> Value:
    """Slices `sizes` from `x` at the vector `starts` along `axes`, clamping the starts to fit."""
    x = static_slice(
        g, x, [0] * len(sizes), [x.shape[i] if i in axes else n for i, n in enumerate(sizes)]
    )
    last = g.sizes([x.shape[i] - sizes[i] for i in axes])
    starts = g.op("Cast", starts, to=type_code(np.int64))
    starts = g.op("Min", g.op("Max", starts, np.int64(0)), last)
    ends = g.op("Add", starts, g.sizes([sizes[i] for i in axes]))
    return x.like(g.op("Slice", x, starts, ends, g.sizes(axes)), sizes)


@rule("dynamic_slice")
def _dynamic_slice(g: Graph, out: Any, x: Value, *starts: Value, slice_sizes: Any) -> Value:
    (vector,) = call(g, lambda *starts: jnp.stack(starts), *starts)
    return _window(g, x, range(len(starts)), vector, slice_sizes)


@rule("gather")
def _gather(
    g: Graph,
    out: Any,
    x: Value,
    indices: Value,
    *,
    dimension_numbers: Any,
    slice_sizes: Any,
    mode: Any,
    fill_value: Any,
    **_: Any,
) -> Any:
    """Flattens the indexed axes into the rows of one table, and the indices into row numbers."""
    numbers, batch, shape = dimension_numbers, indices.shape[:-1], x.shape
    if not batch and mode != _FILL:
        return reshape(g, _window(g, x, numbers.start_index_map, indices, slice_sizes), out.shape)
    paired = dict(
        zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)
    )
    picked = sorted([*paired, *numbers.start_index_map])
    others = [i for i in range(len(shape)) if i not in picked]
    dropped = {*paired, *numbers.collapsed_slice_dims}
    spans = [i for i in picked if i not in dropped]

    def rows_of(indices: Any) -> Any:
        indices = indices.astype(np.int32) if indices.dtype != np.int64 else indices
        grid = (*batch, *(slice_sizes[i] for i in spans))
        rows, inside = None, jnp.ones(batch, bool)
        for i in picked:
            if i in paired:
                place = lax.broadcasted_iota(indices.dtype, grid, paired[i])
            else:
                asked = lax.index_in_dim(indices, numbers.start_index_map.index(i), -1, False)
                place = jnp.clip(asked, 0, shape[i] - slice_sizes[i])
                inside &= place == asked
                place = lax.broadcast_in_dim(place, grid, range(len(batch)))
            if i in spans:
                place += lax.broadcasted_iota(indices.dtype, grid, len(batch) + spans.index(i))
            rows = place if rows is None else rows * shape[i] + place
        return rows, inside

    rows, inside = call(g, rows_of, indices)
    x = static_slice(
        g, x, [0] * len(shape), [shape[i] if i in picked else n for i, n in enumerate(slice_sizes)]
    )
    row = [slice_sizes[i] for i in others]
    table = reshape(
        g, transpose(g, x, picked + others), [math.prod(shape[i] for i in picked), *row]
    )
    y = x.like(g.op("Gather", table, rows), [*rows.shape, *row])
    kept = [i for i in spans + others if i not in dropped]
    y = reshape(g, y, [*batch, *(slice_sizes[i] for i in kept)])
    batch_axes = [i for i in range(out.ndim) if i not in numbers.offset_dims]
    targets = batch_axes + [numbers.offset_dims[sorted(kept).index(i)] for i in kept]
    y = transpose(g, y, np.argsort(targets).tolist())
    if mode != _FILL:
        return y

    def filled(y: Any, inside: Any) -> Any:
        inside = lax.broadcast_in_dim(inside, y.shape, batch_axes)
        return lax.select(inside, y, jnp.full_like(y, fill_value))

    return call(g, filled, y, inside)


def _write(g: Graph, x: Value, new: Value, reduction: str, read: Any, *indices: Value) -> Value:
    """Scatters `new` to the elements that `read(x, *indices)` would read.

    Out-of-bounds updates get the index -1, which is an extra element that is then dropped.
    """

    def flat(x: Any, new: Any, *indices: Any) -> Any:
        places = read(lax.iota(np.int32, x.size).reshape(x.shape), *indices)
        return jnp.pad(x.ravel(), (0, 1)), places.ravel(), new.ravel()

    written = g.op("ScatterElements", *call(g, flat, x, new, *indices), reduction=reduction)
    size = math.prod(x.shape)
    return reshape(g, static_slice(g, x.like(written, [size + 1]), [0], [size]), x.shape)


@rule("dynamic_update_slice")
def _update(g: Graph, out: Any, x: Value, new: Value, *starts: Value) -> Value:
    def read(places: Any, *starts: Any) -> Any:
        return lax.dynamic_slice(places, starts, new.shape, allow_negative_indices=False)

    return _write(g, x, new, "none", read, *starts)


def _scatter(
    reduction: str,
    g: Graph,
    out: Any,
    x: Value,
    indices: Value,
    new: Value,
    *,
    dimension_numbers: Any,
    mode: Any,
    **_: Any,
) -> Value:
    numbers = lax.GatherDimensionNumbers(*dimension_numbers)  # the same fields, by other names
    single = {*numbers.collapsed_slice_dims, *numbers.operand_batching_dims}
    window = (new.shape[i] for i in numbers.offset_dims)
    sizes = [1 if i in single else next(window) for i in range(out.ndim)]

    def read(places: Any, indices: Any) -> Any:
        return lax.gather(places, indices, numbers, sizes, mode=mode, fill_value=-1)

    return _write(g, x, new, reduction, read, indices)


for _name, _how in {"scatter": "none", "scatter-add": "add", "scatter-mul": "mul"}.items():
    rule(_name, _name.replace("-", "_"))(functools.partial(_scatter, _how))
