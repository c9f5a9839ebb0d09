"""Walks a jaxpr, folding constants and passing every other equation to its rule."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal

from jaxnets.interop._onnx.graph import Graph, Value, is_static

Rule = Callable[..., Any]
_RULES: dict[str, Rule] = {}
_UNFOLDED: set[str] = set()
_SMALL = 4096  # elements; a larger result is folded only if its operands are at least as large
_DTYPES = {"bool", "float32", "float64"} | {
    f"{u}int{n}" for u in ("", "u") for n in (8, 16, 32, 64)
}


class Unsupported(Exception):
    """An operation cannot be translated. `Graph.path` is left at the layer that uses it."""


def rule(*primitives: str, fold: bool = True) -> Callable[[Rule], Rule]:
    """Registers a function as the translation of these primitives.

    It is called as `function(graph, out, *values, **params)`, where `out` has the shape and dtype
    of the first result, and it returns `Value`s or names. An equation whose operands are all
    constants is normally computed by JAX instead; with `fold=False` it goes to the rule too.
    """

    def register(function: Rule) -> Rule:
        _RULES.update(dict.fromkeys(primitives, function))
        _UNFOLDED.update(() if fold else primitives)
        return function

    return register


def constant(array: Any, like: Any) -> Value:
    is_key = jax.dtypes.issubdtype(like.dtype, jax.dtypes.extended)
    return Value(array if is_key else np.asarray(array, like.dtype), like.shape, like.dtype)


def call(g: Graph, function: Callable[..., Any], *values: Value) -> list[Value]:
    """Translates a JAX function of these values, so that a rule can be written in JAX."""
    types = (jax.ShapeDtypeStruct(value.shape, value.dtype) for value in values)
    return run(g, jax.make_jaxpr(lambda *arrays: function(*arrays))(*types), *values)


def run(g: Graph, closed: Any, *values: Value) -> list[Value]:
    """Adds the nodes of a jaxpr, applied to `values`, and returns its outputs."""
    jaxpr, consts = getattr(closed, "jaxpr", closed), getattr(closed, "consts", ())
    known = {var: constant(c, var.aval) for var, c in zip(jaxpr.constvars, consts, strict=True)}
    known.update(zip(jaxpr.invars, values, strict=True))

    def read(var: Any) -> Value:
        return constant(var.val, var.aval) if isinstance(var, Literal) else known[var]

    outer = g.path
    for equation in _needed(jaxpr):
        g.path = (*outer, *filter(None, str(equation.source_info.name_stack).split("/")))
        results = _translate(g, equation, list(map(read, equation.invars)))
        known.update(zip(equation.outvars, results, strict=True))
    g.path = outer
    return list(map(read, jaxpr.outvars))


def _needed(jaxpr: Any) -> list[Any]:
    equations, wanted = [], set(map(id, jaxpr.outvars))
    for equation in reversed(jaxpr.eqns):
        if wanted.intersection(map(id, equation.outvars)):
            equations.append(equation)
            wanted.update(map(id, equation.invars))
    return equations[::-1]


def _translate(g: Graph, equation: Any, values: list[Value]) -> list[Value]:
    name, types = equation.primitive.name, [var.aval for var in equation.outvars]
    translate = _RULES.get(name)
    if hasattr(equation.primitive, "op"):
        translate = functools.partial(_fused, equation.primitive.op, translate)
    elif name not in _UNFOLDED and _is_foldable(equation, values, types, translate is None):
        arrays = (v.data if not v.compact else np.broadcast_to(v.known, v.shape) for v in values)
        folded = equation.primitive.bind(*arrays, **equation.params)
        return list(map(constant, jax.tree.leaves(folded), types))
    if translate is None:
        raise Unsupported(f"it uses the operation {name}, which has no translation to ONNX")
    given = translate(g, types[0], *values, **equation.params)
    return [
        result if isinstance(result, Value) else Value(result, like.shape, like.dtype)
        for result, like in zip(given if isinstance(given, list) else [given], types, strict=True)
    ]


def check_dtype(dtype: Any) -> None:
    if str(dtype) not in _DTYPES:
        raise Unsupported(f"it computes in {dtype}, and ONNX exports are float32 or float64")


def _is_foldable(equation: Any, values: list[Value], types: Sequence[Any], must: bool) -> bool:
    """Returns whether to compute an equation now. `must` lifts the limit on the result's size."""
    sizes = [size for array in (*values, *types) for size in array.shape]
    if any(v.known is None for v in values) or not is_static(
        [*sizes, *jax.tree.leaves(list(equation.params.values()))]
    ):
        return False
    stored = sum(math.prod(value.unbroadcast.shape) for value in values)
    return must or sum(like.size for like in types) <= max(stored, _SMALL)


def _fused(op: Any, op_rule: Rule | None, g: Graph, out: Any, *values: Value, **params: Any) -> Any:
    """Translates a jaxnets op with its rule, or through its reference if the rule returns None."""
    settings = {key: value for key, value in params.items() if key not in ("backend", "precision")}
    translated = op_rule and op_rule(g, out, *values, **settings)
    return translated or call(g, functools.partial(op.reference, **settings), *values)
