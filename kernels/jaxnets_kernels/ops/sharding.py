"""Runs a kernel on each device's shard. By default XLA would gather a custom call's operands.

JAX passes the user's mesh only to primitives that do not support abstract meshes or programs with
two meshes. So this module works from the tiling that XLA reports, and builds its own mesh for it.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.experimental.custom_partitioning import ArrayMapping, SdyShardingRule, custom_partitioning
from jax.interpreters import mlir

from jaxnets_kernels._backends import OpSpec
from jaxnets_kernels._compat import tiling_of

Names = tuple[str, ...]


def _is_local(ctx: Any) -> bool:
    """Whether the operands are already local to a device: it is alone, or inside `shard_map`."""
    context = ctx.module_context.axis_context
    if isinstance(context, mlir.SPMDAxisContext):
        automatic = set(context.mesh.axis_names) - set(context.manual_axes)
        return all(context.mesh.shape[name] == 1 for name in automatic)
    return getattr(context, "num_devices", 1) == 1


def _stand_in_devices(ctx: Any) -> tuple[Any, ...] | None:
    """Returns as many devices as the program uses, or None if `custom_partitioning` cannot run."""
    context, backend = ctx.module_context.axis_context, ctx.module_context.backend
    shardy = getattr(jax.config, "jax_use_shardy_partitioner", True)
    if not shardy or backend is None or not isinstance(context, mlir.ShardingContext):
        return None
    devices = tuple(backend.devices()[: context.num_devices])
    return devices if len(devices) == context.num_devices else None


def can_partition(ctx: Any) -> bool:
    """Whether a kernel can run here without its operands being gathered."""
    return _is_local(ctx) or _stand_in_devices(ctx) is not None


def _recover_mesh(x: Any, devices: Sequence[Any]) -> tuple[jax.sharding.Mesh, list[Names]]:
    """Returns a mesh that expresses the tiling of `x`, and the mesh axes that split each axis."""
    unsplit: Any = jax.sharding.Mesh(np.array(devices), ("all",)), [()] * x.ndim
    tiling = tiling_of(x)
    if not tiling.is_tiled():
        return unsplit
    tiles = np.reshape(tiling.tile_assignment_devices(), tiling.tile_assignment_dimensions())
    sizes, split = {}, []  # a mesh axis is a run of device numbers with one stride
    for d in range(tiles.ndim):
        line, names = np.moveaxis(tiles, d, -1).reshape(-1, tiles.shape[d])[0], []
        while len(line) > 1:
            stride = int(line[1])
            sizes[stride] = max(2, int(np.cumprod(line == stride * np.arange(len(line))).sum()))
            line = line[:: sizes[stride]]
            names.append(f"stride{stride}")
        split.append(tuple(reversed(names)))
    if math.prod(sizes.values()) != len(devices):
        return unsplit
    strides = sorted(sizes, reverse=True)
    grid = np.reshape(devices, [sizes[stride] for stride in strides])
    return jax.sharding.Mesh(grid, [f"stride{stride}" for stride in strides]), split[: x.ndim]


def _rule(core_ndim: int, operands: Sequence[Any], results: Sequence[Any]) -> SdyShardingRule:
    """Tells the partitioner that axes of equal position and size are split alike."""
    shape, count = operands[0].shape, len(operands)
    factors = [
        [f"d{d}" if n == shape[d] else f"d{d}_{i}" for d, n in enumerate(a.shape)]
        for i, a in enumerate([*operands, *results])
    ]
    core = dict.fromkeys(name for names in factors for name in names[len(shape) - core_ndim :])
    mappings = tuple(ArrayMapping(*names) for names in factors)
    return SdyShardingRule(mappings[:count], mappings[count:], need_replication_factors=(*core,))


def _partition(
    op: OpSpec, kernel: Any, settings: Any, devices: Any, _: Any, operands: Any, results: Any
) -> tuple[Any, ...]:
    x = operands[0]
    mesh, split = _recover_mesh(x, devices)
    for d, names in enumerate(split):
        padded = x.shape[d] % math.prod(mesh.shape[name] for name in names)
        if padded or d >= x.ndim - op.count_core_axes(settings):
            split[d] = ()

    def like_x(a: Any) -> jax.NamedSharding:
        spec = (split[d] or None if n == x.shape[d] else None for d, n in enumerate(a.shape))
        return jax.NamedSharding(mesh, jax.P(*spec))

    def merge(part: Array, whole: Any) -> Array:
        lost = sum((split[d] for d, n in enumerate(whole.shape) if n < x.shape[d]), ())
        return op.merge(part, axes=lost) if lost and op.merge else part

    def on_shard(*shards: Array) -> list[Array]:
        across = sum((split[axis] for axis in settings["axes"]), ())
        # XLA calls this while compiling, when the caller's `jax.set_mesh` is still in force.
        with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
            if across and not op.merge:
                together = settings | {"axes": settings["axes"] + across}
                return jax.tree.leaves(op.reference(*shards, **together))
            return list(map(merge, jax.tree.leaves(kernel(*shards)), results))

    return mesh, on_shard, list(map(like_x, results)), tuple(map(like_x, operands))


def per_shard(
    op: OpSpec, ctx: Any, kernel: Callable[..., Any], settings: dict[str, Any]
) -> tuple[Any, Callable[..., Any]]:
    """Returns the context and the function to lower, so that `kernel` sees one shard at a time."""
    if _is_local(ctx):  # cuDNN's attention uses `custom_partitioning`, which needs the devices
        return _with_devices(ctx, tuple(jax.local_devices()[:1])), kernel
    if (devices := _stand_in_devices(ctx)) is None:
        return ctx, kernel
    # `custom_partitioning` refuses a function that holds constant arrays, unless `jit` wraps it.
    reference = jax.jit(functools.partial(op.reference, **settings))
    function: Any = custom_partitioning(lambda *a: jax.tree.leaves(reference(*a)))
    function.def_partition(
        functools.partial(_partition, op, kernel, settings, devices),
        decode_shardings=False,
        sharding_rule=_rule(op.count_core_axes(settings), ctx.avals_in, ctx.avals_out),
    )
    return _with_devices(ctx, devices), function


def _with_devices(ctx: Any, devices: tuple[Any, ...]) -> Any:
    """Adds the device assignment to `ctx`.

    JAX sets it only if it saw a `custom_partitioning` before it began to lower.
    """
    if not isinstance(context := ctx.module_context.axis_context, mlir.ShardingContext):
        return ctx
    context = dataclasses.replace(context, device_assignment=devices)
    return ctx.replace(module_context=ctx.module_context.replace(axis_context=context))
