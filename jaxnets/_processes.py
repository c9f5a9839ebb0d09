"""How the processes that share some devices stay in step."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxnets._devices import Shardings, put
from jaxnets._errors import InputError

_MOST_VALUES = 3  # how many integers the processes can exchange at once


class Processes:
    """The processes that own `devices`. If there are several, all must make the same calls.

    Attributes:
        are_several: Whether there is more than this one.
        writes: Whether this is the one that writes files and shows progress.
    """

    def __init__(self, devices: Sequence[Any]) -> None:
        numbers = {device.process_index for device in devices}
        self.are_several, self.writes = len(numbers) > 1, jax.process_index() == min(numbers)
        self._shardings = Shardings.on(devices)
        self._largest = jax.jit(_largest, out_shardings=self._shardings.replicated)
        # Gloo hangs unless all processes traced a program from the same lines of Python. So one
        # program serves every call, and is traced here and not where one process handles an error.
        self.all_max(0)

    def all_max(self, *values: int) -> Sequence[int]:
        """The largest of each value among the processes."""
        if not self.are_several:
            return values
        own = np.zeros((self._shardings.parts, _MOST_VALUES), np.int32)
        own[:, : len(values)] = values
        return np.asarray(self._largest(put(own, self._shardings.rows))).tolist()[: len(values)]

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """If the block fails in one process it fails in all, which would otherwise wait for it."""
        try:
            yield
        except Exception:
            self.all_max(True)
            raise
        if self.all_max(False)[0]:
            raise InputError("another process of this run has failed; see its message")


def _largest(values: jax.Array) -> jax.Array:
    return jnp.max(values, 0)
