"""Lays texts end to end in one row, so that batches of any lengths share a shape with no padding.

Attention stays within each text by `segments`, positions restart by `positions`, and pooling gives
a vector for each text by `starts`.
"""

import bisect
import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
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
from jaxnets.layers._relative import RelativePositionBias
from jaxnets.layers._transformer import TransformerBlock, TransformerEncoder
from jaxnets.text._batching.buckets import Labelled, Sequences, grow_capacity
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
    *(GatedMLP, RelativePositionBias, RMSNorm, *_POOLS),
}


def supports_sequence_packing(model: Layer, devices: Sequence[Any]) -> bool:
    """Returns whether `model` can and should take unpadded rows on `devices`.

    Only the CPU's attention kernel skips the pairs of tokens that belong to different texts.
    """
    kinds = [type(layer) for layer in layers_of(model).values()]
    is_known = _SAFE.issuperset(kinds) and sum(kind in _POOLS for kind in kinds) == 1
    has_keywords = is_known and {"segments", "positions"} <= model._keywords
    return has_keywords and runs_native_kernels(devices)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Row:
    """`count` texts end to end, in one array, since each argument of a program takes time to pass.

    `data` has the ids and their padding, and then where each text starts and the last one ends.
    """

    data: Any
    count: int = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, ids: np.ndarray, starts: np.ndarray, count: int, capacity: int) -> "Row":
        """Pads `ids` to `capacity`, and adds empty texts to those at `starts`, up to `count`."""
        data = np.zeros(capacity + count + 1, np.int32)
        data[: len(ids)], data[capacity:] = ids, len(ids)
        data[capacity : capacity + len(starts)] = starts
        return cls(data, count)

    def arguments(self) -> tuple[Any, Any, dict[str, Any]]:
        """Returns the model's ids, mask and keywords, in NumPy or within a program."""
        ids, starts = self.data[: -self.count - 1], self.data[-self.count - 1 :]
        places = np.arange(len(ids), dtype=np.int32)
        if isinstance(ids, np.ndarray):
            segments = starts[1:].searchsorted(places, "right").astype(np.int32)
        else:
            segments = jnp.searchsorted(starts[1:], places, "right", method="compare_all")
        mask = segments < self.count  # the padding is a last segment
        positions = (places - starts[segments]) * mask.astype(np.int32)
        return ids, mask, {"segments": segments, "positions": positions, "starts": starts[:-1]}


def batches(sequences: Sequences, many: bool) -> Iterator[tuple[np.ndarray, Row]]:
    """Yields text indices and their row, for prediction. `many` forces long rows."""
    ids, starts, texts = sequences.ids, sequences.starts, len(sequences)
    needed = max(len(ids), _FEWEST_TOKENS_A_TEXT * texts)
    capacity = next((c for c in CAPACITIES if c >= needed and not many), CAPACITIES[-1])
    if len(ids) > capacity:
        capacity = grow_capacity(capacity, int(sequences.lengths.max()))
    first, count = 0, capacity // _FEWEST_TOKENS_A_TEXT
    while first < texts:
        start = int(starts[first])
        end = min(bisect.bisect(starts, start + capacity, first) - 1, first + count)
        row = Row.of(ids[start : starts[end]], starts[first:end] - start, count, capacity)
        yield np.arange(first, end), row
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
        capacity = max(1, self._assignment[1], len(ids))
        x, mask, keywords = Row.of(ids, lengths.cumsum() - lengths, size, capacity).arguments()
        return self._batch(x, mask, rows, size, **keywords)
