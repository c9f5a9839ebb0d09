"""`jaxnets predict`: texts for a run folder, or rows of numbers for a model file."""

import argparse
import json
import sys
from collections.abc import Callable, Iterable
from pathlib import Path

from jaxnets._errors import InputError, printable
from jaxnets.cli._models import existing
from jaxnets.text import Classifier
from jaxnets.text._classifier import check_limits
from jaxnets.text._saving import ON_THE_HUB

_MOST_TEXTS, _MOST_PROBABILITIES = 16_384, 1 << 19  # in one batch


def _printer(classifier: Classifier, options: argparse.Namespace) -> Callable[[list[str]], None]:
    """Returns a function that classifies a batch of texts and prints a line for each."""
    classes, limits = classifier.classes, (options.top, options.threshold)
    shown = list(map(printable, classes))
    gives_lists = classifier.multi_label or limits != (None, None)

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


def _predict_texts(options: argparse.Namespace) -> None:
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


def predict(options: argparse.Namespace) -> None:
    path = Path(options.run) if options.run.startswith(ON_THE_HUB) else existing(options.run)
    if options.input is not None and options.texts:
        raise InputError(f"give TEXT or --input, not both; got {options.texts[0][:40]!r}")
    of_texts = options.text or options.lines or options.header is not None
    if (of_texts and path.is_file()) or ((of_texts or options.encoding) and options.input is None):
        raise InputError("the options for reading a file need a run folder and --input FILE")
    if path.is_file():
        if options.top is not None or options.threshold is not None:
            raise InputError("--top and --threshold are for texts, with a run folder")
        if options.input is None:
            raise InputError(
                f"{path} is a file: give its rows with --input FILE, or for texts the run folder"
            )
        from jaxnets.cli._rows import predict_rows  # imported here to keep texts quick to start

        predict_rows(options)
    elif options.output or options.dtype:
        raise InputError("--output and --dtype need a model file and --input FILE")
    elif options.input is None and not options.texts:
        raise InputError("give a TEXT to classify, or --input FILE; see jaxnets predict --help")
    else:
        _predict_texts(options)
