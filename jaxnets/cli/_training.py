"""The options that every training command shares."""

import argparse
import contextlib
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax

from jaxnets import _runs
from jaxnets._errors import InputError
from jaxnets.cli._memory import keep_freed_memory
from jaxnets.cli._shell import Parser, hold
from jaxnets.text._recipes.options import DTYPES, MODELS, PRESETS, PRETRAINED
from jaxnets.training import distributed
from jaxnets.training._run import check_seed


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a positive integer, got {text!r}")
    return int(text)


def _size(text: str) -> int:
    if not (parts := re.fullmatch(r"(\d+\.?\d*|\.\d+) ?([kmg]?)(i?)b?", text.lower())):
        raise argparse.ArgumentTypeError(f"expected a size such as 1MB or 500kB, got {text!r}")
    return int(float(parts[1]) * (1024 if parts[3] else 1000) ** " kmg".index(parts[2] or " "))


def _class_weights(text: str) -> str | dict[str, float]:
    pair = re.compile(r"(.+?)=\s*(\d+\.?\d*|\.\d+)\s*(?:,|$)")
    if text != "balanced" and (not text or pair.sub("", text)):
        raise argparse.ArgumentTypeError(f"expected balanced, or LABEL=2,LABEL=0.5, got {text!r}")
    return {label.strip(): float(weight) for label, weight in pair.findall(text)} or text


def data_parser(prog: str, description: str | None) -> argparse.ArgumentParser:
    # A script's own option may have the name of a newer one here, and then takes its place.
    parser = Parser(prog, description=description, conflict_handler="resolve")
    about = "the data set's folder (default: in $JAXNETS_DATA or the cache, else downloaded)"
    parser.add_argument("--data", metavar="FOLDER", help=about)
    return parser


def training_parser(prog: str, description: str | None = None) -> argparse.ArgumentParser:
    """A parser of `--data` and of the training options of `jaxnets train`. You may add to it.

    Args:
        prog: How the script is run, for its help and its messages.
        description: The text of its help.
    """
    add_training_options(parser := data_parser(prog, description))
    return parser


def add_training_options(parser: argparse.ArgumentParser) -> None:
    """Those that `fit_options` reads."""
    add = parser.add_argument_group("the model").add_argument
    about = (
        "bag (the default) is linear on n-grams and takes seconds; embed adds a frozen pretrained "
        "encoder, and is best on few rows; the others are networks, and take minutes"
    )
    add("--model", choices=MODELS, help=about)
    add("--preset", choices=PRESETS, help="a named configuration; burn is a larger transformer")
    about = (
        f"the encoder of embed or bert: a Hugging Face name, or a folder (default: {PRETRAINED})"
    )
    add("--pretrained", metavar="NAME", help=about)
    add("--learning-rate", type=float, metavar="X", help="the peak rate (default: the model's)")
    about = "the precision to compute in; bfloat16 is for a network on a GPU (default: float32)"
    add("--dtype", choices=DTYPES, default="float32", help=about)
    about = "balanced, for all classes to count alike; or LABEL=2,LABEL=0.5 (default: 1 a row)"
    add("--class-weights", type=_class_weights, dest="_class_weights", metavar="W", help=about)
    about = "prune and quantise bag to this size, such as 1MB"
    add("--max-size", type=_size, dest="_max_size", metavar="SIZE", help=about)
    add_run_options(parser)


def add_run_options(
    parser: argparse.ArgumentParser, epochs: int | None = None, batch_size: int | None = None
) -> None:
    """Those that `run_options` reads."""
    add = parser.add_argument_group("the run").add_argument

    def add_count(flag: str, about: str, default: int | None, otherwise: str) -> None:
        about = f"{about} (default: {default or otherwise})"
        add(flag, type=_positive, default=default, metavar="N", help=about)

    add("--out", metavar="FOLDER", help="a new or empty run folder (default: a new one in runs/)")
    add("--seed", type=int, default=0, metavar="N", help="for all that is random (default: 0)")
    add_count("--epochs", "passes over the training rows", epochs, "the model's")
    add_count("--batch-size", "examples in a step", batch_size, "the model's")
    add_count("--max-steps", "stop after this many steps", None, "no limit")
    about = "go on with the run in --out, or the latest in runs/; give the same options again"
    add("--resume", action="store_true", help=about)


def run_options(given: argparse.Namespace, name: str, *, deep: bool = True) -> dict[str, Any]:
    """As `fit_options`, for any model. `deep` says that a step needs much working memory."""
    check_seed(given.seed)
    if deep:
        keep_freed_memory()
    distributed.initialize()
    same = "seed", "epochs", "batch_size", "max_steps", "resume"
    return {**{key: vars(given)[key] for key in same}, "folder": _run_folder(given, name)}


def fit_options(given: argparse.Namespace, name: str) -> dict[str, Any]:
    """A dict of keyword arguments for `Classifier.fit`, with the run's `folder` among them.

    It also readies the process, and joins the others if it is one of a job's. So call it first.
    Within a `command`, the folder stays locked against other runs until that ends.

    Args:
        given: What a `training_parser` parsed.
        name: Without `--out`, the folder is the first free one of `runs/NAME`, `runs/NAME-2`, ...
    """
    model = given.model or ("bert" if given.pretrained else PRESETS.get(given.preset, "bag"))
    same = {key: vars(given)[key] for key in ("preset", "pretrained", "dtype", "learning_rate")}
    newer = {key: vars(given).get(f"_{key}") for key in ("class_weights", "max_size")}
    same |= {key: value for key, value in newer.items() if value is not None}
    shared = run_options(given, name, deep=model not in ("bag", "embed"))
    _runs.check_for_texts(shared["folder"])  # before the data is read
    return {"model": model, **same, **shared}


def chosen(options: Mapping[str, Any]) -> dict[str, Any]:
    """Those of a run's options that decide its result."""
    return {key: value for key, value in options.items() if key not in ("folder", "resume")}


def _run_folder(given: argparse.Namespace, name: str) -> Path:
    """`--out`; or of runs/NAME, runs/NAME-2, ..., the first free one, or the last to resume."""

    def claimed(folder: Path) -> Path:
        if distributed.is_writer():
            hold(_runs.claim(folder, given.resume, _runs.Holder.COMMAND))
        return folder

    if given.out is not None:
        return claimed(Path(given.out).expanduser())
    if jax.distributed.is_initialized():
        raise InputError("several processes need --out, on a file system that they share")
    while True:
        paths = [Path("runs", name)]
        while paths[-1].exists():
            paths.append(Path("runs", f"{name}-{len(paths) + 1}"))
        if given.resume:
            return claimed(paths[-2:][0])
        with contextlib.suppress(_runs.InUse):  # another run has just taken that name
            return claimed(paths[-1])
