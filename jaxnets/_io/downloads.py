"""Checksummed downloads into the user's cache."""

import os
import queue
import tempfile
import threading
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from jaxnets._errors import notice
from jaxnets._io.writing import write_atomically

ANSWER_SECONDS = 3.0
STALL_SECONDS = 10.0


class Unavailable(Exception):
    """A download failed. The message is a clause that gives the reason, for a longer sentence."""


def is_offline() -> bool:
    return os.environ.get("JAXNETS_OFFLINE", "0") not in ("", "0")


def cache_folder() -> Path:
    import platformdirs

    return platformdirs.user_cache_path("jaxnets")


def _require_answer(url: str) -> None:
    """Raises `Unavailable` unless the server answers within `ANSWER_SECONDS`.

    The request runs in a thread, because the timeout of `requests` does not cover name lookup, and
    starts again for each of a host's addresses.
    """
    import requests

    outcome: queue.Queue[OSError | None] = queue.Queue()

    def ask() -> None:
        try:
            requests.head(url, timeout=ANSWER_SECONDS).close()
            outcome.put(None)
        except OSError as error:
            outcome.put(error)

    threading.Thread(target=ask, daemon=True).start()
    try:
        if error := outcome.get(timeout=ANSWER_SECONDS):
            late = isinstance(error, requests.Timeout)
            raise Unavailable("no answer" if late else "no connection")
    except queue.Empty:
        raise Unavailable("no answer") from None


def _download(url: str, checksum: str, folder: str) -> dict[str, bytes]:
    """Downloads a file, or a .tgz archive of files, and returns the contents by file name."""
    import tarfile

    import pooch

    _require_answer(url)
    notice(f"Downloading {url}")
    pooch.get_logger().setLevel("WARNING")
    downloader = pooch.HTTPDownloader(timeout=STALL_SECONDS, chunk_size=1 << 16)
    name = PurePosixPath(url).name
    try:
        path = Path(pooch.retrieve(url, checksum, name, folder, downloader=downloader))
    except ValueError:
        raise Unavailable("wrong checksum") from None
    except OSError as error:
        status = getattr(getattr(error, "response", None), "status_code", None)
        raise Unavailable(f"HTTP {status}" if status else "transfer cut off") from None
    if path.suffix != ".tgz":
        return {name: path.read_bytes()}
    with tarfile.open(path) as archive:
        members = ((member.name, archive.extractfile(member)) for member in archive)
        return {PurePosixPath(name).name: file.read() for name, file in members if file}


def fetch(sources: Sequence[dict[str, str]], names: Sequence[str], folder: Path) -> None:
    """Puts the named files into `folder`, from the first source, `{url: checksum}`, that works."""
    if is_offline():
        raise Unavailable("JAXNETS_OFFLINE forbids downloading it")
    faults = []
    for source in sources:
        files: dict[str, bytes] = {}
        try:
            with tempfile.TemporaryDirectory() as scratch:
                for url, checksum in source.items():
                    files |= _download(url, checksum, scratch)
            for name in names:
                write_atomically(folder / name, files[name])
            return
        except Unavailable as error:
            faults.append(f"{url}: {error}")
        except OSError as error:
            raise Unavailable(f"it cannot be stored in {folder} ({error.strerror})") from None
    raise Unavailable(f"downloading it failed ({'; '.join(faults)})")
