"""The options that every training command shares."""

import argparse
import itertools
from pathlib import Path
from typing import Any

from jaxnets._files import require_vacant
from jaxnets.cli.shell import Parser
from jaxnets.text.classifier import MODELS


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a positive integer, got {text!r}")
    return int(text)


def training_parser(prog: str, description: str | None) -> argparse.ArgumentParser:
    """A parser of `--data`, `--out`, and the options that `fit_options` passes on."""
    parser = Parser(prog, description=description)
    add, count = parser.add_argument, dict[str, Any](type=_positive, metavar="N")
    add("--model", choices=MODELS, default="bag", help="what to train (default: bag)")
    add("--data", metavar="FOLDER", help="the folder that holds train.csv and test.csv")
    add("--out", metavar="FOLDER", help="a new or empty run folder (default: a new one in runs/)")
    add("--seed", type=int, default=0, metavar="N", help="for the model and the order (default: 0)")
    add("--epochs", **count, help="passes over the training rows (default: the model's)")
    add("--batch-size", **count, help="examples in a step (default: the model's)")
    add("--max-steps", **count, help="stop after this many steps")
    return parser


def fit_options(options: argparse.Namespace) -> dict[str, Any]:
    """The parsed options as keyword arguments of `Classifier.fit`."""
    names = "model", "seed", "epochs", "batch_size", "max_steps"
    return {name: getattr(options, name) for name in names}


def run_folder(out: str | None, name: str) -> Path:
    """`out`, or else the first free one of runs/NAME, runs/NAME-2, ...; raises if it is in use."""
    if out is None:
        paths = (Path("runs", name if n == 1 else f"{name}-{n}") for n in itertools.count(1))
        folder = next(path for path in paths if not path.exists())
    else:
        folder = Path(out).expanduser()
    require_vacant(folder)
    return folder
