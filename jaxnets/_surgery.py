"""Changes a model's layers together with its parameters and state."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxnets._errors import InputError
from jaxnets.checkpoint import Checkpoint
from jaxnets.layers._base import Layer, Params, State
from jaxnets.layers._checks import check_model, unpack
from jaxnets.layers._composite import Composite
from jaxnets.layers._dense import Dense
from jaxnets.layers._embedding import Embedding
from jaxnets.layers._int8 import Int8Dense, Int8Embedding
from jaxnets.layers._language import LanguageModel
from jaxnets.layers._lora import LoRA
from jaxnets.layers._lora_base import base_arrays, changed_arrays, remembered, remembering
from jaxnets.layers._paths import Globs, Patterns, layers_of, walk
from jaxnets_kernels._int8 import MOST_INPUTS, quantize_columns, quantize_rows

Change = Callable[[Layer, Params, State], Any]


def replace(
    model: Layer,
    params: Params,
    state: State | None = None,
    *,
    at: Patterns,
    by: Layer | Change,
    key: Array | None = None,
) -> Checkpoint:
    """Returns a `Checkpoint` of the model with the layers at some paths replaced.

    `model` is a composite, built in or your own. The parameters and state of the result match its
    new layers. The arguments are not mutated.

    `at` is one or more glob patterns over the paths that `jn.summary` shows. If a layer and a layer
    inside it both match, the inner one is replaced first.

    `by` is either the new layer or a function that maps `(layer, params, state)` to a new such
    triple. A new layer draws its parameters from `key`. Without a key it reuses the old layer's
    parameters and state, which must have the right shapes.

    >>> import jaxnets as jn
    >>> model, key = jn.MLP([3, 8, 2]), jax.random.key(0)
    >>> model, params, _ = replace(model, model.init(key), at="2", by=jn.Dense(8, 5), key=key)
    >>> model.apply(params, jnp.ones(3)).shape
    (5,)
    """
    check_model(model)
    if not (isinstance(by, Layer) or callable(by)) or isinstance(by, type):
        raise TypeError(f"by: expected a layer or a function of (layer, params, state), got {by!r}")
    globs, paths = Globs("at", at), [path for path, _ in walk(model)]
    globs.check(paths)

    def change(path: str, old: Checkpoint) -> Checkpoint:
        if not isinstance(by, Layer):
            return _as_checkpoint(by(*old))
        if key is None:
            return _reusing_arrays(by, old, path)
        return Checkpoint(by, by.init(jax.random.fold_in(key, paths.index(path))), by.init_state())

    def visit(current: Checkpoint, prefix: str) -> Checkpoint:
        layer, params, state = current
        if not isinstance(layer, Composite):
            return current
        layer._begin(params, state, None)  # validates the parameters
        for name, child in layer._children.items():
            path, old = prefix + name, Checkpoint(child, params[name], state.get(name, {}))
            new = visit(old, f"{path}/")
            new = change(path, new) if globs.match(path) else new
            layer = layer if new.model is child else layer._with_child(name, new.model)
            params = {**params, name: new.params}
            state = {**state, name: new.state}
            if not new.state:
                del state[name]
        return Checkpoint(layer, params, state)

    changed = visit(Checkpoint(model, params, state or {}), "")
    return dataclasses.replace(changed, metadata=model._input_metadata)


def _as_checkpoint(result: Any) -> Checkpoint:
    parts = tuple(result) if isinstance(result, tuple | list | Checkpoint) else ()
    if len(parts) != 3 or not isinstance(parts[0], Layer):
        raise TypeError(f"by: expected it to return (layer, params, state), got {result!r}")
    return Checkpoint(parts[0], parts[1], parts[2] or {})


def _reusing_arrays(layer: Layer, old: Checkpoint, path: str) -> Checkpoint:
    """Gives `layer` the old layer's arrays, unless it needs none. The shapes must match."""
    wanted = jax.eval_shape(lambda: (layer.init(jax.random.key(0)), layer.init_state()))
    if not jax.tree.leaves(wanted):
        return Checkpoint(layer, *wanted)
    if jax.tree.map(np.shape, wanted) != jax.tree.map(np.shape, (old.params, old.state)):
        raise InputError(
            f"{layer!r} cannot take over the arrays of {old.model!r} at {path}; "
            "pass key= to draw new ones"
        )
    return Checkpoint(layer, old.params, old.state)


def quantize(
    model: Layer,
    params: Params,
    state: State | None = None,
    *,
    at: Patterns = "*",
    input_bits: int | None = None,
) -> Checkpoint:
    """Returns a `Checkpoint` of the model with int8 weights in `Dense` and `Embedding` layers.

    The new model takes and returns the same shapes, is about a quarter of the size, and runs about
    twice as fast on a CPU. The error in each dense layer's output is about 1% of that output's
    spread. The arguments are not mutated. See docs/prediction.md.

    `at` is one or more glob patterns over the paths of the layers to quantize, such as `"!head"`
    for all but the head. LoRA adapters are never quantized.

    `input_bits` is the precision to which a dense layer rounds its input: 8, or 16, which costs two
    matrix products. The default is 8, except in a `LanguageModel`, where it is 16 because a few
    very large features would leave too little precision for the rest. With 16, an embedding's
    features are also standardised before they are rounded.

    >>> import jaxnets as jn
    >>> model = jn.MLP([3, 8, 2])
    >>> model, params, _ = quantize(model, model.init(jax.random.key(0)))
    >>> params["0"]["int8_weight"].dtype.name, model.apply(params, jnp.ones(3)).shape
    ('int8', (2,))
    """
    check_model(model)
    old = Checkpoint(model, params, state or {})
    if input_bits is None:
        input_bits = 16 if isinstance(model, LanguageModel) else 8
    if any(isinstance(layer, LoRA) for layer in layers_of(model).values()):
        at = [*([at] if isinstance(at, str) else at), "!*lora_[ab]"]
    change = functools.partial(_quantize_layer, input_bits=input_bits)
    new = replace(*old, at=at, by=change) if any(walk(model)) else _as_checkpoint(change(*old))
    layers = layers_of(new.model).values()
    if not any(isinstance(layer, Int8Dense | Int8Embedding) for layer in layers):
        raise InputError(
            f"{model!r} has no Dense or Embedding layer to give int8 weights; leave it as it is"
        )
    if remembered(model):  # the int8 form of an unchanged layer is still the adapters' base
        changed = changed_arrays(model, base_arrays(params, None))
        trained = {path.rpartition("/")[0] for path in changed}
        arrays = base_arrays(new.params, None).items()
        same = {path: array for path, array in arrays if path.rpartition("/")[0] not in trained}
        return dataclasses.replace(new, model=remembering(new.model, same))
    return new


def _quantize_layer(
    layer: Layer, params: Params, state: State, input_bits: int
) -> tuple[Layer, Params, State]:
    """Quantizes a `Dense` or an `Embedding`. Subclasses are skipped: they may compute anything."""

    def finite(array: Any) -> np.ndarray:
        if not np.isfinite(array := np.asarray(array, np.float32)).all():
            raise InputError(f"{layer!r} has weights that are not finite, which int8 cannot hold")
        return array

    if type(layer) is Dense and layer.inputs <= MOST_INPUTS:
        weight, *bias = layer._unpack(params)
        values, scale = quantize_columns(finite(weight))
        row = np.asarray(bias[0], np.float32) if bias else np.zeros_like(scale)
        arrays = {"int8_weight": values, "bias": row, "scale": scale}
        return (
            Int8Dense(layer.inputs, layer.outputs, input_bits=input_bits),
            jax.device_put(arrays),
            state,
        )
    if type(layer) is Embedding:
        (table,) = unpack(layer, params, table=(layer.vocabulary, layer.features))
        table, arrays = finite(table), {}
        if input_bits > 8:
            table = table - (mean := table.mean(0))
            spread = np.sqrt(np.einsum("ij,ij->j", table, table) / len(table))
            table /= np.maximum(spread, np.finfo(np.float32).tiny)
            arrays = {"spread": spread, "mean": mean}
        arrays |= zip(["int8_table", "scale"], quantize_rows(table), strict=True)
        int8_embedding = Int8Embedding(**dataclasses.asdict(layer), standardized=input_bits > 8)
        return int8_embedding, jax.device_put(arrays), state
    return layer, params, state


def astype(tree: Any, dtype: Any) -> Any:
    """Returns the parameters or state `tree` with every floating-point array cast to `dtype`.

    Shapes and all other leaves are unchanged. If JAX's 64-bit mode is off, float64 results are
    NumPy arrays; `fit` and `Predictor` turn that mode on for themselves when they are given such
    arrays.

    >>> astype({"weight": jnp.ones(2), "ids": jnp.arange(2)}, "float64")
    {'ids': Array([0, 1], dtype=int32), 'weight': array([1., 1.])}
    """
    dtype = jnp.dtype(dtype)
    if not jnp.issubdtype(dtype, jnp.floating):
        raise InputError(f"dtype: expected a floating-point one, got {dtype}")
    convert: Any = jnp.asarray if jax.dtypes.canonicalize_dtype(dtype) == dtype else np.asarray

    def cast(leaf: Any) -> Any:
        is_float = hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jnp.floating)
        return convert(leaf, dtype) if is_float else leaf

    return jax.tree.map(cast, tree)
