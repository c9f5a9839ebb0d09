"""Reads a checkpoint's weights from one safetensors file or from shards, and writes such a file."""

import dataclasses
import json
import math
import mmap
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy

from jaxnets._errors import InputError
from jaxnets._pretrained import hub
from jaxnets._pretrained.config import Config
from jaxnets._pretrained.names import Entry

# Older checkpoints also hold these constant arrays.
_CONSTANTS = "_ids", ".attn.bias", ".attn.masked_bias", ".inv_freq", ".num_batches_tracked"
_MOST_LISTED = 6
_COMPARED_ROWS = 1024  # of two tables at a time
_MOST_HEADER_BYTES = 8 * 10**6  # a file's list of tensors takes about 100 bytes for each
_FLOATS = {"F16": np.float16, "BF16": jnp.bfloat16, "F32": np.float32, "F64": np.float64}
_DTYPES = _FLOATS | {"I64": np.int64, "I32": np.int32, "U8": np.uint8, "BOOL": np.bool}


@dataclasses.dataclass(frozen=True)
class Tensor:
    """An array that is still in its file: a whole tensor, or the part that `entry` describes.

    `np.asarray` maps it into memory for as long as the result lives, with no copy. Mapped pages
    count as the process's memory, so a model's tensors are to be read one at a time.
    """

    path: Path
    offset: int
    dtype: np.dtype
    stored_shape: tuple[int, ...]
    entry: Entry | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.entry.shape if self.entry else self.stored_shape

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        size, skipped = math.prod(self.stored_shape), self.offset % mmap.ALLOCATIONGRANULARITY
        with self.path.open("rb") as file:
            length, start = skipped + size * self.dtype.itemsize, self.offset - skipped
            pages = mmap.mmap(file.fileno(), length, access=mmap.ACCESS_READ, offset=start)
        whole = np.frombuffer(pages, self.dtype, size, skipped).reshape(self.stored_shape)
        whole = np.require(whole, requirements="A")  # older files do not align their tensors
        return np.array(self.entry.read(whole) if self.entry else whole, dtype, copy=copy)

    def __getitem__(self, part: Any) -> np.ndarray:
        return np.asarray(self)[part]


class Tensors:
    """A checkpoint's tensors, by their names without a prefix. A shard is fetched when needed."""

    def __init__(self, source: hub.Source, config: Config, subfolder: str = "") -> None:
        self.source, self._subfolder = source, subfolder
        self._files: dict[str, tuple[Path, dict[str, Any]]] = {}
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
            files = dict.fromkeys(self._file(path.name)[1], path.name)

        def bare(name: str) -> str:
            name = name.removeprefix(f"{config.architecture.prefix}.")
            return name.replace(".gamma", ".weight").replace(".beta", ".bias")

        self.stored = {bare(name): (name, file) for name, file in files.items()}
        self._unread = dict.fromkeys(self.stored)

    def unused(self) -> list[str]:
        """Returns the names of the weights that have not been read."""
        return [name for name in self._unread if not name.endswith(_CONSTANTS)]

    def __contains__(self, name: str) -> bool:
        return name in self.stored

    def __getitem__(self, name: str) -> Tensor:
        name, filename = self.stored[name]
        path, header = self._file(filename)
        if name not in header:
            raise hub.damaged(path, f"its index lists {name}, which it lacks")
        return tensor_in(path, header, name)

    def are_equal(self, first: str, second: str) -> bool:
        """Returns whether two tables are equal, or the second is absent."""
        if second not in self:
            return True
        one, two = np.asarray(self[first]), np.asarray(self[second])
        blocks = (slice(i, i + _COMPARED_ROWS) for i in range(0, len(one), _COMPARED_ROWS))
        return all(np.array_equal(np.float32(one[rows]), np.float32(two[rows])) for rows in blocks)

    def name_for(self, entry: Entry) -> str | None:
        return next(filter(self.__contains__, (*entry.names, entry.stand_in)), None)

    def fill(self, entries: Any) -> Any:
        """Returns a pytree of `Entry`s with a `Tensor` in place of each."""
        missing = (entry.names[0] for entry in jax.tree.leaves(entries) if not self.name_for(entry))
        if names := list(dict.fromkeys(missing)):
            raise InputError(
                f"{self.source} has no tensor {listed(names)}; give the config.json and the "
                "weights of one whole model"
            )
        return jax.tree.map(self._find, entries)

    def _find(self, entry: Entry) -> Tensor:
        """Returns an entry's part of its tensor, after checking the dtype and the shape."""
        for name in entry.names:
            self._unread.pop(name, None)
        tensor = self[name := str(self.name_for(entry))]
        if tensor.dtype not in _FLOATS.values():
            raise _quantised(tensor.path, self.stored[name][0], tensor.dtype)
        if tensor.shape != entry.stored_shape:
            raise InputError(
                f"{tensor.path}: expected {self.stored[name][0]} of shape {entry.stored_shape}, "
                f"got {tensor.shape}; give the config.json that belongs to these weights"
            )
        return dataclasses.replace(tensor, entry=entry)

    def _file(self, filename: str) -> tuple[Path, dict[str, Any]]:
        if filename not in self._files:
            path = hub.fetch(self.source, self._subfolder + filename)
            self._files[filename] = path, read_header(path)
        return self._files[filename]


def tensor_in(path: Path, header: dict[str, Any], name: str) -> Tensor:
    kind, shape, offset = header[name]
    if kind not in _DTYPES:
        raise _quantised(path, name, kind)
    return Tensor(path, offset, np.dtype(_DTYPES[kind]), shape)


def write_tensors(path: Path, arrays: Mapping[str, Any], metadata: Mapping[str, str] = {}) -> None:
    path.touch()
    mode = path.stat().st_mode  # the library would let only its owner read the file
    contiguous = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    try:
        safetensors.numpy.save_file(contiguous, path, {"format": "pt", **metadata})
    except safetensors.SafetensorError as error:
        raise InputError(f"cannot write {path.name} ({error}); choose a disk with room") from None
    path.chmod(mode)


def _quantised(path: Path, name: str, kind: Any) -> InputError:
    return InputError(f"{path} holds {name} as {kind}; choose an unquantised model")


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


def read_header(path: Path) -> dict[str, tuple[str, tuple[int, ...], int]]:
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
