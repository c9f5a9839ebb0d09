"""Data parallelism: each device has all the parameters and a share of each batch's rows.

The step is written for the whole batch and XLA partitions it. So batch norm, dropout and the mean
loss are those of one device, and no filler is ever added.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxnets._devices import Shardings, choose_devices
from jaxnets._errors import InputError, notice
from jaxnets._trees import to_host
from jaxnets.layers._embedding import PackedBags
from jaxnets.training._data import Batch, Shuffled, Stream
from jaxnets.training._sparse import Selection

_MOST_VALUES = 3  # how many integers the processes can exchange at once


def _rows(batch: Batch) -> int:
    """How many rows the batch can be split into."""
    leaves = jax.tree.leaves(batch, is_leaf=lambda node: isinstance(node, PackedBags))
    counts = {(getattr(leaf, "shape", ()) or (1,))[0] for leaf in leaves}
    return counts.pop() if len(counts) == 1 else 1


class Placement:
    """Where the arrays go, and how the processes that hold them stay in step."""

    def __init__(
        self, devices: Any, data: Shuffled | Stream, batch_size: int, verbose: bool
    ) -> None:
        chosen = choose_devices(devices, local=False)
        processes, offered = {device.process_index for device in chosen}, len(chosen)
        self.shared, self.writes = len(processes) > 1, jax.process_index() == min(processes)
        if offered > 1:
            rows = _rows(data.first())
            if not self.shared:  # use only as many devices as divide the rows
                chosen = chosen[: max(n for n in range(1, offered + 1) if rows % n == 0)]
            is_usual = rows == batch_size or isinstance(data, Stream)
            if is_usual and rows % offered and verbose and self.writes:
                notice(
                    f"Batches of {rows} do not divide among {offered} devices; "
                    f"a multiple of {offered} would be faster."
                )
        self._shardings = Shardings.on(chosen)
        # None leaves the choice to JAX, which is the quickest to call.
        is_placed = len(chosen) > 1 or devices is not None
        self._replicated = self._shardings.replicated if is_placed else None
        self._largest = self.jit(lambda values: jnp.max(values, 0))
        # Gloo hangs unless all processes traced a program from the same lines of Python. So one
        # program serves every call, and is traced here and not where one process handles an error.
        self.all_max(0)

    def jit(self, function: Callable[..., Any], **options: Any) -> Any:
        """`jax.jit`, with the results replicated on every device."""
        return jax.jit(function, out_shardings=self._replicated, **options)

    def given(self, tree: Any) -> Any:
        """A user's arrays, which may be tied to other devices, as arguments for `jit`."""
        return tree if self._replicated is None else to_host(tree)

    def replicate(self, tree: Any) -> Any:
        """Puts a copy of each array on every device."""
        if self._replicated is None:
            return jax.device_put(tree)
        return self.jit(lambda same: same)(to_host(tree))

    def release(self, tree: Any) -> Any:
        """Turns replicated arrays into ordinary ones, on this process's default device."""
        return jax.device_put(self.given(tree))

    def split(self, batch: Batch) -> Batch:
        """Every process has the whole batch, and hands its devices their rows."""
        return batch if self._replicated is None else self._put(batch, self._sharding(batch))

    def split_selections(self, selections: list[Selection], batch: Batch) -> list[Selection]:
        if self._replicated is None:
            return selections
        return [
            dataclasses.replace(
                s,
                ids=self._put(s.ids, self._replicated),
                places=self._put(s.places, self._sharding(batch)),
            )
            for s in selections
        ]

    def _sharding(self, batch: Batch) -> Any:
        return self._shardings.fitting(_rows(batch))

    def _put(self, tree: Any, sharding: Any) -> Any:
        def put(leaf: Any) -> jax.Array:
            # `device_put` would first compare the array between all processes.
            array = np.asarray(leaf)
            return jax.make_array_from_callback(array.shape, sharding, lambda part: array[part])

        return jax.tree.map(put, tree)

    def all_max(self, *values: int) -> Sequence[int]:
        """The largest of each value among the processes. All of them must call this."""
        if not self.shared:
            return values
        rows = self._shardings.rows
        own = np.zeros((rows.num_devices, _MOST_VALUES), np.int32)
        own[:, : len(values)] = values
        return np.asarray(self._largest(self._put(own, rows))).tolist()[: len(values)]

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
