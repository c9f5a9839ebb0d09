"""The options that every training command shares."""

import argparse
from pathlib import Path
from typing import Any

import jax

from jaxnets import checkpoint
from jaxnets._errors import InputError
from jaxnets.cli._memory import keep_freed_memory
from jaxnets.cli._shell import Parser
from jaxnets.text import _runs as runs
from jaxnets.text._networks import PRETRAINED
from jaxnets.text._options import DTYPES, MODELS, PRESETS
from jaxnets.training import distributed
from jaxnets.training._plan import check_seed


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a positive integer, got {text!r}")
    return int(text)


def run_parser(prog: str, description: str | None) -> argparse.ArgumentParser:
    """A parser of `--data`, and the options that `run_options` passes on."""
    parser = Parser(prog, description=description)
    parser.add_argument("--data", metavar="FOLDER", help="the folder that holds the set's files")
    _add_run_options(parser)
    return parser


def training_parser(prog: str, description: str | None) -> argparse.ArgumentParser:
    """A parser of `--data`, `--out`, and the options that `fit_options` passes on."""
    parser = run_parser(prog, description)
    _add_text_options(parser)
    return parser


def add_training_options(parser: argparse.ArgumentParser) -> None:
    _add_run_options(parser)
    _add_text_options(parser)


def _add_run_options(parser: argparse.ArgumentParser) -> None:
    add, count = parser.add_argument, dict[str, Any](type=_positive, metavar="N")
    add("--out", metavar="FOLDER", help="a new or empty run folder (default: a new one in runs/)")
    add("--seed", type=int, default=0, metavar="N", help="for the model and the order (default: 0)")
    add("--epochs", **count, help="passes over the training rows (default: the model's)")
    add("--batch-size", **count, help="examples in a step (default: the model's)")
    add("--max-steps", **count, help="stop after this many steps")
    add("--resume", action="store_true", help="go on with the run in --out, or the latest in runs/")


def _add_text_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", choices=MODELS, help="what to train (default: bag)")
    add("--preset", choices=PRESETS, help="a named configuration; burn is a larger transformer")
    add("--pretrained", metavar="NAME", help=f"for bert, or a folder (default: {PRETRAINED})")
    add("--learning-rate", type=float, metavar="X", help="at its peak (default: the model's)")
    add("--dtype", choices=DTYPES, default="float32", help="to compute in (default: float32)")


def run_options(options: argparse.Namespace, name: str, *, deep: bool = True) -> dict[str, Any]:
    """The options of any run, with the `folder` for one called `name`.

    It also readies the process, and joins the others if it is one of a job's. So call it first.
    `deep` says that a step needs much working memory.
    """
    check_seed(options.seed)
    if deep:
        keep_freed_memory()
    distributed.initialize()
    same = "seed", "epochs", "batch_size", "max_steps", "resume"
    return {**{key: vars(options)[key] for key in same}, "folder": _run_folder(options, name)}


def fit_options(options: argparse.Namespace, name: str) -> dict[str, Any]:
    """The parsed options as keyword arguments of `Classifier.fit`, for a run called `name`.

    It also readies the process, and joins the others if it is one of a job's. So call it first.
    """
    model = options.model or ("bert" if options.pretrained else PRESETS.get(options.preset, "bag"))
    same = {key: vars(options)[key] for key in ("preset", "pretrained", "dtype", "learning_rate")}
    shared = run_options(options, name, deep=model != "bag")
    folder = shared["folder"]
    if (folder / runs.MODEL).exists() and not (folder / runs.DESCRIPTION).exists():
        about = checkpoint.load(folder / runs.MODEL).metadata
        if "classes" in about:  # a finished run of images, which training would replace
            raise InputError(f"cannot resume {folder}: it is not of texts; choose another folder")
    return {"model": model, **same, **shared}


def _run_folder(options: argparse.Namespace, name: str) -> Path:
    """`--out`; or of runs/NAME, runs/NAME-2, ..., the first free one, or the last to resume."""
    if options.out is not None:
        folder = Path(options.out).expanduser()
    elif jax.distributed.is_initialized():
        raise InputError("several processes need --out, on a file system that they share")
    else:
        paths = [Path("runs", name)]
        while paths[-1].exists():
            paths.append(Path("runs", f"{name}-{len(paths) + 1}"))
        folder = paths[-2:][0] if options.resume else paths[-1]
    if distributed.is_writer():
        runs.check_for_training(folder, options.resume)  # before the data is read
    return folder
