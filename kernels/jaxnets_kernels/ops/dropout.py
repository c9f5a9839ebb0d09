"""Dropout's draws: a keyed hash of each element's position.

That is far less arithmetic than `jax.random.bernoulli`, XLA fuses it into the neighbouring
operation, and a kernel can repeat it instead of storing a mask.
"""

import math

import jax.numpy as jnp
from jax import Array


def mix(bits: Array) -> Array:
    """Hashes 32 bits with Wellons's "lowbias32", a bijection in which each bit affects all."""
    for shift, factor in ((16, 0x7FEB352D), (15, 0x846CA68B)):
        bits = (bits ^ (bits >> shift)) * jnp.uint32(factor)
    return bits ^ (bits >> 16)


def threshold_and_gain(rate: float) -> tuple[int, float]:
    """An element whose draw is at least the threshold is kept, and multiplied by the gain."""
    return (math.floor(rate * 2**32), 1 / (1 - rate)) if rate < 1 else (0, 0.0)


def dropped(x: Array, rate: float, positions: Array, first: Array, second: Array) -> Array:
    """Applies dropout to `x`. The positions and the two seeds are uint32, and broadcast to it."""
    if rate in (0, 1):
        return jnp.zeros_like(x) if rate else x
    threshold, gain = threshold_and_gain(rate)
    return jnp.where(mix(mix(positions + first) ^ second) >= jnp.uint32(threshold), x * gain, 0)
