"""The format of a model file: pytrees as tensors, and a JSON header. See docs/formats.md."""

import contextlib
import functools
import json
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors
import safetensors.numpy

from jaxnets._errors import DAMAGE, InputError
from jaxnets._io.checksums import checksum, is_intact, mismatch, sealed
from jaxnets._io.writing import write_atomically
from jaxnets._trees import is_key

FORMAT_VERSION, CHECKPOINT_VERSION = 1, 1
# safetensors writes a few more dtypes, such as float8, but cannot read those back into NumPy.
_DTYPES = (
    *("bool", "bfloat16", "float16", "float32", "float64", "complex64"),
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
)


def write(path: Path, model: Any, trees: Mapping[str, Any], **entries: Any) -> None:
    """Writes a model file atomically. `model` and `entries` are JSON values for the header.

    Each of `trees` is stored as a header entry with its structure, and a tensor for each array.
    """
    tensors: dict[str, np.ndarray] = {}
    packed = {name: _pack(tree, name, tensors) for name, tree in trees.items()}
    header = {"format": FORMAT_VERSION, "model": model, **packed, **entries}
    header = sealed(header | {"tensors": {name: _checksum(a) for name, a in tensors.items()}})
    # The header is a single metadata entry, because safetensors writes several in a random order.
    write_atomically(path, safetensors.numpy.save(tensors, {"jaxnets": json.dumps(header)}))


def _checksum(array: np.ndarray) -> str:
    return checksum(f"{array.dtype.name}{array.shape}".encode(), array.reshape(-1).view(np.uint8))


def _check_format(found: int, known: int) -> None:
    if found > known:
        raise InputError(
            f"it has format {found}, and this release reads up to {known}; upgrade jaxnets"
        )


@contextlib.contextmanager
def reading(path: Path) -> Iterator[tuple[dict[str, Any], Callable[[str], Any]]]:
    """Yields the header, and a function that reads a tree by name.

    Errors in the block name the file. If the block reads any tensor, the checksums of all the
    tensors are verified.
    """
    if path.is_dir():
        raise InputError(f"{path} is a folder; give the .safetensors file in it")
    path.open("rb").close()  # for the usual error where it is missing or unreadable
    try:
        with safetensors.safe_open(path, "numpy") as file:
            if "jaxnets" not in (file.metadata() or {}):
                raise InputError("it is a safetensors file, but jn.save did not write it")
            header = json.loads(file.metadata()["jaxnets"])
            _check_format(header["format"], FORMAT_VERSION)
            _check_format(header.get("training", {}).get("format", 0), CHECKPOINT_VERSION)
            if not is_intact(header):
                raise mismatch("its header")
            checksums, seen = header.get("tensors", {}), set()

            def tensor(in_tree: set[str], name: str) -> np.ndarray:
                if name in in_tree:  # each mention would take the tensor's memory again
                    raise ValueError(f"it names the tensor {name} twice")
                in_tree.add(name)
                seen.add(name)
                array = file.get_tensor(name)
                if checksums and _checksum(array) != checksums[name]:
                    raise mismatch(name)
                return array

            yield header, lambda name: _unpack(header[name], functools.partial(tensor, set()))
            if seen:
                for name in checksums.keys() - seen:
                    tensor(set(), name)
    except InputError as error:
        raise InputError(f"cannot load {path}: {error}") from None
    except (safetensors.SafetensorError, *DAMAGE) as error:
        raise InputError(
            f"cannot load {path}: it is truncated, damaged or not a jaxnets model ({error}); "
            "save or copy it again"
        ) from error


def _pack(tree: Any, name: str, tensors: dict[str, np.ndarray]) -> dict[str, Any]:
    """Returns the structure of `tree` as JSON, and puts its arrays into `tensors`."""
    if isinstance(tree, Mapping):
        if not all(isinstance(key, str) for key in tree):
            raise TypeError(f"cannot save {name}: expected string keys, got {list(tree)}")
        escaped = {key: key.replace("%", "%25").replace("/", "%2F") for key in tree}
        return {"dict": {key: _pack(tree[key], f"{name}/{escaped[key]}", tensors) for key in tree}}
    if type(tree) in (list, tuple):
        items = [_pack(item, f"{name}/{i}", tensors) for i, item in enumerate(tree)]
        return {type(tree).__name__: items}
    if tree is None or type(tree) in (bool, int, float):
        return {"value": tree}
    if is_key(tree):
        data = _pack(jax.random.key_data(tree), name, tensors)
        return data | {"key": str(jax.random.key_impl(tree))}
    if not isinstance(tree, jax.Array | np.ndarray | np.generic):
        raise TypeError(f"cannot save {name}: expected an array, got {type(tree).__name__}")
    if tree.dtype.name not in _DTYPES:
        raise TypeError(
            f"cannot save {name}: expected one of {', '.join(_DTYPES)}, got {tree.dtype}; "
            "convert it with astype"
        )
    tensors[name] = np.asarray(tree, order="C")
    return {"array": name}


def _unpack(node: dict[str, Any], tensor: Callable[[str], Any]) -> Any:
    """Rebuilds a tree from the JSON of `_pack`. `tensor(name)` reads one array."""
    match node:
        case {"dict": children}:
            return {key: _unpack(child, tensor) for key, child in children.items()}
        case {"list": items}:
            return [_unpack(item, tensor) for item in items]
        case {"tuple": items}:
            return tuple(_unpack(item, tensor) for item in items)
        case {"array": name, "key": implementation}:
            return jax.random.wrap_key_data(tensor(name), impl=implementation)
        case {"array": name}:
            array = tensor(name)
            fits = jax.dtypes.canonicalize_dtype(array.dtype) == array.dtype
            return jax.device_put(array) if fits else array
    return node["value"]
