"""Finds the texts that are near copies of each other, in linear time.

See docs/text-reference.md.

A grouping is an array that has, for each text, the index of the first text of its group. The Python
here defines the search, and runs where the C++ library is missing.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxnets.text._texts import Text, as_strings
from jaxnets.text._tokenizers import ngrams
from jaxnets_kernels import library, native_text

_WORD_BITS = 23  # a word's id is a hash, and in its lowest bit whether the word is a number
_SHORTEST_CODE = 6  # a word of this many bytes counts as a number if it has any digit
_PROBES = 4  # each text is compared with at most this many others
_FEWEST_SHARED, _MOST_CHANGED = 4, 3  # words


class Copies(NamedTuple):
    """Two groupings of the same texts, and a 64-bit key for each that is alike in every process."""

    exact: np.ndarray  # of the texts that differ only in case and spaces
    near: np.ndarray
    keys: np.ndarray  # ignoring punctuation and numbers too, except in a template
    in_templates: int  # the texts whose near copies are too many to be kept together


def keys_of(texts: Sequence[Text]) -> np.ndarray:
    """Returns `(texts, 2)`: the two values that `Copies.keys` may have for each text."""
    return _read(texts)[2]


def find_copies(texts: Sequence[Text], strata: np.ndarray | None = None) -> Copies:
    """Groups the near copies among `texts`. `strata` has each text's class, from 0 up."""
    ids, starts, keys = _read(texts)
    exact, loose = map(group_by, keys.T)
    by_numbers = _is_template(loose, exact, strata)
    loose = np.where(by_numbers, exact, loose)
    near = _merge_alike(ids, starts, loose.copy())
    by_words = _is_template(near, loose, strata)
    own_keys = np.where(by_numbers, keys[:, 0], keys[:, 1])
    near = np.where(by_words, loose, near)
    is_alone = near == exact
    return Copies(exact, near, own_keys, int((by_words | by_numbers & is_alone).sum()))


def group_by(keys: np.ndarray) -> np.ndarray:
    """Returns the grouping in which equal keys go together."""
    _, firsts, places = np.unique(keys, return_index=True, return_inverse=True)
    return firsts[places]


def _is_template(groups: np.ndarray, finer: np.ndarray, strata: np.ndarray | None) -> np.ndarray:
    """Returns whether each text's group is so much of a class, or of all, that it must be split.

    Such texts fill in a template, as new ones will. Kept together, they would leave nothing like
    them to train on, or nothing to test on. Each group of `finer` counts as one text.
    """
    firsts = np.flatnonzero(finer == np.arange(len(groups)))
    is_large = np.zeros(len(groups), bool)
    if np.bincount(groups[firsts]).max(initial=0) <= 8:
        return is_large
    for own in np.zeros(len(firsts), int), *([] if strata is None else [strata[firsts]]):
        cells, sizes = np.unique(own.astype(int) * len(groups) + groups[firsts], return_counts=True)
        totals = np.bincount(own)[cells // len(groups)]
        # The second bound spares a few copies that happen to be most of a small class.
        is_large[cells[(4 * sizes > totals) & (sizes**2 > 8 * totals)] % len(groups)] = True
    return is_large[groups]


def _read(texts: Sequence[Text]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the ids of each text's distinct words, end to end; their starts; and `keys_of`."""
    sizes, keys = np.zeros(len(texts) + 1, np.int64), np.empty((len(texts), 2), np.uint64)

    def job(folded: ngrams.Folded, first: int) -> ngrams.Job:
        data, offsets = folded[0], np.asarray(folded[1])
        count = len(offsets) - 1
        ids = np.empty(len(data) // 2 + count, np.uint32)
        outputs = ids, sizes[1 + first :][:count], keys[first:][:count]
        run: Any = functools.partial(_read_in_python, data, offsets, *outputs)
        if library.library():
            scratch = np.empty(6 * np.diff(offsets).max(initial=0) + 12, np.uint32)
            run = native_text.words_job(data, offsets, scratch, *outputs)
        return run, lambda _: ids[: outputs[1].sum()]

    ids = bytearray()
    for some in ngrams.Featurizer().map(as_strings(texts), job):
        ids += some.data
    return np.frombuffer(ids, np.uint32), sizes.cumsum(), keys


def _read_in_python(data: bytes, offsets: Any, ids: Any, sizes: Any, keys: Any) -> None:
    def mixed(items: list[int]) -> int:
        return functools.reduce(lambda key, a: (key ^ a) * ngrams.MIX & ngrams.MASK_64, items, 1)

    used = 0
    for i, (start, end) in enumerate(itertools.pairwise(offsets)):
        own, everything, plain = list[int](), list[int](), list[int]()
        for word, signs in ngrams.WORD_OR_SIGNS.findall(data[start:end].lower()):
            everything += signs
            if word:
                value, has_digit = ngrams.fnv1a(word), min(word) <= ord("9")
                is_number = word.isdigit() or (has_digit and len(word) >= _SHORTEST_CODE)
                everything.append(value)
                plain += [] if is_number else [value]
                own.append(ngrams.scramble(value) >> (33 - _WORD_BITS) << 1 | is_number)
        own = list(dict.fromkeys(own))
        ids[used : used + len(own)], sizes[i] = own, len(own)
        keys[i, 0], keys[i, 1] = mixed(everything), mixed(plain or everything)
        used += len(own)


def _merge_alike(ids: np.ndarray, starts: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Merges, in place, the groups of any two texts that are compared and found alike."""
    places = 1 << max(16, (16 * len(groups)).bit_length())
    if not library.library():
        return _merge_in_python(ids, starts, places, groups)
    native_text.merge_alike(ids, starts, places, groups)
    return groups


def _merge_in_python(ids: Any, starts: Any, places: int, groups: np.ndarray) -> np.ndarray:
    """Compares each text with the last ones that had its probes, its rarest pairs of neighbours.

    Two texts are alike if few of their words differ, or if they share 70% of their mean weight. A
    word weighs less the more texts have it, so a signature that many have counts for little.
    """

    def first_of_group(i: int) -> int:
        while groups[i] != i:
            groups[i] = groups[groups[i]]
            i = groups[i]
        return i

    texts, is_number = np.bincount(ids)[ids].clip(max=255), (ids & 1).astype(bool)
    word_weights = (texts > 1) * 65536 // texts // np.where(is_number, 4, 1)
    ranks = (texts * np.where(is_number, 16, 1)).astype(np.uint64)
    spans, weights, last = list(map(slice, starts[:-1], starts[1:])), [], dict[int, int]()
    for i, own in enumerate(spans):
        # A word that no other text has, such as a name, weighs two thirds of the text's others.
        is_common, weight = texts[own] > 1, word_weights[own].sum()
        unique = np.where(is_number[own], 1, 4)[~is_common].sum()
        weights.append(weight + weight * unique // (6 * max(is_common.sum(), 1)))

        words, rank = ids[own][is_common].astype(np.uint64), ranks[own][is_common]
        pairs = (words[:-1] << _WORD_BITS | words[1:]) * np.uint64(ngrams.MIX) >> 32
        for place in (np.sort(rank[:-1] * rank[1:] << 32 | pairs)[:_PROBES] % places).tolist():
            j, last[place] = last.get(place, i), i
            if j == i:
                continue
            is_shared = np.isin(ids[spans[j]], ids[own])
            shared, shared_weight = is_shared.sum(), word_weights[spans[j]][is_shared].sum()
            changed = max(len(is_common), len(is_shared)) - shared
            few_changed = changed <= _MOST_CHANGED and shared > _FEWEST_SHARED + changed
            is_alike = few_changed or 20 * shared_weight >= 7 * (weights[i] + weights[j])
            if is_alike and shared >= _FEWEST_SHARED:
                earlier, later = sorted(map(first_of_group, (i, j)))
                groups[later] = earlier
    return np.array([first_of_group(i) for i in range(len(groups))], groups.dtype)
