"""`jaxnets predict RUN`: texts in, and a line out for each."""

import argparse
import json
import sys
from collections.abc import Callable
from pathlib import Path

from jaxnets._errors import printable
from jaxnets.text import Classifier
from jaxnets.text import _runs as runs
from jaxnets.text._reading.columns import Columns
from jaxnets.text._reading.options import Reading
from jaxnets.text._reading.streaming import feed_texts

_MOST_TEXTS, _MOST_PROBABILITIES = 16_384, 1 << 19  # at once


def columns_of_run(folder: Path) -> Columns:
    """Those that it was trained on, if it says. They are only a hint."""
    try:
        saved = json.loads((folder / runs.METRICS).read_bytes())["columns"]
        return Columns(list(saved["text"]), saved["label"], saved["width"])
    except (OSError, ValueError, LookupError, TypeError):
        return Columns()


def _printer(classifier: Classifier, as_json: bool) -> Callable[[list[str]], None]:
    classes = classifier.classes
    shown = list(map(printable, classes))

    def as_object(row: list[float], best: int) -> str:
        each = dict(zip(classes, row, strict=True))
        return json.dumps({"label": classes[best], "probability": row[best], "probabilities": each})

    def write(texts: list[str]) -> None:
        found = classifier.probabilities(texts)
        best = found.argmax(-1).tolist()
        if as_json:
            lines = map(as_object, found.astype(float).round(6).tolist(), best)
        else:
            lines = map("{}\t{:.4f}".format, (shown[i] for i in best), found.max(-1).tolist())
        sys.stdout.write("\n".join(lines) + "\n")
        sys.stdout.flush()

    return write


def predict_texts(options: argparse.Namespace) -> None:
    classifier = Classifier.load(options.run)
    write = _printer(classifier, options.json)
    if options.input is None:
        write(options.texts)
        return
    most = min(_MOST_TEXTS, _MOST_PROBABILITIES // len(classifier.classes))
    how = Reading(Columns(options.text), options.encoding, options.header, options.lines)
    feed_texts(options.input, write, most, how, columns_of_run(Path(options.run)))
