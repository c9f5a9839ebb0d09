"""`jaxnets predict`: texts for a run folder, or rows of numbers for a model file."""

import argparse
import contextlib
import json
import re
import shlex
import sys
from collections.abc import Callable, Iterable
from pathlib import Path

from jaxnets._errors import InputError, printable
from jaxnets.cli._models import existing
from jaxnets.text import Classifier
from jaxnets.text._classifier import check_limits
from jaxnets.text._saving import ON_THE_HUB
from jaxnets.text._tokenizers.cuts import Cuts

_MOST_TEXTS, _MOST_PROBABILITIES = 16_384, 1 << 19  # in one batch
_DATA_FILE = re.compile(r"(?i)[^\s:]+\.(csv|tsv|txt|jsonl?|ndjson|xlsx|parquet)(\.gz)?(::.+)?|-")


def _printer(
    classifier: Classifier, options: argparse.Namespace, cuts: Cuts
) -> Callable[[list[str]], None]:
    """Returns a function that classifies a batch of texts and prints a line for each."""
    classes, limits = classifier._names, (options.top, options.threshold)
    shown = list(map(printable, classes))
    gives_lists = classifier.multi_label or limits != (None, None)

    def as_object(row: list[float], chosen: list[int]) -> str:
        best = max(range(len(row)), key=row.__getitem__) if not chosen else chosen[0]
        listed = {"labels": [classes[i] for i in chosen]} if gives_lists else {}
        each = {"probabilities": dict(zip(classes, row, strict=True))}
        return json.dumps({"label": classes[best], "probability": row[best], **listed, **each})

    def write(texts: list[str]) -> None:
        found = classifier._probabilities(texts, cuts)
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


def _names_a_file(text: str) -> bool:
    """Whether a TEXT argument is a path, or a mistyped one. A mere word may name a folder."""
    with contextlib.suppress(OSError):  # the text is too long for a path
        path = Path(text.partition("::")[0])
        if path.exists() and ("/" in text[1:] or not path.is_dir()):
            return True
    return bool(_DATA_FILE.fullmatch(text))


def _predict_texts(options: argparse.Namespace) -> None:
    for name in filter(_names_a_file, options.texts):
        raise InputError(
            f"{name!r:.200} looks like a file; read its texts with --input {shlex.quote(name):.200}"
            ", or to classify the name itself, pipe it to --input -"
        )
    check_limits(options.top, options.threshold)
    classifier = Classifier.load(options.run, int8=options.int8, precision=options.precision)
    with Cuts() as cuts:
        write = _printer(classifier, options, cuts)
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
