"""The life of a run folder, on texts or on images: claimed, resumed, finished and scored."""

import csv
import io
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxnets import checkpoint
from jaxnets._errors import InputError, notice
from jaxnets._io.writing import remove_drafts, require_vacant, write_atomically
from jaxnets.training._checkpointing import CHECKPOINT, LOG
from jaxnets.training._fingerprint import differences
from jaxnets.training._progress import Record, loss_curve

MODEL, DESCRIPTION = "model.safetensors", "classifier.json"
FEATURES, SUBWORDS = "features.npy", "tokenizer.json"
METRICS, MISTAKES, CURVE = "metrics.json", "mistakes.csv", "loss.svg"
_FILES = MODEL, DESCRIPTION, METRICS, MISTAKES, CURVE, FEATURES, SUBWORDS, CHECKPOINT, LOG

# The metadata of a classifier's model file.
OF_TEXTS = {"input": {"shape": ["batch", "length"], "dtype": "int32", "mask": True}}


def has_other_model(folder: Path) -> bool:
    """Whether it has a model that is no classifier's, not even that of one cut off as it saved."""
    if (folder / DESCRIPTION).exists() or not (folder / MODEL).is_file():
        return False
    try:
        return checkpoint.load(folder / MODEL).metadata != OF_TEXTS
    except InputError:
        return True


def check_for_training(folder: Path, resume: bool) -> None:
    """Raises unless training may write here. Only a run's own files may be resumed over."""
    names = {path.name for path in folder.glob("[!.]*")}
    if not (LOG in names and names <= {*_FILES}):
        require_vacant(folder)
    elif not resume:
        remedy = "delete that one" if DESCRIPTION in names else "resume that run"
        raise InputError(f"{folder} already exists; choose another folder, or {remedy}")


def check_for_texts(folder: Path) -> None:
    """Raises if training a classifier here would replace another model."""
    if has_other_model(folder):
        raise InputError(f"cannot resume {folder}: it is not of texts; choose another folder")


def keep_finished(folder: Path, earlier: Mapping[str, Any], given: Mapping[str, Any]) -> None:
    """For resuming a finished run: raises unless it had these options and data."""
    if changes := "; ".join(differences(earlier, given)):
        raise InputError(f"cannot resume {folder}: {changes}; choose another folder")
    notice(f"The run in {folder} has already finished.")


def write_curve(folder: Path, history: Sequence[Record]) -> None:
    write_atomically(folder / CURVE, f"{loss_curve(history)}\n".encode())


def write_metrics(folder: Path, metrics: Mapping[str, Any]) -> None:
    write_atomically(folder / METRICS, f"{json.dumps(dict(metrics), indent=2)}\n".encode())


def write_mistakes(folder: Path, rows: Sequence[Sequence[Any]]) -> None:
    csv.writer(text := io.StringIO()).writerows(rows)
    write_atomically(folder / MISTAKES, text.getvalue().encode(errors="replace"))


def write_log(folder: Path, history: Sequence[Record]) -> None:
    """For a run that has not been through the training loop, which writes its own."""
    folder.mkdir(parents=True, exist_ok=True)
    write_atomically(folder / LOG, "".join(f"{json.dumps(r)}\n" for r in history).encode())


def tidy(folder: Path) -> None:
    """Removes what only an unfinished run needs."""
    (folder / CHECKPOINT).unlink(missing_ok=True)
    for name in _FILES:
        remove_drafts(folder / name)
