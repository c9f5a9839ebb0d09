"""The tokenizers of the `bag` model, which map a text's features to rows of its table."""

import dataclasses
import io
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxnets._runs import FEATURES
from jaxnets.text._batching.bags import CHUNK, Corpus
from jaxnets.text._texts import Text
from jaxnets.text._tokenizers import ngrams
from jaxnets.text._tokenizers.cuts import Cuts
from jaxnets.text._tokenizers.normalize import fold
from jaxnets.text._tokenizers.pairs import OVERLAP, PairFeaturizer

KIND, KIND_OF_PAIRS = "hashed-ngrams", "paired-ngrams"
# These arrays are indexed by a feature's kind: word, piece, lead, pair, sign, letters and overlap.
_WORTH = np.array([2.5, 1, 1, 1, 1, 0.5, 9])  # scales a feature's count, where the table is full
_WEIGHT = np.array([1, 1, 0.7, 1, 1, 0.35, 1])
_FEWEST_TEXTS = np.array([1, 1, 1, 2, 1, 2, 1])  # most pairs occur once, and would dilute the rest


def _corpus(places: np.ndarray, sizes: Any) -> Corpus:
    starts = np.concatenate([[0], np.cumsum(sizes, dtype=np.int64) // CHUNK])
    return Corpus(places.view(np.int32).reshape(-1, CHUNK), starts)


@dataclasses.dataclass(frozen=True, eq=False)
class Features:
    """A tokenizer with a row for each feature that training kept.

    All other features share a last row if that has the id `NO_ID`, and are otherwise ignored.
    """

    featurizer: ngrams.Featurizer

    @classmethod
    def from_bytes(cls, saved: bytes, featurizer: ngrams.Featurizer) -> "Features":
        try:
            ids = np.lib.format.read_array(io.BytesIO(saved), allow_pickle=False)
        except (EOFError, MemoryError, SyntaxError) as error:
            raise ValueError(f"{FEATURES}: {error}") from None
        if ids.dtype != "<u4" or ids.ndim != 1 or not len(ids) or (ids[1:] <= ids[:-1]).any():
            raise ValueError(f"{FEATURES}: expected increasing 32-bit ids")
        return cls(dataclasses.replace(featurizer, known=ids))

    @property
    def ids(self) -> np.ndarray:
        assert self.featurizer.known is not None
        return self.featurizer.known

    @property
    def vocabulary(self) -> int:
        return len(self.ids)

    @property
    def of_pairs(self) -> bool:
        return isinstance(self.featurizer, PairFeaturizer)

    def with_unknown(self) -> "Features":
        """Returns the tokenizer that has a last row for all the features that this one ignores."""
        ids = np.append(self.ids[self.ids != ngrams.NO_ID], np.uint32(ngrams.NO_ID))
        return Features(dataclasses.replace(self.featurizer, known=ids))

    def __call__(self, texts: Sequence[Text], cuts: Cuts | None = None) -> Corpus:
        ngrams.find_cuts(texts, cuts)
        return _corpus(*self.featurizer(texts))

    def has_any(self, texts: Sequence[Text], rows: np.ndarray) -> np.ndarray:
        """Returns whether each text has an n-gram among the `rows`, a mask of the vocabulary."""
        corpus = self(texts)
        rows = np.append(rows & (self.featurizer.kinds(self.ids) != OVERLAP), False)  # -1 pads
        before = np.append(0, rows[corpus.chunks].any(-1).cumsum())
        return np.diff(before[corpus.starts]) > 0

    def to_json(self) -> dict[str, Any]:
        version, letters = self.featurizer.version, self.featurizer.letters
        kind = KIND_OF_PAIRS if self.of_pairs else KIND
        return {"kind": kind, "version": version} | ({"letters": letters} if version > 2 else {})

    def files(self) -> dict[str, bytes]:
        np.save(file := io.BytesIO(), self.ids.astype("<u4"))
        return {FEATURES: file.getvalue()}


@dataclasses.dataclass(frozen=True)
class Vocabulary:
    """The features of a training set. Of its number of `texts`, `counts` have each feature."""

    features: Features
    counts: np.ndarray
    texts: int

    @classmethod
    def learn(cls, featurizer: ngrams.Featurizer, texts: Sequence[Text], most: int) -> "Vocabulary":
        """Finds the features of `texts`, and keeps up to `most` of the commonest."""
        ids, counts = featurizer.count(texts)
        kept = counts >= _FEWEST_TEXTS.take(featurizer.kinds(ids))
        ids, counts = ids[kept], counts[kept]
        if not len(ids):  # a table needs a row
            ids, counts = np.array([ngrams.NO_ID], np.uint32), np.zeros(1, int)
        found = cls(Features(dataclasses.replace(featurizer, known=ids)), counts, len(texts))
        return found.best(counts * found._by_kind(_WORTH), most) if len(ids) > most else found

    def __len__(self) -> int:
        return len(self.counts)

    def _by_kind(self, values: np.ndarray) -> np.ndarray:
        return values.take(self.features.featurizer.kinds(self.features.ids), mode="clip")

    def best(self, worth: np.ndarray, count: int) -> "Vocabulary":
        """Returns the vocabulary of the `count` features that have the highest `worth`."""
        kept = np.sort(np.argsort(-worth, kind="stable")[:count])
        featurizer = dataclasses.replace(self.features.featurizer, known=self.features.ids[kept])
        return Vocabulary(Features(featurizer), self.counts[kept], self.texts)

    def weights(self, without: Sequence[Text] = ()) -> np.ndarray:
        """Returns each feature's smoothed inverse document frequency, scaled by its kind.

        The texts in `without` are left out of the counts. A feature that would then have no row
        gets 0, so that those texts are as new to the model as any other text will be.
        """
        ids, counts, known = *self.features.featurizer.count(without), self.features.ids
        places, left = known.searchsorted(ids), self.counts.copy()
        has_row = known.take(places, mode="clip") == ids
        left[places[has_row]] -= counts[has_row]
        idf = np.log((1 + self.texts - len(without)) / (1 + left)) + 1
        weights = np.where(left >= self._by_kind(_FEWEST_TEXTS), idf * self._by_kind(_WEIGHT), 0)
        return weights.astype(np.float32)


@dataclasses.dataclass(frozen=True)
class Buckets:
    """The tokenizer of version 1, kept so that older runs load.

    Features are hashed into `vocabulary` shared rows, and each counts once in a text.
    """

    vocabulary: int

    def __post_init__(self) -> None:
        if type(self.vocabulary) is not int or not 0 < self.vocabulary < 2**31:
            raise ValueError(f"buckets: expected 1 to 2**31 - 1, got {self.vocabulary!r}")

    def _rows(self, text: str) -> list[int]:
        hashes, previous = list[int](), 0
        for i, (word, prefix, _) in enumerate(ngrams.words(fold(text, 1))):
            hashes += word, ~prefix, *[prefix * ngrams.MIX] * (i < ngrams.LEAD_WORDS)
            hashes += [previous * ngrams.MIX + word] * (i > 0)
            previous = word
        rows = (ngrams.scramble(value & ngrams.MASK_64) * self.vocabulary >> 32 for value in hashes)
        distinct = list(dict.fromkeys(rows))
        return distinct + [-1] * (-len(distinct) % CHUNK)

    def __call__(self, texts: Sequence[Any], cuts: Cuts | None = None) -> Corpus:
        """Reads all of each text, so `cuts` gets none."""
        rows = list(map(self._rows, texts))
        return _corpus(np.array([i for row in rows for i in row], np.int32), list(map(len, rows)))

    def to_json(self) -> dict[str, Any]:
        return {"kind": KIND, "version": 1, "buckets": self.vocabulary}

    def files(self) -> dict[str, bytes]:
        return {}
