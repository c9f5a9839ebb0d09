"""The featuriser of the `bag` model: ids for words, their pieces and their pairs.

`occurrences` is its definition, and runs where the C++ library is missing. The ids are part of the
saved format: anything that changes one needs a new version, with this one kept beside it.
"""

import collections
import ctypes
import dataclasses
import functools
import re
import threading
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from jaxnets.text._batching.bags import CHUNK
from jaxnets.text._tokenizers.normalize import fold
from jaxnets_kernels import _library
from jaxnets_kernels._threads import usable_cores

WORD, PIECE, LEAD, PAIR = range(4)  # an id's lowest two bits: its kind
NO_ID = 2**32 - 1
LEAD_WORDS = 8  # a text tends to name its topic early, so these get a feature of their own
MIX, ONES = 0x9E3779B97F4A7C15, 2**64 - 1
_WORD = re.compile(rb"[0-9a-z\x80-\xff]+")
_PREFIX_LENGTH = 5  # a crude stem that needs no knowledge of the language
_LONGEST_RUN = 4  # of characters that are words of their own; other words only pair up
_EDGE = 1  # the hash of a text's start and end, which count as such characters
_MOST_CHARACTERS = 1 << 20
_FNV_OFFSET, _FNV_PRIME = 0xCBF29CE484222325, 0x100000001B3
_TEXTS_A_CALL, _CHARACTERS_A_CALL = 2048, 1 << 21
_TEXTS_A_THREAD = 256  # at least


def _fnv1a(data: bytes) -> int:
    value = _FNV_OFFSET
    for byte in data:
        value = (value ^ byte) * _FNV_PRIME & ONES
    return value


@functools.lru_cache(1 << 17)
def _describe(word: bytes) -> tuple[int, int, bool]:
    characters = word.decode()
    solitary = len(characters) == 1 and len(word) > 2
    return _fnv1a(word), _fnv1a(characters[:_PREFIX_LENGTH].encode()), solitary


def words(folded: bytes) -> Iterator[tuple[int, int, bool]]:
    """Each word's hash, that of its prefix, and whether it is one character from U+0800 up."""
    return map(_describe, _WORD.findall(folded.lower()))


def scramble(value: int) -> int:
    """To 32 bits."""
    return ((value ^ value >> 32) * MIX & ONES) >> 32


def occurrences(folded: bytes) -> list[int]:
    """The id of every occurrence of a feature."""
    found: list[tuple[int, int]] = []
    runs, solitary = [_EDGE], 1  # the hashes of the last word, the last two, and so on

    def advance(word: int, is_solitary: bool) -> None:
        nonlocal runs, solitary
        solitary = solitary + 1 if is_solitary else 0
        runs = [word, *(run * MIX + word & ONES for run in runs[: _LONGEST_RUN - 1])]
        found.extend((run, PIECE) for run in runs[1:solitary])

    for i, (word, prefix, is_solitary) in enumerate(words(folded)):
        found += [(word, WORD), (prefix, PIECE), *[(prefix, LEAD)] * (i < LEAD_WORDS)]
        advance(word, is_solitary)
        found += [(runs[1], PAIR)] * (i > 0 and solitary < 2)
    if found:
        advance(_EDGE, True)
    return [scramble(value) & ~3 | kind for value, kind in found]


@dataclasses.dataclass(frozen=True, eq=False)
class Known:
    """Sorted ids, and an index of their high bits in which C++ finds one with two reads."""

    ids: np.ndarray

    @functools.cached_property
    def for_cpp(self) -> tuple[np.ndarray, np.ndarray, int]:
        shift = 32 - len(self.ids).bit_length()
        counts = np.bincount(self.ids >> shift, minlength=1 << 32 - shift)
        index = (counts.cumsum() - counts).astype(np.int32)
        return np.append(self.ids, np.uint32(NO_ID)), index, shift


def _in_python(texts: list[bytes], known: Known | None) -> tuple[np.ndarray, np.ndarray]:
    def values(text: bytes) -> np.ndarray:
        if known is None:
            return np.array(list(dict.fromkeys(occurrences(text))), np.uint32)
        counts, kept = collections.Counter[int](), []
        for each in occurrences(text):
            counts[each] += 1
            kept += [each] * (counts[each].bit_count() == 1 and each != NO_ID)
        ids = np.array(kept, np.uint32)
        places = known.ids.searchsorted(ids)
        places = places[known.ids.take(places, mode="clip") == ids]
        return np.append(places, np.full(-len(places) % CHUNK, NO_ID)).astype(np.uint32)

    rows = list(map(values, texts))
    return np.concatenate([np.zeros(0, np.uint32), *rows]), np.fromiter(map(len, rows), np.int64)


def _prepare(
    texts: list[bytes], known: Known | None
) -> tuple[Callable[[], None], np.ndarray, np.ndarray]:
    """A call of C++, and the arrays that it fills: room for the values, and their counts."""
    library, data, lengths = _library.library(), b"".join(texts), [0, *map(len, texts)]
    assert library is not None
    offsets, sizes = np.cumsum(lengths, dtype=np.int64), np.empty(len(texts), np.int64)
    values = np.empty(2 * len(data) + len(texts) * (2 + LEAD_WORDS + CHUNK), np.uint32)
    scratch = np.empty(12 * (2 * max(lengths) + 2 + LEAD_WORDS), np.uint32)
    ids, index, shift = known.for_cpp if known else (None, None, 0)
    arguments = offsets, len(texts), ids, index, shift, CHUNK, scratch, values, sizes
    in_c = (ctypes.c_int64(a) if isinstance(a, int) else getattr(a, "ctypes", a) for a in arguments)
    return functools.partial(library.jaxnets_ngrams, data, *in_c), values, sizes


def _natively(texts: list[bytes], known: Known | None) -> tuple[np.ndarray, np.ndarray]:
    """Only this thread allocates. glibc has an arena for each, and they would hoard 100 MB."""
    step = max(_TEXTS_A_THREAD, -(-len(texts) // usable_cores()))
    shares = [_prepare(texts[i : i + step], known) for i in range(0, max(len(texts), 1), step)]
    calls, values, sizes = zip(*shares, strict=True)
    threads = [threading.Thread(target=call) for call in calls[1:]]
    for thread in threads:
        thread.start()
    calls[0]()
    for thread in threads:
        thread.join()
    filled = [room[: counts.sum()] for room, counts in zip(values, sizes, strict=True)]
    return np.concatenate(filled), np.concatenate(sizes)


def featurize(texts: Sequence[str], known: Known | None = None) -> tuple[np.ndarray, np.ndarray]:
    """Every text's values, end to end, and how many each has.

    Without `known`, these are its distinct ids. Otherwise they are places in `known.ids`, padded
    with `NO_ID` to whole chunks; a feature that occurs n times is there 1 + floor(log2(n)) times.
    """
    function = _natively if _library.library() else _in_python
    mean = sum(map(len, texts)) // max(len(texts), 1)
    step = min(_TEXTS_A_CALL, _CHARACTERS_A_CALL // (mean + 1) + 1)
    parts = [
        function([fold(text[:_MOST_CHARACTERS]) for text in texts[start : start + step]], known)
        for start in range(0, max(len(texts), 1), step)
    ]
    values, sizes = map(np.concatenate, zip(*parts, strict=True))
    return values, sizes
