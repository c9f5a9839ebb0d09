"""The uses of JAX's private API. None is looked up before it is needed."""

from collections.abc import Callable
from typing import Any

import jax

_REPEATING = {
    "BatchTrace": "jax.vmap",
    "ShardMapTrace": "jax.shard_map",
    "shard_map": "jax.shard_map",
    "scan": "lax.scan",
    "fori_loop": "lax.fori_loop",
    "while_body": "lax.while_loop",
}


def has_jax_started() -> bool:
    """Whether JAX has made its back ends, and with them its threads."""
    from jax._src.xla_bridge import backends_are_initialized

    return backends_are_initialized()


def tiling_of(x: Any) -> Any:
    """Returns XLA's description of how an array is divided among devices."""
    return x.sharding._to_xla_hlo_sharding(x.ndim)


def repeating_transformation(outside: Any) -> str | None:
    """Names a loop or a map of JAX's that has been entered since the trace state `outside`."""
    from jax._src import core

    trace = core.trace_ctx.trace
    while trace is not None and core.OpaqueTraceState(trace._weakref) != outside:
        frame = getattr(trace, "frame", None)
        kind = frame.debug_info.traced_for if frame else type(trace).__name__
        if name := _REPEATING.get(kind):
            return name
        trace = getattr(trace, "parent_trace", None)
    return None


def is_used(function: Callable[[Any], Any], argument: Any) -> bool:
    """Whether any result of `function` depends on its one array."""
    from jax._src.interpreters.partial_eval import dce_jaxpr

    jaxpr = jax.make_jaxpr(function)(argument).jaxpr
    return dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[1][-1]


def mosaic_interpreter_params() -> Any:
    """Returns the class of the Mosaic GPU interpreter's settings, which is public from JAX 0.11."""
    from jax._src.pallas.mosaic_gpu.interpret.params import InterpretGPUParams

    return InterpretGPUParams
