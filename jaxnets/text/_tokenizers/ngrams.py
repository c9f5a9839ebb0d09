"""The featuriser of the `bag` model, which hashes a text's n-grams to 32-bit ids.

There are six kinds of feature:

- `WORD` is a whole word.
- `PIECE` is a word's prefix, or a run of characters in a script that has no spaces.
- `LEAD` is the prefix of one of the text's first words.
- `PAIR` is two adjacent words.
- `SIGN` is one or two punctuation marks, or the fact that a word has digits.
- `LETTERS` is a character n-gram within a word.

`Featurizer.located` defines them, and runs where the C++ library is missing. The ids are part
of the saved format: a change to any of them needs a new version, with the existing ones kept beside
it.
"""

import array
import collections
import concurrent.futures
import dataclasses
import functools
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from jaxnets.predictor._chunks import prefetch
from jaxnets.text._batching.bags import CHUNK
from jaxnets.text._texts import Text, each_half
from jaxnets.text._tokenizers.cuts import Cuts
from jaxnets.text._tokenizers.normalize import fold
from jaxnets_kernels import library, native_text, usable_cores

VERSION = 3
WORD, PIECE, LEAD, PAIR, SIGN, LETTERS = range(6)  # an id's lowest bits: its kind
NO_ID = 2**32 - 1
LEAD_WORDS = 8  # a text tends to name its topic early, so these get a feature of their own
MIX, MASK_64 = 0x9E3779B97F4A7C15, 2**64 - 1
_WORD = re.compile(rb"[0-9a-z\x80-\xff]+")
WORD_OR_SIGNS = re.compile(rb"([0-9a-z\x80-\xff]+)|([!-/:-@\[-`{-~]+)")
PREFIX_LENGTH = 5  # a crude stem that needs no knowledge of the language
# The longest n-gram of letters, or of one-character words. Other words form only pairs.
LONGEST_RUN = 4
EDGE = 1  # the hash of a word's or a text's boundary, which is an item in such n-grams
NUMBER, CODE = 2, 3  # the hashes of a word of digits, and of one with letters too
MOST_CHARACTERS = 1 << 20
FNV_OFFSET, FNV_PRIME = 0xCBF29CE484222325, 0x100000001B3
# An exported model's source gets these by name.
EXPORTED = ["MIX", "FNV_OFFSET", "FNV_PRIME", "EDGE", "NUMBER", "CODE"]
EXPORTED += ["LEAD_WORDS", "PREFIX_LENGTH", "LONGEST_RUN", "MOST_CHARACTERS"]
_TEXTS_A_CALL, _CHARACTERS_A_CALL = 1024, 1 << 18

# Normalised texts end to end, and the int64 offsets at which each starts and the last ends.
Folded = tuple[bytes, Any]
# A C++ call, which runs without the GIL, and a function that turns its value into the result.
Job = tuple[Callable[[], Any], Callable[[Any], Any]]


def find_cuts(texts: Sequence[Text], cuts: Cuts | None) -> None:
    """Adds to `cuts` the texts of which a featuriser reads only the start."""
    if cuts and max(map(len, strings := each_half(texts)), default=0) > MOST_CHARACTERS:
        for text in strings:
            if len(text) > MOST_CHARACTERS:
                cuts.add(text, f"first {MOST_CHARACTERS:,} characters")


def fnv1a(data: bytes) -> int:
    value = FNV_OFFSET
    for byte in data:
        value = (value ^ byte) * FNV_PRIME & MASK_64
    return value


@functools.lru_cache(1 << 17)
def _hash_word(word: bytes) -> tuple[int, int, bool]:
    characters = word.decode()
    solitary = len(characters) == 1 and len(word) > 2
    return fnv1a(word), fnv1a(characters[:PREFIX_LENGTH].encode()), solitary


def words(folded: bytes) -> Iterator[tuple[int, int, bool]]:
    """Yields a word's hash, its prefix's hash, and whether it is one character from U+0800."""
    return map(_hash_word, _WORD.findall(folded.lower()))


def scramble(value: Any) -> Any:
    """Mixes a 64-bit hash down to 32 bits."""
    return ((value ^ value >> 32) * MIX & MASK_64) >> 32


def _extend_ngrams(runs: list[int], item: int) -> list[int]:
    """Returns the hashes of the n-grams that end at `item`, given those that end before it."""
    return [item, *(run * MIX + item & MASK_64 for run in runs[: LONGEST_RUN - 1])]


def _character_features(word: bytes) -> Iterator[tuple[int, int]]:
    """Yields `(hash, kind)` for a word's character n-grams, and a marker if it has digits."""
    if len(letters := word.decode()) < 2:
        return
    if re.search(rb"\d", word):
        yield NUMBER if word.isdigit() else CODE, SIGN
    runs = [EDGE]
    for letter in *(int.from_bytes(c.encode()) for c in letters), EDGE:
        runs = _extend_ngrams(runs, letter)
        yield from ((run, LETTERS) for run in runs[letter == EDGE :])


def tally(parts: Iterable[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Returns the distinct ids in `parts` in order, and how often each occurs.

    A hash table needs memory only for the distinct ids, unlike `np.unique`. It is faster too, most
    of all on AMD's Zen 4, where NumPy's sort is seven times slower with AVX-512 than with AVX2.
    """
    if not library.library():
        return np.unique(np.concatenate(list(parts)), return_counts=True)
    table, used = np.zeros(0, np.uint64), 0  # an entry is id << 32 | count
    for ids in parts:
        if 3 * (most := used + len(ids)) > 2 * len(table):
            entries, table = table[table != 0], np.zeros(3 * most, np.uint64)
            native_text.tally(entries, table)
        used += native_text.tally(ids.astype(np.uint64) << 32 | 1, table)
    entries = np.sort(table[table != 0], kind="stable")  # quick, since they are nearly sorted
    return (entries >> 32).astype(np.uint32), entries.astype(np.uint32).astype(np.int64)


@dataclasses.dataclass(frozen=True, eq=False)
class Featurizer:
    """Turns texts into feature ids.

    `letters` adds character n-grams within words. If `known`, a sorted array of ids, is given, all
    other features are dropped, unless it ends with `NO_ID`, which then stands for each of them.
    """

    version: int = VERSION
    letters: bool = False
    known: np.ndarray | None = None

    @property
    def unknown(self) -> int:
        """The index in `known` that all other features get, or -1 if they are dropped."""
        known = self.known
        return len(known) - 1 if known is not None and len(known) > 1 and known[-1] == NO_ID else -1

    def kinds(self, ids: Any) -> Any:
        return ids & (3 if self.version == 2 else 7)

    def fold(self, texts: Sequence[str]) -> Folded:
        lengths = list(map(len, texts))
        if max(lengths, default=0) <= MOST_CHARACTERS and (whole := "".join(texts)).isascii():
            data = whole.encode()
        else:
            parts = [fold(text[:MOST_CHARACTERS], self.version) for text in texts]
            data, lengths = b"".join(parts), list(map(len, parts))
        return data, array.array("q", itertools.accumulate(lengths, initial=0))

    def located(self, folded: bytes) -> list[tuple[int, tuple[int, ...]]]:
        """Returns the id of every occurrence of a feature in one normalised text, and its tokens.

        A token is a match of `WORD_OR_SIGNS`, and is given by its number.
        """
        found: list[tuple[int, int, Any]] = []
        runs, solitary, words = [EDGE], 1, list[int]()

        def advance(word: int, is_solitary: bool) -> None:
            nonlocal runs, solitary
            runs, solitary = _extend_ngrams(runs, word), solitary + 1 if is_solitary else 0
            sizes = enumerate(runs[1:solitary], 1 + (word != EDGE))
            found.extend((run, PIECE, tuple(words[-size:])) for size, run in sizes)

        for token, (text, signs) in enumerate(WORD_OR_SIGNS.findall(folded.lower())):
            for i in range(len(signs) * (self.version > 2)):
                alone_and_paired = dict.fromkeys([signs[i : i + 1], signs[i : i + 2]])
                found += [(int.from_bytes(some), SIGN, (token,)) for some in alone_and_paired]
            if text:
                word, prefix, is_solitary = _hash_word(text)
                own = [(word, WORD), (prefix, PIECE), *[(prefix, LEAD)] * (len(words) < LEAD_WORDS)]
                found += [(*feature, (token,)) for feature in own]
                words.append(token)
                advance(word, is_solitary)
                found += [(runs[1], PAIR, tuple(words[-2:]))] * (len(words) > 1 and solitary < 2)
                if self.letters:
                    found += [(*feature, (token,)) for feature in _character_features(text)]
        if words:
            advance(EDGE, True)
        return [(scramble(value) & ~self.kinds(NO_ID) | kind, own) for value, kind, own in found]

    def occurrences(self, folded: bytes) -> list[int]:
        return [feature for feature, _ in self.located(folded)]

    def rows(self, ids: np.ndarray) -> np.ndarray:
        """Returns the index in `known` of each id, or -1 for one that is dropped."""
        assert self.known is not None
        places = self.known.searchsorted(ids)
        is_known = (self.known.take(places, mode="clip") == ids) & (ids != NO_ID)
        return np.where(is_known, places, self.unknown)

    def __call__(self, texts: Sequence[Any]) -> tuple[np.ndarray, np.ndarray]:
        """Returns the values of all the texts end to end, and how many each text has.

        Without `known`, a text's values are its distinct ids. Otherwise they are indices into
        `known`, padded with `NO_ID` to whole chunks, and a feature that occurs n times is listed 1
        + floor(log2(n)) times.
        """
        if not library.library():
            return self._in_python(*self.fold(texts))
        # A bytearray grows in place. Joining the parts at the end would need twice the memory.
        values, sizes = bytearray(), []
        for some_values, some_sizes in self.map(texts, self._job):
            values += some_values.data
            sizes.append(some_sizes)
        return np.frombuffer(values, np.uint32), np.concatenate(sizes)

    def count(self, texts: Sequence[Any]) -> tuple[np.ndarray, np.ndarray]:
        """Returns the sorted ids of all features in `texts`, and how many texts have each."""
        unfiltered = dataclasses.replace(self, known=None)
        if not library.library():
            return tally([unfiltered(texts)[0]])
        return tally(ids for ids, _ in self.map(texts, unfiltered._job))

    def map(self, texts: Sequence[str], prepare: Callable[[Folded, int], Job]) -> Iterator[Any]:
        """Runs `prepare(folded, first_index)`'s job on slices of `texts`; yields the results.

        Jobs run on other threads while this one prepares the next. Only this thread allocates,
        because glibc has an arena for each thread, and together they would hoard 100 MB.
        """
        some = texts[:: len(texts) // 100 + 1]
        mean = sum(map(len, some)) // max(len(some), 1)
        step = min(_TEXTS_A_CALL, _CHARACTERS_A_CALL // (mean + 1) + 1)
        jobs = (prepare(self.fold(texts[i : i + step]), i) for i in range(0, len(texts) or 1, step))
        if len(texts) <= step:
            yield from (finish(run()) for run, finish in jobs)
            return
        with concurrent.futures.ThreadPoolExecutor(cores := usable_cores()) as pool:
            running = prefetch(((pool.submit(run), finish) for run, finish in jobs), 2 * cores)
            yield from (finish(future.result()) for future, finish in running)

    def _in_python(self, data: bytes, offsets: Any) -> tuple[np.ndarray, np.ndarray]:
        def values(text: bytes) -> np.ndarray:
            if self.known is None:
                return np.array(list(dict.fromkeys(self.occurrences(text))), np.uint32)
            counts, kept = collections.Counter[int](), []
            for each in self.occurrences(text):
                counts[each] += 1
                kept += [each] * (counts[each].bit_count() == 1)
            places = self.rows(np.array(kept, np.uint32))
            places = places[places >= 0]
            return np.append(places, np.full(-len(places) % CHUNK, NO_ID)).astype(np.uint32)

        rows = [values(data[start:end]) for start, end in itertools.pairwise(offsets)]
        sizes = np.fromiter(map(len, rows), np.int64)
        return np.concatenate([np.zeros(0, np.uint32), *rows]), sizes

    @functools.cached_property
    def in_cpp(self) -> native_text.Featurizer:
        return native_text.Featurizer(self.version, self.letters, self.known, self.unknown)

    def __reduce__(self) -> tuple[Any, ...]:
        # Leaves out the pointers in `in_cpp`.
        return type(self), (self.version, self.letters, self.known)

    def _job(self, folded: Folded, _: int) -> Job:
        data, offsets = folded[0], np.asarray(folded[1])
        sizes, longest = np.empty(len(offsets) - 1, np.int64), np.diff(offsets).max(initial=0)
        # The most ids that one byte can give, and the most that each text adds to those.
        a_byte, a_text = 6 if self.letters else self.version, 2 + LEAD_WORDS
        values = np.empty(a_byte * len(data) + len(sizes) * (a_text + CHUNK), np.uint32)
        scratch = np.empty(12 * (a_byte * longest + a_text), np.uint32)
        run = native_text.ngrams_job(self.in_cpp, data, offsets, CHUNK, scratch, values, sizes)
        return run, lambda _: (values[: sizes.sum()], sizes)
