"""Several dense layers that read one input, as one op.

The kernel hands work to the threads once, and for int8 weights it rounds the input once. The
derivatives are those of the separate layers.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxnets_kernels import native
from jaxnets_kernels._backends import Implementation
from jaxnets_kernels.ops.dense import (
    Fused,
    bind_product,
    call_kernel,
    kernel_is_faster,
    result_shape,
)
from jaxnets_kernels.ops.op import Op

_MOST_LAYERS = 7  # in one call of the kernel


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Projection:
    """One layer's `weight`, `bias` and `scale`, as `project` takes them."""

    weight: Any
    bias: Any = None
    scale: Any = None


@jax.jit(static_argnames=("input_bits", "backend"), inline=True)
def project_jointly(
    x: Array,
    projections: Sequence[Projection],
    *,
    mask: Array | None = None,
    input_bits: int = 8,
    backend: str | None = None,
) -> list[Array]:
    """Returns `project(x, ...)` for each of two or more projections."""
    return _bind(x, projections, mask, gate=None, input_bits=input_bits, backend=backend)


@jax.jit(static_argnames=("activation", "slope", "input_bits", "backend"), inline=True)
def project_gated(
    x: Array,
    projections: Sequence[Projection],
    *,
    activation: str,
    slope: float = 0.0,
    mask: Array | None = None,
    input_bits: int = 8,
    backend: str | None = None,
) -> Array:
    """Returns `activation(gate(x)) * up(x)`, for the two projections `gate` and `up`."""
    gate = activation, slope
    return _bind(x, projections, mask, gate=gate, input_bits=input_bits, backend=backend)[0]


def _bind(x: Array, projections: Sequence[Projection], mask: Any, **params: Any) -> list[Array]:
    rows = x[..., None, :]
    arrays, form = jax.tree.flatten((projections, None if mask is None else mask[..., None, None]))
    arrays = [jnp.expand_dims(a, range(rows.ndim - a.ndim)) for a in arrays]
    results = JOINT(rows, *arrays, axes=(x.ndim,), form=form, **params)
    return [y.squeeze(-2) for y in jax.tree.leaves(results)]


def _separately(
    x: Array, *arrays: Array, axes: Any, form: Any, gate: Any, input_bits: int
) -> list[Array]:
    projections, mask = jax.tree.unflatten(form, arrays)
    results = []
    for i, layer in enumerate(projections):
        fused = _shared(mask, None if i else gate, input_bits)
        fused = dataclasses.replace(fused, bias=layer.bias, scale=layer.scale)
        results.append(bind_product(x, layer.weight, fused))
    return [results[0] * results[1]] if gate else results


def _shared(mask: Any, gate: Any, input_bits: int) -> Fused:
    activation, slope = gate or ("linear", 0.0)
    return Fused(mask=mask, activation=activation, slope=slope, input_bits=input_bits)


def _shapes(x: Any, *arrays: Any, form: Any, gate: Any, **settings: Any) -> list[tuple[int, ...]]:
    projections, _ = jax.tree.unflatten(form, arrays)
    shapes = [result_shape(x, layer.weight, layer.bias, layer.scale) for layer in projections]
    return [jnp.broadcast_shapes(*shapes)] if gate else shapes


def _kernel(
    x: Array, *arrays: Array, axes: Any, form: Any, gate: Any, input_bits: int
) -> list[Array]:
    projections, mask = jax.tree.unflatten(form, arrays)
    layers = [(layer.weight, layer.bias, layer.scale) for layer in projections]
    parts = (layers[i : i + _MOST_LAYERS] for i in range(0, len(layers), _MOST_LAYERS))
    fused = _shared(mask, gate, input_bits)
    return [y for part in parts for y in call_kernel(x, part, fused, gated=bool(gate))]


def _why_unsupported(x: Any, *arrays: Any, form: Any, gate: Any, **settings: Any) -> str | None:
    projections, _ = jax.tree.unflatten(form, arrays)
    if len({layer.scale is None for layer in projections}) > 1:
        return "it takes int8 weights for all the layers or for none"
    if gate and len({layer.weight.shape[-1] for layer in projections}) > 1:
        return "it takes a gate as wide as the layer that it multiplies"
    return native.why_unsupported(x)


def _is_faster(x: Any, *arrays: Any, form: Any, **settings: Any) -> bool:
    projections, _ = jax.tree.unflatten(form, arrays)
    return any(kernel_is_faster(x, layer.weight, layer.scale) for layer in projections)


JOINT = Op(
    "joint_dense",
    _separately,
    [Implementation(native.BACKEND, _kernel, _why_unsupported, _is_faster)],
    broadcasts=range(1, 2**31),
    core_ndim=2,
    result_shapes=_shapes,
)
