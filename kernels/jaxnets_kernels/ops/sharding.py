"""Runs an op on each device's shard. By default XLA would gather a custom call's operands."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental.custom_partitioning import (
    ArrayMapping,
    CompoundFactor,
    SdyShardingRule,
    custom_partitioning,
)
from jax.interpreters import ad, mlir

from jaxnets_kernels._backends import OpSpec, Rule
from jaxnets_kernels.ops import factors
from jaxnets_kernels.ops.factors import WHOLE, Axis, Names

_AXES_OF_ROWS = {"data", "batch"}  # what people call a mesh axis that splits examples


class Shard(NamedTuple):
    """What an op's `on_shard` gets. Both functions are called like the op's reference.

    Attributes:
        kernel: The chosen implementation.
        plain: The reference.
        split: The mesh axes of each factor that is split.
        across: The mesh axes that the op must reduce over by itself.
    """

    kernel: Rule
    plain: Rule
    split: Mapping[str, Names] = {}
    across: Names = ()


def by_name(shard: Shard, *arrays: Array, axes: Any, **settings: Any) -> Any:
    """The usual `on_shard`. Where shards depend on each other, the reference runs collectives."""
    run = shard.plain if shard.across else shard.kernel
    return run(*arrays, axes=axes + shard.across, **settings)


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


def can_partition(op: OpSpec, ctx: Any, settings: dict[str, Any]) -> bool:
    """Whether a kernel can run here without gathering what plain JAX would leave split.

    One that needs its core axes whole can where only rows are split. The types show that for an
    explicit mesh, and for an automatic one only the names of its axes do.
    """
    if _is_local(ctx) or _stand_in_devices(ctx) is None:
        return _is_local(ctx)
    if not (core_ndim := op.count_core_axes(settings)) or op.factors(*ctx.avals_in, **settings):
        return True
    shardings = [a.sharding for a in ctx.avals_in if not a.sharding.mesh.empty]
    automatic = {name for a in shardings for name in a.mesh.auto_axes if a.mesh.shape[name] > 1}
    is_split = any(any(a.spec[-core_ndim:]) for a in shardings)
    return bool(shardings) and automatic <= _AXES_OF_ROWS and not is_split


def _rule(arrays: list[list[Axis]], operands: int) -> SdyShardingRule:
    def mapping(axes: list[Axis]) -> ArrayMapping:
        names = ([name.replace(WHOLE, "whole") for name in axis] for axis in axes)
        return ArrayMapping(*(own[0] if len(own) == 1 else CompoundFactor(*own) for own in names))

    every = [axis for axes in arrays for axis in axes]
    alone = {name for axis in every if len(axis) == 1 for name in axis}
    sizes = {name: size for axis in every for name, size in axis.items()}
    whole = [name.replace(WHOLE, "whole") for name in sizes if name.startswith(WHOLE)]
    mappings = tuple(map(mapping, arrays))
    stated: Any = {name.replace(WHOLE, "whole"): sizes[name] for name in sizes.keys() - alone}
    return SdyShardingRule(
        mappings[:operands], mappings[operands:], need_replication_factors=(*whole,), **stated
    )


def _partition(
    op: OpSpec,
    shard: Shard,
    settings: Any,
    arrays: list[list[Axis]],
    reduced: Sequence[str],
    devices: Any,
    _: Any,
    operands: Any,
    results: Any,
) -> tuple[Any, ...]:
    mesh, tilings = factors.recover_mesh([*operands, *results], devices)
    split = factors.choose_split(arrays, tilings, len(operands), mesh.shape)

    def names(*axes: Axis) -> Names:
        return tuple(name for axis in axes for factor in axis for name in split.get(factor, ()))

    across = tuple(name for factor in reduced for name in split.get(factor, ()))
    shardings = [jax.NamedSharding(mesh, jax.P(*(names(a) or None for a in own))) for own in arrays]

    def on_shard(*shards: Array) -> list[Array]:
        given = list(shards)
        if op.like is not None:
            shape = shardings[len(operands)].shard_shape(results[0].shape)
            given.insert(op.like, jnp.zeros(shape, results[0].dtype))

        def merged(part: Array, axes: list[Axis]) -> Array:
            done = names(*axes) + across
            lost = tuple(name for own in split.values() for name in own if name not in done)
            return op.merge(part, axes=lost) if lost and op.merge else part

        # XLA calls this while compiling, when the caller's `jax.set_mesh` is still in force.
        with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
            parts = op.on_shard(shard._replace(split=split, across=across), *given, **settings)
            return list(map(merged, jax.tree.leaves(parts), arrays[len(operands) :]))

    return mesh, on_shard, shardings[len(operands) :], tuple(shardings[: len(operands)])


def per_shard(
    op: OpSpec, ctx: Any, kernel: Rule, plain: Rule, settings: dict[str, Any]
) -> tuple[Any, Callable[..., Any]]:
    """Returns the context and the function to lower, so that `kernel` sees one shard at a time."""
    whole = functools.partial(kernel, **settings)
    if _is_local(ctx):  # cuDNN's attention uses `custom_partitioning`, which needs the devices
        return _with_devices(ctx, tuple(jax.local_devices()[:1])), whole
    if (devices := _stand_in_devices(ctx)) is None:
        return ctx, whole

    def without_like(arrays: Sequence[Any]) -> list[Any]:
        return [array for i, array in enumerate(arrays) if i != op.like]

    def result_types(*arrays: Array) -> list[Array]:
        """JAX reads only their types, since there are several devices and none is manual."""
        return [ad.instantiate_zeros(ad.Zero(result)) for result in ctx.avals_out]

    stated = op.factors(*ctx.avals_in, **settings)
    arrays = factors.of_arrays(stated, op.count_core_axes(settings), ctx.avals_in, ctx.avals_out)
    along = [] if op.merge else [factor for axis in settings["axes"] for factor in arrays[0][axis]]
    arrays, reduced = without_like(arrays), list(stated.reduced) if stated else along
    function: Any = custom_partitioning(result_types)
    function.def_partition(
        functools.partial(_partition, op, Shard(kernel, plain), settings, arrays, reduced, devices),
        decode_shardings=False,
        sharding_rule=_rule(arrays, len(without_like(ctx.avals_in))),
    )
    return _with_devices(ctx, devices), lambda *given: function(*without_like(given))


def _with_devices(ctx: Any, devices: tuple[Any, ...]) -> Any:
    """Adds the device assignment to `ctx`.

    JAX sets it only if it saw a `custom_partitioning` before it began to lower.
    """
    if not isinstance(context := ctx.module_context.axis_context, mlir.ShardingContext):
        return ctx
    context = dataclasses.replace(context, device_assignment=devices)
    return ctx.replace(module_context=ctx.module_context.replace(axis_context=context))
