"""Reads a checkpoint's weights from one safetensors file, or from shards."""

import dataclasses
import functools
import json
import math
import mmap
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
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
_COMPARED_ROWS = 1024  # of two tables at a time
_MOST_HEADER_BYTES = 8 * 10**6  # a file's list of tensors takes about 100 bytes for each
_DTYPES = {"F16": np.float16, "BF16": jnp.bfloat16, "F32": np.float32, "F64": np.float64}


@dataclasses.dataclass(frozen=True)
class Tensor:
    """An array that is still in its file: all or a part of a tensor, which may be transposed.

    `np.asarray` maps it into memory for as long as the result lives, with no copy. Mapped pages
    count as the process's memory, so a model's tensors are to be read one at a time.
    """

    path: Path
    offset: int
    dtype: np.dtype
    stored_shape: tuple[int, ...]
    is_transposed: bool = False
    number: int = 0  # of the equal `parts` along the last axis
    parts: int = 1

    @property
    def shape(self) -> tuple[int, ...]:
        *leading, last = self.stored_shape[:: -1 if self.is_transposed else 1]
        return *leading, last // self.parts

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        size, skipped = math.prod(self.stored_shape), self.offset % mmap.ALLOCATIONGRANULARITY
        with self.path.open("rb") as file:
            length, start = skipped + size * self.dtype.itemsize, self.offset - skipped
            pages = mmap.mmap(file.fileno(), length, access=mmap.ACCESS_READ, offset=start)
        whole = np.frombuffer(pages, self.dtype, size, skipped).reshape(self.stored_shape)
        whole = np.require(whole, requirements="A")  # older files do not align their tensors
        part = np.split(whole.T if self.is_transposed else whole, self.parts, -1)[self.number]
        return np.array(part, dtype, copy=copy)

    def __getitem__(self, part: Any) -> np.ndarray:
        return np.asarray(self)[part]


class Tensors:
    """A checkpoint's tensors, by their names without a prefix. A shard is fetched when needed."""

    def __init__(self, source: hub.Source, config: Config, subfolder: str = "") -> None:
        self.source, self._subfolder = source, subfolder
        self._headers: dict[str, tuple[Path, dict[str, Any]]] = {}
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
            files = dict.fromkeys(self._header(path.name)[1], path.name)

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
        one, two = (np.asarray(self._find(own, shape)) for own in (name, other))
        blocks = (slice(i, i + _COMPARED_ROWS) for i in range(0, len(one), _COMPARED_ROWS))
        return all(np.array_equal(np.float32(one[rows]), np.float32(two[rows])) for rows in blocks)

    def fill(self, parts: Sequence[Part], transposed: bool = False) -> list[Params]:
        """Returns each part's `Tensor`s. Stored weights are `(out, in)`, unless `transposed`."""
        names = dict.fromkeys(source.name for part in parts for source in _sources(part))
        if missing := [name for name in names if name not in self.stored]:
            raise InputError(
                f"{self.source} has no tensor {listed(missing)}; give the config.json and the "
                "weights of one whole model"
            )

        def params_of(part: Part) -> Params:
            template, arrays = _template(part.layer), []
            leaves = jax.tree.leaves_with_path(template)
            for (name, number, count), (path, like) in zip(_sources(part), leaves, strict=True):
                order = -1 if path[-1].key == "weight" and not transposed else 1
                tensor = self._find(name, (*like.shape[:-1], count * like.shape[-1])[::order])
                part_of: Any = {"is_transposed": order < 0, "number": number, "parts": count}
                arrays.append(dataclasses.replace(tensor, **part_of))
            return jax.tree.unflatten(jax.tree.structure(template), arrays)

        return list(map(params_of, parts))

    def _find(self, name: str, shape: tuple[int, ...]) -> Tensor:
        """Returns a tensor, after checking its dtype and shape."""
        self._unread.pop(name, None)
        name, filename = self.stored[name]
        path, entries = self._header(filename)
        if name not in entries:
            raise hub.damaged(path, f"its index lists {name}, which it lacks")
        kind, got, offset = entries[name]
        if kind not in _DTYPES:
            raise InputError(f"{path} holds {name} as {kind}; choose an unquantised model")
        if got != shape:
            raise InputError(
                f"{path}: expected {name} of shape {shape}, got {got}; give the config.json "
                "that belongs to these weights"
            )
        return Tensor(path, offset, np.dtype(_DTYPES[kind]), shape)

    def _header(self, filename: str) -> tuple[Path, dict[str, Any]]:
        if filename not in self._headers:
            path = hub.fetch(self.source, self._subfolder + filename)
            self._headers[filename] = path, _read_header(path)
        return self._headers[filename]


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


def _read_header(path: Path) -> dict[str, tuple[str, tuple[int, ...], int]]:
    """Returns each tensor's dtype, its shape and its offset in the file."""
    with path.open("rb") as file:
        start = file.read(64)
        if start.startswith(b"version https://git-lfs"):
            raise InputError(f"{path} is a Git LFS pointer; run `git lfs pull`")
        if (size := int.from_bytes(start[:8], "little")) > _MOST_HEADER_BYTES:
            raise hub.damaged(path, f"its header has {size:,} bytes, and the limit is 8 MB")
        try:  # the library checks the header against the file, but does not tell the offsets
            with safetensors.safe_open(path, "numpy") as checked:
                names = checked.keys()
        except safetensors.SafetensorError as error:
            raise hub.damaged(path, hub.one_line(error)) from None
        file.seek(8)
        header = json.loads(file.read(size))
    entries = ((name, header[name]) for name in names)
    return {n: (a["dtype"], tuple(a["shape"]), 8 + size + a["data_offsets"][0]) for n, a in entries}
