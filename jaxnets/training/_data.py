"""What the training loop reads."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol, runtime_checkable

import jax
import numpy as np

from jaxnets._errors import InputError
from jaxnets._trees import digest


class Batch(NamedTuple):
    x: Any
    y: Any
    mask: Any = None  # goes to the model
    real: Any = None  # (examples,) booleans, False where an example only fills the batch


@runtime_checkable
class Examples(Protocol):
    def __len__(self) -> int: ...

    def batch(self, rows: np.ndarray, size: int) -> Batch:
        """These examples; `size` is the usual number of them, which it may fill the batch to.

        The loss and the metrics leave out fillers. Mask them too, or batch norm counts them.
        """

    def order(self, random: np.random.Generator, size: int) -> list[np.ndarray]:
        """The rows of each of an epoch's `ceil(len(self) / size)` batches."""

    def fingerprint(self) -> str:
        """Differs between data sets. Called only where a checkpoint is written or read."""


@dataclasses.dataclass(frozen=True)
class Arrays:
    """Examples along the first axis of every array."""

    arrays: Batch

    @classmethod
    def of(cls, data: Any, name: str = "data") -> "Arrays":
        if not isinstance(data, tuple | list) or len(data) not in (2, 3):
            raise TypeError(f"{name}: expected (x, y) or (x, y, mask), got {type(data).__name__}")
        arrays = Batch(*(jax.tree.map(np.asarray, a, is_leaf=_is_list) for a in data))
        shapes = [leaf.shape for leaf in jax.tree.leaves(arrays)]
        if len({shape[:1] for shape in shapes}) != 1 or not shapes[0]:
            raise ValueError(
                f"{name}: expected arrays with one number of rows, got shapes {shapes}"
            )
        return cls(arrays)

    def __len__(self) -> int:
        return len(jax.tree.leaves(self.arrays)[0])

    def batch(self, rows: np.ndarray, size: int) -> Batch:
        return jax.tree.map(lambda array: array[rows], self.arrays)

    def order(self, random: np.random.Generator, size: int) -> list[np.ndarray]:
        return random_batches(random, len(self), size)

    def fingerprint(self) -> str:
        return digest(self.arrays)


def _is_list(value: Any) -> bool:
    return isinstance(value, list)


def as_examples(name: str, data: Any) -> Examples:
    examples = data if isinstance(data, Examples) else Arrays.of(data, name)
    if not len(examples):
        raise InputError(f"{name}: expected at least one example, got none")
    return examples


def random_batches(random: np.random.Generator, examples: int, size: int) -> list[np.ndarray]:
    order = random.permutation(examples)
    return [order[start : start + size] for start in range(0, examples, size)]


def first_batch(data: Examples, size: int) -> Batch:
    return data.batch(np.arange(min(size, len(data))), size)


def count_steps(examples: int, epochs: int, batch_size: int, max_steps: int | None) -> int:
    steps = epochs * -(-examples // batch_size)
    return steps if max_steps is None else min(steps, max_steps)


def shuffled(data: Examples, size: int, key: jax.Array, done: int = 0) -> Iterator[Batch]:
    """Epoch after epoch, less the first `done` batches.

    The order depends on the key and the epoch alone, so a step's number is the data's position.
    """
    seed, each = np.asarray(jax.random.key_data(key)).tolist(), -(-len(data) // size)
    past, skipped = divmod(done, each)
    for epoch in itertools.count(past + 1):
        order = data.order(np.random.default_rng([*seed, epoch]), size)
        if len(order) != each:
            raise ValueError(f"data: expected {each} batches from order(), got {len(order)}")
        for rows in order[skipped:]:
            yield data.batch(rows, size)
        skipped = 0
