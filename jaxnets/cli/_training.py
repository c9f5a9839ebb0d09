"""The options that every training command shares."""

import argparse
import contextlib
import ctypes
import platform
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax

from jaxnets import _runs
from jaxnets._errors import InputError
from jaxnets.cli._shell import Parser, hold
from jaxnets.text._recipes.options import DTYPES, MODELS, PRESETS, PRETRAINED
from jaxnets.training import distributed
from jaxnets.training._run import check_seed

# Values for glibc's M_TRIM_THRESHOLD, M_MMAP_MAX and M_ARENA_MAX. Only the first arena can hold a
# block of more than 64 MB, so every thread has to use that one.
_MALLOC_SETTINGS = {-1: 2**31 - 1, -4: 0, -8: 1}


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
    # A script's own option may have the name of one here, and then takes its place. So that its
    # value is not read as ours, each option that a release adds has a `dest` with an underscore.
    parser = Parser(prog, description=description, conflict_handler="resolve")
    about = "the data set's folder (default: in $JAXNETS_DATA or the cache, else downloaded)"
    parser.add_argument("--data", metavar="FOLDER", help=about)
    return parser


def training_parser(prog: str, description: str | None = None) -> argparse.ArgumentParser:
    """Returns a parser of `--data` and the training options of `jaxnets train`. You may add to it.

    Args:
        prog: How the script is run, for its help and its messages.
        description: The text of its help.
    """
    add_training_options(parser := data_parser(prog, description))
    return parser


def add_training_options(parser: argparse.ArgumentParser) -> None:
    """Adds the options that `fit_options` reads."""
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
    about = "of all a network's activations, for a GPU; see also --precision (default: float32)"
    add("--dtype", choices=DTYPES, default="float32", help=about)
    about = "balanced, for all classes to count alike; or LABEL=2,LABEL=0.5 (default: 1 a row)"
    add("--class-weights", type=_class_weights, dest="_class_weights", metavar="W", help=about)
    about = "prune and quantise bag to this size, such as 1MB"
    add("--max-size", type=_size, dest="_max_size", metavar="SIZE", help=about)
    about = "read at most this many tokens of a text (default: 128 or 256, and for embed all)"
    add("--max-length", type=_positive, dest="_max_length", metavar="TOKENS", help=about)
    add_run_options(parser)


def add_run_options(
    parser: argparse.ArgumentParser, epochs: int | None = None, batch_size: int | None = None
) -> None:
    """Adds the options that `run_options` reads."""
    add = parser.add_argument_group("the run").add_argument

    def add_count(flag: str, about: str, default: int | None, otherwise: str) -> None:
        about = f"{about} (default: {default or otherwise})"
        add(flag, type=_positive, default=default, metavar="N", help=about)

    add("--out", metavar="FOLDER", help="a new or empty run folder (default: a new one in runs/)")
    add("--seed", type=int, default=0, metavar="N", help="for all that is random (default: 0)")
    add_count("--epochs", "passes over the training rows", epochs, "the model's")
    add_count("--batch-size", "examples in a step", batch_size, "the model's")
    add_count("--max-steps", "stop after this many steps", None, "no limit")
    about = "bfloat16 multiplies in 16 bits; `jaxnets info` says if that pays (default: float32)"
    add("--precision", choices=DTYPES, dest="_precision", help=about)
    about = "go on with the run in --out, or the latest in runs/; give the same options again"
    add("--resume", action="store_true", help=about)


def keep_freed_memory() -> None:
    """Tells glibc to keep freed memory, for the whole process. Call it before JAX starts threads.

    On CPU, XLA frees a step's working memory when the step ends, and glibc hands a large block
    straight back to the system. The page faults then take a quarter of a transformer's next step.
    """
    if platform.libc_ver()[0] == "glibc":
        for setting, value in _MALLOC_SETTINGS.items():
            ctypes.CDLL(None).mallopt(setting, value)


def run_options(given: argparse.Namespace, name: str, keep_memory: bool) -> dict[str, Any]:
    """The part of `fit_options` that suits any model: the seed, the run's length and its folder."""
    check_seed(given.seed)
    if keep_memory:
        keep_freed_memory()
    distributed.initialize()
    same = "seed", "epochs", "batch_size", "max_steps", "resume"
    options = {key: vars(given)[key] for key in same}
    if vars(given).get("_precision") == "bfloat16":
        options["precision"] = "bfloat16"
    return options | {"folder": _run_folder(given, name)}


def fit_options(
    given: argparse.Namespace, name: str, *, keep_memory: bool = False
) -> dict[str, Any]:
    """Returns keyword arguments for `Classifier.fit`, with the run's `folder` among them.

    Call it before any other use of JAX: under `srun` or `mpirun` it joins the job's processes.
    Within a `command`, the folder stays locked against other runs until the command ends.

    Args:
        given: What a `training_parser` parsed.
        name: Without `--out`, the folder is the first free one of `runs/NAME`, `runs/NAME-2`, ...
        keep_memory: If the model is a network, tell glibc's allocator never to hand freed memory
            back to the system. Training on a CPU is then faster, but the setting lasts for the
            whole process, so it suits a script that ends with its run.
    """
    model = given.model or ("bert" if given.pretrained else PRESETS.get(given.preset, "bag"))
    same = {key: vars(given)[key] for key in ("preset", "pretrained", "dtype", "learning_rate")}
    newer = {key: vars(given).get(f"_{key}") for key in ("class_weights", "max_size", "max_length")}
    same |= {key: value for key, value in newer.items() if value is not None}
    shared = run_options(given, name, keep_memory and model not in ("bag", "embed"))
    _runs.check_for_texts(shared["folder"])  # before the data is read
    return {"model": model, **same, **shared}


def deciding_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options of a run that decide its result, which its files record."""
    return {key: value for key, value in options.items() if key not in ("folder", "resume")}


def _run_folder(given: argparse.Namespace, name: str) -> Path:
    """Claims `--out`, or else the first free one of runs/NAME, runs/NAME-2, and so on.

    With `--resume` it is the last of those that exists.
    """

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
