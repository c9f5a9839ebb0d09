"""`jaxnets predict RUN`: texts in, and a line out for each."""

import argparse
import json
import sys
from collections.abc import Callable
from pathlib import Path

from jaxnets._errors import printable
from jaxnets.text import Classifier

_MOST_TEXTS, _MOST_PROBABILITIES = 16_384, 1 << 19  # at once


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
    classifier = Classifier.load(options.run, int8=options.int8, precision=options.precision)
    write = _printer(classifier, options.json)
    if options.input is None:
        write(options.texts)
        return
    from jaxnets.cli._reading import columns_of_run, reading
    from jaxnets.text._reading import feed_texts

    most = min(_MOST_TEXTS, _MOST_PROBABILITIES // len(classifier.classes))
    feed_texts(options.input, write, most, reading(options), columns_of_run(Path(options.run)))
