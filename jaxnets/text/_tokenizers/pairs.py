"""The featuriser of the `bag` model for pairs of texts. Its ids are part of the saved format.

An n-gram becomes one of three features, by its side: it is in the first text, the second, or both.
A model would learn nothing of a word that training never saw, although it matters whether the two
texts share it. So features of the kind `OVERLAP` say how much of the pair is on each side.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jaxnets.text._batching.bags import CHUNK
from jaxnets.text._texts import each_half
from jaxnets.text._tokenizers import ngrams

OVERLAP = 6  # one more kind of feature
FIRST, SECOND, BOTH = 1, 2, 3
# For each of these kinds, a side has a feature for each step that its share has begun.
COMPARED, STEPS = (ngrams.WORD, ngrams.PIECE, ngrams.PAIR), 10
_PAIRS_AT_ONCE = 2048


def with_side(ids: np.ndarray, sides: Any) -> np.ndarray:
    """Returns the features that stand for these n-grams on these sides, which keep their kinds."""
    mixed = ngrams.scramble((ids.astype(np.uint64) * 4 + np.uint64(sides)) * np.uint64(ngrams.MIX))
    return mixed.astype(np.uint32) >> 3 << 3 | ids & 7


def overlaps(kinds: np.ndarray, sides: np.ndarray, steps: np.ndarray) -> np.ndarray:
    return with_side(((steps * 8 + kinds) * 8 + OVERLAP).astype(np.uint32), sides)


def steps_begun(counts: np.ndarray) -> np.ndarray:
    """Converts the numbers of n-grams, `(..., kinds, sides)`, to those of their overlaps."""
    steps = -(-STEPS * counts // np.maximum(counts.sum(-1, keepdims=True), 1))
    return steps * np.isin(np.arange(counts.shape[-2]), COMPARED)[:, None]


@dataclasses.dataclass(frozen=True, eq=False)
class PairFeaturizer(ngrams.Featurizer):
    """Turns pairs of texts into feature ids. A feature counts once, however often it occurs."""

    def _distinct(self, pairs: Sequence[Any]) -> Iterator[tuple[np.ndarray, np.ndarray, int]]:
        """Yields, for some pairs at a time, their features, the pair of each, and their number."""
        single = ngrams.Featurizer(self.version, self.letters)
        for start in range(0, len(pairs) or 1, _PAIRS_AT_ONCE):
            ids, sizes = single(each_half(some := pairs[start : start + _PAIRS_AT_ONCE]))
            half = np.arange(len(sizes)).repeat(sizes)
            # Sorted by pair, id and half, so that an n-gram of both texts is next to itself.
            keys = np.sort(half >> 1 << 33 | ids.astype(np.int64) << 1 | half & 1)
            is_new = np.diff(keys >> 1, prepend=-1) != 0
            sides = np.where(np.roll(is_new, -1), FIRST + (keys & 1), BOTH)[is_new]
            owners, ids = keys[is_new] >> 33, (keys[is_new] >> 1).astype(np.uint32)

            counts = np.bincount((owners * 8 + (ids & 7)) * 4 + sides, minlength=32 * len(some))
            begun = steps_begun(counts.reshape(-1, 8, 4))
            more, *which = np.nonzero(np.arange(STEPS) < begun[..., None])
            ids = np.append(with_side(ids, sides), overlaps(*which))
            owners = np.append(owners, more)
            order = owners.argsort(kind="stable")
            yield ids[order], owners[order], len(some)

    def __call__(self, texts: Sequence[Any]) -> tuple[np.ndarray, np.ndarray]:
        values, sizes = [], []
        for ids, owners, count in self._distinct(texts):
            if self.known is not None:
                rows = self.rows(ids)
                ids, owners = rows[rows >= 0].astype(np.uint32), owners[rows >= 0]
            own = np.bincount(owners, minlength=count)
            padding = -own % (1 if self.known is None else CHUNK)
            values.append(np.insert(ids, own.cumsum().repeat(padding), ngrams.NO_ID))
            sizes.append(own + padding)
        return np.concatenate(values), np.concatenate(sizes)

    def count(self, texts: Sequence[Any]) -> tuple[np.ndarray, np.ndarray]:
        return ngrams.tally(ids for ids, _, _ in self._distinct(texts))
