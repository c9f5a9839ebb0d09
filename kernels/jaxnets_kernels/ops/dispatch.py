"""Chooses an op's implementation when it is lowered, where platform and shapes are known."""

import functools
from typing import Any

import jax
from jax.interpreters import mlir

from jaxnets_kernels import _backends
from jaxnets_kernels._backends import CPU_ROOM, INTERNAL, Implementation, OpSpec, memory_of
from jaxnets_kernels.ops import sharding
from jaxnets_kernels.precision import as_marked

PLATFORMS = "cpu", "cuda"  # those that have kernels


def _why_unavailable(kernel: Implementation, platform: str | None, ctx: Any) -> str | None:
    if kernel.backend.platform != platform:
        target = platform or ", ".join(ctx.module_context.platforms)
        return f"it runs on {kernel.backend.platform}, and this function is lowered for {target}"
    return kernel.backend.why_unavailable(ctx.module_context.backend)


def _refusal(op: OpSpec, name: str, ctx: Any, reason: str) -> ValueError:
    x = ctx.avals_in[0]
    return ValueError(
        f"backend={name!r} cannot compute {op.name} of {x.dtype}{list(x.shape)}: {reason}. "
        "Use backend=None to get one that can."
    )


def _first_supported(
    op: OpSpec, name: str, platform: str | None, ctx: Any, settings: Any
) -> Implementation | str:
    """Returns the back end's first implementation that supports the call, or why none does."""
    reason = "it has no kernel for this op"
    for kernel in (kernel for kernel in op.implementations if kernel.backend.name == name):
        if unavailable := _why_unavailable(kernel, platform, ctx):
            raise _refusal(op, name, ctx, unavailable)
        if not (reason := kernel.why_unsupported(*ctx.avals_in, **settings)):
            return kernel
    return reason


def _fastest(op: OpSpec, platform: str | None, ctx: Any, settings: Any) -> Implementation | None:
    suitable = (
        kernel
        for kernel in op.implementations
        if not _why_unavailable(kernel, platform, ctx)
        and kernel.backend.is_default(ctx.module_context.backend)
        and not kernel.why_unsupported(*ctx.avals_in, **settings)
        and kernel.is_faster(*ctx.avals_in, **settings)
    )
    return next(suitable, None) if sharding.can_partition(op, ctx, settings) else None


def _choose(
    op: OpSpec, backend: str | None, platform: str | None, ctx: Any, settings: Any
) -> Implementation | None:
    """Returns the implementation to run, or None for the reference."""
    named = None if backend == INTERNAL else backend
    wanted = named or _backends.preferred()
    if wanted == "xla" or not op.implementations:
        return None
    # An exported program has to run where jaxnets is not installed.
    if not named and ctx.module_context.lowering_parameters.for_export:
        return None
    if backend == INTERNAL and platform != "cpu":
        return None
    if wanted:
        found = _first_supported(op, wanted, platform, ctx, settings)
        if isinstance(found, Implementation):
            return found
        if named:
            raise _refusal(op, named, ctx, found)
    return _fastest(op, platform, ctx, settings)


def _room(platform: str | None, client: Any) -> int:
    """The bytes for one block of an op's work: part of a CPU's cache, or enough to fill a card."""
    if platform == "cpu":
        return CPU_ROOM
    devices = client.local_devices() if client and client.platform != "cpu" else []
    return min(memory_of(devices[0] if devices else None) // 256, 1 << 28)


def lower(
    op: OpSpec, platform: str | None, ctx: Any, *operands: Any, backend: str | None, **settings: Any
) -> Any:
    """The lowering rule of every op."""
    kernel = _choose(op, backend, platform, ctx, settings)
    precision = jax.default_matmul_precision.value  # XLA's partitioner calls these functions later
    is_exported, rule = ctx.module_context.lowering_parameters.for_export, op.reference
    if op.in_blocks:
        rule = functools.partial(op.in_blocks, room=_room(platform, ctx.module_context.backend))

    def plain(*arrays: Any, **settings: Any) -> Any:
        with jax.default_matmul_precision(precision):
            return jax.tree.leaves(as_marked(functools.partial(rule, **settings), *arrays))

    def chosen(*arrays: Any, **settings: Any) -> Any:
        # Empty arrays and lines of one element need no kernel. These may be a shard's arrays.
        x = arrays[0]
        if not (kernel and x.size and any(x.shape[axis] > 1 for axis in settings["axes"])):
            return plain(*arrays, **settings)
        with jax.default_matmul_precision(precision):
            return jax.tree.leaves(kernel.run(*arrays, **settings))

    if not kernel and (is_exported or not op.is_always_per_shard):
        return mlir.lower_fun(functools.partial(plain, **settings))(ctx, *operands)
    ctx, local = sharding.per_shard(op, ctx, chosen, plain, settings)
    return mlir.lower_fun(local)(ctx, *operands)
