"""The `jaxnets` command."""

import argparse
import json
from collections.abc import Callable, Sequence

from jaxnets.cli.info import info
from jaxnets.cli.shell import Parser, command, printable
from jaxnets.text import Classifier


def predict(options: argparse.Namespace) -> None:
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

    sub = add(predict, "print the class of each text, and its probability")
    sub.add_argument("run", metavar="RUN", help="the run folder that training wrote")
    sub.add_argument("texts", metavar="TEXT", nargs="+", help="a text to classify")
    sub.add_argument("--json", action="store_true", help="a JSON line for each, with every class")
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
