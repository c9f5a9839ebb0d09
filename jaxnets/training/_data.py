"""What the training loop reads: examples that it shuffles, or a user's stream of batches."""

import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, Protocol, runtime_checkable

import jax
import numpy as np

from jaxnets._errors import InputError
from jaxnets._rows import convert, is_table
from jaxnets._trees import digest


class Batch(NamedTuple):
    """Examples, as `fit` and `Trainer` take them. A tuple of the first few fields works too.

    Attributes:
        x: The model's input: an array `(examples, ...)`, or a pytree of them.
        y: The targets, with the same first axis, or None if the loss needs none.
        mask: The model's mask.
        weights: How much each example counts, `(examples,)`, or each position, `(examples, time)`.
        keywords: More arguments for the model, such as `{"segments": ...}`, each with those rows.
    """

    x: Any
    y: Any
    mask: Any = None
    weights: Any = None
    keywords: Mapping[str, Any] | None = None


def as_batch(name: str, given: Any) -> Batch:
    if not isinstance(given, tuple | list) or not 2 <= len(given) <= len(Batch._fields):
        got = type(given).__name__ + (f" of {len(given)}" if type(given) in (tuple, list) else "")
        raise TypeError(f"{name}: expected (x, y) or (x, y, mask), or a jn.Batch, got {got}")
    batch = Batch(*given)
    if not isinstance(batch.keywords, Mapping | None):
        raise TypeError(f"{name}: expected keywords in a dict, got {type(batch.keywords).__name__}")
    return batch


def count_rows(batch: Batch) -> int:
    return len(jax.tree.leaves(batch)[0])


def _checked(name: str, batch: Batch) -> Batch:
    shapes = [leaf.shape for leaf in jax.tree.leaves(batch)]
    if len({shape[:1] for shape in shapes}) != 1 or not shapes[0]:
        raise ValueError(f"{name}: expected arrays with one number of rows, got shapes {shapes}")
    if not shapes[0][0]:
        raise InputError(f"{name}: expected at least one example, got none")
    if batch.weights is not None:
        weights = np.asarray(batch.weights)
        if (wrong := ~np.isfinite(weights) | (weights < 0)).any():
            raise InputError(f"{name}: expected finite weights from 0 up, got {weights[wrong][0]}")
    return batch


def check_integers(batch: Batch) -> None:
    """Raises for a 64-bit integer that JAX would cut to its low bits, unless it is masked."""
    shape = getattr(batch.mask, "shape", None)
    for leaf in jax.tree.leaves(batch):
        if not (isinstance(leaf, np.ndarray) and leaf.itemsize == 8 and leaf.dtype.kind in "iu"):
            continue
        if np.count_nonzero(leaf >> 31):  # a quick first look, since this runs at every step
            kept = leaf[np.asarray(batch.mask, bool)] if leaf.shape == shape else leaf
            try:
                convert(kept, jax.dtypes.canonicalize_dtype(leaf.dtype))
            except OverflowError as error:
                raise InputError(f"data: {error}, or renumber them from 0") from None


@runtime_checkable
class Examples(Protocol):
    """A data set of known size, which gives any of its rows."""

    def __len__(self) -> int: ...

    def batch(self, rows: np.ndarray, size: int) -> Batch:
        """Returns these examples, which it may pad to `size`, the usual size of a batch.

        Give padding a weight of 0. Mask it too, or batch norm counts it. The other weights have a
        mean of 1 over the whole set, since a step divides by how many of them the batch has.
        """

    def order(self, random: np.random.Generator, size: int) -> list[np.ndarray]:
        """The rows of each of an epoch's `ceil(len(self) / size)` batches."""

    def fingerprint(self) -> str:
        """A hash of the data. It is called only where a checkpoint is written or read."""


@dataclasses.dataclass(frozen=True)
class Arrays:
    """Examples along the first axis of every array."""

    arrays: Batch

    @classmethod
    def of(cls, data: Any, name: str = "data") -> "Arrays":
        parts = as_batch(name, data)
        return cls(_checked(name, jax.tree.map(np.asarray, parts, is_leaf=_is_list)))

    def __len__(self) -> int:
        return count_rows(self.arrays)

    def batch(self, rows: np.ndarray, size: int) -> Batch:
        leaves, structure = self._flat
        # `take` is quicker than indexing, but would first copy an array that is not contiguous.
        taken = [a.take(rows, 0) if a.flags.c_contiguous else a[rows] for a in leaves]
        return structure.unflatten(taken)

    @functools.cached_property
    def _flat(self) -> tuple[list[np.ndarray], Any]:
        return jax.tree.flatten(self.arrays)

    def order(self, random: np.random.Generator, size: int) -> list[np.ndarray]:
        return random_batches(random, len(self), size)

    def fingerprint(self) -> str:
        return digest(self.arrays)


def _is_list(value: Any) -> bool:
    return isinstance(value, list)


def random_batches(random: np.random.Generator, examples: int, size: int) -> list[np.ndarray]:
    order = random.permutation(examples)
    return [order[start : start + size] for start in range(0, examples, size)]


def count_steps(examples: int, epochs: int, batch_size: int, max_steps: int | None) -> int:
    steps = epochs * -(-examples // batch_size)
    return steps if max_steps is None else min(steps, max_steps)


class Shuffled:
    """Batches of examples, in an order that depends on the key and the epoch alone.

    With no key, all epochs have one order. With `full_batches`, an epoch's last batch is filled up
    with examples from its first.
    """

    def __init__(self, examples: Examples, size: int, key: Any, full_batches: bool = False) -> None:
        self.examples, self._size, self._full_batches = examples, size, full_batches
        self._seed = None if key is None else np.asarray(jax.random.key_data(key)).tolist()
        self.length = int(count_steps(len(examples), 1, size, None))  # of an epoch, in batches

    def first(self) -> Batch:
        return self.examples.batch(np.arange(min(self._size, len(self.examples))), self._size)

    def epoch(self, number: int, skipped: int = 0) -> Iterator[Batch]:
        return (self.examples.batch(rows, self._size) for rows in self.order(number)[skipped:])

    def order(self, number: int) -> list[np.ndarray]:
        """The rows of each batch of an epoch."""
        random = np.random.default_rng([*self._seed, number + 1] if self._seed else 0)
        order = self.examples.order(random, self._size)
        if len(order) != self.length:
            raise ValueError(f"data: expected {self.length} batches from order(), got {len(order)}")
        if self._full_batches and len(order) > 1:
            order[-1] = np.concatenate([order[-1], order[0]])[: self._size]
        return order


class EmptyEpochError(InputError):
    """A stream gave no batches for an epoch."""


class Stream:
    """The batches that `function(epoch)` gives. Each epoch is asked for once.

    `full_batches` is as in `Shuffled`.
    """

    def __init__(
        self,
        name: str,
        function: Callable[[int], Any],
        first_epoch: int,
        full_batches: bool = False,
    ) -> None:
        self._name, self._function, self._first_epoch = name, function, first_epoch
        self._full_batches = full_batches
        self._opened: dict[int, Iterator[Batch]] = {}  # epochs that `first` has peeked into
        self.length = 0  # a guess, for showing progress; 0 where there is none

    def first(self) -> Batch:
        batches = self.epoch(self._first_epoch)
        batch = next(batches)
        self._opened[self._first_epoch] = itertools.chain([batch], batches)
        return batch

    def epoch(self, number: int, skipped: int = 0) -> Iterator[Batch]:
        if (batches := self._opened.pop(number, None)) is None:
            batches = (
                _with_full_last(self._read(number)) if self._full_batches else self._read(number)
            )
        self._opened.clear()
        return itertools.islice(batches, skipped, None)

    def _read(self, number: int) -> Iterator[Batch]:
        call, given, count = f"{self._name}({number})", self._function(number), 0
        if not (isinstance(given, Iterable) or hasattr(given, "__getitem__")):
            raise TypeError(f"{call}: expected it to give batches, got {type(given).__name__}")
        self.length = operator.length_hint(given) or self.length
        for count, batch in enumerate(given, 1):
            name = f"batch {count} of {call}"
            yield _checked(name, jax.tree.map(_own_array, as_batch(name, batch), is_leaf=is_table))
        if not count:
            raise EmptyEpochError(
                f"{call} gave no batches. An iterator can be read only once, so make a new one "
                "for each epoch."
            )
        self.length = count


def _with_full_last(batches: Iterator[Batch]) -> Iterator[Batch]:
    """Fills up a short last batch from the first, if they differ only in their number of rows."""

    def form(batch: Batch) -> Any:
        return jax.tree.map(lambda array: array.shape[1:], batch)

    yield (first := next(batches))
    size, batch = count_rows(first), next(batches, None)
    while batch is not None:
        is_short = count_rows(batch) < size and form(batch) == form(first)
        later = next(batches, None) if is_short else None  # only a short batch needs a look ahead
        if is_short and later is None:
            batch = jax.tree.map(lambda *arrays: np.concatenate(arrays)[:size], batch, first)
        yield batch
        batch = later if is_short else next(batches, None)


def _own_array(leaf: Any) -> Any:
    """Copies an array, since a loader may refill its buffer while the device still reads it."""
    return leaf if isinstance(leaf, jax.Array) else np.asarray(leaf).copy()


def as_examples(name: str, data: Any, weights: Any = None) -> Examples:
    if not isinstance(data, tuple | list | Examples) and _is_loader(data):
        raise TypeError(
            f"{name}: expected (x, y), or a function of the epoch, got {type(data).__name__}. "
            "For batches from a loader, pass lambda epoch: loader."
        )
    if weights is not None:
        if as_batch(name, data).weights is not None:
            raise InputError(f"weights: {name} has weights of its own; give them in one place")
        data = Batch(*data)._replace(weights=weights)
    examples = data if isinstance(data, Examples) else Arrays.of(data, name)
    if not len(examples):
        raise InputError(f"{name}: expected at least one example, got none")
    return examples


def _is_loader(data: Any) -> bool:
    return isinstance(data, Iterable) and not (hasattr(data, "shape") or isinstance(data, Mapping))


class Cursor:
    """A place in the data: the `epoch`, from 0, and how many of its batches are `taken`."""

    def __init__(self, data: Shuffled | Stream, epoch: int, taken: int) -> None:
        self._data, self.epoch, self.taken = data, epoch, taken
        self._rest = data.epoch(epoch, taken)
        self._ahead: list[Batch] = []

    def ends_epoch(self) -> bool:
        if isinstance(self._data, Shuffled):
            return self.taken == self._data.length
        self._ahead = self._ahead or list(itertools.islice(self._rest, 1))
        return not self._ahead

    def take(self, count: int) -> list[Batch]:
        """Returns the next `count` batches, or as many as their epoch has left."""
        if self.ends_epoch():
            self.epoch, self.taken, self._rest = self.epoch + 1, 0, self._data.epoch(self.epoch + 1)
        batches, self._ahead = self._ahead, []
        batches += itertools.islice(self._rest, count - len(batches))
        self.taken += len(batches)
        return batches
