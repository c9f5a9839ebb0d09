"""Rules for calls, which are inlined, and for conditionals and loops."""

from typing import Any

import jax
import numpy as np

from jaxnets.interop._onnx.graph import Graph, Value
from jaxnets.interop._onnx.rules.elementwise import select
from jaxnets.interop._onnx.rules.shapes import iota
from jaxnets.interop._onnx.translate import rule, run


@rule("copy", "device_put", "name", "optimization_barrier", fold=False)
@rule("sharding_constraint", "stop_gradient", fold=False)
def _unchanged(g: Graph, out: Any, *values: Value, **_: Any) -> list[Value]:
    return list(values)


@rule("jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "remat2", fold=False)
def _call(g: Graph, out: Any, *values: Value, **params: Any) -> list[Value]:
    return run(g, params["call_jaxpr" if "call_jaxpr" in params else "jaxpr"], *values)


@rule("cond", fold=False)
def _branch(g: Graph, out: Any, which: Value, *values: Value, branches: Any, **_: Any) -> Any:
    """Runs every branch and selects the result, as JAX does under `vmap`."""
    results = zip(*(run(g, branch, *values) for branch in branches), strict=True)
    return jax.tree.leaves([select(g, cases[0], which, *cases) for cases in results])


def _inputs(g: Graph, types: Any) -> list[Value]:
    return [Value(g.new_name("in"), like.shape, like.dtype) for like in types]


def _close(g: Graph, inputs: list[Value], outputs: list[Value]) -> Any:
    return g.close(inputs, {g.new_name("out"): value for value in outputs})


@rule("scan", fold=False)
def _scan(
    g: Graph, out: Any, *values: Value, jaxpr: Any, length: Any, reverse: bool, **params: Any
) -> list[str]:
    if "ft_in" in params:  # newer JAX; 0.10 has `num_consts` and `num_carry` instead
        fixed, carried, _ = (len(list(part)) for part in params["ft_in"].unpack())
    else:
        fixed, carried = params["num_consts"], params["num_carry"]
    scanned, stacked = list(values[fixed + carried :]), len(jaxpr.out_avals) - carried
    # ONNX's Scan takes its length from its inputs, so scan over a range if there are none.
    steps = [] if scanned else [iota(g, jax.ShapeDtypeStruct((length,), np.int32))]
    with g.inner():
        inputs = _inputs(g, jaxpr.in_avals[fixed:])
        unused = _inputs(g, [step.like("", ()) for step in steps])
        body = _close(g, inputs + unused, run(g, jaxpr, *values[:fixed], *inputs))
    directions = {"scan_input_directions": [int(reverse)] * len(scanned + steps)}
    directions |= {"scan_output_directions": [int(reverse)] * stacked} if stacked else {}
    operands = *values[fixed:], *steps
    return g.ops(
        "Scan",
        carried + stacked,
        *operands,
        body=body,
        num_scan_inputs=len(scanned + steps),
        **directions,
    )


@rule("while", fold=False)
def _while(
    g: Graph,
    out: Any,
    *values: Value,
    cond_jaxpr: Any,
    cond_nconsts: int,
    body_jaxpr: Any,
    body_nconsts: int,
) -> list[str]:
    fixed = cond_nconsts + body_nconsts
    for_test, for_body, carry = values[:cond_nconsts], values[cond_nconsts:fixed], values[fixed:]
    (begins,) = run(g, cond_jaxpr, *for_test, *carry)
    with g.inner():
        inputs = _inputs(g, [jax.ShapeDtypeStruct((), np.int64), begins, *carry])
        new = run(g, body_jaxpr, *for_body, *inputs[2:])
        body = _close(g, inputs, [*run(g, cond_jaxpr, *for_test, *new), *new])
    return g.ops("Loop", len(carry), "", begins, *carry, body=body)
