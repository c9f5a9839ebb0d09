"""Reads a checkpoint's weights from safetensors files, whole or in shards."""

import functools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors

from jaxnets import _hub
from jaxnets._errors import InputError
from jaxnets.interop._pretrained.config import Part
from jaxnets.layers._base import Layer, Params

WORDS = "embeddings.word_embeddings"
_MOST_LISTED = 6


class Tensors:
    """A checkpoint's tensors, by their names without `prefix`. A shard is fetched when needed."""

    def __init__(self, source: _hub.Source, prefix: str = "", subfolder: str = "") -> None:
        self.source, self._subfolder = source, subfolder
        names = "model.safetensors", "model.safetensors.index.json"
        try:
            path = _hub.fetch(source, *(subfolder + name for name in names))
        except _hub.NoSuchFile:
            raise InputError(
                f"{source} has no {subfolder}model.safetensors. A pytorch_model.bin is a pickle, "
                "which jaxnets never opens; convert one with transformers.AutoModel."
                f"from_pretrained({str(source)!r}).save_pretrained(FOLDER), and copy the "
                "tokenizer's files there"
            ) from None
        if path.suffix == ".json":
            files = _hub.read_json(path).get("weight_map")
            if not isinstance(files, dict) or not all(map(_is_shard, files.values())):
                raise _hub.damaged(path, "expected a weight_map to safetensors files beside it")
        else:
            with _open(path) as file:
                files = dict.fromkeys(file.keys(), path.name)

        def bare(name: str) -> str:
            name = name.removeprefix(f"{prefix}.")
            return name.replace(".gamma", ".weight").replace(".beta", ".bias")

        self.stored = {bare(name): (name, file) for name, file in files.items()}
        self._unread = dict.fromkeys(self.stored)

    def unused(self) -> list[str]:
        """The weights that nothing has read. Older checkpoints also hold arrays of constant ids."""
        return [name for name in self._unread if not name.endswith("_ids")]

    def tie(self, name: str, to_words: bool) -> None:
        """A head that scores words may store its bias one level up, and leave its weight out."""
        others = {"bias": f"{name.rpartition('.')[0]}.bias"}
        others |= {"weight": f"{WORDS}.weight"} if to_words else {}
        for leaf, other in others.items():
            if other in self.stored:
                self.stored.setdefault(f"{name}.{leaf}", self.stored[other])
                self._unread.pop(other, None)

    def fill(self, parts: Sequence[Part]) -> list[Params]:
        """The params of each part's layer."""
        if missing := [name for part in parts for name in _names(part) if name not in self.stored]:
            raise InputError(
                f"{self.source} has no tensor {listed(missing)}; give the config.json and the "
                "weights of one whole model"
            )

        def of(part: Part) -> Params:
            leaves, tree = _template(part.layer)
            arrays = []
            for name, (path, like) in zip(_names(part), leaves, strict=True):
                order = -1 if path[-1].key == "weight" else 1  # PyTorch's weights are (out, in)
                array = self._read(name, like.shape[::order])
                arrays.append(jax.device_put(array.T if order < 0 else array))
            return tree.unflatten(jax.block_until_ready(arrays))

        return list(map(of, parts))

    def _read(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        """In float32."""
        self._unread.pop(name, None)
        name, filename = self.stored[name]
        with _open(path := _hub.fetch(self.source, self._subfolder + filename)) as file:
            if name not in file.keys():  # noqa: SIM118 (it is no mapping)
                raise _hub.damaged(path, f"its index lists {name}, which it lacks")
            entry = file.get_slice(name)
            if (kind := entry.get_dtype()) not in ("F16", "BF16", "F32", "F64"):
                raise InputError(f"{path} holds {name} as {kind}; choose an unquantised model")
            if (got := tuple(entry.get_shape())) != shape:
                raise InputError(
                    f"{path}: expected {name} of shape {shape}, got {got}; give the config.json "
                    "that belongs to these weights"
                )
            return np.asarray(file.get_tensor(name), np.float32)


@functools.lru_cache(8)
def _template(layer: Layer) -> tuple[list[Any], Any]:
    return jax.tree.flatten_with_path(jax.eval_shape(lambda: layer.init(jax.random.key(0))))


def _names(part: Part) -> Iterator[str]:
    """The stored name of each of its arrays."""
    for path, _ in _template(part.layer)[0]:
        *child, leaf = (entry.key for entry in path)
        stored = part.stored if isinstance(part.stored, str) else part.stored["/".join(child)]
        yield f"{stored}.{'bias' if leaf == 'bias' else 'weight'}"


def listed(names: Sequence[str]) -> str:
    """The first few, and the last."""
    if len(names) <= _MOST_LISTED + 1:
        return ", ".join(names)
    return f"{', '.join(names[:_MOST_LISTED])} and {len(names) - _MOST_LISTED} more, to {names[-1]}"


def _is_shard(filename: Any) -> bool:
    return isinstance(filename, str) and bool(re.fullmatch(r"[\w.-]+\.safetensors", filename))


def _open(path: Path) -> Any:
    path.open("rb").close()  # for the usual error where it is unreadable
    try:
        return safetensors.safe_open(path, "numpy")
    except safetensors.SafetensorError as error:
        with path.open("rb") as file:
            if file.read(64).startswith(b"version https://git-lfs"):
                raise InputError(f"{path} is a Git LFS pointer; run `git lfs pull`") from None
        raise _hub.damaged(path, _hub.one_line(error)) from None
