"""Run folders, of texts and of images: their files, their lock, and the order of their writes.

A command claims its folder before it reads any data, and holds it until its last write. The model
is written after all that it needs, so a folder that looks finished is whole.
"""

import contextlib
import csv
import enum
import io
import json
import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxnets import _model_file, checkpoint
from jaxnets._errors import DAMAGE, InputError, notice
from jaxnets._io.cells import never_a_formula
from jaxnets._io.checksums import checksum, is_intact, mismatch, sealed
from jaxnets._io.writing import LOCK, new_folder, remove_drafts, require_vacant, write_atomically

MODEL, DESCRIPTION = "model.safetensors", "classifier.json"
FEATURES, SUBWORDS = "features.npy", "tokenizer.json"
METRICS, MISTAKES, CURVE = "metrics.json", "mistakes.csv", "loss.svg"
CHECKPOINT, LOG = UNFINISHED = "checkpoint.safetensors", "metrics.jsonl"
_FILES = MODEL, DESCRIPTION, METRICS, MISTAKES, CURVE, FEATURES, SUBWORDS, CHECKPOINT, LOG

# The metadata of a classifier's model file.
OF_TEXTS = {"input": {"shape": ["batch", "length"], "dtype": "int32", "mask": True}}


class Holder(enum.IntEnum):
    """Who holds a folder's lock. They call each other in this order, so a later one may nest."""

    COMMAND, CLASSIFIER, LOOP = range(3)


class InUse(InputError):
    def __init__(self, folder: Path) -> None:
        super().__init__(f"another run is training in {folder}; stop it, or choose another folder")


class DamagedFile(InputError):
    """An error whose message already names the file, so that callers need not add it."""


_holders: dict[tuple[Path, Holder], object] = {}  # the locks that this process holds


@contextlib.contextmanager
def locked(folder: Path, holder: Holder) -> Iterator[None]:
    """Locks the folder against other runs. A folder made here is removed if it stays empty."""
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        folder.stat()  # raises a clear OSError for a loop of symbolic links
    place, token = folder.resolve(), object()
    others = [other for other in Holder if (place, other) in _holders]
    if holder <= max(others, default=-1) or _holders.setdefault((place, holder), token) != token:
        raise InUse(folder)
    try:
        with contextlib.nullcontext() if others else _lock_file(folder, place):
            yield
    finally:
        del _holders[place, holder]


@contextlib.contextmanager
def _lock_file(folder: Path, place: Path) -> Iterator[None]:
    """Holds a `flock`, which the system releases however the process ends."""
    with contextlib.ExitStack() as stack:
        for made in reversed([path for path in (place, *place.parents) if not path.exists()]):
            stack.callback(_quietly, made.rmdir)
        # Some clusters' file systems have no locks, and a read-only folder needs none.
        with contextlib.suppress(OSError):
            place.mkdir(parents=True, exist_ok=True)
            file = stack.enter_context((place / LOCK).open("ab"))
            if not _try_lock(file, place / LOCK):
                raise InUse(folder)
            stack.callback(_quietly, (place / LOCK).unlink)
        yield


def _try_lock(file: Any, path: Path) -> bool:
    """False if another process holds the lock. A file system without locks gives True."""
    try:
        if sys.platform != "win32":
            import fcntl

            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return os.path.samestat(os.fstat(file.fileno()), path.stat())
    except (BlockingIOError, FileNotFoundError):  # its holder may have just removed the file
        return False
    except OSError:
        return True


def _quietly(action: Any) -> None:
    with contextlib.suppress(OSError):
        action()


@contextlib.contextmanager
def claim(folder: Path, resume: bool, holder: Holder) -> Iterator[None]:
    """Locks the folder, if training may write there. Only a run's own files may be resumed over."""
    with locked(folder, holder):
        names = {path.name for path in folder.glob("[!.]*")}
        if not (LOG in names and names <= {*_FILES}):
            require_vacant(folder)
        elif not resume:
            remedy = "delete that one" if {DESCRIPTION, MODEL} & names else "resume that run"
            raise InputError(f"{folder} already exists; choose another folder, or {remedy}")
        yield


@contextlib.contextmanager
def saving(folder: Path) -> Iterator[Path]:
    """Yields a draft, which becomes the new or empty `folder` if the block completes."""
    # A new folder needs no lock: if another run fills it first, renaming the draft fails.
    lock = locked(folder, Holder.CLASSIFIER) if folder.is_dir() else contextlib.nullcontext()
    with lock, new_folder(folder, last=DESCRIPTION) as draft:
        yield draft


def has_classifier(folder: Path) -> bool:
    """Whether the folder holds a finished text classifier, whose description is written last."""
    return (folder / DESCRIPTION).exists()


def has_other_model(folder: Path) -> bool:
    """Whether the folder holds a model other than a text classifier's, finished or half saved."""
    if has_classifier(folder) or not (folder / MODEL).is_file():
        return False
    try:
        with _model_file.reading(folder / MODEL) as (header, _):
            return header["metadata"] != OF_TEXTS
    except InputError:
        return True


def check_for_texts(folder: Path) -> None:
    """Raises if training a classifier here would replace another model."""
    if has_other_model(folder):
        raise InputError(f"cannot resume {folder}: it is not of texts; choose another folder")


def keep_finished(folder: Path, differences: Iterable[str]) -> None:
    """Answers a request to resume a finished run: an error for any differences, else a notice."""
    if changes := "; ".join(differences):
        raise InputError(f"cannot resume {folder}: {changes}; choose another folder")
    notice(f"The run in {folder} has already finished.")


def write_model(
    folder: Path,
    saved: checkpoint.Checkpoint,
    curve: str,
    files: Mapping[str, bytes] | None = None,
    description: Mapping[str, Any] | None = None,
) -> None:
    """Finishes a run. The last file is a classifier's description, or else the model's own."""
    for name, data in {CURVE: f"{curve}\n".encode(), **(files or {})}.items():
        write_atomically(folder / name, data)
    checkpoint.save(folder / MODEL, *saved, metadata=saved.metadata)
    if description:
        sums = {name: checksum(data) for name, data in (files or {}).items()}
        _write_json(folder / DESCRIPTION, {**description, "files": sums})


def _write_json(path: Path, entries: Mapping[str, Any], indent: int | None = None) -> None:
    write_atomically(path, f"{json.dumps(sealed(entries), indent=indent)}\n".encode())


def read_file(folder: Path, name: str, description: Mapping[str, Any]) -> bytes:
    """Reads one of the `files` that `write_model` wrote, and verifies its checksum."""
    data = (folder / name).read_bytes()
    if "files" in description and checksum(data) != description["files"].get(name):
        raise DamagedFile(f"cannot load {folder / name}: {mismatch('its content')}")
    return data


def write_metrics(folder: Path, metrics: Mapping[str, Any]) -> None:
    _write_json(folder / METRICS, metrics, indent=2)


def read_metrics(folder: Path) -> dict[str, Any]:
    """Reads `metrics.json`, or gives {}. Prediction can do without it, so damage only warns."""
    try:
        if is_intact(metrics := json.loads((folder / METRICS).read_bytes())):
            return metrics
    except OSError:
        return {}
    except DAMAGE:
        pass
    notice(f"warning: {folder / METRICS} is damaged or edited, so its columns are not followed.")
    return {}


def write_mistakes(folder: Path, rows: Sequence[Sequence[Any]]) -> None:
    csv.writer(text := io.StringIO()).writerows(map(never_a_formula, row) for row in rows)
    write_atomically(folder / MISTAKES, text.getvalue().encode(errors="replace"))


def write_log(folder: Path, history: Sequence[Mapping[str, Any]]) -> None:
    """Writes `metrics.jsonl` for a run made without the training loop, which writes its own."""
    write_atomically(folder / LOG, "".join(f"{json.dumps(r)}\n" for r in history).encode())


def tidy(folder: Path) -> None:
    """Removes the checkpoint and any half-written files from a finished run."""
    (folder / CHECKPOINT).unlink(missing_ok=True)
    for name in _FILES:
        remove_drafts(folder / name)
