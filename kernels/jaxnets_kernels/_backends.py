"""Chooses an op's implementation when it is lowered, where platform and shapes are known."""

import functools
import os
from typing import TYPE_CHECKING, Any

import jax
from jax.interpreters import mlir

from jaxnets_kernels import _native, _sharding, pallas

if TYPE_CHECKING:
    from jaxnets_kernels._op import Op

NAMES = ("xla", "native", "pallas")
BY_PLATFORM = {"cpu": "native", "cuda": "pallas"}
_MODULES: dict[str, Any] = {"native": _native, "pallas": pallas}


def check(op: "Op", backend: str | None) -> str | None:
    """The back end that was asked for, by argument or by environment; None for the fastest."""
    source = "backend"
    if backend is None:
        source, backend = "JAXNETS_BACKEND", os.environ.get("JAXNETS_BACKEND") or None
    if backend is not None and backend not in NAMES:
        raise ValueError(f"{source}: expected one of {', '.join(NAMES)}, got {backend!r}")
    # The variable applies to every op in the process, and some have no kernel of that kind.
    lacking = source != "backend" and backend and op.kernels and backend not in op.kernels
    return "xla" if lacking else backend


def _refusal(op: "Op", name: str, platform: str | None, ctx: Any, **settings: Any) -> str | None:
    if BY_PLATFORM.get(platform or "") != name:
        home = next(p for p, backend in BY_PLATFORM.items() if backend == name)
        target = platform or ", ".join(ctx.module_context.platforms)
        return f"it runs on {home}, and this function is lowered for {target}"
    if name not in op.kernels:
        return "it has no kernel for this op"
    return _MODULES[name].refusal(op, ctx, **settings)


def _choose(op: "Op", backend: str | None, platform: str | None, ctx: Any, **settings: Any) -> str:
    x = ctx.avals_in[0]
    if backend == "xla" or not op.kernels:
        return "xla"
    if backend is None:
        name = BY_PLATFORM.get(platform or "")
        # An exported program has to run where jaxnets is not installed.
        if name is None or ctx.module_context.lowering_parameters.for_export:
            return "xla"
        usable = _sharding.can_follow(ctx) and not _refusal(op, name, platform, ctx, **settings)
        pays = op.pays or functools.partial(_MODULES[name].is_faster, ctx)
        backend = name if usable and pays(*ctx.avals_in, **settings) else "xla"
    elif reason := _refusal(op, backend, platform, ctx, **settings):
        raise ValueError(
            f"backend={backend!r} cannot compute {op.name} of {x.dtype}{list(x.shape)}: {reason}. "
            "Use backend=None to get one that can."
        )
    return backend


def lower(
    op: "Op", platform: str | None, ctx: Any, *operands: Any, backend: str | None, **settings: Any
) -> Any:
    """The lowering rule of every op."""
    name = _choose(op, backend, platform, ctx, **settings)

    def function(*arrays: Any) -> Any:
        # Empty arrays and lines of one element need no kernel. These may be a shard's arrays.
        x, axes = arrays[0], settings["axes"]
        has_work = name != "xla" and x.size and any(x.shape[axis] > 1 for axis in axes)
        return jax.tree.leaves(
            (op.kernels[name] if has_work else op.reference)(*arrays, **settings)
        )

    ctx, local = (
        (ctx, function) if name == "xla" else _sharding.per_shard(op, ctx, function, settings)
    )
    return mlir.lower_fun(local)(ctx, *operands)
