"""A model, its parameters and its state in one safetensors file. See docs/formats.md."""

import contextlib
import dataclasses
import json
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors
import safetensors.numpy

from jaxnets._errors import InputError
from jaxnets._files import PathLike, write_atomically
from jaxnets.layers import _registry as registry
from jaxnets.layers._base import Layer, Params, State

FORMAT_VERSION = 1
# What walking JSON of the wrong shape can raise.
DAMAGE = AttributeError, LookupError, RecursionError, TypeError, ValueError
# safetensors writes a few more, such as float8, but cannot read those back into NumPy.
_DTYPES = (
    *("bool", "bfloat16", "float16", "float32", "float64", "complex64"),
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
)


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """What `load` returns. It unpacks as `model, params, state`; `metadata` is read by name."""

    model: Layer
    params: Params = dataclasses.field(repr=False)
    state: State = dataclasses.field(default_factory=dict, repr=False)
    metadata: dict[str, Any] = dataclasses.field(default_factory=dict)

    def __iter__(self) -> Iterator[Any]:
        return iter((self.model, self.params, self.state))


def save(
    path: PathLike,
    model: Layer,
    params: Params,
    state: State | None = None,
    *,
    metadata: Mapping[str, Any] | None = None,
) -> None:
    """Writes one `.safetensors` file. A file already there is replaced whole or not at all.

    Args:
        path: The file to write.
        model: A layer whose classes are all registered.
        params: Nested dicts, lists and tuples of arrays, scalars and PRNG keys.
        state: Likewise.
        metadata: Anything that JSON can hold.
    """
    if not isinstance(model, Layer):
        raise TypeError(f"model: expected a jn.Layer, got {type(model).__name__}")
    trees = {"params": params, "state": state or {}}
    write(Path(path), registry.describe(model), trees, metadata=dict(metadata or {}))


def write(path: Path, model: Any, trees: Mapping[str, Any], **entries: Any) -> None:
    """`model` and `entries` are JSON. Each of `trees` becomes an entry too, with its tensors."""
    tensors: dict[str, np.ndarray] = {}
    packed = {name: _pack(tree, name, tensors) for name, tree in trees.items()}
    header = {"format": FORMAT_VERSION, "model": model, **packed, **entries}
    # One header entry, because safetensors writes several in a random order.
    write_atomically(path, safetensors.numpy.save(tensors, {"jaxnets": json.dumps(header)}))


def load(path: PathLike) -> Checkpoint:
    """Reads a file that `save` wrote, in this release or an earlier one. It runs no code.

    64-bit arrays come back as NumPy arrays unless JAX's 64-bit mode is on, so nothing is rounded.
    """
    with reading(Path(path)) as (header, tree):
        params, state = tree("params"), tree("state")
        return Checkpoint(registry.from_json(header["model"]), params, state, header["metadata"])


def check_format(found: int, known: int) -> None:
    if found > known:
        raise InputError(
            f"it has format {found}, and this release reads up to {known}; upgrade jaxnets"
        )


@contextlib.contextmanager
def reading(path: Path) -> Iterator[tuple[dict[str, Any], Callable[[str], Any]]]:
    """Yields the header, and a function that reads a tree. Errors in the block name the file."""
    if path.is_dir():
        raise InputError(f"{path} is a folder; give the .safetensors file in it")
    path.open("rb").close()  # for the usual error where it is missing or unreadable
    try:
        with safetensors.safe_open(path, "numpy") as file:
            if "jaxnets" not in (file.metadata() or {}):
                raise InputError("it is a safetensors file, but jn.save did not write it")
            header = json.loads(file.metadata()["jaxnets"])
            check_format(header["format"], FORMAT_VERSION)
            yield header, lambda name: _unpack(header[name], file)
    except InputError as error:
        raise InputError(f"cannot load {path}: {error}") from None
    except (safetensors.SafetensorError, *DAMAGE) as error:
        raise InputError(
            f"cannot load {path}: it is truncated, damaged or not a jaxnets model ({error}); "
            "save or copy it again"
        ) from error


def _pack(tree: Any, name: str, tensors: dict[str, np.ndarray]) -> dict[str, Any]:
    """The shape of `tree` as JSON; its arrays go into `tensors`."""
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
    if not isinstance(tree, jax.Array | np.ndarray | np.generic):
        raise TypeError(f"cannot save {name}: expected an array, got {type(tree).__name__}")
    if isinstance(tree, jax.Array) and jax.dtypes.issubdtype(tree.dtype, jax.dtypes.prng_key):
        data = _pack(jax.random.key_data(tree), name, tensors)
        return data | {"key": str(jax.random.key_impl(tree))}
    if tree.dtype.name not in _DTYPES:
        raise TypeError(
            f"cannot save {name}: expected one of {', '.join(_DTYPES)}, got {tree.dtype}; "
            "convert it with astype"
        )
    tensors[name] = np.asarray(tree, order="C")
    return {"array": name}


def _unpack(node: dict[str, Any], file: Any) -> Any:
    match node:
        case {"dict": children}:
            return {key: _unpack(child, file) for key, child in children.items()}
        case {"list": items}:
            return [_unpack(item, file) for item in items]
        case {"tuple": items}:
            return tuple(_unpack(item, file) for item in items)
        case {"array": name, "key": implementation}:
            return jax.random.wrap_key_data(file.get_tensor(name), impl=implementation)
        case {"array": name}:
            array = file.get_tensor(name)
            fits = jax.dtypes.canonicalize_dtype(array.dtype) == array.dtype
            return jax.device_put(array) if fits else array
    return node["value"]
