"""Runs a model on any number of rows, by the fastest route that it has."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxnets import _rows
from jaxnets.layers._base import Layer, Params, State
from jaxnets.layers._containers import takes_one_array
from jaxnets.layers._embedding import InnerIds
from jaxnets.layers._paths import first_layer
from jaxnets.layers._run import check_keywords
from jaxnets.predictor._chunks import Batched, over_batches
from jaxnets_kernels.ops.direct import DirectStack, empty
from jaxnets_kernels.rewrite.tracing import is_tracing

# Ids are checked, and rows converted for the direct kernel, this many elements at a time.
_BLOCK_SIZE = 1 << 22


class Predictor:
    """Runs `model.apply` on any number of rows: `(rows, ...) -> (rows, ...)`.

    - `model` is any layer, `params` are its parameters, and `state` is its state, if it has any.
    - `devices` are the devices among which the rows of NumPy input are divided, by default all the
      local ones.
    - `chunk_size` is the most rows in one compiled call, by default as many as fit the cache.
    - `precision` is that of float32 matrix products on a GPU: `"float32"`, or the faster and
      coarser `"tensorfloat32"` or `"bfloat16"`. `"highest"` is `"float32"` without Winograd's
      convolution on a CPU.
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

        params, state = jax.tree.map(_own_copy, (params, state))
        dtype, first = _widest_float(params) or _widest_float(state), first_layer(model)
        is_dense = (
            first._is_built_in
            and (hasattr(first, "inputs") or hasattr(first, "features"))
            and not first._is_composite
            and not hasattr(first, "vocabulary")
        )

        def apply(fixed: Any, x: Any, mask: Any, keywords: Any) -> Any:
            if is_dense and isinstance(x, jax.Array) and x.dtype.kind in "iub" and dtype:
                # These integers are features, and the layer would pick a float dtype by their size.
                x = x.astype(dtype)
            return model.apply(fixed[0], x, mask=mask, state=fixed[1], **keywords)

        self._options: Any = {"devices": devices, "chunk_size": chunk_size, "precision": precision}
        self._input_names = tuple(model._input_names if input_names is None else input_names)
        self._model, self._fixed, self._is_float64 = model, (params, state), dtype == np.float64
        self._width = is_dense and getattr(first, "inputs", getattr(first, "features", None))
        self._takes_one_array = takes_one_array(model)
        names = "x", "mask", "keywords"
        self._direct: DirectStack | None = None
        self._batched = Batched(apply, 0, names, self._fixed, dtype, **self._options)
        self._ids = ids = InnerIds(model)
        self._find_ids = self._batched._with_function(
            lambda fixed, *row: ids.find(*fixed[:2], *row)
        )

    def __repr__(self) -> str:
        return f"Predictor({self._model!r})"

    def __reduce__(self) -> Any:
        """Pickles the arrays as NumPy's, to keep float64. The copy compiles and packs afresh."""
        rebuild = functools.partial(type(self), **self._options, input_names=self._input_names)
        return rebuild, (self._model, *jax.device_get(self._fixed))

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
            x = self._arrays(_rows.select_columns(x, self._input_names, self._width or None))
        if not keywords and (stack := self._stack_for(x, mask)):
            return self._run_directly(stack, x, out)
        mask = self._arrays(mask)
        check_keywords(self._model, keywords)
        with self._x64_mode():
            self._check_ids(x, mask, keywords)
            return self._batched(x, mask, keywords, out=out)

    def _with_keywords(self, *names: str) -> Callable[..., Any]:
        return lambda x, mask, *values: self(x, mask, **dict(zip(names, values, strict=True)))

    def warmup(self, example: Any = None, mask: Any = None, **keywords: Any) -> None:
        """Compiles every program that input like `example` can need, so that no call has to.

        `example` is a batch with any number of rows, or one row. A dense network needs none. If
        calls will have a mask or other keywords, pass examples of those too.
        """
        if example is None and not self._width:
            raise TypeError(f"{self!r}: expected an example of its input, as in warmup(x[:1])")
        x = np.zeros((1, self._width or 0), np.float32) if example is None else example
        check_keywords(self._model, keywords)
        x = _rows.select_columns(x, self._input_names, self._width or None)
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
        if keywords or not self._stack_for(x, mask):
            self._batched.warmup(x, mask, keywords)
        if self._ids:
            self._find_ids.warmup(x, mask, keywords)

    def _arrays(self, given: Any) -> Any:
        """Converts input to arrays. For a model that takes one array, a list is that array's rows.

        Treated as a pytree, such a list would reach the model transposed.
        """
        are_rows = self._takes_one_array and isinstance(given, list | tuple)
        return _rows.to_array(given) if are_rows else _rows.to_arrays(given)

    def _x64_mode(self) -> Any:
        return jax.enable_x64(True) if self._is_float64 else contextlib.nullcontext()

    def _stack_for(self, x: Any, mask: Any) -> DirectStack | None:
        """Returns the kernel that runs the whole model on NumPy's memory, if the input fits it."""
        stack = self._direct
        plain = stack and mask is None and type(x) is np.ndarray and x.dtype.kind in "fiub"
        return stack if stack and plain and x.ndim > 1 and x.shape[-1] == stack.inputs else None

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

    def _check_ids(self, x: Any, mask: Any, keywords: Any) -> None:
        """Raises for an id outside its embedding table, which a compiled program turns into NaN."""
        if self._ids and not is_tracing():
            self._ids.check(self._find_ids(x, mask, keywords))
        is_ids = isinstance(x, np.ndarray) and x.dtype.kind in "iu" and x.ndim and x.size
        fits = is_ids and (mask is None or getattr(mask, "shape", None) == x.shape)
        if fits and not isinstance(mask, jax.core.Tracer):
            for part in _row_blocks(len(x), x.size):
                kept = None if mask is None else np.asarray(mask)[part]
                if not self._model._lookups(x[part], kept):  # raises for an id out of range
                    return  # no table reads the input directly


def _own_copy(leaf: Any) -> Any:
    """Copies a NumPy array into native byte order, so that the caller cannot change it later."""
    return leaf.astype(leaf.dtype.newbyteorder("=")) if isinstance(leaf, np.ndarray) else leaf


def _row_blocks(rows: int, elements: int) -> Iterator[slice]:
    """Cuts `rows` rows, which hold `elements` in all, into slices of about `_BLOCK_SIZE`."""
    step = -(-rows * _BLOCK_SIZE // elements)
    return (slice(start, start + step) for start in range(0, rows, step))


def _widest_float(tree: Any) -> np.dtype | None:
    dtypes = (a.dtype for a in jax.tree.leaves(tree) if hasattr(a, "dtype"))
    floats = [dtype for dtype in dtypes if jnp.issubdtype(dtype, jnp.floating)]
    return max(floats, key=lambda dtype: dtype.itemsize, default=None)
