"""Reads a jaxpr into a graph. Small calls of `jit` are inlined, for patterns to see through."""

import functools
import weakref
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

from jaxnets_kernels.precision import ROUNDED_PREFIX
from jaxnets_kernels.rewrite.graph import Graph, Node, constant, placeholder, result

PRODUCT_PRIMITIVES = "dot_general", "conv_general_dilated", "jaxnets_dense", "jaxnets_convolution"
# A call with this many products, such as a transformer's block, has little to fuse with what is
# around it. It is kept as a call, so that its repetitions are rewritten and differentiated once.
_PRODUCTS_IN_A_BLOCK = 4
_MOST_INLINED = 40  # equations, in a call that has no product
_ALGORITHMS = jax.lax.DotAlgorithm, jax.lax.DotAlgorithmPreset
_product_counts: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()


def read(closed: Any, inlines_blocks: bool = False) -> Graph:
    """Returns the graph of a jaxpr, with or without constants."""
    inputs = [placeholder(var.aval) for var in without_constants(closed).invars]
    effects: list[Node] = []
    outputs = _read(closed, inputs, None, effects, inlines_blocks)
    return Graph(inputs, outputs, effects)


def without_constants(closed: Any) -> Any:
    return getattr(closed, "jaxpr", closed)


def is_plain_call(node_or_equation: Any) -> bool:
    """Whether a call of `jit` has no settings that would be lost if it were inlined."""
    params = node_or_equation.params
    shardings = *params["in_shardings"], *params["out_shardings"]
    return not (
        any(isinstance(sharding, jax.sharding.Sharding) for sharding in shardings)
        or any((*params["in_layouts"], *params["out_layouts"], *params["compiler_options_kvs"]))
    )


def _read(
    closed: Any, inputs: Sequence[Node], outer_scope: Any, effects: list[Node], inlines_blocks: bool
) -> list[Node]:
    jaxpr = without_constants(closed)
    nodes = dict(zip(jaxpr.invars, inputs, strict=True))
    for var, value in zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=True):
        nodes[var] = constant(value, var.aval)

    def node_of(var: Any) -> Node:
        return constant(var.val, var.aval) if isinstance(var, core.Literal) else nodes[var]

    for equation in jaxpr.eqns:
        name, operands = equation.primitive.name, list(map(node_of, equation.invars))
        scope = equation.source_info.name_stack
        scope = scope if outer_scope is None else outer_scope + scope
        if name == "jit" and _is_inlined(equation, inlines_blocks):
            results = _read(equation.params["jaxpr"], operands, scope, effects, inlines_blocks)
        elif name == "copy":  # within a program, an array is only its value
            results = operands
        else:
            types = [var.aval for var in equation.outvars]
            like = types[0] if len(types) == 1 else None
            bind = functools.partial(_bind, equation)
            node = Node(_kind(equation), bind, operands, equation.params, like, equation)
            node.scope = scope
            effects += [node] if equation.effects else []
            results = [node] if like else [result(node, i, a) for i, a in enumerate(types)]
        nodes.update(zip(equation.outvars, results, strict=True))
    return list(map(node_of, jaxpr.outvars))


def _kind(equation: Any) -> str:
    """A product that names an algorithm matches no pattern, unless it is ours, which rounds."""
    name = equation.primitive.name
    if name.startswith(ROUNDED_PREFIX):
        return name.removeprefix(ROUNDED_PREFIX)
    names_one = isinstance(equation.params.get("precision"), _ALGORITHMS)
    return f"{name}_by_algorithm" if names_one else name


def _bind(equation: Any, /, *values: Any, **params: Any) -> Any:
    primitive = equation.primitive
    with equation.ctx.manager:
        results = primitive.bind(*values, **primitive.get_bind_params(params))
    return results[0] if primitive.multiple_results and len(results) == 1 else results


def _is_inlined(equation: Any, inlines_blocks: bool) -> bool:
    if equation.effects or not is_plain_call(equation):
        return False
    jaxpr = without_constants(equation.params["jaxpr"])
    if products := _count_products(jaxpr):
        return inlines_blocks or products < _PRODUCTS_IN_A_BLOCK
    dtypes = (getattr(var.aval, "dtype", None) for var in equation.outvars)
    return len(jaxpr.eqns) <= _MOST_INLINED and any(
        dtype in (np.float32, np.bool_) for dtype in dtypes
    )


def _count_products(jaxpr: Any) -> int:
    if jaxpr not in _product_counts:
        own = sum(_kind(equation) in PRODUCT_PRIMITIVES for equation in jaxpr.eqns)
        _product_counts[jaxpr] = own + sum(map(_count_products, core.subjaxprs(jaxpr)))
    return _product_counts[jaxpr]
