"""Says whether a pretrained encoder is likely to do better than `bag`, and which."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from jaxnets.text._recipes.options import MULTILINGUAL

_FEW_ROWS = 5000
_GOOD_ENOUGH = 0.95  # a score above this has no room for several more points
_ENOUGH_TESTS = 100  # rows; fewer cannot show that there is nothing to learn
_LONG_TEXT = 1500  # characters; an encoder is slow on longer texts
_SAMPLE = 500
_ENGLISH = frozenset(
    re.split(
        " ",
        "a an and are at be but by can do does for from has have how i in is it me my not of on "
        "or that the this to was what when where which who why will with you your",
    )
)
# Those words are a quarter to a half of English prose, and a few are words of other languages too.
_ENGLISH_SHARE = 0.17
_SIGNS_AND_DIGITS = re.compile(r"[!-@\[-`{-~]")
_MOST_SIGNS_AND_DIGITS = 0.2  # of the characters of prose; codes, logs and programs have more


def advise(
    options: Mapping[str, Any], texts: Sequence[str], scores: Mapping[str, Any] | None
) -> str | None:
    """Returns a sentence for a run with these `options`, training `texts` and test `scores`."""
    if options.get("model") != "bag" or options.get("max_size") or len(texts) >= _FEW_ROWS:
        return None
    if scores and not _has_room(scores):
        return None
    sample = texts[:: len(texts) // _SAMPLE + 1]
    whole = " ".join(text[: 2 * _LONG_TEXT] for text in sample).lower()
    if len(whole) > _LONG_TEXT * len(sample) or not _is_prose(whole, len(sample)):
        return None
    words = re.findall(r"[^\W\d_]+", whole)
    # In a script without spaces, a run of letters is a whole phrase.
    count = sum(1 if word.isascii() else 1 + len(word) // 8 for word in words)
    if sum(map(_ENGLISH.__contains__, words)) > _ENGLISH_SHARE * count:
        return "On so few rows, --model embed is usually several points more accurate."
    return f"On so few rows, --model embed --pretrained {MULTILINGUAL} may be more accurate."


def _has_room(scores: Mapping[str, Any]) -> bool:
    """False for a score that is nearly perfect, or that many rows show to be that of guessing."""
    if "test_pearson" in scores:
        return (scores["test_pearson"] or 0) < _GOOD_ENOUGH
    is_guessing = scores["test_interval"][0] <= scores["test_baseline"]
    if is_guessing and scores["test_examples"] >= _ENOUGH_TESTS:
        return False
    return scores.get("test_micro_f1", scores["test_accuracy"]) < _GOOD_ENOUGH


def _is_prose(whole: str, texts: int) -> bool:
    has_no_spaces = len(whole.encode(errors="replace")) > 2 * len(whole)  # as Chinese and Thai
    has_phrases = has_no_spaces or len(whole.split()) >= 2 * texts
    signs = len(_SIGNS_AND_DIGITS.findall(whole))
    return has_phrases and signs < _MOST_SIGNS_AND_DIGITS * len(whole)
