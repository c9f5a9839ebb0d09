"""Arrays that are split among devices, in an Orbax folder to which each process writes its part."""

import contextlib
import errno
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax


def _handler() -> Any:
    """Unlike Orbax's checkpointers, this has no barrier at which a failed process is waited for."""
    import orbax.checkpoint as ocp

    return ocp.PyTreeCheckpointHandler(use_compression=False)


def _location(folder: Path) -> Any:
    from etils import epath

    return epath.Path(folder.resolve())


@contextlib.contextmanager
def _as_os_error() -> Iterator[None]:
    try:
        yield
    except ValueError as error:  # TensorStore's class for whatever the file system refuses
        raise OSError(errno.EIO, " ".join(str(error).split())[:200]) from error


def write_own_part(folder: Path, arrays: Sequence[Array]) -> None:
    """Every process calls this for an empty folder, and then one calls `finish`."""
    import orbax.checkpoint as ocp

    tree = {str(number): array for number, array in enumerate(arrays)}
    with _as_os_error():
        _handler().save(_location(folder), args=ocp.args.PyTreeSave(tree))


def finish(folder: Path) -> None:
    """Joins the processes' parts, and waits until they are on the disk."""
    with _as_os_error():
        _handler().finalize(_location(folder))
    for path in (folder, *folder.rglob("*")):
        sync(path)


def sync(path: Path) -> None:
    """Waits until a file, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def shapes(folder: Path) -> dict[int, tuple[int, ...]]:
    """Returns each array's shape by its number."""
    return {int(name): own.shape for name, own in _handler().metadata(_location(folder)).items()}


def read(folder: Path, shardings: Mapping[int, Any]) -> dict[int, Any]:
    """Reads arrays by their numbers, each into its sharding, or for None into NumPy."""
    import orbax.checkpoint as ocp

    def how(sharding: Any) -> Any:
        if sharding is None:
            return ocp.RestoreArgs(restore_type=np.ndarray)
        return ocp.ArrayRestoreArgs(sharding=sharding)

    wanted = {str(number): how(sharding) for number, sharding in shardings.items()}
    request = ocp.args.PyTreeRestore(dict.fromkeys(wanted, 0), wanted, partial_restore=True)
    found = _handler().restore(_location(folder), args=request)
    return {number: found[str(number)] for number in shardings}


def checksums(arrays: Sequence[Any]) -> list[str]:
    """Returns a checksum of each array that does not depend on how it is split."""
    with jax.enable_x64(True):
        return [f"{int(own):08x}" for own in _checksums(list(arrays))]


@jax.jit
def _checksums(arrays: list[Array]) -> list[Array]:
    """Adds up each array's words, times odd numbers that depend on their places."""

    def of_one(array: Array) -> Array:
        array = jnp.stack([array.real, array.imag], -1) if jnp.iscomplexobj(array) else array
        array = array.astype(jnp.uint8) if array.dtype == bool else array
        words = lax.bitcast_convert_type(array, f"uint{8 * min(array.dtype.itemsize, 4)}")
        place = jnp.zeros((), jnp.uint32)
        for axis, size in enumerate(words.shape):
            place = place * jnp.uint32(size) + lax.broadcasted_iota(jnp.uint32, words.shape, axis)
        mixed = words.astype(jnp.uint32) * (place * jnp.uint32(0x9E3779B2) + jnp.uint32(1))
        return (mixed ^ (mixed >> jnp.uint32(15))).sum(dtype=jnp.uint32)

    return list(map(of_one, arrays))
