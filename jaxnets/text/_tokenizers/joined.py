"""The tokenizer of the `embed` model: a text's subwords, and then its n-grams."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxnets.text._batching.buckets import Sequences
from jaxnets.text._tokenizers.cuts import Cuts
from jaxnets.text._tokenizers.features import Features
from jaxnets.text._tokenizers.subwords import Subwords

KIND = "subwords-and-ngrams"


@dataclasses.dataclass(frozen=True)
class Joined:
    """Gives a text's subword ids and then its n-gram ids, offset by the subwords' vocabulary."""

    subwords: Subwords
    features: Features

    def __call__(self, texts: Sequence[str], cuts: Cuts | None = None) -> Sequences:
        first, corpus = self.subwords(texts, cuts), self.features(texts)
        known, numbers = corpus.chunks >= 0, np.arange(len(texts))
        owners = np.broadcast_to(numbers.repeat(corpus.sizes)[:, None], known.shape)[known]
        # The id after the last row marks a text that has no n-gram; see `EncoderWithBag`.
        bare = np.setdiff1d(numbers, owners) if self.features.vocabulary > 1 else numbers[:0]
        rows = np.append(
            corpus.chunks[known], np.full(len(bare), self.features.vocabulary, np.int32)
        )
        owners = np.concatenate([numbers.repeat(first.lengths), owners, bare])
        ids = np.concatenate([first.ids, rows + self.subwords.vocabulary])
        lengths = np.bincount(owners, minlength=len(texts))
        starts = np.concatenate([[0], lengths.cumsum()])
        return Sequences(ids[owners.argsort(kind="stable")], starts, lengths.max(initial=1))

    def to_json(self) -> dict[str, Any]:
        parts = {"subwords": self.subwords.to_json(), "ngrams": self.features.to_json()}
        return {"kind": KIND, "version": 1, **parts}

    def files(self) -> dict[str, bytes]:
        return self.subwords.files() | self.features.files()
