"""The featuriser of the `bag` model: hashed words, word prefixes and bigrams.

`reference_ids` is its definition, and runs where the C++ library is missing. The ids are part of
the saved format: anything that changes one needs a new version, with this one kept beside it.
"""

import ctypes
import dataclasses
import functools
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxnets._errors import InputError
from jaxnets.text.folding import fold
from jaxnets.text.packing import CHUNK, Corpus
from jaxnets_kernels import _library

VERSION = 1
_WORD = re.compile(rb"[0-9a-z\x80-\xff]+")
_PREFIX_LENGTH = 5  # a crude stem that needs no knowledge of the language
_LEAD_WORDS = 8  # a text tends to name its topic early, so these get a feature of their own
_FNV_OFFSET, _FNV_PRIME, _MIX = 0xCBF29CE484222325, 0x100000001B3, 0x9E3779B97F4A7C15
_ONES = 2**64 - 1
_TEXTS_A_CALL = 4096


def _fnv1a(data: bytes) -> int:
    value = _FNV_OFFSET
    for byte in data:
        value = (value ^ byte) * _FNV_PRIME & _ONES
    return value


@functools.lru_cache(1 << 17)
def _word_and_prefix(word: bytes) -> tuple[int, int]:
    return _fnv1a(word), _fnv1a(word.decode()[:_PREFIX_LENGTH].encode())


def reference_ids(folded: bytes, buckets: int) -> list[int]:
    """The distinct ids of a text, in order of first appearance."""
    hashes: list[int] = []
    previous = 0
    for i, (word, prefix) in enumerate(map(_word_and_prefix, _WORD.findall(folded.lower()))):
        hashes += word, prefix ^ _ONES
        if i < _LEAD_WORDS:
            hashes.append(prefix * _MIX & _ONES)
        if i > 0:
            hashes.append(previous * _MIX + word & _ONES)
        previous = word
    return list(
        dict.fromkeys((((h ^ h >> 32) * _MIX & _ONES) >> 32) * buckets >> 32 for h in hashes)
    )


def _in_python(texts: list[bytes], buckets: int) -> tuple[np.ndarray, np.ndarray]:
    rows = [reference_ids(text, buckets) for text in texts]
    flat = [i for row in rows for i in row + [-1] * (-len(row) % CHUNK)]
    return np.array(flat, np.int32), np.array([-(-len(row) // CHUNK) for row in rows], np.int64)


def _natively(texts: list[bytes], buckets: int) -> tuple[np.ndarray, np.ndarray]:
    library, data = _library.library(), b"".join(texts)
    assert library is not None
    offsets = np.cumsum([0, *map(len, texts)], dtype=np.int64)
    seen = np.zeros(buckets // 8 + 1, np.uint8)
    ids = np.empty(2 * len(data) + len(texts) * (CHUNK + 2 + _LEAD_WORDS), np.int32)
    chunks = np.empty(len(texts), np.int64)
    sizes = map(ctypes.c_int64, (len(texts), buckets, CHUNK))
    library.jaxnets_ngrams(data, offsets.ctypes, *sizes, seen.ctypes, ids.ctypes, chunks.ctypes)
    return ids[: chunks.sum() * CHUNK].copy(), chunks


@dataclasses.dataclass(frozen=True)
class HashedNgrams:
    buckets: int

    def __post_init__(self) -> None:
        if type(self.buckets) is not int or not 0 < self.buckets < 2**31:
            raise ValueError(f"buckets: expected 1 to 2**31 - 1, got {self.buckets!r}")

    def __call__(self, texts: Sequence[str]) -> Corpus:
        featurize = _natively if _library.library() else _in_python
        parts = [
            featurize(list(map(fold, texts[start : start + _TEXTS_A_CALL])), self.buckets)
            for start in range(0, max(len(texts), 1), _TEXTS_A_CALL)
        ]
        ids, chunks = map(np.concatenate, zip(*parts, strict=True))
        return Corpus(ids.reshape(-1, CHUNK), np.concatenate([[0], chunks.cumsum()]))

    def to_json(self) -> dict[str, Any]:
        return {"kind": "hashed-ngrams", "version": VERSION, "buckets": self.buckets}

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "HashedNgrams":
        if (saved["kind"], saved["version"]) != ("hashed-ngrams", VERSION):
            raise InputError(
                f"this release has no tokenizer {saved['kind']} version {saved['version']}; "
                "upgrade jaxnets"
            )
        return cls(saved["buckets"])
