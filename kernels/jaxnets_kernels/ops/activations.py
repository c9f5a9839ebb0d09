"""The elementwise activation functions, by name, in plain JAX."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

PLAIN: dict[str, Callable[[Array], Array]] = {
    "linear": lambda x: x,
    "relu": jax.nn.relu,
    "gelu": lambda x: x * (0.5 + 0.5 * lax.erf(x * 0.5**0.5)),
    "gelu_tanh": functools.partial(jax.nn.gelu, approximate=True),
    "silu": jax.nn.silu,
    "elu": jax.nn.elu,
    "selu": jax.nn.selu,
    "softplus": jax.nn.softplus,
    "mish": jax.nn.mish,
    "sigmoid": jax.nn.sigmoid,
    "tanh": jnp.tanh,
    "softsign": jax.nn.soft_sign,
    "gaussian": lambda x: jnp.exp(-x * x),
    "step": lambda x: jnp.where(jnp.isnan(x), lax.stop_gradient(x), (x > 0).astype(x.dtype)),
}
# The activations that take a slope, each with its default slope.
SLOPED: dict[str, tuple[Callable[[Array, float], Array], float]] = {
    "leaky_relu": (jax.nn.leaky_relu, 0.01),
    "hard_sigmoid": (lambda x, slope: jnp.clip(slope * x + 0.5, 0, 1), 1 / 6),
}
NAMES = (*PLAIN, *SLOPED)  # csrc/activations.h numbers them in this order
# `maximum(x, 0)` has the values of ReLU, but a derivative of 1/2 at 0.
RAMP = "ramp"
FUSED_IN_TRAINING = "linear", "relu", "leaky_relu", "gelu", "silu"  # csrc has their derivatives


def slope_of(name: str, slope: float | None) -> float:
    """Returns the slope that `activate` uses, or 0 for a function that has none."""
    return float(SLOPED[name][1] if slope is None else slope) if name in SLOPED else 0.0


def code_of(name: str) -> int:
    """Returns the number by which the C++ kernels know an activation."""
    return NAMES.index("relu" if name == RAMP else name)


def activate(x: Array, name: str, slope: float | None = None) -> Array:
    if name == RAMP:
        return jnp.maximum(x, 0)
    return SLOPED[name][0](x, slope_of(name, slope)) if name in SLOPED else PLAIN[name](x)
