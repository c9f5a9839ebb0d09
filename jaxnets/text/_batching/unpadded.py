"""Lays texts end to end in one row, so that batches of any lengths share a shape with no padding.

Attention stays within each text by `segments`, positions restart by `positions`, and pooling gives
a vector for each text by `starts`.
"""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jaxnets._devices import runs_native_kernels
from jaxnets.layers._activation import Activation
from jaxnets.layers._attention import MultiHeadAttention
from jaxnets.layers._base import Layer
from jaxnets.layers._containers import Sequential
from jaxnets.layers._dense import Dense, GatedMLP
from jaxnets.layers._dropout import Dropout
from jaxnets.layers._embedding import Embedding
from jaxnets.layers._int8 import Int8Dense, Int8Embedding
from jaxnets.layers._normalization import LayerNorm, RMSNorm, UnitNorm
from jaxnets.layers._paths import layers_of
from jaxnets.layers._pooling import FirstStep, GlobalAvgPool1D, GlobalMaxPool1D, SentencePooling
from jaxnets.layers._positions import LearnedPositions, TokenTypes
from jaxnets.layers._transformer import TransformerBlock, TransformerEncoder
from jaxnets.text._batching.buckets import Labelled, Sequences, targets
from jaxnets.training._data import Batch

# The lengths of a row for prediction, in tokens. Each is compiled separately, and a longer row
# would be no faster.
CAPACITIES = 32, 128, 384, 1024
_FEWEST_TOKENS_A_TEXT = 4  # on average; a row of shorter texts is not full
_POOLS = FirstStep, GlobalAvgPool1D, GlobalMaxPool1D, SentencePooling
# The layers that are known to keep the texts of a row apart.
_SAFE = {
    *(Activation, Dense, Dropout, Embedding, Int8Dense, Int8Embedding, LayerNorm, LearnedPositions),
    *(MultiHeadAttention, Sequential, TokenTypes, TransformerBlock, TransformerEncoder, UnitNorm),
    *(GatedMLP, RMSNorm, *_POOLS),
}


def supports_sequence_packing(model: Layer, devices: Sequence[Any]) -> bool:
    """Returns whether `model` can and should take unpadded rows on `devices`.

    Only the CPU's attention kernel skips the pairs of tokens that belong to different texts.
    """
    kinds = [type(layer) for layer in layers_of(model).values()]
    is_known = _SAFE.issuperset(kinds) and sum(kind in _POOLS for kind in kinds) == 1
    has_keywords = is_known and {"segments", "positions"} <= model._keywords
    return has_keywords and runs_native_kernels(devices)


def end_to_end(ids: np.ndarray, lengths: np.ndarray, count: int, capacity: int) -> tuple[Any, ...]:
    """Lays texts of these `lengths` in a row of `capacity` ids, and returns ids, mask and keywords.

    Empty texts are added to make `count` in all.
    """
    used, spans = len(ids), np.zeros(count + 1, np.int32)
    spans[: len(lengths)], spans[-1] = lengths, capacity - used  # the padding is a last segment
    starts, segments = (
        spans.cumsum(dtype=np.int32) - spans,
        np.arange(count + 1, dtype=np.int32).repeat(spans),
    )
    row, positions = np.zeros((2, capacity), np.int32)
    row[:used], positions[:used] = ids, np.arange(used) - starts[segments[:used]]
    return (
        row,
        segments < count,
        {"segments": segments, "positions": positions, "starts": starts[:-1]},
    )


def batches(sequences: Sequences, many: bool) -> Iterator[tuple[Any, ...]]:
    """Yields text indices, ids, mask and keywords for prediction. `many` forces long rows."""
    needed = max(len(sequences.ids), _FEWEST_TOKENS_A_TEXT * len(sequences))
    capacity = next((c for c in CAPACITIES if c >= needed and not many), CAPACITIES[-1])
    while capacity < sequences.lengths.max(initial=0):
        capacity *= 2
    first, starts, count = 0, sequences.starts, capacity // _FEWEST_TOKENS_A_TEXT
    while first < len(sequences):
        end = min(int(starts.searchsorted(starts[first] + capacity, "right")) - 1, first + count)
        ids, lengths = sequences.ids[starts[first] : starts[end]], sequences.lengths[first:end]
        yield np.arange(first, end), *end_to_end(ids, lengths, count, capacity)
        first = end


@dataclasses.dataclass(frozen=True)
class LabelledRows(Labelled):
    """Examples for the training loop, in batches of up to `size` texts and nearly equal length."""

    size: int

    @functools.cached_property
    def _assignment(self) -> tuple[np.ndarray, int]:
        """Returns the batch of each text, longest text first, and the most tokens in any batch.

        Each round gives every batch one text, and the longest text goes to the emptiest batch.
        """
        lengths = np.sort(self.sequences.lengths[self.rows])[::-1]
        totals = np.zeros(-(-len(self) // self.size), np.int64)
        batches = np.empty(len(self), np.intp)
        for start in range(0, len(self), len(totals)):
            own = lengths[start : start + len(totals)]
            batches[start : start + len(own)] = takers = totals.argsort(kind="stable")[: len(own)]
            totals[takers] += own
        return batches, int(totals.max())

    def order(self, random: np.random.Generator, size: int) -> list[np.ndarray]:
        """Returns an epoch's batches, shuffled. Equally long texts swap places at random."""
        longest_first = np.lexsort([random.random(len(self)), -self.sequences.lengths[self.rows]])
        batches = self._assignment[0]
        groups = np.split(
            longest_first[batches.argsort(kind="stable")], np.bincount(batches).cumsum()[:-1]
        )
        return [groups[i] for i in random.permutation(len(groups))]

    def batch(self, rows: np.ndarray, size: int) -> Batch:
        rows, size = self.rows[rows], min(size, len(self))
        starts, lengths = self.sequences.starts, self.sequences.lengths[rows]
        ids = np.concatenate([self.sequences.ids[starts[row] : starts[row + 1]] for row in rows])
        x, mask, keywords = end_to_end(ids, lengths, size, max(1, self._assignment[1], len(ids)))
        labels, weights = targets(self.labels, self._scaled_weights, rows, size)
        return Batch(x, labels, mask, weights, keywords)
