"""Reads a loaded model's `Tensor`s from their files, one at a time, into the form that is kept."""

import dataclasses
import functools
from typing import Any

import jax
import numpy as np

from jaxnets._devices import choose_devices, runs_native_kernels
from jaxnets._io import PathLike
from jaxnets._transforms.layout import Layout
from jaxnets._transforms.lora import merge_lora
from jaxnets._transforms.quantize import quantize_with
from jaxnets.checkpoint import Checkpoint
from jaxnets.layers._language import LanguageModel
from jaxnets_kernels import Stored, is_worth_packing


def in_jax(loaded: Checkpoint, layout: Layout | None = None) -> Checkpoint:
    """Returns the checkpoint with float32 JAX arrays. A device reads only its own part."""

    def read(tensor: Any, sharding: Any = None) -> jax.Array:
        def copy(part: Any) -> np.ndarray:  # JAX must not keep the file
            return np.array(tensor[part], np.float32, order="C")

        if sharding is None:
            return jax.device_put(copy((slice(None),))).block_until_ready()
        return jax.make_array_from_callback(tensor.shape, sharding, copy).block_until_ready()

    shardings = [layout.shardings(layout.specs(loaded.params), layout.mesh)] if layout else []
    everywhere = jax.NamedSharding(layout.mesh, jax.P()) if layout else None
    state = jax.tree.map(functools.partial(read, sharding=everywhere), loaded.state)
    params = jax.tree.map(read, loaded.params, *shardings)
    return dataclasses.replace(loaded, params=params, state=state)


def with_adapters(loaded: Checkpoint, path: PathLike) -> Checkpoint:
    """Returns the checkpoint with the adapters at `path` merged into its weights."""
    from jaxnets._pretrained.peft import load_lora

    merged = merge_lora(*load_lora(path, *in_jax(loaded)))
    return dataclasses.replace(merged, metadata=loaded.metadata)


def stored(loaded: Checkpoint, int8: bool) -> Checkpoint:
    """Returns the checkpoint with `Stored` arrays, as a prepared program on this device reads them.

    16-bit floats stay in 16 bits, though the model sees float32. On a CPU, matrices are packed.
    """
    is_native = runs_native_kernels(choose_devices(None, local=True))
    model, tied = loaded.model, None  # the shape of the table that is also the head
    if isinstance(model, LanguageModel) and model.head is None:
        tied = model.embedding.vocabulary, model.embedding.features

    def store(path: Any, tensor: Any) -> Stored:
        if isinstance(tensor, Stored):
            return tensor
        array, name = np.asarray(tensor), path[-1].key
        dtype = array.dtype if array.dtype == np.int8 else np.float32
        if array.dtype == np.float64:
            array = array.astype(dtype, copy=False)
        is_head = name.endswith("table") and array.shape == tied
        is_matrix = is_head or (name.endswith("weight") and array.ndim == 2)
        if is_native and is_matrix and is_worth_packing((array.T if is_head else array).shape):
            return Stored.packed(array, dtype, transposed=is_head)
        return Stored.copy_of(array, dtype)

    store_all = functools.partial(jax.tree.map_with_path, store)
    new = quantize_with(store_all, loaded) if int8 else loaded
    return dataclasses.replace(new, params=store_all(new.params))
