"""The CUDA back end, in Pallas for Mosaic GPU. Private; reach it with `backend="pallas"`.

This file decides which calls the kernels take. It does not import Pallas, which is slow to load.
"""

import importlib
import math
from typing import Any

import jax
import jax.numpy as jnp

from jaxnets_kernels._backends import Backend, Implementation, Rule
from jaxnets_kernels.pallas import cards

Axes = tuple[int, ...]

# These limits follow from the GPU's size and the compiled instructions, not from timings.
FEWEST_ELEMENTS = 1 << 19  # a tile for each multiprocessor of an H100
SHORTEST_LINE = 32  # with fewer, threads idle or spend their time exchanging partial results
SMALLEST_PLANE = 1024  # elements along and behind a middle axis, which one block reads

# Mosaic's interface changes with each minor version, so on a later JAX the kernels are opt-in.
NEWEST_CHECKED_JAX = (0, 12)


def is_default(card: cards.Capability | None) -> bool:
    return card == cards.HOPPER and jax.__version_info__[:2] <= NEWEST_CHECKED_JAX


BACKEND = Backend(
    "pallas",
    "cuda",
    why_unavailable=lambda client: cards.refusal(cards.capability(client)),
    is_default=lambda client: is_default(cards.capability(client)),
)


def _why_unsupported(x: Any, *others: Any, axes: Axes, **settings: Any) -> str | None:
    if x.dtype not in (jnp.float32, jnp.bfloat16):
        return "it takes float32 or bfloat16"
    if axes and axes[-1] - axes[0] >= len(axes):
        return "it takes only neighbouring axes"
    if x.size >= 2**31:
        return "it takes fewer than 2**31 elements"
    return None


def _fills_the_gpu(x: Any, *others: Any, axes: Axes, **settings: Any) -> bool:
    length = math.prod(x.shape[axis] for axis in axes)
    inner = math.prod(x.shape[max(axes, default=0) + 1 :])
    fills_a_tile = length >= SHORTEST_LINE and (inner == 1 or length * inner >= SMALLEST_PLANE)
    return x.size >= FEWEST_ELEMENTS and fills_a_tile


def implementation(
    name: str, is_faster: Rule = _fills_the_gpu, module: str = "ops"
) -> Implementation:
    """Returns an implementation that imports `module` at its first call, and runs its `name`."""

    def run(*operands: Any, **settings: Any) -> Any:
        return getattr(importlib.import_module(f"{__name__}.{module}"), name)(*operands, **settings)

    return Implementation(BACKEND, run, _why_unsupported, is_faster)
