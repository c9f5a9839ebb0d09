"""`jaxnets predict`: texts for a run folder, or rows of numbers for a model file."""

import argparse
import contextlib
import re
import shlex
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from jaxnets._errors import InputError, notice
from jaxnets._pretrained.hub import ON_THE_HUB
from jaxnets.cli._answers import answers_of
from jaxnets.cli._models import existing
from jaxnets.text._regressor import load_either
from jaxnets.text._text_model import TextModel
from jaxnets.text._tokenizers.cuts import Cuts

_MOST_TEXTS, _MOST_PROBABILITIES = 16_384, 1 << 19  # in one batch
_MOST_RECORDS = 4096  # in one batch for `--output`, where each takes far more memory than its text
_DATA_FILE = re.compile(r"(?i)[^\s:]+\.(csv|tsv|txt|jsonl?|ndjson|xlsx|parquet)(\.gz)?(::.+)?|-")


def _names_a_file(text: str) -> bool:
    """Whether a TEXT argument is a path, or a mistyped one. A mere word may name a folder."""
    with contextlib.suppress(OSError):  # the text is too long for a path
        path = Path(text.partition("::")[0])
        if path.exists() and ("/" in text[1:] or not path.is_dir()):
            return True
    return bool(_DATA_FILE.fullmatch(text))


def _given_texts(model: TextModel, options: argparse.Namespace) -> list[Any]:
    """Returns the TEXT arguments. Without `--input`, `--pair` has the texts themselves."""
    texts = [*(options.pair or ()), *options.texts]
    for name in filter(_names_a_file, texts):
        raise InputError(
            f"{name!r:.200} looks like a file; read its texts with --input {shlex.quote(name):.200}"
            ", or to classify the name itself, pipe it to --input -"
        )
    if not (options.pair or model._pairs):
        return texts
    if model._pairs is False:
        raise InputError("this model reads single texts; leave out --pair")
    if len(texts) % 2:
        raise InputError(
            f"this model reads pairs; give two texts for each, not {len(texts)} in all"
        )
    return list(zip(texts[::2], texts[1::2], strict=True))


def _feed(
    model: TextModel, options: argparse.Namespace, consume: Callable[..., None]
) -> tuple[Any, Any]:
    """Calls `consume(texts, rows, records)` for each batch, and returns the records' `Layout`."""
    if options.input is None:
        texts = _given_texts(model, options)
        is_single = isinstance(texts[0], str)
        consume(texts, range(1, len(texts) + 1), texts if is_single else list(map(list, texts)))
        return ["text"] if is_single else ["first", "second"], None
    # These are imported here, to keep a few texts quick to start.
    from jaxnets.cli._reading import columns_of_run, reading
    from jaxnets.text._reading import feed_texts

    most = _MOST_RECORDS if options.output else _MOST_TEXTS
    most = min(most, _MOST_PROBABILITIES // len(model.classes))
    how = reading(options, pairs=model._pairs, keeps_records=bool(options.output))
    earlier = columns_of_run(Path(options.run))
    return feed_texts(options.input, lambda batch: consume(*batch), most, how, earlier)


def _predict_texts(options: argparse.Namespace) -> None:
    model = load_either(options.run, options.int8, options.precision)
    with Cuts() as cuts:
        answers = answers_of(model, options, cuts)

        def show(texts: list[Any], rows: list[int], _: Any) -> None:
            lines = answers.objects(texts, rows) if options.json else answers.lines(texts)
            sys.stdout.write("\n".join(lines) + "\n")
            sys.stdout.flush()

        if not options.output:
            _feed(model, options, show)
        else:
            from jaxnets._io.tables import SUFFIXES, writing_table
            from jaxnets.cli._arrays import output_path

            path = output_path(options.output, options.input, SUFFIXES)
            with writing_table(path, answers.columns) as table:
                table.headings, table.parquet = _feed(
                    model, options, lambda texts, _, own: table.extend(own, answers.cells(texts))
                )
            added = ", ".join(table.names(unique=False)[len(table.keys) :])
            notice(f"Wrote {table.count:,} rows to {path}, with {added} at the end of each.")
        answers.report()


def predict(options: argparse.Namespace) -> None:
    path = Path(options.run) if options.run.startswith(ON_THE_HUB) else existing(options.run)
    if options.input is not None and options.texts:
        raise InputError(f"give TEXT or --input, not both; got {options.texts[0][:40]!r}")
    of_texts = options.text or options.lines or options.header is not None
    if (of_texts and path.is_file()) or ((of_texts or options.encoding) and options.input is None):
        raise InputError("the options for reading a file need a run folder and --input FILE")
    if path.is_file():
        limits = options.top, options.threshold, options.min_confidence, options.pair
        if options.explain or limits != (None,) * 4:
            raise InputError(
                "--top, --threshold, --min-confidence, --explain and --pair are for texts, with a "
                "run folder"
            )
        if options.input is None:
            raise InputError(
                f"{path} is a file: give its rows with --input FILE, or for texts the run folder"
            )
        from jaxnets.cli._rows import predict_rows  # imported here to keep texts quick to start

        predict_rows(options)
    elif options.dtype:
        raise InputError("--dtype needs a model file and --input FILE")
    elif options.output and options.json:
        raise InputError("give --json or --output, not both; --output FILE.jsonl writes JSON Lines")
    elif options.input is None and not (options.texts or options.pair):
        raise InputError("give a TEXT to classify, or --input FILE; see jaxnets predict --help")
    else:
        _predict_texts(options)
