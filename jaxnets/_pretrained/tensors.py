"""Reads a checkpoint's weights from one safetensors file, or from shards."""

import functools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors

from jaxnets._errors import InputError
from jaxnets._pretrained import hub
from jaxnets._pretrained.config import Config, Part, Slice
from jaxnets.layers._base import Layer, Params
from jaxnets.layers._composite import Composite

# Older checkpoints also hold these constant arrays.
_CONSTANTS = "_ids", ".attn.bias", ".attn.masked_bias", ".inv_freq"
_MOST_LISTED = 6
_MOST_HEADER_BYTES = 8 * 10**6  # a file's list of tensors takes about 100 bytes for each


class Tensors:
    """A checkpoint's tensors, by their names without a prefix. A shard is fetched when needed."""

    def __init__(self, source: hub.Source, config: Config, subfolder: str = "") -> None:
        self.source, self._subfolder = source, subfolder
        names = "model.safetensors", "model.safetensors.index.json"
        try:
            path = hub.fetch(source, *(subfolder + name for name in names))
        except hub.NoSuchFile:
            raise InputError(
                f"{source} has no {subfolder}model.safetensors. A pytorch_model.bin is a pickle, "
                f"which jaxnets never opens; convert one with {_conversion(source, config)}"
            ) from None
        if path.suffix == ".json":
            files = hub.read_json(path).get("weight_map")
            if not isinstance(files, dict) or not all(map(_is_shard, files.values())):
                raise hub.damaged(path, "expected a weight_map to safetensors files beside it")
        else:
            with _open(path) as file:
                files = dict.fromkeys(file.keys(), path.name)

        def bare(name: str) -> str:
            name = name.removeprefix(f"{config.architecture.prefix}.")
            return name.replace(".gamma", ".weight").replace(".beta", ".bias")

        self.stored = {bare(name): (name, file) for name, file in files.items()}
        self._unread = dict.fromkeys(self.stored)

    def unused(self) -> list[str]:
        """Returns the names of the weights that have not been read."""
        return [name for name in self._unread if not name.endswith(_CONSTANTS)]

    def tie(self, name: str, words: str | None) -> None:
        """Supplies the tensors that the vocabulary head `name` does not store under its own name.

        Its bias may be stored one level up, and its weight may be the embeddings `words`.
        """
        others = {"bias": f"{name.rpartition('.')[0]}.bias"}
        others |= {"weight": f"{words}.weight"} if words else {}
        for leaf, other in others.items():
            if other in self.stored:
                self.stored.setdefault(f"{name}.{leaf}", self.stored[other])
                self._unread.pop(other, None)

    def repeats(self, name: str, other: str, shape: tuple[int, ...]) -> bool:
        """Returns whether the tensor `name` is absent or equal to the tensor `other`."""
        if name not in self.stored:
            return True
        return np.array_equal(self._read(name, shape), self._read(other, shape))

    def fill(self, parts: Sequence[Part], transposed: bool = False) -> list[Params]:
        """Reads each part's parameters. Stored weights are `(out, in)`, unless `transposed`."""
        names = dict.fromkeys(source.name for part in parts for source in _sources(part))
        if missing := [name for name in names if name not in self.stored]:
            raise InputError(
                f"{self.source} has no tensor {listed(missing)}; give the config.json and the "
                "weights of one whole model"
            )
        read = functools.lru_cache(2)(self._read)  # reads a fused weight and its bias only once

        def params_of(part: Part) -> Params:
            template, arrays = _template(part.layer), []
            leaves = jax.tree.leaves_with_path(template)
            for (name, number, count), (path, like) in zip(_sources(part), leaves, strict=True):
                order = -1 if path[-1].key == "weight" and not transposed else 1
                tensor = read(name, (*like.shape[:-1], count * like.shape[-1])[::order])
                array = np.split(tensor.T if order < 0 else tensor, count, -1)[number]
                arrays.append(jax.device_put(array).block_until_ready())
            return jax.tree.unflatten(jax.tree.structure(template), arrays)

        return list(map(params_of, parts))

    def _read(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        """Reads a tensor as float32, after checking its dtype and shape."""
        self._unread.pop(name, None)
        name, filename = self.stored[name]
        with _open(path := hub.fetch(self.source, self._subfolder + filename)) as file:
            if name not in file.keys():  # noqa: SIM118 (the file is not a mapping)
                raise hub.damaged(path, f"its index lists {name}, which it lacks")
            entry = file.get_slice(name)
            if (kind := entry.get_dtype()) not in ("F16", "BF16", "F32", "F64"):
                raise InputError(f"{path} holds {name} as {kind}; choose an unquantised model")
            if (got := tuple(entry.get_shape())) != shape:
                raise InputError(
                    f"{path}: expected {name} of shape {shape}, got {got}; give the config.json "
                    "that belongs to these weights"
                )
            return np.asarray(file.get_tensor(name), np.float32)


@functools.lru_cache(64)
def _template(layer: Layer) -> Any:
    """Returns the shapes and dtypes of a layer's parameters. Equal layers are traced only once."""
    if isinstance(layer, Composite):
        return {name: _template(child) for name, child in layer._children.items()}
    return jax.eval_shape(lambda: layer.init(jax.random.key(0)))


def _sources(part: Part) -> Iterator[Slice]:
    """Yields where each of the layer's arrays is stored, in the order of `jax.tree.leaves`."""
    for path, _ in jax.tree.leaves_with_path(_template(part.layer)):
        *child, leaf = (entry.key for entry in path)
        stored = part.stored if isinstance(part.stored, str) else part.stored["/".join(child)]
        own = stored if isinstance(stored, Slice) else Slice(stored)
        yield own._replace(name=f"{own.name}.{'bias' if leaf == 'bias' else 'weight'}")


def listed(names: Sequence[str]) -> str:
    """Joins names for a message. A long list is shortened to its first few names and its last."""
    if len(names) <= _MOST_LISTED + 1:
        return ", ".join(names)
    return f"{', '.join(names[:_MOST_LISTED])} and {len(names) - _MOST_LISTED} more, to {names[-1]}"


def _conversion(source: hub.Source, config: Config) -> str:
    """Returns Python code that saves a whole model again, with its pooling or its head."""
    name, kind = str(source), config.class_name
    needs_head = config.has_head and config.reader != "Encoder"
    if not needs_head and hub.fetch_optional(source, "modules.json", rare=True):
        return f"sentence_transformers.SentenceTransformer({name!r}).save(FOLDER)"
    return "; ".join(
        f"transformers.{loader}.from_pretrained({name!r}).save_pretrained(FOLDER)"
        for loader in ("AutoModel" if kind == "Model" else kind, "AutoTokenizer")
    )


def _is_shard(filename: Any) -> bool:
    return isinstance(filename, str) and bool(re.fullmatch(r"[\w.-]+\.safetensors", filename))


def _open(path: Path) -> Any:
    with path.open("rb") as file:
        start = file.read(64)
    if start.startswith(b"version https://git-lfs"):
        raise InputError(f"{path} is a Git LFS pointer; run `git lfs pull`")
    if (size := int.from_bytes(start[:8], "little")) > _MOST_HEADER_BYTES:
        raise hub.damaged(path, f"its header has {size:,} bytes, and the limit is 8 MB")
    try:
        return safetensors.safe_open(path, "numpy")
    except safetensors.SafetensorError as error:
        raise hub.damaged(path, hub.one_line(error)) from None
