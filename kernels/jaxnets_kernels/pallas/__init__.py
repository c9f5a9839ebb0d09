"""The CUDA back end, in Pallas for Mosaic GPU. Private; reach it with `backend="pallas"`.

This file decides what the kernels serve. It does not import Pallas, which is slow to load.
"""

import importlib
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp

from jaxnets_kernels.pallas import cards

if TYPE_CHECKING:
    from jaxnets_kernels._op import Op

Axes = tuple[int, ...]


def kernel(name: str) -> Callable[..., Any]:
    """The function of this name in `ops`, loaded at its first call."""

    def call(*operands: Any, **settings: Any) -> Any:
        return getattr(importlib.import_module(f"{__name__}.ops"), name)(*operands, **settings)

    return call


def refusal(op: "Op", ctx: Any, *, axes: Axes, quiet: bool = False, **settings: Any) -> str | None:
    """Why the kernels cannot serve this call; None where they can."""
    x, last = ctx.avals_in[0], ctx.avals_in[-1]
    if x.dtype not in (jnp.float32, jnp.bfloat16):
        return "it takes float32 or bfloat16"
    if quiet or (last.dtype == jnp.bool and not op.whole):
        return "it has no kernel for where= or quiet="
    if axes and axes[-1] - axes[0] >= len(axes):
        return "it takes only neighbouring axes"
    if x.size >= 2**31:
        return "it takes fewer than 2**31 elements"
    return cards.refusal(cards.capability(ctx.module_context.backend))


def is_faster(ctx: Any, x: Any, *others: Any, axes: Axes, **settings: Any) -> bool:
    """Only on Hopper, and with a tile for each multiprocessor; XLA can fuse a smaller op."""
    length = math.prod(x.shape[axis] for axis in axes)
    inner = math.prod(x.shape[max(axes, default=0) + 1 :])
    fills_a_tile = length > 1 if inner == 1 else length * inner >= 1024
    on_hopper = cards.capability(ctx.module_context.backend) == cards.HOPPER
    return on_hopper and x.size >= 1 << 19 and fills_a_tile
