"""Runs a function of one row over any number of rows, in a few fixed sizes of chunk.

`Batched` checks a call's arguments, and keeps one `Chunked` for each combination of row shapes,
dtypes and devices. A `Chunked` compiles one program for each chunk size, and cuts the rows to fit.
"""

import collections
import contextlib
import copy
import itertools
import numbers
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np

from jaxnets import _rows
from jaxnets._devices import Shardings, check_not_forked, check_precision, choose_devices
from jaxnets._interrupts import interruptible
from jaxnets_kernels.rewrite.tracing import is_tracing

# The budget for a chunk's largest array: it fits a CPU's last-level cache, or keeps a GPU busy.
CPU_BYTES, ACCELERATOR_BYTES = 4 << 20, 256 << 20
CPU_ROWS, ACCELERATOR_ROWS = 1 << 16, 1 << 21  # the most in a chunk, however narrow they are
MOST_SIZES = 12  # each chunk size costs one compilation
_PROBE_ROWS = 1 << 16  # the function is traced on this many rows to measure its arrays

T = TypeVar("T")


def _largest_array(jaxpr: Any) -> int:
    """Returns the size in bytes of the largest array in `jaxpr`, nested programs included."""
    variables = [*jaxpr.invars, *(v for equation in jaxpr.eqns for v in equation.outvars)]
    own = (v.aval.size * v.aval.dtype.itemsize for v in variables if hasattr(v.aval, "dtype"))
    return max([1, *own, *map(_largest_array, jax.extend.core.subjaxprs(jaxpr))])


def rows_that_fit(probe: Any, platform: str) -> int:
    """Returns one device's chunk size, a power of two, given the jaxpr for `_PROBE_ROWS` rows."""
    on_cpu = platform == "cpu"
    room, most = (CPU_BYTES, CPU_ROWS) if on_cpu else (ACCELERATOR_BYTES, ACCELERATOR_ROWS)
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
    """Maps `function(shared, row)` over rows of fixed types, with a program for each chunk size.

    `function` takes the pytree that all rows share, and the list of one row's arrays. `shared` and
    `row` give their shapes and dtypes. The rows are divided among the devices of `shardings`.
    `chunk_size` is the most rows in one call, or None to choose by the size of the largest array.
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
        """Returns the program for chunks of `size` rows, which is compiled on first use."""
        if size not in self._programs:
            with self._lock:  # so that two threads do not both compile it
                if size not in self._programs:
                    rows, whole = self.shardings.rows, self.shardings.replicated
                    jitted = jax.jit(self._mapped, in_shardings=(whole, rows), out_shardings=rows)
                    self._programs[size] = jitted.lower(self._shared, self._rows(size)).compile()
        return self._programs[size]

    def fill(self, shared: Any, arrays: list[np.ndarray], outs: list[np.ndarray]) -> None:
        """Fills `outs` from NumPy `arrays`. One chunk is copied while the next is computed."""

        def start(part: slice, size: int) -> tuple[slice, Any]:
            pairs = zip(arrays, self._row, strict=True)
            chunk = [_rows.convert(array[part], row.dtype, size) for array, row in pairs]
            return part, self.program(size)(shared, chunk)

        for part, results in prefetch(itertools.starmap(start, cut(len(arrays[0]), self.sizes)), 1):
            for out, result in zip(outs, results, strict=True):
                out[part] = np.asarray(result)[: part.stop - part.start]

    def on_device(self, shared: Any, arrays: list[Any]) -> list[jax.Array]:
        """Computes the results on the devices, where small programs cut and join the chunks."""
        count, chunks = len(arrays[0]), []
        if not count:
            empty = (jnp.zeros((0, *row.shape), row.dtype) for row in jax.tree.leaves(self.types))
            return jax.device_put(list(empty), self.shardings.replicated)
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


class Call(NamedTuple):
    """The leaves of a batched function's arguments, split by whether they have rows."""

    tree: Any
    has_rows: tuple[bool, ...]  # for each leaf
    shared: list[Any]
    mapped: list[Any]  # each with its rows moved to the first axis
    rows: int

    def devices(self) -> tuple[Any, ...]:
        """Returns the devices of the first JAX array with rows, or none if all are NumPy arrays."""
        first = next((a for a in self.mapped if isinstance(a, jax.Array)), None)
        return () if first is None else tuple(sorted(first.devices(), key=lambda device: device.id))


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
    return Call(tree, tuple(axis is not None for axis in axes), shared, mapped, len(mapped[0]))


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
        in_axes: Any,
        names: Sequence[str] = (),
        fixed: Any = None,
        dtype: Any = None,
        *,
        devices: Sequence[Any] | None,
        chunk_size: int | None,
        precision: str,
    ) -> None:
        # `function` is called as `function(fixed, *example)`, and `fixed` is copied to the devices
        # only once. Floating-point rows are converted to `dtype`, if there is one.
        check_precision(precision)
        if chunk_size is not None and not (
            isinstance(chunk_size, numbers.Integral) and chunk_size > 0
        ):
            raise ValueError(f"chunk_size: expected a positive integer, got {chunk_size!r}")
        self._devices = choose_devices(devices, local=True)
        self._function, self._names, self._fixed, self._dtype = function, names, fixed, dtype
        self._in_axes = tuple(in_axes) if isinstance(in_axes, list) else in_axes
        self._chunk_size, self._precision = chunk_size, precision
        self._engines: dict[Any, Chunked] = {}
        self._placed: dict[Any, Any] = {}

    @interruptible
    def __call__(self, *arguments: Any, out: Any = None) -> Any:
        """Returns the results, each `(rows, ...)`, for arguments with rows where `in_axes` says.

        Arrays, iterators of batches and `out` are handled as by `Predictor`.
        """
        if any(isinstance(argument, Iterator) for argument in arguments):
            return over_batches(self, arguments, out)
        call = split_arguments(arguments, self._in_axes, self._names)
        if is_tracing():
            if out is not None:
                raise TypeError(
                    "out: expected None inside jit, grad or vmap, where rows have no values"
                )
            rows = [jnp.asarray(_rows.for_jax(a), self._row_type(a).dtype) for a in call.mapped]
            return jax.vmap(self._of_row(call), (None, 0))((self._fixed, call.shared), rows)
        with _execution_context():
            return self._run(call, out)

    def warmup(self, *arguments: Any) -> None:
        """Compiles every program that arguments of these shapes can need, whatever their rows."""
        call = split_arguments(arguments, self._in_axes, self._names)
        with _execution_context():
            engine = self._engine(call, call.devices() or self._devices)
            for size in engine.sizes:
                engine.program(size)

    def _with_function(self, function: Callable[..., Any]) -> "Batched":
        """Returns a copy that runs another function, and shares the devices' copies of `fixed`."""
        other = copy.copy(self)
        other._function, other._engines = function, {}
        return other

    def _run(self, call: Call, out: Any) -> Any:
        input_devices = call.devices()
        engine = self._engine(call, input_devices or self._devices)
        shardings, (types, tree) = engine.shardings, jax.tree.flatten(engine.types)
        shared = self._placed[shardings], shardings.put(call.shared)
        has_keys = not all(isinstance(a.dtype, np.dtype) for a in (*call.mapped, *types))
        if out is None and (has_keys or (input_devices and not _is_host_memory(input_devices))):
            return jax.tree.unflatten(tree, engine.on_device(shared, call.mapped))
        if out is None:
            outs = [np.empty((call.rows, *row.shape), row.dtype) for row in types]
        else:
            outs = _rows.check_out(out, engine.types, call.rows)
        engine.fill(
            shared, [_rows.copy_if_overlapping(np.asarray(a), outs) for a in call.mapped], outs
        )
        if input_devices and out is None:
            outs = jax.device_put(outs, shardings.fitting(call.rows))
        return jax.tree.unflatten(tree, outs) if out is None else out

    def _row_type(self, array: Any) -> jax.ShapeDtypeStruct:
        is_converted = self._dtype is not None and jnp.issubdtype(array.dtype, jnp.floating)
        return jax.ShapeDtypeStruct(
            array.shape[1:], self._dtype if is_converted else _rows.jax_dtype(array)
        )

    def _of_row(self, call: Call) -> Callable[..., Any]:
        """Returns the function of one row, in the form that `Chunked` takes."""
        tree, has_rows = call.tree, call.has_rows

        def function(shared: Any, row: list[Any]) -> Any:
            fixed, unmapped, mapped = shared[0], iter(shared[1]), iter(row)
            leaves = [next(mapped if is_mapped else unmapped) for is_mapped in has_rows]
            arguments = jax.tree.unflatten(tree, leaves)
            with jax.default_matmul_precision(self._precision):
                return self._function(fixed, *arguments)

        return function

    def _engine(self, call: Call, devices: tuple[Any, ...]) -> Chunked:
        """Returns the cached `Chunked` for this call's shapes, dtypes and devices."""
        shared = [
            jax.ShapeDtypeStruct(a.shape, a.dtype, weak_type=getattr(a, "weak_type", False))
            for a in call.shared
        ]
        row = [self._row_type(a) for a in call.mapped]
        key = call.tree, call.has_rows, devices, jax.enable_x64.value, *shared, *row
        if key in self._engines:
            return self._engines[key]
        shardings = Shardings.on(devices)
        if shardings not in self._placed:
            self._placed[shardings] = shardings.put(self._fixed)
        try:
            engine = Chunked(
                self._of_row(call),
                (self._placed[shardings], shared),
                row,
                shardings,
                self._chunk_size,
            )
        except (TypeError, ValueError) as error:
            shapes = ", ".join(f"{a.shape[1:]} of {a.shape}" for a in call.mapped)
            error.add_note(f"This was for one row: {shapes}.")
            raise
        return self._engines.setdefault(key, engine)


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
    return Batched(lambda _, *example: fn(*example), in_axes, **options)


@contextlib.contextmanager
def _execution_context() -> Iterator[None]:
    """Turns off the caller's `disable_jit`, and its mesh, which need not have the rows' devices."""
    check_not_forked()
    no_mesh = jax.sharding.get_abstract_mesh().empty
    with jax.disable_jit(False), contextlib.nullcontext() if no_mesh else jax.set_mesh(None):
        yield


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
