"""Runs a function of one row over any number of rows, in a few fixed sizes of chunk.

A `Chunked` chooses the chunk sizes to compile, and cuts the rows to fit.
"""

import collections
import itertools
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np

from jaxnets import _rows
from jaxnets._devices import Shardings, runs_native_kernels
from jaxnets.predictor._program import Compiled, Program
from jaxnets_kernels import PRODUCT_PRIMITIVES, memory_of

# The budget for a chunk's largest array: it fits a CPU's last-level cache, or keeps a GPU busy.
CPU_BYTES, ACCELERATOR_BYTES = 4 << 20, 256 << 20
CPU_ROWS, ACCELERATOR_ROWS = 1 << 16, 1 << 18  # the most in a chunk, however narrow they are
MOST_SIZES = 12  # each chunk size costs one compilation
CPU_ROOM = 256 << 20  # for all that a chunk's program needs, where that is plain JAX
_PROBE_ROWS = 1 << 16  # the function is traced on this many rows to measure its arrays

T = TypeVar("T")


def _largest_array(jaxpr: Any) -> int:
    """Returns the size in bytes of the largest array in `jaxpr`, nested programs included."""
    variables = [*jaxpr.invars, *(v for equation in jaxpr.eqns for v in equation.outvars)]
    own = (v.aval.size * v.aval.dtype.itemsize for v in variables if hasattr(v.aval, "dtype"))
    return max([1, *own, *map(_largest_array, jax.extend.core.subjaxprs(jaxpr))])


def _weight_bytes(jaxpr: Any) -> int:
    """Returns the bytes that the products read as their weights, which have no axis of rows."""
    products = (a for a in jaxpr.eqns if a.primitive.name in PRODUCT_PRIMITIVES)
    weights = (a.invars[1].aval for a in products)
    own = sum(a.size * a.dtype.itemsize for a in weights if _PROBE_ROWS not in a.shape)
    return own + sum(map(_weight_bytes, jax.extend.core.subjaxprs(jaxpr)))


def rows_that_fit(probe: Any, platform: str) -> int:
    """Returns one device's chunk size, a power of two, given the jaxpr for `_PROBE_ROWS` rows."""
    on_cpu = platform == "cpu"
    room, most = (CPU_BYTES, CPU_ROWS) if on_cpu else (ACCELERATOR_BYTES, ACCELERATOR_ROWS)
    # Each chunk reads all the weights, so large ones are worth a chunk that outgrows the cache.
    # A residual block holds three such arrays, and past 32 MB glibc maps new pages for every call.
    room = min(max(room, _weight_bytes(probe) // 4), 5 * room // 2)
    rows = min(most, room * _PROBE_ROWS // _largest_array(probe))
    return 1 << max(1, rows).bit_length() - 1


def choose_sizes(largest: int, devices: int) -> list[int]:
    """Returns up to `MOST_SIZES` chunk sizes in increasing order, all multiples of `devices`.

    They are `largest`, its successive halves, and the size with one row for each device.
    """
    each = max(1, largest // devices)
    halves = {max(1, each >> n) for n in range(MOST_SIZES - 1)}
    return [size * devices for size in sorted({1, *halves})]


def cut(rows: int, sizes: Sequence[int]) -> Iterator[tuple[slice, int]]:
    """Yields each chunk's slice of the rows and its padded size.

    Where the next size up would need much padding, it takes a smaller size and one more call.
    """
    start = 0
    while (left := rows - start) > 0:
        size = next((size for size in sizes if size >= left), sizes[-1])
        if size - left > max(size // 4, sizes[-1] // 16) and left >= sizes[0]:
            size = max(size for size in sizes if size <= left)
        yield slice(start, min(rows, start + size)), size
        start += size


def prefetch(results: Iterable[T], depth: int) -> Iterator[T]:
    """Yields each asynchronous call's result only after `depth` later calls have been started."""
    running = collections.deque[T]()
    for result in results:
        running.append(result)
        if len(running) > depth:
            yield running.popleft()
    yield from running


class Chunked:
    """Runs `program(signature, shared, rows)` on any number of rows of the types `row`.

    The rows are divided among the devices. `chunk_size` is the most rows in one call, or None to
    choose by the memory that the program needs. A row may be shorter than its type, and is then
    padded with zeros; a result's row is likewise cut to the shape that is asked for.
    """

    def __init__(
        self,
        program: Program,
        signature: Hashable,
        shared: list[Any],
        row: list[Any],
        shardings: Shardings,
        chunk_size: int | None,
    ) -> None:
        self.shardings, self._program = shardings, program
        self._signature, self._shared, self._row = signature, shared, row
        probe = program.trace(signature, shared, chunk_types(row, chunk_size or _PROBE_ROWS))
        # The types of one row's results.
        self.types = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape[1:], a.dtype), probe.types)
        self._room, device = None, min(shardings.rows.addressable_devices, key=lambda a: a.id)
        if chunk_size is None:
            chunk_size = shardings.parts * rows_that_fit(probe.jaxpr.jaxpr, device.platform)
            if not runs_native_kernels([device]):  # which need no memory that the jaxpr hides
                self._room = CPU_ROOM if device.platform == "cpu" else memory_of(device) // 16
        self.sizes = choose_sizes(chunk_size, shardings.parts)

    def compiled(self, size: int, pin: bool = False) -> Compiled:
        rows = chunk_types(self._row, size)
        return self._program.compiled(self.shardings, self._signature, self._shared, rows, pin=pin)

    def sizes_for(self, rows: int) -> list[int]:
        """Returns the chunk sizes, less any that this many rows would use and that do not fit.

        Only the compiler knows what a program needs, inside its ops too.
        """
        while self._room and rows and len(sizes := self.sizes) > 1:
            _, size = next(cut(min(rows, sizes[-1]), sizes))
            needed = self.compiled(size).bytes_needed()
            if needed <= self._room or size == sizes[0]:
                break
            self.sizes = [n for n in sizes if n * needed <= size * self._room] or sizes[:1]
        return self.sizes

    def fill(self, shared: Any, arrays: list[np.ndarray], outs: list[np.ndarray]) -> None:
        """Fills `outs` from NumPy `arrays`. One chunk is copied while the next is computed."""

        def start(part: slice, size: int) -> tuple[slice, Any]:
            pairs = zip(arrays, self._row, strict=True)
            chunk = [_rows.convert(a[part], row.dtype, (size, *row.shape)) for a, row in pairs]
            return part, jax.copy_to_host_async(self._run(shared, chunk))

        chunks = cut(len(arrays[0]), self.sizes_for(len(arrays[0])))
        for part, results in prefetch(itertools.starmap(start, chunks), 1):
            for out, result in zip(outs, results, strict=True):
                target = out[part]
                target[...] = np.asarray(result)[*map(slice, target.shape)]

    def on_device(self, shared: Any, arrays: list[Any], types: list[Any]) -> list[jax.Array]:
        """Computes the results on the devices, where small programs cut and join the chunks."""
        count, chunks = len(arrays[0]), []
        if not count:
            empty = [jnp.zeros((0, *row.shape), row.dtype) for row in types]
            return jax.device_put(empty, self.shardings.replicated)
        arrays = jax.device_put(list(map(_rows.for_jax, arrays)), self.shardings.fitting(count))
        for part, size in cut(count, self.sizes_for(count)):
            rows = np.minimum(np.arange(part.start, part.start + size, dtype=np.int32), count - 1)
            chunk = [_take(array, rows, row) for array, row in zip(arrays, self._row, strict=True)]
            chunks.append(self._run(shared, jax.device_put(chunk, self.shardings.rows)))
        pairs = zip(zip(*chunks, strict=True), types, strict=True)
        return [_join(parts, (count, *row.shape)) for parts, row in pairs]

    def _run(self, shared: Any, chunk: list[Any]) -> list[Any]:
        return jax.tree.leaves(self._program(self.shardings, self._signature, shared, chunk))


def chunk_types(row: list[Any], count: int) -> list[Any]:
    """Returns the types of `count` rows, given those of one."""
    return [jax.ShapeDtypeStruct((count, *a.shape), a.dtype) for a in row]


@jax.jit(static_argnums=2)
def _take(array: jax.Array, rows: jax.Array, row: jax.ShapeDtypeStruct) -> jax.Array:
    chunk = array[rows] if array.dtype == row.dtype else array[rows].astype(row.dtype)
    padding = [(0, n - own) for n, own in zip(row.shape, array.shape[1:], strict=True)]
    return chunk if row.shape == array.shape[1:] else jnp.pad(chunk, [(0, 0), *padding])


@jax.jit(static_argnums=1)
def _join(parts: Sequence[jax.Array], shape: tuple[int, ...]) -> jax.Array:
    return jnp.concatenate(parts)[*map(slice, shape)]
