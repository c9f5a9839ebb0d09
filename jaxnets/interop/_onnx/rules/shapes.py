"""Rules for reshaping, broadcasting, slicing, padding, joining and casting."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxnets.interop._onnx.graph import Graph, Value, is_static, type_code
from jaxnets.interop._onnx.translate import Unsupported, call, check_dtype, rule


def reshape(g: Graph, x: Value, shape: Sequence[Any]) -> Value:
    x, shape = x.source or x, tuple(shape)
    if x.shape == shape:
        return x
    if not isinstance(x.data, str):
        return x.like(x.data.reshape(shape), shape)
    # Unlike Reshape, Squeeze and Unsqueeze need no sizes, and runtimes move transposes past them.
    if (added := _extra_ones(shape, x.shape)) is not None:
        name = g.op("Unsqueeze", x, g.sizes(added))
    elif (dropped := _extra_ones(x.shape, shape)) is not None:
        name = g.op("Squeeze", x, g.sizes(dropped))
    else:
        inferred = [size if is_static([size]) else -1 for size in shape]
        name = g.op("Reshape", x, g.sizes(inferred if inferred.count(-1) < 2 else shape))
    return Value(name, shape, x.dtype, source=x)


def _extra_ones(long: Sequence[Any], short: Sequence[Any]) -> list[int] | None:
    """Returns the size-1 axes that `long` adds to `short`, or None if they differ otherwise."""
    rest, extra = list(short), []
    for axis, size in enumerate(long):
        if rest[:1] == [size]:
            rest.pop(0)
        else:
            extra.append(axis)
    return extra if not rest and all(long[axis] == 1 for axis in extra) else None


def transpose(g: Graph, x: Value, order: Sequence[int]) -> Value:
    order, shape = list(map(int, order)), [x.shape[axis] for axis in order]
    if order == sorted(order):
        return x
    if isinstance(x.data, str):
        return x.like(g.op("Transpose", x, perm=order), shape)
    return x.like(x.data.transpose(order), shape)


def broadcast_to(g: Graph, x: Value, shape: Sequence[Any]) -> Value:
    """Broadcasts a scalar, or a value of the same rank."""
    if x.shape == tuple(shape):
        return x
    return Value(
        g.op("Expand", x.unbroadcast, g.sizes(shape)), tuple(shape), x.dtype, compact=x.unbroadcast
    )


def static_slice(g: Graph, x: Value, starts: Any, ends: Any, steps: Any = None) -> Value:
    spans = list(zip(starts, ends, steps or [1] * len(x.shape), strict=True))
    axes = [axis for axis, span in enumerate(spans) if span != (0, x.shape[axis], 1)]
    if not axes:
        return x
    first, last, step = (g.sizes([spans[axis][i] for axis in axes]) for i in range(3))
    shape = [(end - start + step - 1) // step for start, end, step in spans]
    return x.like(g.op("Slice", x, first, last, g.sizes(axes), step), shape)


def pad(g: Graph, x: Value, edges: Sequence[Sequence[Any]], fill: Any) -> Value:
    """`edges` has `(before, after)` for each axis. A negative count crops."""
    if not any(count != 0 for pair in edges for count in pair):
        return x
    before, after = zip(*edges, strict=True)
    shape = [size + sum(pair) for size, pair in zip(x.shape, edges, strict=True)]
    return x.like(g.op("Pad", x, g.sizes([*before, *after]), fill), shape)


@rule("reshape", "squeeze", fold=False)
def _reshape(g: Graph, out: Any, x: Value, *, dimensions: Any, **params: Any) -> Value:
    reordered = "new_sizes" in params and dimensions
    return reshape(g, transpose(g, x, dimensions) if reordered else x, out.shape)


@rule("transpose", fold=False)
def _transpose(g: Graph, out: Any, x: Value, *, permutation: Any) -> Value:
    return transpose(g, x, permutation)


@rule("broadcast_in_dim", fold=False)
def _broadcast(g: Graph, out: Any, x: Value, *, broadcast_dimensions: Any, **_: Any) -> Value:
    own = dict(zip(broadcast_dimensions, x.unbroadcast.shape, strict=False))
    return broadcast_to(
        g, reshape(g, x.unbroadcast, [own.get(i, 1) for i in range(out.ndim)]), out.shape
    )


@rule("convert_element_type", fold=False)
def _convert(g: Graph, out: Any, x: Value, **_: Any) -> Value:
    if x.dtype == out.dtype:
        return x
    check_dtype(out.dtype)
    if x.known is None:
        data: Any = x.unbroadcast
        if x.dtype.kind == "f" and out.dtype.kind in "iu":  # JAX saturates, and ONNX may wrap
            low, high = np.iinfo(out.dtype).min, np.iinfo(out.dtype).max
            limits = np.array(low, x.dtype), np.nextafter(*np.array([high + 1.0, 0], x.dtype))
            data = g.op("Where", g.op("IsNaN", data), np.zeros((), x.dtype), data)
            data = g.op("Clip", data, *limits)
        data = g.op("Cast", data, to=type_code(out.dtype))
    elif x.dtype.kind == "f" and out.dtype.kind in "iu":
        data = np.asarray(lax.convert_element_type(x.known, out.dtype))
    else:
        data = x.known.astype(out.dtype)
    return broadcast_to(g, Value(data, x.unbroadcast.shape, out.dtype), out.shape)


@rule("dim_as_value")
def _size(g: Graph, out: Any, *, dim: Any) -> str:
    return g.op("Cast", g.op("Squeeze", g.sizes([dim])), to=type_code(out.dtype))


@rule("iota")
def iota(g: Graph, out: Any, *, dimension: int = 0, **_: Any) -> Value:
    size = out.shape[dimension]
    indices = g.op("Range", np.int64(0), g.op("Squeeze", g.sizes([size])), np.int64(1))
    line = Value(g.op("Cast", indices, to=type_code(out.dtype)), (size,), out.dtype)
    return _broadcast(g, out, line, broadcast_dimensions=[dimension])


@rule("slice")
def _slice(
    g: Graph, out: Any, x: Value, *, start_indices: Any, limit_indices: Any, strides: Any
) -> Any:
    return static_slice(g, x, start_indices, limit_indices, strides).data


@rule("pad")
def _pad(g: Graph, out: Any, x: Value, fill: Value, *, padding_config: Any) -> Value:
    if any(between for *_, between in padding_config):
        raise Unsupported("it pads between elements, which has no translation to ONNX")
    return pad(g, x, [edges for *edges, _ in padding_config], fill)


@rule("rev")
def _reverse(g: Graph, out: Any, x: Value, *, dimensions: Any) -> str:
    back, end = (g.sizes([n] * len(dimensions)) for n in (-1, -(2**62)))
    return g.op("Slice", x, back, end, g.sizes(dimensions), back)


@rule("concatenate")
def _concatenate(g: Graph, out: Any, *parts: Value, dimension: int) -> str:
    return g.op("Concat", *parts, axis=dimension)


@rule("stack")
def _stack(g: Graph, out: Any, *parts: Value, axis: int) -> str:
    shape = [1 if i == axis else size for i, size in enumerate(out.shape)]
    return g.op("Concat", *(reshape(g, part, shape) for part in parts), axis=axis)


@rule("split")
def _split(g: Graph, out: Any, x: Value, *, sizes: Any, axis: int) -> list[str]:
    return g.ops("Split", len(sizes), x, g.sizes(sizes), axis=int(axis))


@rule("unstack")
def _unstack(g: Graph, out: Any, x: Value, *, axis: int) -> list[Value]:
    return call(g, lambda x: [a.squeeze(axis) for a in jnp.split(x, x.shape[axis], axis)], x)


@rule("tile")
def _tile(g: Graph, out: Any, x: Value, *, reps: Any) -> str:
    return g.op("Tile", x, g.sizes(reps))
