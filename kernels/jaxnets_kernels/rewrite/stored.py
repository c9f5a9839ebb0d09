"""One array of a prepared program's weights, held once: as it is, or packed for the kernels."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxnets_kernels.native.memory import aligned_empty
from jaxnets_kernels.ops.packing import pack


class View(NamedTuple):
    """A transpose by `permutation`, or with None a reshape, from one shape to another."""

    before: tuple[int, ...]
    after: tuple[int, ...]
    permutation: tuple[int, ...] | None = None

    def apply(self, array: Any) -> Any:
        if self.permutation is None:
            return array.reshape(self.after)
        return array.transpose(self.permutation)

    def undo(self, array: Any) -> Any:
        if self.permutation is None:
            return array.reshape(self.before)
        return array.transpose(np.argsort(self.permutation))


class Packing(NamedTuple):
    """How an array is packed: through some views, as a matrix or with a convolution's settings."""

    views: tuple[View, ...] = ()
    convolution: Any = None

    @classmethod
    def of_transpose(cls, shape: tuple[int, ...]) -> "Packing":
        return cls((View(shape, shape[::-1], (1, 0)),))


@dataclasses.dataclass(eq=False)
class Stored:
    """An array that nobody else can change or delete. NumPy converts it with `np.asarray`.

    Attributes:
        shape: The array's shape.
        dtype: The dtype that the model sees.
        stored_dtype: That of `data`. It may be a 16-bit float where `dtype` is float32.
        held: The array and None; or its packed form and how it was packed.
        weak_type: As in JAX.
    """

    shape: tuple[int, ...]
    dtype: Any
    stored_dtype: Any
    held: tuple[Any, Packing | None]
    weak_type: bool = False

    @classmethod
    def copy_of(cls, array: Any, dtype: Any = None) -> "Stored":
        """Copies a JAX or NumPy array, which stands for one of `dtype` if that is given.

        Unless the array is split among devices, its copy is in NumPy. A forked process can read
        it there, and a card holds only the forms that programs read.
        """
        own = array.dtype.newbyteorder("=") if isinstance(array.dtype, np.dtype) else array.dtype
        if isinstance(array, jax.core.Tracer):
            data: Any = array
        elif isinstance(array, jax.Array) and not _is_whole(array):
            data = jnp.copy(array)
        else:
            data = aligned_empty(array.shape, own)
            data[...] = array
        is_weak = getattr(array, "weak_type", False)
        return cls(
            array.shape, own if dtype is None else np.dtype(dtype), own, (data, None), is_weak
        )

    @classmethod
    def packed(cls, matrix: np.ndarray, dtype: Any = None, transposed: bool = False) -> "Stored":
        """Packs a dense layer's weight, or with `transposed` a tied table, with no other copy.

        That only saves time and memory: a program that reads the array otherwise unpacks it.
        """
        packing = Packing.of_transpose(matrix.shape) if transposed else Packing()
        held = pack(matrix.T if transposed else matrix), packing
        return cls(matrix.shape, np.dtype(dtype or matrix.dtype), matrix.dtype, held)

    def read(self) -> Any:
        """Returns the array in `stored_dtype`. It must not be changed."""
        data, packing = self.held
        if packing is None:
            return data
        array = data.unpack()
        for view in reversed(packing.views):
            array = view.undo(array)
        return array.astype(self.stored_dtype, copy=False)

    def __reduce__(self) -> Any:
        """Pickles the array unpacked, since another process may have other kernels."""
        return Stored.copy_of, (jax.device_get(self.read()), self.dtype)

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.array(self.read(), dtype or self.dtype, order="C")


def _is_whole(array: jax.Array) -> bool:
    is_plain = isinstance(array.dtype, np.dtype) and array.is_fully_addressable
    return is_plain and array.is_fully_replicated
