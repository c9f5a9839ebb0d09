"""Writes files and folders atomically, so that a reader never finds a partial one."""

import contextlib
import errno
import functools
import glob
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from jaxnets._errors import InputError

LOCK = ".jaxnets.lock"  # a folder that has only this is still empty


def _draft_path(path: Path) -> Path:
    return path.with_name(f".{path.name[:100]}.{secrets.token_hex(4)}.partial")


def remove_drafts(path: Path) -> None:
    """Deletes what killed writers of `path` left behind."""
    path = path.resolve()
    for draft in path.parent.glob(f".{glob.escape(path.name[:100])}.*.partial"):
        draft.unlink(missing_ok=True)


@contextlib.contextmanager
def _errors_naming(draft: Path, path: Path) -> Iterator[None]:
    """Rewrites an `OSError` about `draft` to name `path`, which is what the user chose.

    An error that names no file, such as that of a full disk, is given `path` too.
    """
    try:
        yield
    except OSError as error:
        named = Path(error.filename) if isinstance(error.filename, str | Path) else draft
        if error.errno is None or not named.is_relative_to(draft):
            raise
        raise OSError(error.errno, error.strerror, str(path / named.relative_to(draft))) from None


def _copy_permissions(old: Path, new: Path) -> None:
    found = old.stat()
    for owner in (-1, found.st_gid), (found.st_uid, -1):
        with contextlib.suppress(OSError):  # only root may give a file away
            os.chown(new, *owner)
    with contextlib.suppress(PermissionError):  # some file systems, such as FAT, keep none
        shutil.copystat(old, new)  # with its access control list


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Yields a draft file, which becomes `path` if the block completes.

    An existing file keeps its permissions, and one that the user may not write is not replaced.
    """
    target = path.resolve()  # writes through a symbolic link instead of replacing it
    target.parent.mkdir(parents=True, exist_ok=True)
    draft, exists = _draft_path(target), target.is_file()
    if exists and not os.access(target, os.W_OK):
        raise OSError(errno.EACCES, os.strerror(errno.EACCES), str(path))
    if target.exists() and not exists and not target.is_dir():
        raise InputError(f"{path} is a device or a pipe; give the name of a file to write")
    # Until it has the old file's permissions, nobody else may open the draft.
    opener = functools.partial(os.open, mode=0o600 if exists else 0o666)
    with _errors_naming(draft, path):
        try:
            with open(draft, "xb", opener=opener) as file:
                if exists:
                    _copy_permissions(target, draft)
                yield file
                file.flush()
                os.fsync(file.fileno())
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)


def write_atomically(path: Path, data: bytes) -> None:
    with replacing(path) as file:
        file.write(data)


def check_export(path: Path, signature: bytes) -> None:
    """Raises if there is a file that is not empty, and does not begin with `signature`."""
    if path.is_file():
        with path.open("rb") as file:
            if file.read(len(signature)) not in (b"", signature):
                raise InputError(
                    f"the export would replace {path}, which is not an earlier export by jaxnets; "
                    "choose another name, or delete that file"
                )


def write_export(path: Path, data: bytes, signature: bytes) -> None:
    """Writes a file that begins with `signature`, in place of none, an empty one or one like it."""
    check_export(path, signature)
    write_atomically(path, data)


def require_vacant(folder: Path) -> None:
    """Raises `jn.InputError` unless `folder` is empty, or is absent and can be made."""
    if folder.exists() and not (folder.is_dir() and all(p.name == LOCK for p in folder.iterdir())):
        raise InputError(f"{folder} already exists; choose another folder, or delete that one")
    nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        raise InputError(f"cannot write {folder}: {nearest} is not a writable folder")


@contextlib.contextmanager
def new_folder(folder: Path, last: str = "") -> Iterator[Path]:
    """A context that gives a draft folder, which becomes `folder` if the block completes.

    `folder` must be absent or empty. If it exists, the files are moved into it one by one, and the
    one named `last` is moved last.
    """
    require_vacant(folder)
    # An existing folder may be a mount point or someone's working directory, so it is kept.
    kept = folder.exists()
    draft = _draft_path(folder / "draft" if kept else folder.resolve())
    with _errors_naming(draft, folder):
        draft.mkdir(parents=True)
        try:
            yield draft
            if kept:
                for path in sorted(draft.iterdir(), key=lambda path: path.name == last):
                    path.rename(folder / path.name)
            else:
                draft.rename(folder.resolve())
        finally:
            shutil.rmtree(draft, ignore_errors=True)
