"""Runs a model on any number of rows, by the fastest route that it has."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxnets import _rows
from jaxnets._devices import Shardings, put, runs_native_kernels
from jaxnets._transforms.layout import Layout, existing_layout
from jaxnets._trees import to_host
from jaxnets.layers._base import Layer, Params, State
from jaxnets.layers._inner_ids import InnerIds
from jaxnets.layers._run import check_keywords
from jaxnets.predictor import _inputs
from jaxnets.predictor._batched import Batched, over_batches
from jaxnets.predictor._program import MOST_PROGRAMS, LRUCache
from jaxnets_kernels import (
    MOST_DIRECT_WEIGHTS,
    DirectStack,
    PackedStack,
    Weights,
    empty,
    is_on_mesh,
    is_tracing,
)

# Ids are checked, and rows converted for the direct kernel, this many elements at a time.
_BLOCK_SIZE = 1 << 22


class Predictor:
    """Runs `model.apply` on any number of rows: `(rows, ...) -> (rows, ...)`.

    - `model` is any layer, `params` are its parameters, and `state` is its state, if it has any.
    - `devices` are the devices among which the rows of NumPy input are divided, by default all the
      local ones. Parameters that are split over a mesh stay so, and its axis `"data"` splits rows.
    - `chunk_size` is the most rows in one compiled call, by default as many as fit the cache.
    - `precision` is that of matrix products and convolutions. `"bfloat16"` rounds their operands to
      16 bits and sums in float32, on any device. `"tensorfloat32"` is coarser than `"float32"` on a
      GPU, and `"highest"` leaves out Winograd's convolution on a CPU.
    - `input_names` names the model's inputs in order, and a data frame's columns are matched to
      them. By default they come from the metadata of the `Checkpoint` that the model came in.

    Floating-point input is converted to the dtype of the parameters, float64 included. Several
    threads may call one predictor.

    >>> import jaxnets as jn
    >>> model = jn.MLP([18, 64, 3])
    >>> predict = Predictor(model, model.init(jax.random.key(0)))
    >>> predict(np.zeros((1000, 18))).shape
    (1000, 3)
    """

    def __init__(
        self,
        model: Layer,
        params: Params,
        state: State | None = None,
        *,
        devices: Sequence[Any] | None = None,
        chunk_size: int | None = None,
        precision: str = "float32",
        input_names: Sequence[str] | None = None,
    ) -> None:
        if not isinstance(model, Layer):
            raise TypeError(
                f"model: expected a jn.Layer, got {type(model).__name__}. Unpack a checkpoint, as "
                "in Predictor(*checkpoint); for a plain function, use jn.batched."
            )

        (params, state), shardings = _on_automatic_mesh(model, (params, state), devices)
        self._weights = weights = Weights((params, state))
        params, state = weights.map(lambda stored: stored)
        dtype = _widest_float(params) or _widest_float(state)
        takes_features = _inputs.takes_features(model)

        def apply(arrays: Any, x: Any, mask: Any, keywords: Any) -> Any:
            if takes_features and isinstance(x, jax.Array) and x.dtype.kind in "iub" and dtype:
                x = x.astype(dtype)  # the layer would pick a float dtype by the integers' size
            return model.apply(arrays[0], x, mask=mask, state=arrays[1], **keywords)

        self._options: Any = {"devices": devices, "chunk_size": chunk_size, "precision": precision}
        self._input_names = tuple(model._input_names if input_names is None else input_names)
        self._model, self._is_float64 = model, dtype == np.float64
        self._width, self._lengths = _inputs.input_width(model), _inputs.Lengths(model)
        self._sequences_of_rows = _inputs.sequences_of_rows(model)
        is_built_in = _inputs.is_built_in(model)
        settings: Any = weights, 0, ("x", "mask", "keywords"), dtype
        options: Any = self._options | {"is_built_in": is_built_in, "shardings": shardings}
        self._batched = Batched(apply, *settings, **options)
        self._ids = ids = InnerIds(model)
        self._find_ids = Batched(lambda arrays, *row: ids.find(*arrays, *row), *settings, **options)

        chosen, size = self._batched._devices, sum(math.prod(a.shape) for a in weights.stored)
        is_small = dtype == np.float32 and size <= MOST_DIRECT_WEIGHTS
        is_direct = is_small and not shardings and len(chosen) == 1 and runs_native_kernels(chosen)
        self._last: tuple[PackedStack, DirectStack] | None = None
        # Our layers treat every vector alike, so one stack serves all input. A user's may look at
        # the shape and the dtype of a row, and so is traced for each.
        self._stack, self._stacks = None, None
        if is_direct and is_built_in and self._width:
            self._stack = self._find_stack(np.zeros((1, self._width), np.float32))
        elif is_direct and (takes_features or not is_built_in):
            self._stacks = LRUCache[DirectStack | None](MOST_PROGRAMS)

    def __repr__(self) -> str:
        return f"Predictor({self._model!r})"

    def __reduce__(self) -> Any:
        """The copy compiles and packs afresh."""
        rebuild = functools.partial(type(self), **self._options, input_names=self._input_names)
        return rebuild, (self._model, *self._weights.map(lambda stored: stored))

    def __call__(self, x: Any, mask: Any = None, out: Any = None, **keywords: Any) -> Any:
        """Returns the model's output, `(rows, ...)`, in NumPy for NumPy input and in JAX for JAX's.

        - `x` is an array or a pytree of arrays, `(rows, ...)`, memory maps included. An iterator of
          such batches gives an iterator of results.
        - `mask` is booleans `(rows, ...)`, one for each vector or id, or an iterator of them.
        - `out` is NumPy arrays or memory maps, shaped like the result, to fill and return.
        - Other keywords, such as `segments`, go to the model, and each is `(rows, ...)`.
        """
        if type(x) is not np.ndarray:
            if isinstance(x, Iterator):
                return over_batches(
                    self._with_keywords(*keywords), (x, mask, *keywords.values()), out
                )
            x = self._arrays(_rows.select_columns(x, self._input_names, self._width))
        if not keywords and (stack := self._stack_for(x, mask)):
            return self._run_directly(stack, x, out)
        check_keywords(self._model, keywords)
        given, length = self._lengths.padded(x, self._arrays(mask), _rows.to_arrays(keywords))
        with self._x64_mode():
            if self._ids and not is_tracing():
                self._ids.check(self._find_ids._map(given, None, length))
            self._check_ids(*given[:2])
            return self._batched._map(given, out, length)

    def _with_keywords(self, *names: str) -> Callable[..., Any]:
        return lambda x, mask, *values: self(x, mask, **dict(zip(names, values, strict=True)))

    def warmup(self, example: Any = None, mask: Any = None, **keywords: Any) -> None:
        """Compiles every program that input like `example` can need, so that no call has to.

        `example` is a batch with any number of rows, or one row. A dense network needs none. If
        calls will have a mask or other keywords, pass examples of those too.
        """
        if example is None and not self._width:
            raise TypeError(
                f"{self!r}: expected an example of its input, as in warmup(x[:1]), since the "
                "model does not begin with a built-in dense layer that would give its shape"
            )
        x = np.zeros((1, self._width or 0), np.float32) if example is None else example
        check_keywords(self._model, keywords)
        x = _rows.select_columns(x, self._input_names, self._width)
        given = self._arrays(x), self._arrays(mask), _rows.to_arrays(keywords)
        with self._x64_mode():
            try:
                self._prepare(*given)
            except ValueError as error:
                if example is None:
                    error.add_note("If rows are not vectors, pass an example, as in warmup(x[:1]).")
                    raise
                self._prepare(*jax.tree.map(lambda row: row[None], given))

    def _prepare(self, x: Any, mask: Any, keywords: Any) -> None:
        given, length = self._lengths.padded(x, mask, keywords)
        if keywords or not self._stack_for(x, mask):
            self._batched._warm(given, length)
        if self._ids:
            self._find_ids._warm(given, length)

    def _arrays(self, given: Any) -> Any:
        """Converts input to arrays. For a model that takes one array, a list is that array's rows.

        Treated as a pytree, such a list would reach the model transposed.
        """
        are_rows = isinstance(given, self._sequences_of_rows)
        return _rows.to_array(given) if are_rows else _rows.to_arrays(given)

    def _x64_mode(self) -> Any:
        return jax.enable_x64(True) if self._is_float64 else contextlib.nullcontext()

    def _stack_for(self, x: Any, mask: Any) -> DirectStack | None:
        """Returns the kernel that runs the whole model on NumPy's memory, if the input fits it."""
        is_plain = type(x) is np.ndarray and x.ndim > 1 and x.dtype.kind in "fiub"
        if mask is not None or not is_plain:
            return None
        if self._stacks is not None:
            return self._stacks.get((x.shape[1:], x.dtype), lambda: self._find_stack(x))
        return self._stack if self._stack and x.shape[-1] == self._stack.inputs else None

    def _find_stack(self, x: np.ndarray) -> DirectStack | None:
        try:
            if not (packed := self._batched._as_stack(x, None, {})):
                return None
        except Exception:  # a call that has such input will raise it, and explain it
            return None
        last = self._last  # most shapes give the same stack, which is then held once
        if last and last[0].program == packed.program and np.array_equal(last[0].data, packed.data):
            return last[1]
        self._last = packed, DirectStack(packed)
        return self._last[1]

    def _run_directly(self, stack: DirectStack, x: np.ndarray, out: Any) -> np.ndarray:
        shape = (*x.shape[:-1], stack.outputs)
        if out is None:
            out, overlaps = empty(shape), False
        else:
            outs = _rows.check_out(out, jax.ShapeDtypeStruct(shape[1:], np.float32), len(x))
            x = _rows.copy_if_overlapping(x, outs)
            overlaps = np.may_share_memory(x, out)  # the kernel writes before it has read a row
        if x.size + out.size <= _BLOCK_SIZE and not overlaps:
            stack(x, out)
        else:
            for part in _row_blocks(len(x), x.size + out.size // 4):
                stack(x[part].copy() if overlaps else x[part], out[part])
        return out

    def _check_ids(self, x: Any, mask: Any) -> None:
        """Raises for an id outside the first layer's table, which a program turns into NaN."""
        is_ids = isinstance(x, np.ndarray) and x.dtype.kind in "iu" and x.ndim and x.size
        fits = is_ids and (mask is None or getattr(mask, "shape", None) == x.shape)
        if fits and not isinstance(mask, jax.core.Tracer):
            for part in _row_blocks(len(x), x.size):
                kept = None if mask is None else np.asarray(mask)[part]
                if not self._model._lookups(x[part], kept):  # raises for an id out of range
                    return  # no table reads the input directly


def _on_automatic_mesh(model: Layer, arrays: Any, devices: Any) -> tuple[Any, Shardings | None]:
    """Returns the arrays, and if they are to stay split over a mesh, the shardings for rows."""
    mesh, sharding = existing_layout(arrays[0], devices)
    if not (layout := Layout.of(model, mesh, sharding)):
        return jax.tree.map(lambda a: to_host(a) if is_on_mesh(a) else a, arrays), None

    def moved(array: Any) -> Any:
        if not is_on_mesh(array):
            return array
        return put(array, jax.NamedSharding(layout.automatic, array.sharding.spec))

    # Where processes share the mesh, each is given all the rows and needs all the results.
    axes = () if mesh and mesh.is_multi_process else layout.batch_axes
    return jax.tree.map(moved, arrays), Shardings.on_mesh(layout.automatic, axes)


def _row_blocks(rows: int, elements: int) -> Iterator[slice]:
    """Cuts `rows` rows, which hold `elements` in all, into slices of about `_BLOCK_SIZE`."""
    step = -(-rows * _BLOCK_SIZE // elements)
    return (slice(start, start + step) for start in range(0, rows, step))


def _widest_float(tree: Any) -> np.dtype | None:
    dtypes = (a.dtype for a in jax.tree.leaves(tree) if hasattr(a, "dtype"))
    floats = [dtype for dtype in dtypes if jnp.issubdtype(dtype, jnp.floating)]
    return max(floats, key=lambda dtype: dtype.itemsize, default=None)
