"""Folds text outside ASCII so that the featuriser can split it at ASCII separators alone.

The result is part of the saved format, so it must not change with Python's version of Unicode.
Characters are therefore judged by Unicode 3.2, which every Python carries, and by fixed ranges.
"""

from collections.abc import Callable, Mapping
from unicodedata import ucd_3_2_0 as unicode

# Each of these characters is a word of its own, so that runs of words are n-grams of characters.
_SOLITARY = (
    (0x0E00, 0x0FFF),  # Thai, Lao, Tibetan
    (0x1000, 0x109F),  # Myanmar
    (0x1780, 0x17FF),  # Khmer
    (0x2190, 0x2BFF),  # arrows, symbols, dingbats
    (0x3040, 0x312F),  # kana, bopomofo
    (0x3400, 0x9FFF),  # Han
    (0x1F000, 0x1FAFF),  # emoji
    (0x20000, 0x3FFFF),  # more Han
)
# CJK and full-width punctuation is kept, since it shows where phrases end in text without spaces.
_WIDE_MARKS = (*range(0x3001, 0x3040), 0x30FB, *range(0xFF01, 0xFF66))
_VARIATION_SELECTORS = range(0xFE00, 0xFE10)
_ZERO_WIDTH_SPACE = 0x200B
_DOTTED_I = "i\N{COMBINING DOT ABOVE}"


def _classify(char: str) -> str:
    """Returns a character's replacement: nothing, a space, a word of its own, or itself."""
    code, category = ord(char), unicode.category(char)
    if category == "Cf" or code in _VARIATION_SELECTORS or char == "\N{SOFT HYPHEN}":
        return ""
    if category[0] in "PZ" or category in ("Cc", "Cs", "Sk") or code == _ZERO_WIDTH_SPACE:
        return " "
    if category[0] == "S" or any(low <= code <= high for low, high in _SOLITARY):
        return f" {char} "
    return char


# From version 3, punctuation is a feature. Typographic marks count as their ASCII equivalents.
_PLAIN_SIGNS = {
    "'": (*range(0x2018, 0x201C), 0x2032),
    '"': (*range(0x201C, 0x2020), 0xAB, 0xBB, 0x2039, 0x203A),
    "-": (*range(0x2010, 0x2016), 0x2212),
}


def _classify_with_signs(char: str) -> str:
    if char.isascii():
        return char
    usual = _classify(char)
    return f" {char} " if usual and unicode.category(char)[0] == "P" else usual


class _Table(dict[int, str]):
    """A table for `str.translate` that works out each character's entry on first use."""

    def __init__(self, classify: Callable[[str], str], fixed: Mapping[int, str]) -> None:
        super().__init__(fixed)
        self._classify = classify

    def __missing__(self, code: int) -> str:
        folded = self[code] = self.compute(code)
        return folded

    def compute(self, code: int) -> str:
        """Returns a character's entry without keeping it."""
        if code in self:
            return self[code]
        char = chr(code)
        if unicode.category(char) != "Cn":  # a character keeps its case folding in later versions
            # Decomposing, unlike composing, works one character at a time.
            char = unicode.normalize("NFKD", unicode.normalize("NFKD", char).casefold())
        return "".join(map(self._classify, char))


_WIDE = {c: f" {chr(c)} " for c in _WIDE_MARKS if unicode.category(chr(c))[0] == "P"}
_PLAIN = {code: plain for plain, codes in _PLAIN_SIGNS.items() for code in codes}
TABLES = {
    1: _Table(_classify, {}),
    2: _Table(_classify, _WIDE),
    # Turkish pairs I with a dotless letter and i with a dotted capital, so all four count as i.
    3: _Table(_classify_with_signs, _WIDE | _PLAIN | {0x131: "i"}),
}


def fold(text: str, version: int) -> bytes:
    """Normalises `text` to UTF-8 in which every byte above 127 belongs to a word.

    A non-ASCII punctuation mark that is kept becomes a word of its own.
    """
    if text.isascii():
        return text.encode()
    folded = text.translate(TABLES[version])
    return (folded.replace(_DOTTED_I, "i") if version > 2 else folded).encode()


def origins(text: str, version: int) -> list[int]:
    """Returns, for each byte of `fold(text, version)`, the index of its character in `text`."""
    found, before, is_ascii = list[int](), "", text.isascii()
    for i, char in enumerate(text):
        for folded in char if is_ascii else TABLES[version][ord(char)]:
            if version < 3 or before + folded != _DOTTED_I:
                found += [i] * len(folded.encode())
            before = folded
    return found
