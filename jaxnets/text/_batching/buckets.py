"""Batches token sequences of like length, in a few fixed shapes with little padding."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jaxnets._trees import digest
from jaxnets.layers._base import Layer
from jaxnets.layers._paths import layers_of
from jaxnets.layers._positions import TokenTypes
from jaxnets.training._data import Batch

MOST_SHAPES = 8
TOLERATED_PADDING = 0.09  # removing this share of padding is not worth another compilation
# An id has its token's type above this many bits, until it is given to a model.
TYPE_SHIFT = 30


def split_types(ids: Any) -> tuple[Any, Any]:
    """Returns the ids proper, and their types: 1 in the second text of a pair, and otherwise 0."""
    return ids & (1 << TYPE_SHIFT) - 1, ids >> TYPE_SHIFT


def takes_types(model: Layer) -> bool:
    layers = layers_of(model).values() if "types" in model._keywords else ()
    return any(isinstance(layer, TokenTypes) and layer.count > 1 for layer in layers)


@dataclasses.dataclass(frozen=True)
class Sequences:
    """Token sequences. Text i's ids are `ids[starts[i] : starts[i + 1]]`.

    A text has at most `max_length`, unless it is to be cut into `windows`.
    """

    ids: np.ndarray
    starts: np.ndarray
    max_length: int

    def __len__(self) -> int:
        return len(self.starts) - 1

    @functools.cached_property
    def lengths(self) -> np.ndarray:
        return self.starts[1:] - self.starts[:-1]

    @functools.cached_property
    def has_types(self) -> bool:
        return bool(self.ids.max(initial=0) >> TYPE_SHIFT)

    def without_types(self) -> "Sequences":
        return dataclasses.replace(self, ids=split_types(self.ids)[0]) if self.has_types else self

    def windows(self) -> tuple["Sequences", np.ndarray]:
        """Cuts the texts into sequences of up to `max_length`, and gives each text's first one."""
        length = self.max_length
        counts = np.maximum(-(-self.lengths // length), 1)
        firsts = counts.cumsum() - counts
        starts = (self.starts[:-1] - firsts * length).repeat(counts)
        starts += np.arange(len(starts)) * length
        return Sequences(self.ids, np.append(starts, len(self.ids)), length), firsts

    def pad(self, rows: np.ndarray, count: int, length: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns ids and a mask, `(count, length)`: the texts at `rows`, padded with id 0."""
        ids, mask = np.zeros((count, length), np.int32), np.zeros((count, length), bool)
        mask[: len(rows)] = own = np.arange(length) < self.lengths[rows, None]
        ids[mask] = self.ids[(self.starts[rows, None] + np.arange(length))[own]]
        return ids, mask

    def padded(self) -> tuple[np.ndarray, np.ndarray]:
        return self.pad(np.arange(len(self)), len(self), self.lengths.max(initial=1))

    def batches(
        self, tokens: int, most_rows: int, many: bool = False
    ) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Yields text indices, ids and a mask for prediction, from the longest texts down.

        A batch has up to `tokens` with its padding, or else one text. Its rows are a power of two,
        and its length 32, 48, 64, 96, etc. With `many`, a few texts get the shapes that many would.
        """
        order = np.argsort(-self.lengths, kind="stable")
        most_rows = most_rows if many else min(most_rows, grow_capacity(1, len(self)))
        while len(order):
            longest = max(32, int(self.lengths[order[0]]))
            step = 1 << (longest - 1).bit_length() - 2
            length = min(self.max_length, -(-longest // step) * step)
            count = min(most_rows, 1 << max(1, tokens // length).bit_length() - 1)
            alike = int((self.lengths[order[:count]] > length // 4).sum())
            while count >= 2 * max(alike, 1) and count * length > tokens // 4:
                count //= 2  # a smaller shape is worth compiling only where it saves this much
            rows, order = order[:count], order[count:]
            yield rows, *self.pad(rows, count, length)


def grow_capacity(size: int, needed: int) -> int:
    """Returns `size`, doubled until it is at least `needed`."""
    return size << (max(needed - 1, 0) // size).bit_length()


def _split_batches(rows: np.ndarray, size: int) -> list[np.ndarray]:
    """Splits `rows` into batches of `size`.

    The incomplete batch comes first, where rows sorted by length make its padding cheapest.
    """
    return np.split(rows, range((len(rows) - 1) % size + 1, len(rows), size)) if len(rows) else []


def choose_lengths(lengths: np.ndarray, size: int, most: int = MOST_SHAPES) -> list[int]:
    """Chooses up to `most` lengths to pad batches of `size` to, by dynamic programming.

    It stops adding lengths once the share of padding is at most `TOLERATED_PADDING`.
    """
    longest = np.maximum(1, np.sort(lengths)[::-size])  # the longest text of each batch
    values, counts = np.unique(longest, return_counts=True)
    within = np.concatenate([[0], counts.cumsum()])
    # cost[i, j]: the tokens in the batches from values[i] to values[j], padded to the latter.
    cost = np.triu(size * values * (within[1:] - within[:-1, None])).astype(float)
    cost[np.tril_indices_from(cost, -1)] = np.inf
    best, chosen = cost[0], [[int(value)] for value in values]
    for _ in range(most - 1):
        if best[-1] * (1 - TOLERATED_PADDING) <= lengths.sum():
            break
        totals = np.concatenate([[0], best[:-1]])[:, None] + cost
        best, firsts = totals.min(0), totals.argmin(0)
        chosen = [
            (chosen[i - 1] if i else []) + [int(v)] for i, v in zip(firsts, values, strict=True)
        ]
    return chosen[-1]


def with_mean_one(weights: Any, rows: Any = slice(None)) -> Any:
    """Scales float weights so that those of `rows` that are not 0 have a mean of 1.

    The training loop divides a batch's loss by its number of such rows, so the batches' losses then
    average to the weighted mean over all the rows, whatever their size.
    """
    if weights is None or weights.dtype == bool:
        return weights
    return weights / weights.dtype.type(weights[rows].mean(dtype=float, where=weights[rows] > 0))


def targets(labels: np.ndarray, weights: Any, rows: np.ndarray, size: int) -> tuple[Any, Any]:
    """Returns the labels and weights at `rows`, padded to `size` with rows of weight 0."""
    own = np.zeros((size, *labels.shape[1:]), labels.dtype)
    counted = np.zeros(size, bool if weights is None else weights.dtype)
    own[: len(rows)], counted[: len(rows)] = labels[rows], weights is None or weights[rows]
    return own, counted


@dataclasses.dataclass(frozen=True)
class Labelled:
    """The `rows` of `sequences`, with their labels."""

    sequences: Sequences
    labels: np.ndarray
    rows: np.ndarray
    weights: np.ndarray | None = dataclasses.field(default=None, kw_only=True)

    keeps_outputs = True  # the training loop keeps the validation outputs, for calibration

    def __len__(self) -> int:
        return len(self.rows)

    @functools.cached_property
    def _scaled_weights(self) -> np.ndarray | None:
        return with_mean_one(self.weights, self.rows)

    def _batch(self, ids: Any, mask: Any, rows: np.ndarray, size: int, **keywords: Any) -> Batch:
        if self.sequences.has_types:
            ids, keywords["types"] = split_types(ids)
        labels, weights = targets(self.labels, self._scaled_weights, rows, size)
        return Batch(ids, labels, mask, weights, keywords or None)

    def fingerprint(self) -> str:
        arrays = self.sequences.ids, self.sequences.starts, self.labels, self.rows
        return digest(arrays if self.weights is None else (*arrays, self.weights))


@dataclasses.dataclass(frozen=True)
class LabelledSequences(Labelled):
    """Examples for the training loop, padded to one of `lengths`."""

    lengths: Sequence[int]

    def order(self, random: np.random.Generator, size: int) -> list[np.ndarray]:
        """Returns an epoch's batches, each of texts of similar length, in random order."""
        buckets = np.searchsorted(self.lengths, self.sequences.lengths[self.rows])
        batches = _split_batches(np.lexsort([random.random(len(self)), buckets]), size)
        return [batches[i] for i in random.permutation(len(batches))]

    def batch(self, rows: np.ndarray, size: int) -> Batch:
        rows, size = self.rows[rows], min(size, len(self))
        length = self.lengths[np.searchsorted(self.lengths, self.sequences.lengths[rows].max())]
        return self._batch(*self.sequences.pad(rows, size, length), rows, size)
