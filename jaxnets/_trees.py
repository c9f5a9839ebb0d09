"""Helpers for pytrees of arrays, which may include PRNG keys."""

import hashlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxnets._errors import InputError


def is_key(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def has_float64(*trees: Any) -> bool:
    return any(getattr(leaf, "dtype", None) == "float64" for leaf in jax.tree.leaves(trees))


def name_of(path: Any, separator: str = ".") -> str:
    """A leaf's path, such as `0.weight`."""
    return jax.tree_util.keystr(path, simple=True, separator=separator)


def by_path(tree: Any) -> dict[str, Any]:
    """The leaves of `tree`, under paths such as `0/weight`."""
    return {name_of(path, "/"): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def is_float(leaf: Any) -> bool:
    """Whether a leaf, or its description, is real or complex floating point."""
    dtype = leaf.dtype if hasattr(leaf, "dtype") else np.result_type(leaf)
    return jax.dtypes.issubdtype(dtype, np.inexact)


def is_split(leaf: Any) -> bool:
    """Whether this is a JAX array of which no device holds the whole."""
    is_array = isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer)
    return is_array and not leaf.sharding.is_fully_replicated


def is_among_processes(leaf: Any) -> bool:
    """Whether this is a split array, of which other processes hold parts."""
    return is_split(leaf) and not leaf.is_fully_addressable


def whole(leaf: Any) -> np.ndarray:
    """Returns an array or a key's data in NumPy. If processes share it, all of them must ask."""
    leaf = jax.random.key_data(leaf) if is_key(leaf) else leaf
    if is_among_processes(leaf):
        leaf = jax.device_put(leaf, jax.NamedSharding(leaf.sharding.mesh, jax.P()))
    return np.asarray(leaf, order="C")


def types_of(tree: Any) -> Any:
    """Describes each array by its shape and dtype alone, whichever devices it is on."""

    def type_of(leaf: Any) -> jax.ShapeDtypeStruct:
        own = jax.typeof(leaf)
        return jax.ShapeDtypeStruct(own.shape, own.dtype, weak_type=own.weak_type)

    return jax.tree.map(type_of, tree)


def digest(tree: Any) -> str:
    """A hash of the arrays in `tree`, with their dtypes and shapes."""
    hashed = hashlib.sha256()
    for leaf in jax.tree.leaves(tree):
        array = whole(leaf)
        hashed.update(f"{array.dtype.name}{array.shape}".encode())
        hashed.update(array.reshape(-1).view(np.uint8).data)
    return hashed.hexdigest()[:16]


def to_host(tree: Any) -> Any:
    """Copies the arrays to NumPy, so that they stay valid after a step has donated its buffers."""

    def copy(leaf: Any) -> Any:
        if is_key(leaf):
            data = copy(jax.random.key_data(leaf))
            return jax.random.wrap_key_data(data, impl=jax.random.key_impl(leaf))
        return np.array(whole(leaf)) if isinstance(leaf, jax.Array) else leaf

    return jax.tree.map(copy, tree)


def snapshot(tree: Any) -> Any:
    """Like `to_host`, except that an array which is split is copied on its own devices."""
    return jax.tree.map(lambda leaf: jnp.copy(leaf) if is_split(leaf) else to_host(leaf), tree)


def astype(tree: Any, dtype: Any) -> Any:
    """Returns the parameters or state `tree` with every floating-point array cast to `dtype`.

    Shapes and all other leaves are unchanged. If JAX's 64-bit mode is off, float64 results are
    NumPy arrays; `fit` and `Predictor` turn that mode on for themselves when they are given such
    arrays.

    >>> astype({"weight": jnp.ones(2), "ids": jnp.arange(2)}, "float64")
    {'ids': Array([0, 1], dtype=int32), 'weight': array([1., 1.])}
    """
    dtype = jnp.dtype(dtype)
    if not jnp.issubdtype(dtype, jnp.floating):
        raise InputError(f"dtype: expected a floating-point one, got {dtype}")
    convert: Any = jnp.asarray if jax.dtypes.canonicalize_dtype(dtype) == dtype else np.asarray

    def cast(leaf: Any) -> Any:
        is_float = hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jnp.floating)
        return convert(leaf, dtype) if is_float else leaf

    return jax.tree.map(cast, tree)
