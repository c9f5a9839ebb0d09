"""Gives a model int8 weights. See docs/prediction.md."""

import dataclasses
from collections.abc import Callable

import jax
import numpy as np

from jaxnets._devices import put, without_mesh
from jaxnets._errors import InputError
from jaxnets._transforms.lora_base import (
    base_arrays,
    base_checksums,
    changed_arrays,
    with_base_checksums,
)
from jaxnets._transforms.replace import for_each_layer, transform
from jaxnets._trees import is_split, whole
from jaxnets.checkpoint import Checkpoint
from jaxnets.layers._base import Layer, Params, State
from jaxnets.layers._checks import check_model, unpack
from jaxnets.layers._dense import Dense
from jaxnets.layers._embedding import Embedding
from jaxnets.layers._int8 import Int8Dense, Int8Embedding
from jaxnets.layers._language import LanguageModel
from jaxnets.layers._lora import LoRA
from jaxnets.layers._paths import Globs, Patterns, layers_of, walk
from jaxnets_kernels import MOST_INPUTS, column_moments, quantize_columns, quantize_rows

Place = Callable[[dict[str, np.ndarray]], Params]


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

    >>> import jax.numpy as jnp, jaxnets as jn
    >>> model = jn.MLP([3, 8, 2])
    >>> model, params, _ = quantize(model, model.init(jax.random.key(0)))
    >>> params["0"]["int8_weight"].dtype.name, model.apply(params, jnp.ones(3)).shape
    ('int8', (2,))
    """
    check_model(model)
    return quantize_with(jax.device_put, Checkpoint(model, params, state or {}), at, input_bits)


def quantize_with(
    place: Place, old: Checkpoint, at: Patterns = "*", input_bits: int | None = None
) -> Checkpoint:
    """Like `quantize`. `place` turns each new layer's NumPy arrays into its parameters.

    The old weights are read one at a time and in their own dtype, so they may be views of a file.
    """
    model, params, _ = old
    if input_bits is None:
        input_bits = 16 if isinstance(model, LanguageModel) else 8
    if any(isinstance(layer, LoRA) for layer in layers_of(model).values()):
        at = [*([at] if isinstance(at, str) else at), "!*lora_[ab]"]
    globs, paths = Globs("at", at), [path for path, _ in walk(model)]
    if paths:
        globs.check(paths)

    def change(path: str, own: Checkpoint, sizes: tuple[int, ...]) -> Checkpoint:
        # A subclass is skipped, since it may compute anything.
        if type(own.model) not in (Dense, Embedding) or (paths and not globs.match(path)):
            return own
        split = {a.shape: a.sharding for a in jax.tree.leaves(own.params) if is_split(a)}
        if not split:
            return for_each_layer(
                lambda one, _: _quantize_layer(one, input_bits, place), own, sizes
            )
        copied = jax.NamedSharding(next(iter(split.values())).mesh, jax.P())
        with without_mesh():
            new = change(
                path, dataclasses.replace(own, params=jax.tree.map(whole, own.params)), sizes
            )
            arrays = jax.tree.map(lambda a: put(a, split.get(a.shape, copied)), new.params)
        return dataclasses.replace(new, params=arrays)

    new = transform(old, change, in_blocks=True)
    layers = layers_of(new.model).values()
    if not any(isinstance(layer, Int8Dense | Int8Embedding) for layer in layers):
        raise InputError(
            f"{model!r} has no Dense or Embedding layer to give int8 weights; leave it as it is"
        )
    if base_checksums(model):  # the int8 form of an unchanged layer is still the adapters' base
        changed = changed_arrays(model, base_arrays(params, None))
        trained = {path.rpartition("/")[0] for path in changed}
        arrays = base_arrays(new.params, None).items()
        same = {path: array for path, array in arrays if path.rpartition("/")[0] not in trained}
        return dataclasses.replace(new, model=with_base_checksums(new.model, same))
    return new


def _quantize_layer(old: Checkpoint, input_bits: int, place: Place) -> Checkpoint:
    layer, params = old.model, old.params

    def checked(values: np.ndarray, scale: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if not np.isfinite(scale).all():
            raise InputError(f"{layer!r} has weights that are not finite, which int8 cannot hold")
        return values, scale

    if type(layer) is Dense and layer.inputs <= MOST_INPUTS:
        weight, *bias = layer._unpack(params)
        values, scale = checked(*quantize_columns(weight))
        row = np.array(bias[0], np.float32) if bias else np.zeros_like(scale)
        arrays = {"int8_weight": values, "bias": row, "scale": scale}
        return Checkpoint(
            Int8Dense(layer.inputs, layer.outputs, input_bits=input_bits), place(arrays)
        )
    if type(layer) is Embedding:
        (table,) = unpack(layer, params, table=(layer.vocabulary, layer.features))
        moments = column_moments(table) if input_bits > 8 else None
        arrays = {"spread": moments[1], "mean": moments[0]} if moments else {}
        arrays |= zip(["int8_table", "scale"], checked(*quantize_rows(table, moments)), strict=True)
        int8_embedding = Int8Embedding(**dataclasses.asdict(layer), standardized=input_bits > 8)
        return Checkpoint(int8_embedding, place(arrays))
    return old
