"""Checks the texts that a user passes. A text is a string, or a pair of them."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

Text = str | tuple[str, str]


def as_list(name: str, values: Any) -> list[Any]:
    if type(values) is list:
        return values
    if isinstance(values, str | bytes):
        raise TypeError(f"{name}: expected several, got one string; put it in a list")
    if isinstance(values, Mapping):  # iterating would give its keys
        raise TypeError(f"{name}: expected a list, got a dict; pass a list of the {name} in it")
    if isinstance(values, set | frozenset):
        raise TypeError(f"{name}: expected a list, got a set, which has no order; pass a list")
    if len(shape := getattr(values, "shape", (0,))) != 1:  # a data frame would give its headings
        remedy = "; for pairs, pass list(zip(a, b))" * (name == "texts" and shape[1:] == (2,))
        raise TypeError(f"{name}: expected one column, got the shape {shape}{remedy}")
    for method in "tolist", "to_pylist":  # NumPy's, pandas' or Arrow's scalars to Python's
        if hasattr(values, method):
            return getattr(values, method)()
    return list(values)


def as_texts(texts: Iterable[Any], pairs: bool | None = False) -> list[Any]:
    """Returns a list of strings, or with `pairs` of tuples. With None, the first text decides."""
    texts = as_list("texts", texts)
    if pairs or (pairs is None and texts and _is_pair(texts[0])):
        for i, pair in enumerate(texts):
            if not _is_pair(pair):
                raise TypeError(
                    f"texts: expected pairs of strings, got {pair!r:.40} at position {i}; "
                    "pass a list such as [(first, second)]"
                )
        return list(map(tuple, texts))
    for i, text in enumerate(texts):
        if not isinstance(text, str):
            remedy = 'leave such rows out, or give "" for a missing text'
            if _is_pair(text):
                remedy = "only a model that was fitted on pairs reads them"
            raise TypeError(f"texts: expected strings, got {text!r:.40} at position {i}; {remedy}")
    return texts


def _is_pair(text: Any) -> bool:
    is_vector = isinstance(text, np.ndarray) and text.ndim == 1
    is_sequence = is_vector or isinstance(text, tuple | list)
    return is_sequence and len(text) == 2 and isinstance(text[0], str) and isinstance(text[1], str)


def are_pairs(texts: Sequence[Text]) -> bool:
    return bool(texts) and type(texts[0]) is tuple


def halves(text: Text) -> tuple[str, ...]:
    return (text,) if isinstance(text, str) else text


def each_half(texts: Sequence[Any]) -> Sequence[str]:
    """Returns the strings of all the pairs in turn. Single texts stay as they are."""
    return [half for pair in texts for half in pair] if are_pairs(texts) else texts


def as_strings(texts: Sequence[Any]) -> Sequence[str]:
    """Joins each pair into one string. Single texts stay as they are."""
    return list(map("\n".join, texts)) if are_pairs(texts) else texts
