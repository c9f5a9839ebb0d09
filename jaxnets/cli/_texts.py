"""`jaxnets predict RUN`: texts in, and a line out for each."""

import argparse
import json
import sys
from collections.abc import Callable, Iterable
from pathlib import Path

from jaxnets._errors import printable
from jaxnets.text import Classifier
from jaxnets.text._classifier import check_limits

_MOST_TEXTS, _MOST_PROBABILITIES = 16_384, 1 << 19  # at once


def _printer(classifier: Classifier, options: argparse.Namespace) -> Callable[[list[str]], None]:
    classes, limits = classifier.classes, (options.top, options.threshold)
    shown, gives_lists = (
        list(map(printable, classes)),
        classifier.multi_label or limits != (None, None),
    )

    def as_object(row: list[float], chosen: list[int]) -> str:
        best = max(range(len(row)), key=row.__getitem__) if not chosen else chosen[0]
        listed = {"labels": [classes[i] for i in chosen]} if gives_lists else {}
        each = {"probabilities": dict(zip(classes, row, strict=True))}
        return json.dumps({"label": classes[best], "probability": row[best], **listed, **each})

    def write(texts: list[str]) -> None:
        found = classifier.probabilities(texts)
        if options.json:
            rows = found.astype(float).round(6).tolist()
            lines: Iterable[str] = map(as_object, rows, classifier._task.choose(found, *limits))
        elif gives_lists:
            pairs = zip(found, classifier._task.choose(found, *limits), strict=True)
            lines = ("\t".join(f"{shown[i]}\t{row[i]:.4f}" for i in own) for row, own in pairs)
        else:
            best = (shown[i] for i in found.argmax(-1).tolist())
            lines = map("{}\t{:.4f}".format, best, found.max(-1).tolist())
        sys.stdout.write("\n".join(lines) + "\n")
        sys.stdout.flush()

    return write


def predict_texts(options: argparse.Namespace) -> None:
    check_limits(options.top, options.threshold)
    classifier = Classifier.load(options.run, int8=options.int8, precision=options.precision)
    write = _printer(classifier, options)
    if options.input is None:
        write(options.texts)
        return
    from jaxnets.cli._reading import columns_of_run, reading
    from jaxnets.text._reading import feed_texts

    most = min(_MOST_TEXTS, _MOST_PROBABILITIES // len(classifier.classes))
    feed_texts(options.input, write, most, reading(options), columns_of_run(Path(options.run)))
