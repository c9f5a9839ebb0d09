"""The format of a model file: pytrees as tensors, and a JSON header. See docs/formats.md."""

import contextlib
import functools
import json
import shutil
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors
import safetensors.numpy

from jaxnets._devices import put
from jaxnets._errors import DAMAGE, InputError
from jaxnets._io import shards
from jaxnets._io.checksums import checksum, is_intact, mismatch, sealed
from jaxnets._io.writing import write_atomically
from jaxnets._processes import Processes
from jaxnets._trees import is_among_processes, is_key, is_split

WHOLE, SHARDED = 1, 2  # the versions of the format; the second is written only where it is needed
CHECKPOINT_VERSION = 1
# safetensors writes a few more dtypes, such as float8, but cannot read those back into NumPy.
_DTYPES = (
    *("bool", "bfloat16", "float16", "float32", "float64", "complex64"),
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
)


def write(path: Path, model: Any, trees: Mapping[str, Any], **entries: Any) -> None:
    """Writes a model file atomically. `model` and `entries` are JSON values for the header.

    Each of `trees` is stored as a header entry with its structure, and a tensor for each array.
    """
    tensors: dict[str, Any] = {}
    structures = {name: _encode_tree(tree, name, tensors) for name, tree in trees.items()}
    if name := next((name for name, a in tensors.items() if is_among_processes(a)), None):
        raise InputError(
            f"cannot save {name}: other processes hold parts of it; in every process, first call "
            "jax.experimental.multihost_utils.process_allgather(params, tiled=True)"
        )
    _write_file(path, {"format": WHOLE, "model": model, **structures, **entries}, tensors)


def _write_file(path: Path, header: dict[str, Any], tensors: Mapping[str, Any]) -> None:
    arrays = {name: np.asarray(array, order="C") for name, array in tensors.items()}
    header = sealed(header | {"tensors": {name: _checksum(a) for name, a in arrays.items()}})
    # The header is a single metadata entry, because safetensors writes several in a random order.
    write_atomically(path, safetensors.numpy.save(arrays, {"jaxnets": json.dumps(header)}))


def write_together(
    processes: Processes, path: Path, model: Any, trees: Mapping[str, Any], **entries: Any
) -> None:
    """Like `write`, called by every process. Arrays that are split go to a folder beside the file.

    There are two names for that folder. The one that the old file does not use is filled first, so
    that replacing the file replaces everything at once.
    """
    tensors: dict[str, Any] = {}
    structures = {name: _encode_tree(tree, name, tensors) for name, tree in trees.items()}
    header = {"format": WHOLE, "model": model, **structures, **entries}
    split = {name: tensors.pop(name) for name in list(tensors) if is_split(tensors[name])}
    try:
        if split:
            (number,) = processes.all_max(processes.writes and _shards_in_use(path) == 0)
            folder, sums = _shards_folder(path, number), shards.checksums([*split.values()])
            listed = dict(zip(split, sums, strict=True))
            header |= {"format": SHARDED, "shards": {"folder": int(number), "tensors": listed}}
            with processes.together():
                if processes.writes:
                    remove_unused_shards(path)
                    folder.mkdir(parents=True)
            with processes.together():
                shards.write_own_part(folder, [*split.values()])
        with processes.together():
            if processes.writes:
                if split:
                    shards.finish(folder)
                _write_file(path, header, tensors)
    finally:
        if processes.writes:
            remove_unused_shards(path)


def _shards_folder(path: Path, number: int) -> Path:
    return path.with_name(f"{path.stem}.shards.{int(number)}")


def _shards_in_use(path: Path) -> int | None:
    if not path.exists():
        return None
    with reading(path) as (header, _):
        return header.get("shards", {}).get("folder")


def remove_unused_shards(path: Path) -> None:
    """Deletes the folders of shards that the file at `path` does not name."""
    for number in 0, 1:
        if (folder := _shards_folder(path, number)).exists() and number != _shards_in_use(path):
            shards.sync(path.parent)  # or a power cut could bring back the file that named it
            shutil.rmtree(folder, ignore_errors=True)


def _checksum(array: np.ndarray) -> str:
    return checksum(f"{array.dtype.name}{array.shape}".encode(), array.reshape(-1).view(np.uint8))


def _check_format(found: int, known: int) -> None:
    if found > known:
        raise InputError(
            f"it has format {found}, and this release reads up to {known}; upgrade jaxnets"
        )


@contextlib.contextmanager
def reading(path: Path) -> Iterator[tuple[dict[str, Any], Callable[..., Any]]]:
    """Yields the header, and a function that reads a tree by name, and into a tree of shardings.

    Errors in the block name the file. If the block reads any tensor, the checksums of all the
    tensors in the file are verified.
    """
    if path.is_dir():
        raise InputError(f"{path} is a folder; give the .safetensors file in it")
    path.open("rb").close()  # for the usual error where it is missing or unreadable
    try:
        with safetensors.safe_open(path, "numpy") as file:
            if "jaxnets" not in (file.metadata() or {}):
                raise InputError("it is a safetensors file, but jn.save did not write it")
            header = json.loads(file.metadata()["jaxnets"])
            _check_format(header["format"], SHARDED)
            _check_format(header.get("training", {}).get("format", 0), CHECKPOINT_VERSION)
            if not is_intact(header):
                raise mismatch("its header")
            checksums, seen = header.get("tensors", {}), set()

            def tensor(name: str) -> np.ndarray:
                seen.add(name)
                array = file.get_tensor(name)
                if checksums and _checksum(array) != checksums[name]:
                    raise mismatch(name)
                return array

            def tree(name: str, shardings: Any = None) -> Any:
                wanted: dict[str, Any] = {}
                _decode_tree(header[name], shardings, functools.partial(_record_sharding, wanted))
                split = _read_shards(path, header["shards"], wanted) if "shards" in header else {}

                def array(node: dict[str, Any], sharding: Any) -> Any:
                    name = node["array"]
                    return _put_array(
                        split.pop(name) if name in split else tensor(name), node, sharding
                    )

                return _decode_tree(header[name], shardings, array)

            yield header, tree
            if seen:
                for name in checksums.keys() - seen:
                    tensor(name)
    except InputError as error:
        raise InputError(f"cannot load {path}: {error}") from None
    except (safetensors.SafetensorError, *DAMAGE) as error:
        raise InputError(
            f"cannot load {path}: it is truncated, damaged or not a jaxnets model ({error}); "
            "save or copy it again"
        ) from error


def _record_sharding(wanted: dict[str, Any], node: dict[str, Any], sharding: Any) -> None:
    if node["array"] in wanted:  # each mention would take the tensor's memory again
        raise ValueError(f"it names the tensor {node['array']} twice")
    wanted[node["array"]] = sharding


def _read_shards(path: Path, listed: dict[str, Any], wanted: dict[str, Any]) -> dict[str, Any]:
    numbers = {name: number for number, name in enumerate(listed["tensors"]) if name in wanted}
    if not numbers:
        return {}
    if not (folder := _shards_folder(path, listed["folder"])).is_dir():
        raise InputError(f"its arrays are in {folder}, which is missing; copy the two together")
    shapes = shards.shapes(folder)
    for name, number in numbers.items():
        _check_split(name, shapes[number], wanted[name])
    found = shards.read(folder, {number: wanted[name] for name, number in numbers.items()})
    for name, checksum_found in zip(numbers, shards.checksums([*found.values()]), strict=True):
        if checksum_found != listed["tensors"][name]:
            raise mismatch(name)
    return {name: found[number] for name, number in numbers.items()}


def _check_split(name: str, shape: tuple[int, ...], sharding: Any) -> None:
    try:
        if sharding is not None:
            sharding.check_compatible_aval(shape)
            sharding.shard_shape(shape)
    except ValueError:
        raise InputError(
            f"its {name} is {shape}, which cannot be split by {sharding.spec}; use the model and "
            "settings that saved it"
        ) from None


def _put_array(array: Any, node: dict[str, Any], sharding: Any) -> Any:
    fits = jax.dtypes.canonicalize_dtype(array.dtype) == array.dtype
    if fits:
        _check_split(node["array"], array.shape, sharding)
        array = jax.device_put(array) if sharding is None else put(array, sharding)
    return jax.random.wrap_key_data(array, impl=node["key"]) if "key" in node else array


def _encode_tree(tree: Any, name: str, tensors: dict[str, Any]) -> dict[str, Any]:
    """Returns the structure of `tree` as JSON, and puts its arrays into `tensors`."""
    if isinstance(tree, Mapping):
        if not all(isinstance(key, str) for key in tree):
            raise TypeError(f"cannot save {name}: expected string keys, got {list(tree)}")
        escaped = {key: key.replace("%", "%25").replace("/", "%2F") for key in tree}
        children = {k: _encode_tree(tree[k], f"{name}/{escaped[k]}", tensors) for k in tree}
        return {"dict": children}
    if type(tree) in (list, tuple):
        items = [_encode_tree(item, f"{name}/{i}", tensors) for i, item in enumerate(tree)]
        return {type(tree).__name__: items}
    if tree is None or type(tree) in (bool, int, float):
        return {"value": tree}
    if is_key(tree):
        data = _encode_tree(jax.random.key_data(tree), name, tensors)
        return data | {"key": str(jax.random.key_impl(tree))}
    if not isinstance(tree, jax.Array | np.ndarray | np.generic):
        raise TypeError(f"cannot save {name}: expected an array, got {type(tree).__name__}")
    if tree.dtype.name not in _DTYPES:
        raise TypeError(
            f"cannot save {name}: expected one of {', '.join(_DTYPES)}, got {tree.dtype}; "
            "convert it with astype"
        )
    tensors[name] = tree
    return {"array": name}


def _decode_tree(node: dict[str, Any], shardings: Any, array: Callable[..., Any]) -> Any:
    """Rebuilds a tree from the JSON of `_encode_tree`. `array(node, sharding)` gives each array.

    `shardings` is a tree like it, in which a sharding or None may stand for a whole subtree.
    """
    match node:
        case {"dict": children}:
            own = (
                shardings if isinstance(shardings, Mapping) else dict.fromkeys(children, shardings)
            )
            return {
                key: _decode_tree(child, own.get(key), array) for key, child in children.items()
            }
        case {"list": items} | {"tuple": items}:
            each = shardings if isinstance(shardings, list | tuple) else [shardings] * len(items)
            found = [_decode_tree(*pair, array) for pair in zip(items, each, strict=True)]
            return found if "list" in node else tuple(found)
        case {"array": _}:
            return array(node, shardings)
    return node["value"]
