"""The featuriser. Saved models depend on these ids, so they never change."""

import collections
import hashlib
import itertools
import string

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from jaxnets.text._tokenizers import ngrams
from jaxnets.text._tokenizers.features import Buckets, Vocabulary
from jaxnets.text._tokenizers.ngrams import Featurizer
from jaxnets.text._tokenizers.normalize import fold
from jaxnets_kernels.native import library
from tests.support import needs_native

CAFE = [24542, 317930, 643320, 375138, 786887, 226261, 739094]
A_B = [535321, 768693, 933669, 303438, 803426, 889185, 456914]
# fmt: off
VERSION_1 = {
    "": [],
    " ... ": [],
    "Oil": [504512, 706815, 189399],
    "Oil prices RISE, 2004!": [
        504512, 706815, 189399, 278815, 568510, 81453, 853627, 552156, 77084, 250241, 80328,
        617992, 705735, 649999, 167003,
    ],
    "one two three four five six seven eight nine": [
        723543, 404269, 814218, 519336, 725523, 454839, 766405, 730700, 361571, 626384, 603649,
        587672, 242400, 817597, 346357, 213114, 347062, 245928, 1037505, 303314, 965241, 974798,
        540218, 60620, 702855, 982870, 713716, 612397, 389652, 420800, 453231, 146526, 895162,
        245583,
    ],
    "caf\xe9 na\xefvet\xe9": CAFE,
    "CAFE\u0301 nai\u0308vete\u0301": CAFE,
    "Straße": [226297, 301623, 1003227],
    "Привет": [94959, 437959, 60617],
    "東京都": [
        994385, 842007, 345822, 984371, 355981, 497963, 868491, 845886, 125227, 154711, 748266,
    ],
    "👍🏽\u2764\ufe0f": [
        82620, 412050, 23843, 561889, 242817, 456621, 748595, 913629, 122924, 103899, 162853,
    ],
    "a b": A_B,
    "a\ud800b": A_B,
    "a\0b": A_B,
    # New in Unicode 15 and 16: emoji, a letter that decomposes, and capitals.
    "\U0001fae8\U0001fae9": [956647, 91784, 678778, 226704, 1020596, 291076, 694384],
    "\U0001e030\U0001e4d0": [268253, 60843, 261979],
    "\ua7cb\U00010d50": [918585, 586649, 1019509],
}
# fmt: on


FEATURIZERS = Featurizer(2), Featurizer(3), Featurizer(3, letters=True)


def learn(texts, most, featurizer=FEATURIZERS[1]):
    return Vocabulary.learn(featurizer, texts, most).features


def rows(tokenizer, texts):
    ids, mask = tokenizer(texts).padded()
    return [row[keep].tolist() for row, keep in zip(ids, mask, strict=True)]


@pytest.fixture(params=["Python", pytest.param("C++", marks=needs_native)])
def _each_language(request, monkeypatch):
    if request.param == "Python":
        monkeypatch.setattr(library, "library", lambda: None)
    else:
        monkeypatch.delattr(Featurizer, "_in_python")
    monkeypatch.setattr(ngrams, "_TEXTS_A_CALL", 5)
    monkeypatch.setattr(ngrams, "usable_cores", lambda: 3)


def test_golden_ids_of_version_1():
    assert rows(Buckets(1 << 20), list(VERSION_1)) == list(VERSION_1.values())


@pytest.mark.usefixtures("_each_language")
def test_golden_ids():
    ids, sizes = Featurizer(2)([*VERSION_1, "東京都の株、ราคา up。"])
    assert hashlib.sha256(ids.astype("<u4").tobytes()).hexdigest()[:16] == "e6f4631f50c3c6f8"
    # Three words' three features, and the runs of 2, 3 and 4 among them and the two edges.
    assert sizes[list(VERSION_1).index("東京都")] == 3 * 3 + 4 + 3 + 2


@pytest.mark.usefixtures("_each_language")
def test_golden_ids_of_version_3():
    texts = [*VERSION_1, "東京都の株、ราคา up。", "¿İYİ? c++ :-) a1 42 «ışık»"]
    ids = np.concatenate([featurizer(texts)[0] for featurizer in FEATURIZERS[1:]])
    assert hashlib.sha256(ids.astype("<u4").tobytes()).hexdigest()[:16] == "dea2bfe936140b7a"
    # A word's 3 features and its shape; 2 letters, and 3, 2 and 1 runs of 2, 3 and 4; 3 signs.
    assert FEATURIZERS[2](["a1 :)"])[1] == [3 + 1 + 2 + 3 + 2 + 1 + 3]


def test_the_ids_follow_from_published_fnv_values():
    a, b, mix, size = 0xAF63DC4C8601EC8C, 0xAF63DF4C8601F1A5, 0x9E3779B97F4A7C15, 2**64
    features = [(a, 0), (a, 1), (a, 2), (b, 0), (b, 1), (b, 2), ((a * mix + b) % size, 3)]
    expected = [((h ^ h >> 32) * mix % size >> 34) * 4 + kind for h, kind in features]
    assert Featurizer(2)(["a b"])[0].tolist() == expected


@pytest.mark.usefixtures("_each_language")
def test_repeats_count_by_their_logarithm_and_new_features_not_at_all():
    features = learn(["so"], 100)
    found = rows(features, ["new " * 8 + "so " * count for count in range(10)])
    assert [len(row) / 2 for row in found] == [0, 1, 2, 2, 3, 3, 3, 3, 4, 4]


@pytest.mark.usefixtures("_each_language")
@pytest.mark.parametrize("featurizer", FEATURIZERS)
@pytest.mark.parametrize("count", [0, 1, 6, 400])
def test_features_are_counted_once_for_each_text(featurizer, count):
    words = np.random.default_rng(0).zipf(1.2, (count, 12))
    texts = [" ".join(f"w{word}" for word in row[: i % 13]) for i, row in enumerate(words)]
    each = (i for text in texts for i in {*featurizer.occurrences(text.encode())})
    ids, counts = learn(texts[:2], 5, featurizer).featurizer.count(texts)
    assert [*zip(ids, counts, strict=True)] == sorted(collections.Counter(each).items())


@needs_native
def test_counting_ids_that_collide_at_the_ends_of_the_table():
    low, high = np.arange(50, dtype=np.uint32), ~np.arange(50, dtype=np.uint32)
    parts = [high, low[:0], low, high[::2], low[:1], np.tile(high[:3], 500)]
    expected = np.unique(np.concatenate(parts), return_counts=True)
    np.testing.assert_equal(ngrams.tally(parts), expected)


def test_what_is_kept():
    texts = ["a b", "a b", "a c", "d"]
    ids = {
        text: set(Featurizer().occurrences(text.encode()))
        for text in ("a", "b", "a b", "a c", "c", "d")
    }
    kept = set(learn(texts, 100).ids.tolist())
    assert kept == ids["a b"] | ids["c"] | ids["d"]  # and not the pair that occurs once
    words = {i for i in ids["a b"] if i % 8 == ngrams.WORD}
    assert set(learn(texts, 4).ids.tolist()) == words | ids["a"]
    assert rows(learn(["", " "], 100), ["a"]) == [[]]


@pytest.mark.slow
def test_every_code_point_folds_alike_on_every_python():
    digest = hashlib.sha256(b"".join(fold(chr(code), 1) + b"\xff" for code in range(0x110000)))
    assert digest.hexdigest() == "a5de9fe52c2af73683bcc7cab2a1eb993f9650c6f56088523496a3c9a4519e12"
    digest = hashlib.sha256(b"".join(fold(chr(code), 3) + b"\xff" for code in range(0x110000)))
    assert digest.hexdigest()[:16] == "4ebca5fca09f0b02"


@pytest.mark.parametrize(
    ("typed", "plain"),
    [
        ("it’s “new” — now", 'it\'s "new" - now'),
        ("no\xa0break  here", "no break here"),
        ("\ufeffso\xadft ﬁle", "soft file"),
        ("ＦＵＬＬ１", "full1"),
        ("ΟΔΟΣ", "οδος"),
    ],
)
def test_typography_does_not_change_the_ids(typed, plain):
    for featurizer in FEATURIZERS:
        np.testing.assert_equal(featurizer([typed]), featurizer([plain]))


TEXTS = st.text(st.characters(exclude_categories=[])) | st.text("abcXY9 é東.:_\0", max_size=80)
# Distinct one-letter words give the most ids for their bytes.
DENSEST = " ".join("abcdefghijklmnopqrstuvwxyz0123456789")


@needs_native
@given(st.lists(TEXTS, max_size=5), st.sampled_from([1, 7, 8, 1000]))
@example([DENSEST[:size] for size in range(len(DENSEST) + 1)], 1000)
@example([DENSEST[:15]] * 50, 1000)
def test_cpp_equals_python(texts, most):
    for raw in FEATURIZERS:
        for each in raw, learn(texts[:-1], most, raw).featurizer:
            np.testing.assert_equal(each(texts), each._in_python(*raw.fold(texts)))


@needs_native
def test_the_densest_texts_fit_the_buffer(monkeypatch):
    buffers = []

    def guarded(size, dtype):
        buffers.append(np.full(size + 64, 777, dtype))
        return buffers[-1][:size]

    jamo = " ".join(map(chr, range(0x1100, 0x1124)))  # solitary, with one space between
    texts = DENSEST, jamo, string.punctuation, DENSEST.replace(" ", "."), "a1-b2-c3-d4-e5-" * 5
    for text, size, raw in itertools.product(texts, range(len(DENSEST) + 1), FEATURIZERS):
        featurizer = learn([text] * 2, 1000, raw).featurizer
        with monkeypatch.context() as patch:
            patch.setattr(np, "empty", guarded)
            featurizer([text[:size]])
    assert buffers
    assert all((buffer[-64:] == 777).all() for buffer in buffers)
