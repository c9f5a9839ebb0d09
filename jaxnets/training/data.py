"""What the training loop reads."""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol, runtime_checkable

import jax
import numpy as np


class Batch(NamedTuple):
    x: Any
    y: Any
    mask: Any = None  # goes to the model
    real: Any = None  # (examples,) booleans, False where an example only fills the batch


@runtime_checkable
class Examples(Protocol):
    def __len__(self) -> int: ...

    def batch(self, rows: np.ndarray, size: int) -> Batch:
        """These examples; `size` is the usual number of them, which it may fill the batch to."""


@dataclasses.dataclass(frozen=True)
class Arrays:
    """Examples along the first axis of every array."""

    arrays: Batch

    @classmethod
    def of(cls, data: Any) -> "Arrays":
        if not isinstance(data, tuple | list) or len(data) not in (2, 3):
            raise TypeError(f"data: expected (x, y) or (x, y, mask), got {type(data).__name__}")
        arrays = Batch(*(jax.tree.map(np.asarray, a, is_leaf=_is_list) for a in data))
        shapes = [leaf.shape for leaf in jax.tree.leaves(arrays)]
        if len({shape[:1] for shape in shapes}) != 1 or not shapes[0]:
            raise ValueError(f"data: expected arrays with one number of rows, got shapes {shapes}")
        return cls(arrays)

    def __len__(self) -> int:
        return len(jax.tree.leaves(self.arrays)[0])

    def batch(self, rows: np.ndarray, size: int) -> Batch:
        return jax.tree.map(lambda array: array[rows], self.arrays)


def _is_list(value: Any) -> bool:
    return isinstance(value, list)


def count_steps(examples: int, epochs: int, batch_size: int, max_steps: int | None) -> int:
    steps = epochs * -(-examples // batch_size)
    return steps if max_steps is None else min(steps, max_steps)


def shuffled(data: Examples, size: int, epochs: int, key: jax.Array) -> Iterator[tuple[int, Batch]]:
    """Each epoch's number with its batches. The order depends on the key and the epoch alone."""
    seed = np.asarray(jax.random.key_data(key)).tolist()
    for epoch in range(1, epochs + 1):
        order = np.random.default_rng([*seed, epoch]).permutation(len(data))
        for start in range(0, len(order), size):
            yield epoch, data.batch(order[start : start + size], size)
