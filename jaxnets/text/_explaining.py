"""Divides a model's answer among the pieces of a text. See docs/serving.md."""

import collections
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from jaxnets.text._logits import BagArrays
from jaxnets.text._texts import Text, halves
from jaxnets.text._tokenizers import ngrams, pairs
from jaxnets.text._tokenizers.normalize import fold, origins

MOST_REMOVALS = 100  # for one text; each costs a prediction
Shares = dict[str, float]  # by piece; the repeats of a piece share an entry
Span = tuple[int, int]


def _tokens(text: str, version: int) -> list[Span]:
    """Returns where in `text` each of the featuriser's tokens starts and ends."""
    text = text[: ngrams.MOST_CHARACTERS]
    places = origins(text, version)
    found = ngrams.WORD_OR_SIGNS.finditer(fold(text, version).lower())
    return [(places[match.start()], places[match.end() - 1] + 1) for match in found]


def _occurrences(text: str, featurizer: ngrams.Featurizer) -> dict[int, list[list[str]]]:
    """Returns, for each of a text's n-grams, the pieces that each of its occurrences is made of."""
    pieces = [text[start:end] for start, end in _tokens(text, featurizer.version)]
    found = collections.defaultdict[int, list[list[str]]](list)
    for feature, tokens in featurizer.located(featurizer.fold([text])[0]):
        found[feature].append([pieces[i] for i in tokens])
    return found


def _features(text: Text, featurizer: ngrams.Featurizer) -> Iterator[tuple[int, int, list[Any]]]:
    """Yields each feature's id, how many times it counts, and its occurrences."""
    if isinstance(text, str):
        found = _occurrences(text, featurizer)
        yield from ((feature, len(own).bit_length(), own) for feature, own in found.items())
        return
    first, second = (_occurrences(half, featurizer) for half in text)
    ids = list(first | second)
    sides = [pairs.FIRST * (i in first) + pairs.SECOND * (i in second) for i in ids]
    counts, by_side = np.zeros((8, 4), int), collections.defaultdict[Any, list[Any]](list)
    features = pairs.with_side(np.array(ids, np.uint32), sides).tolist()
    for ngram, side, feature in zip(ids, sides, features, strict=True):
        yield feature, 1, (own := first.get(ngram, []) + second.get(ngram, []))
        counts[featurizer.kinds(ngram), side] += 1
        by_side[featurizer.kinds(ngram), side] += own
    which = np.nonzero(np.arange(pairs.STEPS) < pairs.steps_begun(counts)[..., None])
    for kind, side, feature in zip(*which[:2], pairs.overlaps(*which).tolist(), strict=True):
        yield feature, 1, by_side[kind, side]


def of_bag(
    text: Text, featurizer: ngrams.Featurizer, bag: BagArrays, evidence: Callable[[Any], Any]
) -> Shares:
    """Divides each feature's term of the logits equally among its occurrences, and their pieces.

    So the shares add up to the `evidence` of the logits, less that of the bias.
    """
    features = list(_features(text, featurizer))
    rows = featurizer.rows(np.array([feature for feature, _, _ in features], np.uint32))
    times = np.array([times for _, times, _ in features]) * (rows >= 0)
    idf = bag.idf[rows].astype(float)
    known = times @ idf**2
    whole = known + times @ (idf == 0) * bag.unknown_weight**2
    factor = max((known / whole) ** 0.5, bag.least_familiarity) / known**0.5 if known else 0
    terms = factor * times * idf * evidence(bag.table[rows])
    shares = collections.defaultdict[str, float](float)
    for (_, _, occurrences), term in zip(features, terms.tolist(), strict=True):
        for pieces in occurrences:
            for piece in pieces:
                shares[piece] += term / len(occurrences) / len(pieces)
    return shares


def by_removal(text: Text, evidence: Callable[[list[Text]], np.ndarray]) -> Shares:
    """Gives each piece the `evidence` that is lost when all its occurrences are removed.

    In a long text, a piece is a run of neighbouring tokens, so that there are not too many.
    """
    parts = halves(text)
    spans = [list(dict.fromkeys(_tokens(part, ngrams.VERSION))) for part in parts]
    size = -(-sum(map(len, spans)) // MOST_REMOVALS) or 1
    places = collections.defaultdict[str, list[list[Span]]](lambda: [[] for _ in parts])
    for i, own in enumerate(spans):
        for first in range(0, len(own), size):
            start, end = own[first][0], own[first : first + size][-1][1]
            places[parts[i][start:end]][i].append((start, end))

    def without(part: str, removed: list[Span]) -> str:
        edges = [0, *itertools.chain.from_iterable(removed), len(part)]
        kept = [part[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True)]
        # Some tokenizers would make a token of two spaces in a row.
        return kept[0] + "".join(
            own.removeprefix(" ") if before[-1:] in ("", " ") else own
            for before, own in itertools.pairwise(kept)
        )

    shorter: list[Any] = [tuple(map(without, parts, own)) for own in places.values()]
    whole, *rest = evidence([text, *(own if own[1:] else own[0] for own in shorter)]).tolist()
    return {piece: whole - own for piece, own in zip(places, rest, strict=True)}
