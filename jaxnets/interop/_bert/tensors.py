"""Reads a checkpoint's weights from safetensors files, whole or in shards."""

import re
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors

from jaxnets import _hub
from jaxnets._errors import InputError
from jaxnets._files import PathLike
from jaxnets.layers._base import Layer, Params


class Tensors:
    """A checkpoint's tensors, by their names in a bare encoder. A shard is fetched when needed."""

    def __init__(self, source: PathLike, architecture: str) -> None:
        self.source = source
        try:
            path = _hub.fetch(source, "model.safetensors", "model.safetensors.index.json")
        except _hub.NoSuchFile:
            raise InputError(
                f"{source} has no model.safetensors. A pytorch_model.bin is a pickle, which "
                "jaxnets never opens; convert one with transformers.AutoModel.from_pretrained("
                f"{str(source)!r}).save_pretrained(FOLDER), and copy the tokenizer's files there"
            ) from None
        if path.suffix == ".json":
            files = _hub.read_json(path).get("weight_map")
            if not isinstance(files, dict) or not all(map(_is_shard, files.values())):
                raise _hub.damaged(path, "expected a weight_map to safetensors files beside it")
        else:
            with _open(path) as file:
                files = dict.fromkeys(file.keys(), path.name)

        def bare(name: str) -> str:
            name = name.removeprefix(f"{architecture}.")
            return name.replace(".gamma", ".weight").replace(".beta", ".bias")

        self.stored = {bare(name): (name, file) for name, file in files.items()}

    def read(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        """In float32."""
        if name not in self.stored:
            raise InputError(
                f"{self.source} has no tensor {name}; give the config.json and the weights of one "
                "whole model"
            )
        name, filename = self.stored[name]
        with _open(path := _hub.fetch(self.source, filename)) as file:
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

    def fill(self, layer: Layer, prefix: str, parts: dict[str, str]) -> Params:
        """The layer's params. `parts` gives the stored name of each of its children."""

        def read(path: Any, like: jax.ShapeDtypeStruct) -> jax.Array:
            *child, leaf = (entry.key for entry in path)
            name = f"{prefix}.{parts['/'.join(child)]}.{'bias' if leaf == 'bias' else 'weight'}"
            # PyTorch's weights are (out, in).
            return jax.device_put(np.ascontiguousarray(self.read(name, like.shape[::-1]).T))

        return jax.tree.map_with_path(read, jax.eval_shape(layer.init, jax.random.key(0)))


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
