"""Model-written texts whose answers are known by construction."""

import numpy as np

WORTH = {"superb": 2, "good": 1, "poor": -1, "awful": -2}
NOUNS = ["room", "view", "meal", "staff", "pool", "bed", "bar", "garden", "lift", "desk", "towel"]


def reviews(count, seed=0):
    """Each has two opinions, and its score is 3 plus half of what they are worth."""
    random = np.random.default_rng(seed)
    words, nouns = random.choice(list(WORTH), (count, 2)), random.choice(NOUNS, (count, 3))
    texts = [
        f"{a} {x} and {b} {y} by the {z}" for (a, b), (x, y, z) in zip(words, nouns, strict=True)
    ]
    return texts, [3 + (WORTH[a] + WORTH[b]) / 2 for a, b in words]


def matches(count, seed=0):
    """Pairs that share most of their words, or none. Another seed gives words that are all new."""
    random, pairs = np.random.default_rng(seed), []
    for i in range(count):
        words = ["".join(random.choice(list("abcdefghijklmnop"), 7)) for _ in range(10)]
        second = [*random.permutation(words[:5])[:4], words[5]] if i % 2 else words[5:]
        pairs.append((" ".join(words[:5]), " ".join(second)))
    return pairs, [bool(i % 2) for i in range(count)]


def letters(count, seed=0):
    """Pairs in the words of the tiny BERT, labelled by the text that has the word `a`."""
    random, pairs = np.random.default_rng(seed), []
    for i in range(count):
        halves = [list(random.choice(list("bcdefghijk"), random.integers(1, 3))) for _ in range(2)]
        halves[i % 2].insert(random.integers(2), "a")
        pairs.append(tuple(map(" ".join, halves)))
    return pairs, [i % 2 for i in range(count)]


def unicode_texts(count, seed=0):
    """Characters from all the planes, among those that the featuriser treats specially."""
    random = np.random.default_rng(seed)
    special = [
        *map(ord, "iIıİ\u0307\u0307ßẞſﬁ½㍿가힣ก日本。、“’—\u00ad\u200b\ufe0f\U0001f600\0\n  ..?a9")
    ]

    def text():
        tops = random.choice(
            [0x80, 0x80, 0x600, 0x3400, 0x10000, 0x30000, 0x110000], random.integers(40)
        )
        codes = np.where(
            random.random(len(tops)) < 0.4, random.choice(special, len(tops)), random.integers(tops)
        )
        return "".join(map(chr, codes))

    return [text() for _ in range(count)]
