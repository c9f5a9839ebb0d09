"""Prints a classifier's scores."""

import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any

from jaxnets._errors import printable

MOST_CLASSES_LISTED = 20
_WIDEST_CELL = 40


def shortened(text: str, length: int) -> str:
    text = printable(" ".join(text[: 10 * length].split()))
    return text if len(text) <= length else f"{text[: length - 3]}..."


def _columns_taken(text: str) -> int:
    wide = sum(unicodedata.east_asian_width(c) in "WF" for c in text)
    return len(text) + wide - sum(unicodedata.category(c) in ("Mn", "Cf") for c in text)


def _print_table(title: str, header: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
    cells = [[shortened(str(c), _WIDEST_CELL) for c in row] for row in [header, *rows]]
    widths = [max(map(_columns_taken, column)) for column in zip(*cells, strict=True)]
    print(f"\n{title}")
    for row in cells:
        pads = [" " * (width - _columns_taken(c)) for c, width in zip(row, widths, strict=True)]
        print("  ".join(["", row[0] + pads[0], *map(str.__add__, pads[1:], row[1:])]))


def headline(title: str, scores: Mapping[str, Any]) -> str:
    return (
        f"{title}: {scores['test_accuracy']:.2%} (macro F1 {scores['test_macro_f1']:.2%}) "
        f"on {scores['test_examples']:,} rows"
    )


def print_by_class(scores: Mapping[str, Any]) -> None:
    """From what `metrics.score` gave. With many classes, only what most needs a look."""
    classes, title = list(scores["classes"].items()), "By class"
    if many := len(classes) > MOST_CLASSES_LISTED:
        tested = sorted((c for c in classes if c[1]["examples"]), key=lambda c: c[1]["f1"])
        title = f"The weakest of {len(classes):,} classes"
        classes = tested[:MOST_CLASSES_LISTED]
    rows = [
        [name, *(f"{of[key]:.1%}" for key in ("precision", "recall", "f1")), of["examples"]]
        for name, of in classes
    ]
    _print_table(title, ["", "precision", "recall", "F1", "rows"], rows)
    if not many:
        _print_confusion(list(scores["classes"]), scores["confusion"])
    elif mistakes := [list(mistake.values()) for mistake in scores["commonest_mistakes"]]:
        _print_table("Commonest mistakes", ["true", "predicted", "rows"], mistakes)


def _print_confusion(classes: list[str], confusion: list[list[int]]) -> None:
    across = down = classes
    if len("  ".join(classes)) > 60:  # too wide for a terminal, so the columns go by number
        across = [str(number) for number in range(1, len(classes) + 1)]
        down = [f"{number} {name}" for number, name in zip(across, classes, strict=True)]
    rows = [[name, *row] for name, row in zip(down, confusion, strict=True)]
    _print_table("Confusion matrix (true class down, predicted across)", ["", *across], rows)
