"""The featuriser of the `bag` model: ids for words, their pieces and their pairs, and for signs.

`Featurizer.occurrences` is its definition, and runs where the C++ library is missing. The ids are
part of the saved format: anything that changes one needs a new version, with these kept beside it.
"""

import array
import collections
import concurrent.futures
import ctypes
import dataclasses
import functools
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from jaxnets.predictor._chunks import ahead
from jaxnets.text._batching.bags import CHUNK
from jaxnets.text._tokenizers.normalize import fold
from jaxnets_kernels import _library
from jaxnets_kernels._threads import usable_cores

VERSION = 3
WORD, PIECE, LEAD, PAIR, SIGN, LETTERS = range(6)  # an id's lowest bits: its kind
NO_ID = 2**32 - 1
LEAD_WORDS = 8  # a text tends to name its topic early, so these get a feature of their own
MIX, ONES = 0x9E3779B97F4A7C15, 2**64 - 1
_WORD = re.compile(rb"[0-9a-z\x80-\xff]+")
_WORD_OR_SIGNS = re.compile(rb"([0-9a-z\x80-\xff]+)|([!-/:-@\[-`{-~]+)")
_PREFIX_LENGTH = 5  # a crude stem that needs no knowledge of the language
_LONGEST_RUN = 4  # of letters, and of characters that are words; other words only pair up
_EDGE = 1  # the hash of the start and end of a word or text, which count in such runs
_NUMBER, _CODE = 2, 3  # the hashes of a word of digits, and of one with letters too
_MOST_CHARACTERS = 1 << 20
_FNV_OFFSET, _FNV_PRIME = 0xCBF29CE484222325, 0x100000001B3
_TEXTS_A_CALL, _CHARACTERS_A_CALL = 1024, 1 << 18

Folded = tuple[bytes, Any]  # texts end to end; and where each starts, and the last ends, in int64
# A call of C++, which runs without the GIL; and what makes a result of the value that it returns.
Job = tuple[Callable[[], Any], Callable[[Any], Any]]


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


def _advanced(runs: list[int], item: int) -> list[int]:
    """The hashes of the last item, the last two, and so on, after one more."""
    return [item, *(run * MIX + item & ONES for run in runs[: _LONGEST_RUN - 1])]


def _spelling(word: bytes) -> Iterator[tuple[int, int]]:
    """The hash and kind of a word's shape, if it has digits, and of its runs of letters."""
    if len(letters := word.decode()) < 2:
        return
    if re.search(rb"\d", word):
        yield _NUMBER if word.isdigit() else _CODE, SIGN
    runs = [_EDGE]
    for letter in *(int.from_bytes(c.encode()) for c in letters), _EDGE:
        runs = _advanced(runs, letter)
        yield from ((run, LETTERS) for run in runs[letter == _EDGE :])


class _InCpp(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("known", "index")),
        *((name, ctypes.c_int64) for name in ("shift", "version", "letters")),
    )


@dataclasses.dataclass(frozen=True, eq=False)
class Featurizer:
    """`letters` adds the runs of letters within words. `known`, sorted ids, drops all others."""

    version: int = VERSION
    letters: bool = False
    known: np.ndarray | None = None

    def kinds(self, ids: Any) -> Any:
        return ids & (3 if self.version == 2 else 7)

    def fold(self, texts: Sequence[str]) -> Folded:
        lengths = list(map(len, texts))
        if max(lengths, default=0) <= _MOST_CHARACTERS and (whole := "".join(texts)).isascii():
            data = whole.encode()
        else:
            parts = [fold(text[:_MOST_CHARACTERS], self.version) for text in texts]
            data, lengths = b"".join(parts), list(map(len, parts))
        return data, array.array("q", itertools.accumulate(lengths, initial=0))

    def occurrences(self, folded: bytes) -> list[int]:
        """The id of every occurrence of a feature."""
        found: list[tuple[int, int]] = []
        runs, solitary, count = [_EDGE], 1, 0

        def advance(word: int, is_solitary: bool) -> None:
            nonlocal runs, solitary
            runs, solitary = _advanced(runs, word), solitary + 1 if is_solitary else 0
            found.extend((run, PIECE) for run in runs[1:solitary])

        for text, signs in _WORD_OR_SIGNS.findall(folded.lower()):
            for i in range(len(signs) * (self.version > 2)):
                alone_and_paired = dict.fromkeys([signs[i : i + 1], signs[i : i + 2]])
                found += [(int.from_bytes(some), SIGN) for some in alone_and_paired]
            if text:
                word, prefix, is_solitary = _describe(text)
                found += [(word, WORD), (prefix, PIECE), *[(prefix, LEAD)] * (count < LEAD_WORDS)]
                advance(word, is_solitary)
                found += [(runs[1], PAIR)] * (count > 0 and solitary < 2)
                found += _spelling(text) if self.letters else ()
                count += 1
        if count:
            advance(_EDGE, True)
        return [scramble(value) & ~self.kinds(NO_ID) | kind for value, kind in found]

    def __call__(self, texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """Every text's values, end to end, and how many each has.

        Without `known`, these are its distinct ids. Otherwise they are places in `known`, padded
        with `NO_ID` to whole chunks; a feature that occurs n times is there 1 + floor(log2(n))
        times.
        """
        if not _library.library():
            return self._in_python(*self.fold(texts))
        values, sizes = map(np.concatenate, zip(*self.map(texts, self._job), strict=True))
        return values, sizes

    def map(self, texts: Sequence[str], prepare: Callable[[Folded, int], Job]) -> list[Any]:
        """The result of `prepare(folded texts, the number of the first)` for some texts at a time.

        Jobs run on other threads while this one prepares the next. Only this one allocates: glibc
        has an arena for each thread, and they would hoard 100 MB.
        """
        some = texts[:: len(texts) // 100 + 1]
        mean = sum(map(len, some)) // max(len(some), 1)
        step = min(_TEXTS_A_CALL, _CHARACTERS_A_CALL // (mean + 1) + 1)
        jobs = (prepare(self.fold(texts[i : i + step]), i) for i in range(0, len(texts) or 1, step))
        if len(texts) <= step:
            return [finish(run()) for run, finish in jobs]
        with concurrent.futures.ThreadPoolExecutor(cores := usable_cores()) as pool:
            running = ahead(((pool.submit(run), finish) for run, finish in jobs), 2 * cores)
            return [finish(future.result()) for future, finish in running]

    def _in_python(self, data: bytes, offsets: Any) -> tuple[np.ndarray, np.ndarray]:
        def values(text: bytes) -> np.ndarray:
            if self.known is None:
                return np.array(list(dict.fromkeys(self.occurrences(text))), np.uint32)
            counts, kept = collections.Counter[int](), []
            for each in self.occurrences(text):
                counts[each] += 1
                kept += [each] * (counts[each].bit_count() == 1 and each != NO_ID)
            ids = np.array(kept, np.uint32)
            places = self.known.searchsorted(ids)
            places = places[self.known.take(places, mode="clip") == ids]
            return np.append(places, np.full(-len(places) % CHUNK, NO_ID)).astype(np.uint32)

        rows = [values(data[start:end]) for start, end in itertools.pairwise(offsets)]
        sizes = np.fromiter(map(len, rows), np.int64)
        return np.concatenate([np.zeros(0, np.uint32), *rows]), sizes

    @functools.cached_property
    def in_cpp(self) -> Any:
        """With an index of the known ids' high bits, in which C++ finds one with two reads."""
        found = _InCpp(None, None, 0, self.version, self.letters)
        if self.known is not None:
            found.shift = 32 - len(self.known).bit_length()
            counts = np.bincount(self.known >> found.shift, minlength=1 << 32 - found.shift)
            index = (counts.cumsum() - counts).astype(np.int32)
            found.kept_alive = np.append(self.known, np.uint32(NO_ID)), index
            found.known, found.index = (a.ctypes.data for a in found.kept_alive)
        return found

    def __reduce__(self) -> tuple[Any, ...]:
        return Featurizer, (self.version, self.letters, self.known)  # without the addresses

    def _job(self, folded: Folded, _: int) -> Job:
        data, offsets = folded[0], np.asarray(folded[1])
        sizes, longest = np.empty(len(offsets) - 1, np.int64), np.diff(offsets).max(initial=0)
        a_byte, a_text = 6 if self.letters else self.version, 2 + LEAD_WORDS  # ids, at most
        values = np.empty(a_byte * len(data) + len(sizes) * (a_text + CHUNK), np.uint32)
        scratch = np.empty(12 * (a_byte * longest + a_text), np.uint32)
        arguments: Any = offsets, len(sizes), CHUNK, scratch, values, sizes
        in_c = (ctypes.c_int64(a) if isinstance(a, int) else a.ctypes for a in arguments)
        function = _library.required().jaxnets_ngrams
        run = functools.partial(function, ctypes.byref(self.in_cpp), data, *in_c)
        return run, lambda _: (values[: sizes.sum()].copy(), sizes)
