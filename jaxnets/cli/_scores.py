"""Prints the scores of a classifier or a regressor."""

import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any

from jaxnets._errors import printable

MOST_CLASSES_LISTED = 20
_WIDEST_CELL = 40


def shortened(text: str, length: int) -> str:
    text = printable(" ".join(text[: 10 * length].split()))
    return text if len(text) <= length else f"{text[: length - 3]}..."


def _display_width(text: str) -> int:
    wide = sum(unicodedata.east_asian_width(c) in "WF" for c in text)
    return len(text) + wide - sum(unicodedata.category(c) in ("Mn", "Cf") for c in text)


def _print_table(title: str, header: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
    cells = [[shortened(str(c), _WIDEST_CELL) for c in row] for row in [header, *rows]]
    widths = [max(map(_display_width, column)) for column in zip(*cells, strict=True)]
    print(f"\n{title}")
    for row in cells:
        pads = [" " * (width - _display_width(c)) for c, width in zip(row, widths, strict=True)]
        print("  ".join(["", row[0] + pads[0], *map(str.__add__, pads[1:], row[1:])]))


def headline(title: str, scores: Mapping[str, Any]) -> str:
    """The first line of a report, such as "Test accuracy: ..." where `title` is "Test"."""
    if "test_pearson" in scores:
        main = f"mean absolute error: {scores['test_mean_absolute_error']:.4g}"
        details = "no correlation, as the scores or the answers are all equal"
        if scores["test_pearson"] is not None:
            details = (
                f"correlation {scores['test_pearson']:.3f}, of ranks {scores['test_spearman']:.3f}"
            )
    elif "test_micro_f1" in scores:
        main = f"micro F1: {scores['test_micro_f1']:.2%}"
        details = f"macro F1 {scores['test_macro_f1']:.2%}"
        details += f", precision at 1 {scores['test_precision_at_1']:.2%}"
    else:
        main = f"accuracy: {scores['test_accuracy']:.2%}"
        details = f"macro F1 {scores['test_macro_f1']:.2%}"
    main = f"{title} {main}" if title else main[0].upper() + main[1:]
    return f"{main} ({details}) on {scores['test_examples']:,} rows"


def print_details(scores: Mapping[str, Any]) -> None:
    """Prints all that follows the headline, beginning with its interval and its baseline."""
    if "test_pearson" in scores:
        _print_error_context(scores)
        return
    _print_context(scores)
    print_by_class(scores)
    rows = [
        [least, f"{answered:.1%}", "" if accuracy is None else f"{accuracy:.1%}"]
        for least, answered, accuracy in map(dict.values, scores["by_confidence"])
    ]
    right = "precision at 1" if "test_micro_f1" in scores else "accuracy"
    _print_table("With --min-confidence", ["", "answered", right], rows)


def _print_error_context(scores: Mapping[str, Any]) -> None:
    if scores["test_interval"] is None:
        print("One test text gives no interval and no baseline.")
        return
    (low, high), baseline, verdict = scores["test_interval"], scores["test_baseline"], ""
    print(f"The 95% interval of the error is {low:.4g} to {high:.4g}.")
    if high >= baseline:
        is_worse = scores["test_mean_absolute_error"] > baseline
        verdict = f" The model is {'worse than' if is_worse else 'not clearly better than'} that."
    print(f"Baseline: always guessing the mean has an error of {baseline:.4g}.{verdict}")


def _print_context(scores: Mapping[str, Any]) -> None:
    key = "test_precision_at_1" if "test_micro_f1" in scores else "test_accuracy"
    name, (low, high) = key.removeprefix("test_").replace("_", " "), scores["test_interval"]
    print(
        f"The 95% interval of the {name} is {low:.1%} to {high:.1%}, "
        f"and the mean confidence is {scores['test_confidence']:.1%}."
    )
    verdict = ""
    if low <= (baseline := scores["test_baseline"]):
        how = "worse than" if scores[key] < baseline else "not clearly better than"
        verdict = f" The model is {how} that."
    print(f"Baseline: always guessing the commonest class gets {baseline:.1%}.{verdict}")


def print_by_class(scores: Mapping[str, Any]) -> None:
    """Prints each class's scores and the confusions; with many classes, only the worst."""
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
    if "commonest_mistakes" not in scores:  # a multi-label task has no confusion matrix
        return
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
