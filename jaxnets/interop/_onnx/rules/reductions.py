"""Rules for reductions, argmax, cumulative sums, top-k and matrix products."""

import functools
import math
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxnets.interop._onnx.graph import Graph, Value, type_code
from jaxnets.interop._onnx.rules.shapes import reshape, transpose
from jaxnets.interop._onnx.translate import call, rule


def _reduce(name: str, g: Graph, out: Any, x: Value, *, axes: Any, **_: Any) -> Any:
    if not axes:
        return x
    if x.dtype == bool:
        found = jnp.min if name in ("and", "min") else jnp.max
        return call(g, lambda x: found(x.astype(jnp.int32), axes) > 0, x)
    if name == "sum":
        return g.op("ReduceSum", x, g.sizes(axes), keepdims=0)
    return g.op(f"Reduce{name.capitalize()}", x, axes=list(map(int, axes)), keepdims=0)


def _position(kind: str, g: Graph, out: Any, x: Value, *, axes: Any, **_: Any) -> str:
    return g.op("Cast", g.op(kind, x, axis=int(axes[0]), keepdims=0), to=type_code(out.dtype))


for _name in ("sum", "prod", "max", "min", "and", "or"):
    rule(f"reduce_{_name}")(functools.partial(_reduce, _name))
for _kind in ("ArgMax", "ArgMin"):
    rule(_kind.lower())(functools.partial(_position, _kind))


@rule("cumsum")
def _running_sum(g: Graph, out: Any, x: Value, *, axis: int, reverse: bool) -> str:
    return g.op("CumSum", x, np.int64(axis), reverse=int(reverse))


@rule("top_k")
def _top(g: Graph, out: Any, x: Value, *, k: Any, axis: int = -1, **_: Any) -> list[str]:
    values, places = g.ops("TopK", 2, x, g.sizes([k]), axis=axis)
    return [values, g.op("Cast", places, to=type_code(np.int32))]


@rule("dot_general")
def _product(g: Graph, out: Any, a: Value, b: Value, *, dimension_numbers: Any, **_: Any) -> Any:
    if a.dtype != out.dtype or b.dtype != out.dtype:
        a, b = call(g, lambda a, b: (a.astype(out.dtype), b.astype(out.dtype)), a, b)
    (a_summed, b_summed), (a_batch, b_batch) = dimension_numbers
    a_free = [i for i in range(len(a.shape)) if i not in (*a_summed, *a_batch)]
    b_free = [i for i in range(len(b.shape)) if i not in (*b_summed, *b_batch)]
    batch, rows = [a.shape[i] for i in a_batch], [a.shape[i] for i in a_free]
    depth, columns = math.prod(a.shape[i] for i in a_summed), math.prod(b.shape[i] for i in b_free)
    if batch or not rows:  # without batch axes, MatMul accepts any number of row axes
        rows = [math.prod(rows)]
    a = reshape(g, transpose(g, a, [*a_batch, *a_free, *a_summed]), [*batch, *rows, depth])
    b = reshape(g, transpose(g, b, [*b_batch, *b_summed, *b_free]), [*batch, depth, columns])
    return reshape(g, a.like(g.op("MatMul", a, b), [*batch, *rows, columns]), out.shape)
