"""Version 1 of the featuriser. Saved models depend on these ids, so they never change."""

import hashlib

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from jaxnets.text import ngrams
from jaxnets.text.folding import fold
from jaxnets_kernels import _library
from tests.support import needs_native

CAFE = [24542, 317930, 643320, 375138, 786887, 226261, 739094]
A_B = [535321, 768693, 933669, 303438, 803426, 889185, 456914]
# fmt: off
GOLDEN = {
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


@pytest.mark.parametrize("language", ["Python", pytest.param("C++", marks=needs_native)])
def test_golden_ids(language, monkeypatch):
    if language == "Python":
        monkeypatch.setattr(_library, "library", lambda: None)
    else:
        monkeypatch.delattr(ngrams, "_in_python")
    monkeypatch.setattr(ngrams, "_TEXTS_A_CALL", 5)
    ids, mask = ngrams.HashedNgrams(1 << 20)(list(GOLDEN)).padded()
    assert {t: row[keep].tolist() for t, row, keep in zip(GOLDEN, ids, mask, strict=True)} == GOLDEN


def test_the_ids_follow_from_published_fnv_values():
    a, b, mix, size = 0xAF63DC4C8601EC8C, 0xAF63DF4C8601F1A5, 0x9E3779B97F4A7C15, 2**64
    hashes = [h % size for h in (a, ~a, a * mix, b, ~b, b * mix, a * mix + b)]
    assert [(h ^ h >> 32) * mix % size >> 44 for h in hashes] == GOLDEN["a b"]


@pytest.mark.slow
def test_every_code_point_folds_alike_on_every_python():
    digest = hashlib.sha256(b"".join(fold(chr(code)) + b"\xff" for code in range(0x110000)))
    assert digest.hexdigest() == "a5de9fe52c2af73683bcc7cab2a1eb993f9650c6f56088523496a3c9a4519e12"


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
    assert ngrams.reference_ids(fold(typed), 1 << 20) == ngrams.reference_ids(fold(plain), 1 << 20)


TEXTS = st.text(st.characters(exclude_categories=[])) | st.text("abcXY9 é東.\0", max_size=80)
# Distinct one-letter words give the most ids for their bytes.
DENSEST = " ".join("abcdefghijklmnopqrstuvwxyz0123456789")


@needs_native
@given(st.lists(TEXTS, max_size=5), st.sampled_from([1, 7, 8, 1000, 1 << 20]))
@example([DENSEST[:size] for size in range(len(DENSEST) + 1)], 1 << 20)
@example([DENSEST[:15]] * 50, 1 << 20)
@example([DENSEST], 2**31 - 1)
def test_cpp_equals_python(texts, buckets):
    folded = list(map(fold, texts))
    np.testing.assert_equal(ngrams._natively(folded, buckets), ngrams._in_python(folded, buckets))


@needs_native
def test_the_densest_texts_fit_the_buffer(monkeypatch):
    buffers = []

    def guarded(size, dtype):
        buffers.append(np.full(size + 64, -7, dtype))
        return buffers[-1][:size]

    for size in range(len(DENSEST) + 1):
        with monkeypatch.context() as patch:
            patch.setattr(np, "empty", guarded)
            ngrams._natively([DENSEST[:size].encode()], 1 << 20)
    assert buffers
    assert all((buffer[-64:] == -7).all() for buffer in buffers)
