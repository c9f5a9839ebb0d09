"""Rotary positions: turns pairs of each head's features by an angle that grows with the step."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnets_kernels import native
from jaxnets_kernels._backends import always
from jaxnets_kernels._maths import typed, widen
from jaxnets_kernels.ops.factors import Factors
from jaxnets_kernels.ops.op import Op, same_shape


@dataclasses.dataclass(frozen=True)
class Rotation:
    """How a head of `size` features turns.

    Attributes:
        size: The number of features in a head.
        rates: The radians per step of each pair. Features beyond the pairs stay as they are.
        interleaved: Whether a pair is two neighbours, and not features `i` and `i + len(rates)`.
    """

    size: int
    rates: tuple[float, ...] = ()
    interleaved: bool = False

    def for_kernel(self, positions: Array | None, x: Array) -> tuple[list[Any], dict[str, Any]]:
        """Returns the operands and the attributes of `Rotation` in `rotary.h`."""
        rates = np.array(self.rates, np.float32)
        if positions is not None and positions.dtype != np.int32:
            positions = positions.astype(np.float32)
        rates = np.stack([-rates, rates], 1).ravel() if self.interleaved else rates
        return [native.in_rows(jax.tree.map(widen, positions), x), rates], {
            "size": self.size,
            "interleaved": self.interleaved,
        }


@jax.jit(static_argnames=("rotation", "backend"), inline=True)
def rotate(x: Array, positions: Array, rotation: Rotation, backend: str | None = None) -> Array:
    """Rotates `x`, `(..., time, heads * size)`, to `positions`, `(..., time)` or `(time,)`."""
    column = jnp.expand_dims(positions, (*range(x.ndim - 1 - positions.ndim), -1))
    return ROTATE(x, column, axes=(x.ndim - 1,), rotation=rotation, backend=backend)


def _reference(x: Array, positions: Array, *, axes: Any, rotation: Rotation) -> Array:
    wide, count = widen(x), len(rotation.rates)
    heads = wide.reshape(*x.shape[:-1], x.shape[-1] // rotation.size, rotation.size)
    rates = jnp.expand_dims(jnp.asarray(np.array(rotation.rates, wide.dtype)), range(x.ndim))
    angles = positions.astype(wide.dtype)[..., None] * rates
    # Without the barrier, XLA would compute the sines and cosines again for each head.
    cos, sin = lax.optimization_barrier((jnp.cos(angles), jnp.sin(angles)))
    pair_shape, axis = ((count, 2), -1) if rotation.interleaved else ((2, count), -2)
    a, b = jnp.unstack(heads[..., : 2 * count].reshape(*heads.shape[:-1], *pair_shape), axis=axis)
    turned = jnp.stack([a * cos - b * sin, b * cos + a * sin], axis)
    parts = turned.reshape(*heads.shape[:-1], 2 * count), heads[..., 2 * count :]
    return jnp.concatenate(parts, -1).reshape(x.shape).astype(x.dtype)


def _native(x: Array, positions: Array, *, axes: Any, rotation: Rotation) -> Array:
    positions = jnp.broadcast_to(positions, (*positions.shape[:-2], x.shape[-2], 1))
    rows, (others, numbers) = native.in_rows(widen(x), x), rotation.for_kernel(positions, x)
    y: Array = native.call("rotate", [rows, *others], typed(rows.shape), **numbers)
    return y.reshape(x.shape).astype(x.dtype)


def _factors(x: Any, positions: Any, *, axes: Any, rotation: Rotation) -> Factors:
    return Factors(["h_", "_"], ["h_"], {"h": x.shape[-1] // rotation.size})


ROTATE = Op(
    "rotate",
    _reference,
    [native.implementation(_native, always)],
    broadcasts=[1],
    core_ndim=1,
    factors=_factors,
    result_shapes=same_shape,
)


@ROTATE.define_jvp
def _jvp(tangents: Any, x: Array, positions: Array, **params: Any) -> Any:
    return ROTATE(x, positions, **params), ROTATE(tangents[0], positions, **params)


@ROTATE.define_transpose
def _transpose(g: Array, _: Any, positions: Array, *, rotation: Rotation, **params: Any) -> Any:
    back = dataclasses.replace(rotation, rates=tuple(-rate for rate in rotation.rates))
    return ROTATE(g, positions, rotation=back, **params)
