"""Several dense layers that read one input, as one op."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxnets_kernels.ops.dense import PRODUCT, Fused
from jaxnets_kernels.ops.op import Op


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
        activation, slope = gate if gate and not i else ("linear", 0.0)
        fused = Fused(layer.bias, layer.scale, mask=mask, input_bits=input_bits)
        others, own = jax.tree.flatten(
            dataclasses.replace(fused, activation=activation, slope=slope)
        )
        results.append(PRODUCT(x, layer.weight, *others, axes=axes, form=own, backend=None))
    return [results[0] * results[1]] if gate else results


JOINT = Op("joint_dense", _separately, broadcasts=range(1, 2**31), core_ndim=2)
