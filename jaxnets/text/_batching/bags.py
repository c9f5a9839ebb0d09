"""Packs texts of any lengths into batches of a few fixed shapes, with little padding."""

import dataclasses
import functools
from collections.abc import Iterator

import numpy as np

from jaxnets._trees import digest
from jaxnets.layers._embedding import PackedBags
from jaxnets.text._batching.buckets import grow_capacity, targets, with_mean_one
from jaxnets.training._data import Batch, random_batches

CHUNK = 16
_SMALL, _LARGE = 64, 8192  # chunks in a batch for prediction; the large one stays in cache
_MOST_ROW_CHUNKS = 1 << 17  # limits the chunks in a batch times the number of classes
# An accelerator's batches are larger: there is no cache to fit, and each call costs more.
_ACCELERATOR_FACTOR = 8


@dataclasses.dataclass(frozen=True)
class Corpus:
    """Bags of ids, in chunks. Text i's are `chunks[starts[i] : starts[i + 1]]`, padded with -1."""

    chunks: np.ndarray
    starts: np.ndarray

    def __len__(self) -> int:
        return len(self.starts) - 1

    @functools.cached_property
    def sizes(self) -> np.ndarray:
        return np.diff(self.starts)

    def pack(self, rows: np.ndarray, count: int, capacity: int) -> tuple[PackedBags, np.ndarray]:
        """Packs the texts at `rows` as `count` bags, and returns them with their mask.

        The batch has `capacity` chunks, doubled as often as is needed to hold the texts.
        """
        sizes = self.sizes[rows]
        used = int(sizes.sum())
        capacity = grow_capacity(capacity, used)
        ids, owners = np.empty((capacity, CHUNK), np.int32), np.zeros(capacity, np.int32)
        owners[:used], ids[used:] = np.arange(len(rows), dtype=np.int32).repeat(sizes), -1
        sources = (self.starts[rows + 1] - sizes.cumsum()).repeat(sizes) + np.arange(used)
        # With bounds checking, instead of "clip", NumPy would copy the result twice.
        self.chunks.take(sources, 0, ids[:used], "clip")
        return PackedBags(ids, owners, count), ids >= 0

    def batches(
        self, classes: int, on_cpu: bool = True
    ) -> Iterator[tuple[np.ndarray, PackedBags, np.ndarray]]:
        """Yields text indices, bags and a mask for prediction.

        More classes mean wider rows in the table, and so smaller batches.
        """
        large = int(np.clip(_MOST_ROW_CHUNKS // classes, _SMALL, _LARGE))
        needed = max(len(self.chunks), 4 * len(self))
        capacity = _SMALL if needed <= _SMALL else large
        if not on_cpu and needed > 2 * large:
            capacity *= _ACCELERATOR_FACTOR
        start, count = 0, capacity // 4
        while start < len(self):
            fitting = np.searchsorted(self.starts, self.starts[start] + capacity, "right") - 1
            stop = int(np.clip(fitting, start + 1, start + count))
            rows = np.arange(start, stop)
            yield rows, *self.pack(rows, count, capacity)
            start = stop

    def padded(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns the ids and the mask, both `(texts, length)`. Padding has the id 0."""
        ids = np.full((len(self), self.sizes.max(initial=1), CHUNK), -1, np.int32)
        ids[np.arange(ids.shape[1]) < self.sizes[:, None]] = self.chunks
        rows = ids.reshape(len(self), ids.shape[1] * CHUNK)
        return np.maximum(rows, 0), rows >= 0


@dataclasses.dataclass(frozen=True)
class LabelledCorpus:
    """A corpus with its labels, as examples for the training loop."""

    corpus: Corpus
    labels: np.ndarray
    weights: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.labels)

    @functools.cached_property
    def _moments(self) -> tuple[float, float]:
        return self.corpus.sizes.mean(), self.corpus.sizes.std()

    @functools.cached_property
    def _scaled_weights(self) -> np.ndarray | None:
        return with_mean_one(self.weights)

    def batch(self, rows: np.ndarray, size: int) -> Batch:
        # Room for nearly any random batch, so that one compiled program serves.
        size, (mean, deviation) = min(size, len(self)), self._moments
        x, mask = self.corpus.pack(rows, size, int(size * mean + 5 * size**0.5 * deviation) + 1)
        labels, weights = targets(self.labels, self._scaled_weights, rows, size)
        return Batch(x, labels, mask, weights.astype(np.float32))

    def order(self, random: np.random.Generator, size: int) -> list[np.ndarray]:
        return random_batches(random, len(self), size)

    def fingerprint(self) -> str:
        weights = () if self.weights is None else (self.weights,)
        return digest((self.corpus.chunks, self.corpus.starts, self.labels, *weights))
