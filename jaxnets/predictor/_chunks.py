"""Runs a function of one row over any number of rows, in a few fixed sizes of chunk.

`Batched` checks a call's arguments, and keeps one `Chunked` for each combination of row shapes,
dtypes and devices. A `Chunked` chooses the chunk sizes to compile, and cuts the rows to fit.
"""

import collections
import dataclasses
import itertools
import numbers
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np

from jaxnets import _rows
from jaxnets._devices import (
    Shardings,
    check_not_forked,
    check_precision,
    choose_devices,
    runs_native_kernels,
)
from jaxnets._interrupts import interruptible
from jaxnets.predictor._program import MOST_PROGRAMS, Compiled, Program, Recent, own_context
from jaxnets_kernels import PRODUCT_PRIMITIVES, PackedStack, Weights, is_tracing, memory_of

# The budget for a chunk's largest array: it fits a CPU's last-level cache, or keeps a GPU busy.
CPU_BYTES, ACCELERATOR_BYTES = 4 << 20, 256 << 20
CPU_ROWS, ACCELERATOR_ROWS = 1 << 16, 1 << 21  # the most in a chunk, however narrow they are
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


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Layout:
    """The pytree of a batched function's arguments, and which of its leaves have rows."""

    tree: Any
    has_rows: tuple[bool, ...]

    def join(self, shared: Iterable[Any], mapped: Iterable[Any]) -> Any:
        sources = iter(shared), iter(mapped)
        return jax.tree.unflatten(self.tree, [next(sources[own]) for own in self.has_rows])


class Call(NamedTuple):
    """The leaves of a batched function's arguments, split by whether they have rows."""

    layout: Layout
    shared: list[Any]
    mapped: list[Any]  # each with its rows moved to the first axis
    rows: int

    def devices(self) -> tuple[Any, ...]:
        """Returns the devices of the first JAX array with rows, or none if all are NumPy arrays."""
        first = next((a for a in self.mapped if isinstance(a, jax.Array)), None)
        return () if first is None else tuple(sorted(first.devices(), key=lambda device: device.id))

    def sharding_of_rows(self) -> jax.NamedSharding | None:
        """Returns how the first JAX array's rows are split, if it is on a mesh."""
        own = next((a.sharding for a in self.mapped if isinstance(a, jax.Array)), None)
        return own.update(spec=jax.P(*own.spec[:1])) if isinstance(own, jax.NamedSharding) else None


class Chunked:
    """Runs `program(layout, shared, rows)` on any number of rows of the types `row`.

    The rows are divided among the devices. `chunk_size` is the most rows in one call, or None to
    choose by the memory that the program needs. A row may be shorter than its type, and is then
    padded with zeros; a result's row is likewise cut to the shape that is asked for.
    """

    def __init__(
        self,
        program: Program,
        layout: Layout,
        shared: list[Any],
        row: list[Any],
        shardings: Shardings,
        chunk_size: int | None,
    ) -> None:
        self.shardings, self._program = shardings, program
        self._layout, self._shared, self._row = layout, shared, row
        probe = program.trace(layout, shared, _repeated(row, chunk_size or _PROBE_ROWS))
        # The types of one row's results.
        self.types = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape[1:], a.dtype), probe.types)
        self._room, device = None, min(shardings.rows.addressable_devices, key=lambda a: a.id)
        if chunk_size is None:
            chunk_size = shardings.parts * rows_that_fit(probe.jaxpr.jaxpr, device.platform)
            if not runs_native_kernels([device]):  # which need no memory that the jaxpr hides
                self._room = CPU_ROOM if device.platform == "cpu" else memory_of(device) // 16
        self.sizes = choose_sizes(chunk_size, shardings.parts)

    def compiled(self, size: int, pin: bool = False) -> Compiled:
        rows = _repeated(self._row, size)
        return self._program.compiled(self.shardings, self._layout, self._shared, rows, pin=pin)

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
            return part, self._run(shared, chunk)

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
        return jax.tree.leaves(self._program(self.shardings, self._layout, shared, chunk))


def _repeated(row: list[Any], count: int) -> list[Any]:
    return [jax.ShapeDtypeStruct((count, *a.shape), a.dtype) for a in row]


@jax.jit(static_argnums=2)
def _take(array: jax.Array, rows: jax.Array, row: jax.ShapeDtypeStruct) -> jax.Array:
    chunk = array[rows] if array.dtype == row.dtype else array[rows].astype(row.dtype)
    padding = [(0, n - own) for n, own in zip(row.shape, array.shape[1:], strict=True)]
    return chunk if row.shape == array.shape[1:] else jnp.pad(chunk, [(0, 0), *padding])


@jax.jit(static_argnums=1)
def _join(parts: Sequence[jax.Array], shape: tuple[int, ...]) -> jax.Array:
    return jnp.concatenate(parts)[*map(slice, shape)]


def split_arguments(arguments: Any, in_axes: Any, names: Sequence[str]) -> Call:
    """Splits the arguments by `in_axes`, and checks that all have the same number of rows.

    Errors call the arguments by `names`, if there are any.
    """
    arguments = _rows.to_arrays(arguments)
    leaves, tree = jax.tree.flatten(arguments)
    axes = _axis_of_each(in_axes, arguments, len(leaves))
    shared, mapped = [], list[Any]()
    for i, (array, axis) in enumerate(zip(leaves, axes, strict=True)):
        if axis is None:
            shared.append(_rows.for_jax(array))
            continue
        if not -array.ndim <= axis < array.ndim:
            raise ValueError(
                f"{_name(arguments, i, names)}: expected an array with rows along axis {axis}, "
                f"got shape {array.shape}"
            )
        mapped.append(array.__array_namespace__().moveaxis(array, axis, 0) if axis else array)
        if len(mapped[-1]) != len(mapped[0]):
            expected = list(array.shape)
            expected[axis] = len(mapped[0])
            raise ValueError(
                f"{_name(arguments, i, names)}: expected shape {tuple(expected)}, with as many "
                f"rows as the arrays before it, got {array.shape}"
            )
    if not mapped:
        raise ValueError("expected at least one array with rows, got none")
    layout = Layout(tree, tuple(axis is not None for axis in axes))
    return Call(layout, shared, mapped, len(mapped[0]))


def _name(arguments: Any, leaf: int, names: Sequence[str]) -> str:
    position, *rest = jax.tree.leaves_with_path(arguments)[leaf][0]
    own = names[position.idx] if names else f"argument {position.idx}"
    return own + jax.tree_util.keystr(tuple(rest))


def _axis_of_each(in_axes: Any, arguments: Any, count: int) -> list[int | None]:
    if isinstance(in_axes, int):
        return [in_axes] * count
    axes: list[int | None] = []

    def spread(axis: int | None, subtree: Any) -> None:
        axes.extend([axis] * len(jax.tree.leaves(subtree)))

    try:
        jax.tree.map(spread, in_axes, arguments, is_leaf=lambda axis: axis is None)
    except ValueError:
        shapes = jax.tree.map(np.shape, arguments)
        raise ValueError(f"expected arguments that match in_axes={in_axes}, got {shapes}") from None
    return axes


class Batched:
    """A `Batched`, which `batched` returns, maps a function of one example over any rows."""

    def __init__(
        self,
        function: Callable[..., Any],
        weights: Weights,
        in_axes: Any,
        names: Sequence[str] = (),
        dtype: Any = None,
        *,
        devices: Sequence[Any] | None,
        chunk_size: int | None,
        precision: str,
        is_built_in: bool = False,
        shardings: Shardings | None = None,
    ) -> None:
        # `function` is called as `function(weights, *example)`. Floating-point rows are converted
        # to `dtype`, if there is one. `shardings` are for weights that are split over a mesh.
        def of_rows(weights: Any, layout: Layout, shared: list[Any], mapped: list[Any]) -> Any:
            return jax.vmap(lambda row: function(weights, *layout.join(shared, row)))(mapped)

        check_precision(precision)
        if chunk_size is not None and not (
            isinstance(chunk_size, numbers.Integral) and chunk_size > 0
        ):
            raise ValueError(f"chunk_size: expected a positive integer, got {chunk_size!r}")
        self._program = Program(of_rows, weights, precision, is_built_in=is_built_in)
        self._devices, self._chunk_size = choose_devices(devices, local=True), chunk_size
        self._in_axes = tuple(in_axes) if isinstance(in_axes, list) else in_axes
        self._names, self._dtype, self._shardings = names, dtype, shardings
        self._engines = Recent[Chunked](MOST_PROGRAMS)

    def __call__(self, *arguments: Any, out: Any = None) -> Any:
        """Returns the results, each `(rows, ...)`, for arguments with rows where `in_axes` says.

        Arrays, iterators of batches and `out` are handled as by `Predictor`.
        """
        if any(isinstance(argument, Iterator) for argument in arguments):
            return over_batches(self, arguments, out)
        return self._map(arguments, out)

    def warmup(self, *arguments: Any) -> None:
        """Compiles every program that arguments of these shapes can need, whatever their rows."""
        self._warm(arguments)

    @interruptible
    def _map(self, arguments: Any, out: Any = None, length: int | None = None) -> Any:
        """With a `length`, the arguments are sequences, which are padded to it with zeros.

        A result's row must then be a sequence of vectors, which is cut back, or have no such axis.
        """
        call = split_arguments(arguments, self._in_axes, self._names)
        if is_tracing():
            if out is not None:
                raise TypeError(
                    "out: expected None inside jit, grad or vmap, where rows have no values"
                )
            rows = [jnp.asarray(_rows.for_jax(a), self._row_type(a).dtype) for a in call.mapped]
            return self._program.inline(call.layout, call.shared, rows)
        check_not_forked()
        with own_context():
            return self._run(call, out, length)

    def _warm(self, arguments: Any, length: int | None = None) -> None:
        call = split_arguments(arguments, self._in_axes, self._names)
        with own_context():
            engine = self._engine(call, call.devices() or self._devices, length, pin=True)
            for size in engine.sizes_for(engine.sizes[-1]):
                engine.compiled(size, pin=True)

    def _as_stack(self, *arguments: Any) -> PackedStack | None:
        """Returns the function as a dense stack, if it is one for rows like these."""
        call = split_arguments(arguments, self._in_axes, self._names)
        rows = _repeated(list(map(self._row_type, call.mapped)), 2)
        return self._program.as_stack(call.layout, call.shared, rows)

    def _run(self, call: Call, out: Any, length: int | None) -> Any:
        input_devices = call.devices()
        engine = self._engine(call, input_devices or self._devices, length)
        shardings, (types, tree) = engine.shardings, jax.tree.flatten(engine.types)
        if length:
            types = [_with_length(a, call.mapped[0].shape[1]) if a.ndim > 1 else a for a in types]
        shared = shardings.put(call.shared)
        has_keys = not all(isinstance(a.dtype, np.dtype) for a in (*call.mapped, *types))
        if out is None and (has_keys or (input_devices and not _is_host_memory(input_devices))):
            results = engine.on_device(shared, call.mapped, types)
            return jax.tree.unflatten(tree, jax.device_put(results, call.sharding_of_rows()))
        if out is None:
            outs = [np.empty((call.rows, *row.shape), row.dtype) for row in types]
        else:
            outs = _rows.check_out(out, jax.tree.unflatten(tree, types), call.rows)
        engine.fill(
            shared, [_rows.copy_if_overlapping(np.asarray(a), outs) for a in call.mapped], outs
        )
        if input_devices and out is None:
            outs = jax.device_put(outs, call.sharding_of_rows() or shardings.fitting(call.rows))
        return jax.tree.unflatten(tree, outs) if out is None else out

    def _row_type(self, array: Any) -> jax.ShapeDtypeStruct:
        is_converted = self._dtype is not None and jnp.issubdtype(array.dtype, jnp.floating)
        return jax.ShapeDtypeStruct(
            array.shape[1:], self._dtype if is_converted else _rows.jax_dtype(array)
        )

    def _engine(
        self, call: Call, devices: tuple[Any, ...], length: int | None, pin: bool = False
    ) -> Chunked:
        """Returns the `Chunked` for this call's shapes, dtypes and devices."""
        shared = [
            jax.ShapeDtypeStruct(a.shape, a.dtype, weak_type=getattr(a, "weak_type", False))
            for a in call.shared
        ]
        row = [_with_length(a, length) if length else a for a in map(self._row_type, call.mapped)]

        def new() -> Chunked:
            shardings = self._shardings or Shardings.on(devices)
            return Chunked(self._program, call.layout, shared, row, shardings, self._chunk_size)

        key = call.layout, devices, jax.enable_x64.value, *shared, *row
        try:
            return self._engines.get(key, new, pin)
        except (TypeError, ValueError) as error:
            shapes = ", ".join(f"{a.shape[1:]} of {a.shape}" for a in call.mapped)
            error.add_note(f"This was for one row: {shapes}.")
            raise


def _with_length(row: jax.ShapeDtypeStruct, length: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((length, *row.shape[1:]), row.dtype)


def batched(
    fn: Callable[..., Any],
    in_axes: Any = 0,
    *,
    devices: Sequence[Any] | None = None,
    chunk_size: int | None = None,
    precision: str = "float32",
) -> Batched:
    """Returns a function like `jit(vmap(fn, in_axes))` that takes any number of rows.

    It runs `fn` in a few fixed sizes of chunk, as `Predictor` runs a model, and `devices`,
    `chunk_size` and `precision` are as for `Predictor`. Call the result as
    `f(*arguments, out=None)`, or compile ahead with `f.warmup(*arguments)`. Where `fn` gives an
    array `(...)`, `f` gives `(rows, ...)`.

    >>> distance = batched(lambda a, b: jnp.abs(a - b).sum(), in_axes=(0, None))
    >>> distance(np.eye(3), np.array([1.0, 0.0, 0.0]))
    array([0., 2., 2.], dtype=float32)
    """
    if not callable(fn):
        raise TypeError(f"fn: expected a function of one example, got {type(fn).__name__}")
    options: Any = {"devices": devices, "chunk_size": chunk_size, "precision": precision}
    return Batched(lambda _, *example: fn(*example), Weights(None), in_axes, **options)


def _is_host_memory(devices: Sequence[Any]) -> bool:
    """Whether the devices are CPUs, where NumPy can cut and join arrays with no compilation."""
    return devices[0].platform == "cpu"


def over_batches(function: Callable[..., Any], arguments: Sequence[Any], out: Any) -> Any:
    """Calls `function` on each batch of the arguments that are iterators.

    It returns a lazy iterator of the results, or writes them all into `out` if that is given.
    """
    places = [i for i, argument in enumerate(arguments) if isinstance(argument, Iterator)]

    def call(batches: Sequence[Any]) -> Any:
        given = dict(zip(places, batches, strict=True))
        return function(*(given.get(i, argument) for i, argument in enumerate(arguments)))

    results = map(call, zip(*(arguments[i] for i in places), strict=True))
    return results if out is None else _rows.gather_into(out, results)
