"""Runs a function of one row over any number of rows, in a few fixed sizes of chunk."""

import collections
import itertools
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np

from jaxnets import _rows
from jaxnets._devices import Shardings

# For a chunk's largest array: within a CPU's last cache, and enough to fill an accelerator.
CPU_BYTES, ACCELERATOR_BYTES = 4 << 20, 256 << 20
CPU_ROWS, ACCELERATOR_ROWS = 1 << 16, 1 << 21  # the most in a chunk, however narrow they are
MOST_SIZES = 12
_PROBE_ROWS = 1 << 16

T = TypeVar("T")


def _largest_array(jaxpr: Any) -> int:
    variables = [*jaxpr.invars, *(v for equation in jaxpr.eqns for v in equation.outvars)]
    own = (v.aval.size * v.aval.dtype.itemsize for v in variables if hasattr(v.aval, "dtype"))
    return max([1, *own, *map(_largest_array, jax.extend.core.subjaxprs(jaxpr))])


def rows_that_fit(probe: Any, platform: str) -> int:
    """A power of two, for one device, from the program for `_PROBE_ROWS` rows."""
    on_cpu = platform == "cpu"
    room, most = (CPU_BYTES, CPU_ROWS) if on_cpu else (ACCELERATOR_BYTES, ACCELERATOR_ROWS)
    rows = min(most, room * _PROBE_ROWS // _largest_array(probe))
    return 1 << max(1, rows).bit_length() - 1


def choose_sizes(largest: int, devices: int) -> list[int]:
    """Up to `MOST_SIZES` numbers of rows: one for each device, and halves of `largest`."""
    each = max(1, largest // devices)
    halves = {max(1, each >> n) for n in range(MOST_SIZES - 1)}
    return [size * devices for size in sorted({1, *halves})]


def cut(rows: int, sizes: Sequence[int]) -> Iterator[tuple[slice, int]]:
    """Each chunk's rows and its size. One more call is better than much padding."""
    start = 0
    while (left := rows - start) > 0:
        size = next((size for size in sizes if size >= left), sizes[-1])
        if size - left > max(size // 4, sizes[-1] // 16) and left >= sizes[0]:
            size = max(size for size in sizes if size <= left)
        yield slice(start, min(rows, start + size)), size
        start += size


def ahead(calls: Iterable[T], count: int) -> Iterator[T]:
    """The results of asynchronous calls, each only once `count` later calls have been started."""
    running = collections.deque[T]()
    for call in calls:
        running.append(call)
        if len(running) > count:
            yield running.popleft()
    yield from running


class Chunked:
    """`function(shared, rows)` for one set of types, where the first axis of `rows` is mapped.

    Args:
        function: Takes the pytree that all rows share, and the list of one row's arrays.
        shared: The types of the former.
        row: The types of the latter.
        shardings: The devices that share the rows.
        chunk_size: The most rows in one call; None to choose by the size of the largest array.
    """

    def __init__(
        self,
        function: Callable[[Any, list[Any]], Any],
        shared: Any,
        row: list[Any],
        shardings: Shardings,
        chunk_size: int | None,
    ) -> None:
        self.shardings, self._shared, self._row = shardings, shared, row
        devices = list(shardings.rows.device_set)
        self.types = jax.eval_shape(function, shared, row)  # of one row's results
        self._mapped = jax.vmap(lambda *a: jax.tree.leaves(function(*a)), (None, 0))
        if chunk_size is None:
            probe = jax.make_jaxpr(self._mapped)(shared, self._rows(_PROBE_ROWS))
            chunk_size = len(devices) * rows_that_fit(probe.jaxpr, devices[0].platform)
        self.sizes = choose_sizes(chunk_size, len(devices))
        self._programs: dict[int, Any] = {}
        self._lock = threading.Lock()

    def _rows(self, count: int) -> list[Any]:
        return [jax.ShapeDtypeStruct((count, *a.shape), a.dtype) for a in self._row]

    def program(self, size: int) -> Any:
        if size not in self._programs:
            with self._lock:  # so that two threads do not both compile it
                if size not in self._programs:
                    rows, whole = self.shardings.rows, self.shardings.whole
                    jitted = jax.jit(self._mapped, in_shardings=(whole, rows), out_shardings=rows)
                    self._programs[size] = jitted.lower(self._shared, self._rows(size)).compile()
        return self._programs[size]

    def fill(self, shared: Any, arrays: list[np.ndarray], outs: list[np.ndarray]) -> None:
        """From host memory to host memory. One chunk is copied while the next is computed."""

        def start(part: slice, size: int) -> tuple[slice, Any]:
            pairs = zip(arrays, self._row, strict=True)
            chunk = [_rows.convert(array[part], row.dtype, size) for array, row in pairs]
            return part, self.program(size)(shared, chunk)

        for part, results in ahead(itertools.starmap(start, cut(len(arrays[0]), self.sizes)), 1):
            for out, result in zip(outs, results, strict=True):
                out[part] = np.asarray(result)[: part.stop - part.start]

    def on_device(self, shared: Any, arrays: list[Any]) -> list[jax.Array]:
        """Without leaving the devices. Cutting and joining are small programs of their own."""
        count, chunks = len(arrays[0]), []
        if not count:
            empty = (jnp.zeros((0, *row.shape), row.dtype) for row in jax.tree.leaves(self.types))
            return jax.device_put(list(empty), self.shardings.whole)
        arrays = jax.device_put(list(map(_rows.for_jax, arrays)), self.shardings.fitting(count))
        for part, size in cut(count, self.sizes):
            rows = np.minimum(np.arange(part.start, part.start + size, dtype=np.int32), count - 1)
            pairs = zip(arrays, self._row, strict=True)
            chunk = [_take(array, rows, row.dtype) for array, row in pairs]
            chunks.append(self.program(size)(shared, jax.device_put(chunk, self.shardings.rows)))
        return [_join(parts, count) for parts in zip(*chunks, strict=True)]


@jax.jit(static_argnums=2)
def _take(array: jax.Array, rows: jax.Array, dtype: Any) -> jax.Array:
    return array[rows] if array.dtype == dtype else array[rows].astype(dtype)


@jax.jit(static_argnums=1)
def _join(parts: Sequence[jax.Array], count: int) -> jax.Array:
    return jnp.concatenate(parts)[:count]
