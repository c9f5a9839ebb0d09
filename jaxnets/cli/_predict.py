"""`jaxnets predict`: texts for a run folder, or rows of numbers for a model file."""

import argparse
from pathlib import Path

from jaxnets._errors import InputError
from jaxnets.cli._models import existing
from jaxnets.cli._texts import predict_texts
from jaxnets.text._saving import ON_THE_HUB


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
        from jaxnets.cli._rows import predict_rows  # texts need none of it

        predict_rows(options)
    elif options.output or options.dtype:
        raise InputError("--output and --dtype need a model file and --input FILE")
    elif options.input is None and not options.texts:
        raise InputError("give a TEXT to classify, or --input FILE; see jaxnets predict --help")
    else:
        predict_texts(options)
