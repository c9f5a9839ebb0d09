"""The tokenizer of the `embed` model: a text's subwords, and then its n-grams."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxnets.text._batching.buckets import Sequences
from jaxnets.text._texts import Text, each_half
from jaxnets.text._tokenizers.cuts import Cuts
from jaxnets.text._tokenizers.features import Features
from jaxnets.text._tokenizers.subwords import Subwords

KIND = "subwords-and-ngrams"


@dataclasses.dataclass(frozen=True)
class Joined:
    """Gives a text's subword ids and then its n-gram ids, as `EncoderWithBag` takes them."""

    subwords: Subwords
    features: Features

    @property
    def first_ngram(self) -> int:
        return self.subwords.vocabulary * (1 + self.features.of_pairs)

    def __call__(self, texts: Sequence[Text], cuts: Cuts | None = None) -> Sequences:
        count, numbers = 1 + self.features.of_pairs, np.arange(len(texts))
        first, corpus = self.subwords(each_half(texts), cuts), self.features(texts)
        of_subwords, half = np.divmod(np.arange(len(first)).repeat(first.lengths), count)
        known = corpus.chunks >= 0
        owners = np.broadcast_to(numbers.repeat(corpus.sizes)[:, None], known.shape)[known]
        # The id after the last row marks a text that has no n-gram.
        needs_mark = self.features.vocabulary > 1 or self.subwords.windows * count > 1
        bare = np.setdiff1d(numbers, owners) if needs_mark else numbers[:0]
        rows = np.append(corpus.chunks[known], np.full(len(bare), self.features.vocabulary))
        owners = np.concatenate([of_subwords, owners, bare])
        ids = np.append(first.ids + half * self.subwords.vocabulary, rows + self.first_ngram)
        lengths = np.bincount(owners, minlength=len(texts))
        starts = np.concatenate([[0], lengths.cumsum()])
        ids = ids[owners.argsort(kind="stable")].astype(np.int32)
        return Sequences(ids, starts, lengths.max(initial=1))

    def to_json(self) -> dict[str, Any]:
        parts = {"subwords": self.subwords.to_json(), "ngrams": self.features.to_json()}
        windows = {"version": 2, "windows": self.subwords.windows}
        return {
            "kind": KIND,
            **({"version": 1} if self.subwords.windows == 1 else windows),
            **parts,
        }

    def files(self) -> dict[str, bytes]:
        return self.subwords.files() | self.features.files()
