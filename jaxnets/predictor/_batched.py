"""`batched`, which maps a function of one example over any number of rows.

`Batched` checks a call's arguments, and keeps one `Chunked` for each combination of row shapes,
dtypes and devices.
"""

import dataclasses
import numbers
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxnets import _rows
from jaxnets._devices import Shardings, check_not_forked, check_precision, choose_devices
from jaxnets._interrupts import interruptible
from jaxnets.predictor._chunks import Chunked, chunk_types
from jaxnets.predictor._program import MOST_PROGRAMS, LRUCache, Program, own_context
from jaxnets_kernels import PackedStack, Weights, is_tracing


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Signature:
    """The pytree of a batched function's arguments, and which of its leaves have rows."""

    tree: Any
    has_rows: tuple[bool, ...]

    def join(self, shared: Iterable[Any], mapped: Iterable[Any]) -> Any:
        sources = iter(shared), iter(mapped)
        return jax.tree.unflatten(self.tree, [next(sources[own]) for own in self.has_rows])


class Call(NamedTuple):
    """The leaves of a batched function's arguments, split by whether they have rows."""

    signature: Signature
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
    signature = Signature(tree, tuple(axis is not None for axis in axes))
    return Call(signature, shared, mapped, len(mapped[0]))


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
        def of_rows(
            weights: Any, signature: Signature, shared: list[Any], mapped: list[Any]
        ) -> Any:
            return jax.vmap(lambda row: function(weights, *signature.join(shared, row)))(mapped)

        check_precision(precision)
        if chunk_size is not None and not (
            isinstance(chunk_size, numbers.Integral) and chunk_size > 0
        ):
            raise ValueError(f"chunk_size: expected a positive integer, got {chunk_size!r}")
        self._program = Program(of_rows, weights, precision, is_built_in=is_built_in)
        self._devices, self._chunk_size = choose_devices(devices, local=True), chunk_size
        self._in_axes = tuple(in_axes) if isinstance(in_axes, list) else in_axes
        self._names, self._dtype, self._shardings = names, dtype, shardings
        self._chunked = LRUCache[Chunked](MOST_PROGRAMS)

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
            return self._program.inline(call.signature, call.shared, rows)
        check_not_forked()
        with own_context():
            return self._run(call, out, length)

    def _warm(self, arguments: Any, length: int | None = None) -> None:
        call = split_arguments(arguments, self._in_axes, self._names)
        with own_context():
            chunked = self._chunked_for(call, call.devices() or self._devices, length, pin=True)
            for size in chunked.sizes_for(chunked.sizes[-1]):
                chunked.compiled(size, pin=True)

    def _as_stack(self, *arguments: Any) -> PackedStack | None:
        """Returns the function as a dense stack, if it is one for rows like these."""
        call = split_arguments(arguments, self._in_axes, self._names)
        rows = chunk_types(list(map(self._row_type, call.mapped)), 2)
        return self._program.as_stack(call.signature, call.shared, rows)

    def _run(self, call: Call, out: Any, length: int | None) -> Any:
        input_devices = call.devices()
        chunked = self._chunked_for(call, input_devices or self._devices, length)
        shardings, (types, tree) = chunked.shardings, jax.tree.flatten(chunked.types)
        if length:
            types = [_with_length(a, call.mapped[0].shape[1]) if a.ndim > 1 else a for a in types]
        shared = shardings.put(call.shared)
        has_keys = not all(isinstance(a.dtype, np.dtype) for a in (*call.mapped, *types))
        if out is None and (has_keys or (input_devices and not _is_host_memory(input_devices))):
            results = chunked.on_device(shared, call.mapped, types)
            return jax.tree.unflatten(tree, jax.device_put(results, call.sharding_of_rows()))
        if out is None:
            outs = [np.empty((call.rows, *row.shape), row.dtype) for row in types]
        else:
            outs = _rows.check_out(out, jax.tree.unflatten(tree, types), call.rows)
        chunked.fill(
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

    def _chunked_for(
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
            return Chunked(self._program, call.signature, shared, row, shardings, self._chunk_size)

        key = call.signature, devices, jax.enable_x64.value, *shared, *row
        try:
            return self._chunked.get(key, new, pin)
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
