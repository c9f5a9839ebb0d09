"""The `jaxnets` command."""

import argparse
import json
from collections.abc import Callable, Sequence
from pathlib import Path

from jaxnets._errors import InputError
from jaxnets.cli.info import info
from jaxnets.cli.shell import Parser, command, printable
from jaxnets.text import Classifier


def predict(options: argparse.Namespace) -> None:
    path = Path(options.run)
    if options.input is not None:
        if path.is_dir():
            raise InputError(
                f"--input needs a model file, and {path} is a folder; "
                "give a run's texts as arguments"
            )
        if options.texts:
            raise InputError(f"give TEXT or --input, not both; got {options.texts[0][:40]!r}")
        from jaxnets.cli.rows import predict_rows  # texts need none of it

        predict_rows(options)
    elif path.is_file():
        raise InputError(
            f"{path} is a file: give its rows with --input FILE, or for texts the run folder"
        )
    elif options.output or options.dtype:
        raise InputError("--output and --dtype need a model file and --input FILE")
    elif not options.texts:
        raise InputError("give a TEXT to classify, or --input FILE; see jaxnets predict --help")
    else:
        _classify(options)


def _classify(options: argparse.Namespace) -> None:
    classifier = Classifier.load(options.run)
    for row in classifier.probabilities(options.texts):
        label = classifier.classes[row.argmax()]
        if options.json:
            each = {
                name: round(p, 6) for name, p in zip(classifier.classes, row.tolist(), strict=True)
            }
            print(json.dumps({"label": label, "probability": each[label], "probabilities": each}))
        else:
            print(f"{printable(label)}\t{row.max():.4f}")


@command
def main(arguments: Sequence[str] | None = None) -> None:
    """Runs `jaxnets ARGUMENTS`."""
    parser = Parser("jaxnets", description="Neural networks and text classifiers on JAX.")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def add(function: Callable[[argparse.Namespace], None], about: str) -> Parser:
        subparser = commands.add_parser(function.__name__, help=about, description=about)
        subparser.set_defaults(function=function)
        return subparser

    sub = add(predict, "print the class of each text, or a model's output for each row of numbers")
    sub.add_argument(
        "run", metavar="RUN_OR_MODEL_FILE", help="a run folder, or a .safetensors or Fortran model"
    )
    sub.add_argument("texts", metavar="TEXT", nargs="*", help="a text for a run to classify")
    sub.add_argument("--input", metavar="FILE", help="rows: .npy, a table, or - for standard input")
    sub.add_argument("--output", metavar="FILE.npy", help="write the rows' outputs here")
    sub.add_argument("--json", action="store_true", help="a JSON line for each text or row")
    sub.add_argument(
        "--dtype", choices=("float32", "float64"), help="of a Fortran model (default: float32)"
    )
    sub = add(info, "show versions, devices and back ends")
    sub.add_argument("--check", action="store_true", help="test each live back end against float64")

    options, rest = parser.parse_known_args(arguments)
    if rest and options.function is predict:  # argparse stops reading texts at the first option
        later = Parser("jaxnets predict")
        later.add_argument("texts", nargs="*")
        options.texts += later.parse_args(rest).texts
    elif rest:
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    options.function(options)
