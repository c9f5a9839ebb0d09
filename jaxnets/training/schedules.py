"""Learning-rate schedules for optax. Each maps the number of steps already taken to a rate."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp

from jaxnets._errors import InputError
from jaxnets.training._run import check_counts

__all__ = ["noam", "warmup_cosine"]


def noam(width: int, warmup_steps: int, factor: float = 1.0) -> Callable[[Any], Any]:
    """Rises linearly to `factor / sqrt(width * warmup_steps)`, then falls as `1 / sqrt(step)`.

    The result maps a scalar, the number of steps taken, to a scalar rate.

    >>> round(float(noam(256, 100)(99)), 6)
    0.00625
    """
    check_counts(width=width, warmup_steps=warmup_steps)

    def schedule(count: Any) -> Any:
        step = jnp.asarray(count, jnp.float32) + 1
        return factor * width**-0.5 * jnp.minimum(step**-0.5, step * warmup_steps**-1.5)

    return schedule


def warmup_cosine(peak: float, steps: int, warmup_steps: int) -> Callable[[Any], Any]:
    """Rises linearly from 0 to `peak`, then falls along half a cosine to 0 at `steps`.

    The result maps a scalar, the number of steps taken, to a scalar rate.
    """
    import optax

    check_counts(steps=steps)
    if warmup_steps < 0:
        raise InputError(f"warmup_steps: expected 0 or more, got {warmup_steps!r}")
    # A run may end within its warm-up, which optax refuses.
    return optax.warmup_cosine_decay_schedule(0, peak, warmup_steps, max(steps, warmup_steps + 1))
