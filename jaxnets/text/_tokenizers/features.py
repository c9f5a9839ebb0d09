"""The tokenizers of the `bag` model: which features have a row in its table."""

import dataclasses
import io
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxnets._runs import FEATURES
from jaxnets.text._batching.bags import CHUNK, Corpus
from jaxnets.text._tokenizers import ngrams
from jaxnets.text._tokenizers.normalize import fold

DESCRIPTION = {"kind": "hashed-ngrams", "version": 2}
_WORTH = np.array([2.5, 1, 1, 1])  # by kind, of a text that has the feature, where room is short
_WEIGHT = np.array([1, 1, 0.7, 1])
_FEWEST_TEXTS = 2  # for a pair; most occur once, and would only dilute the other features


def _corpus(places: np.ndarray, sizes: Any) -> Corpus:
    starts = np.concatenate([[0], np.cumsum(sizes, dtype=np.int64) // CHUNK])
    return Corpus(places.view(np.int32).reshape(-1, CHUNK), starts)


@dataclasses.dataclass(frozen=True, eq=False)
class Features:
    """A row for each feature that training kept. Any other is ignored."""

    known: ngrams.Known

    @classmethod
    def learn(cls, texts: Sequence[str], most: int) -> tuple["Features", np.ndarray]:
        """Up to `most` of the commonest, and their weights: smoothed inverse document frequency."""
        ids = ngrams.featurize(texts)[0]
        ids.sort()
        firsts = np.flatnonzero(np.concatenate([[len(ids) > 0], ids[1:] != ids[:-1]]))
        ids, counts = ids[firsts], np.diff(firsts, append=len(ids))
        kept = np.flatnonzero((ids & 3 != ngrams.PAIR) | (counts >= _FEWEST_TEXTS))
        if len(kept) > most:
            worth = counts[kept] * _WORTH[ids[kept] & 3]
            kept = np.sort(kept[np.argsort(-worth, kind="stable")[:most]])
        if not len(kept):  # a table needs a row
            return cls(ngrams.Known(np.array([ngrams.NO_ID], np.uint32))), np.zeros(1, np.float32)
        idf = np.log((1 + len(texts)) / (1 + counts[kept])) + 1
        return cls(ngrams.Known(ids[kept])), (idf * _WEIGHT[ids[kept] & 3]).astype(np.float32)

    @classmethod
    def from_bytes(cls, saved: bytes) -> "Features":
        try:
            ids = np.lib.format.read_array(io.BytesIO(saved), allow_pickle=False)
        except (EOFError, MemoryError, SyntaxError) as error:
            raise ValueError(f"{FEATURES}: {error}") from None
        if ids.dtype != "<u4" or ids.ndim != 1 or not len(ids) or (ids[1:] <= ids[:-1]).any():
            raise ValueError(f"{FEATURES}: expected increasing 32-bit ids")
        return cls(ngrams.Known(ids))

    @property
    def vocabulary(self) -> int:
        return len(self.known.ids)

    def __call__(self, texts: Sequence[str]) -> Corpus:
        return _corpus(*ngrams.featurize(texts, self.known))

    def to_json(self) -> dict[str, Any]:
        return DESCRIPTION

    def files(self) -> dict[str, bytes]:
        np.save(file := io.BytesIO(), self.known.ids.astype("<u4"))
        return {FEATURES: file.getvalue()}


@dataclasses.dataclass(frozen=True)
class Buckets:
    """Version 1, for the runs that have it: features share `vocabulary` rows, and count once."""

    vocabulary: int

    def __post_init__(self) -> None:
        if type(self.vocabulary) is not int or not 0 < self.vocabulary < 2**31:
            raise ValueError(f"buckets: expected 1 to 2**31 - 1, got {self.vocabulary!r}")

    def _rows(self, text: str) -> list[int]:
        hashes, previous = list[int](), 0
        for i, (word, prefix, _) in enumerate(ngrams.words(fold(text, wide_marks=False))):
            hashes += word, ~prefix, *[prefix * ngrams.MIX] * (i < ngrams.LEAD_WORDS)
            hashes += [previous * ngrams.MIX + word] * (i > 0)
            previous = word
        rows = (ngrams.scramble(value & ngrams.ONES) * self.vocabulary >> 32 for value in hashes)
        distinct = list(dict.fromkeys(rows))
        return distinct + [-1] * (-len(distinct) % CHUNK)

    def __call__(self, texts: Sequence[str]) -> Corpus:
        rows = list(map(self._rows, texts))
        return _corpus(np.array([i for row in rows for i in row], np.int32), list(map(len, rows)))

    def to_json(self) -> dict[str, Any]:
        return DESCRIPTION | {"version": 1, "buckets": self.vocabulary}

    def files(self) -> dict[str, bytes]:
        return {}
