"""Finds a model's files. Missing ones are downloaded, all from the commit of its `config.json`.

Only `huggingface_hub` writes to the cache. That a model lacks a file is known from the commit's
list of files, which the library caches, or else from the library's record of the hub's answer.
"""

import contextlib
import dataclasses
import functools
import os
import queue
import shutil
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from jaxnets._errors import InputError, notice
from jaxnets._io import PathLike
from jaxnets._io.downloads import is_offline

T = TypeVar("T")
_CONFIG = "config.json"  # every model has one
ON_THE_HUB = "hf:"
# The largest file of each kind but weights. The largest real tokenizer.json has 35 MB, vocab.txt
# 5 MB, and file of settings 1 MB.
_MOST_MEGABYTES, _MOST_MEGABYTES_OF_SETTINGS = {"tokenizer.json": 128, "vocab.txt": 32}, 8


class NoSuchFile(InputError):
    """The model exists, but has none of the requested files."""


class _NotCached(InputError):
    """The cache cannot tell whether the model has a file, and downloads are turned off."""


@dataclasses.dataclass(frozen=True)
class _OnHub:
    name: str
    revision: str = "main"

    def __str__(self) -> str:
        return self.name


Source = PathLike | _OnHub


def at_revision(name_or_folder: PathLike, revision: str | None) -> Source:
    """Validates `revision`, and returns a source that `fetch` reads at that revision."""
    place = _locate(name_or_folder)
    if revision is None:
        return place if isinstance(place, _OnHub) else name_or_folder
    if not (isinstance(revision, str) and revision) or ".." in revision or revision[0] == "/":
        raise InputError(f"revision: expected a branch, a tag or a commit, got {revision!r}")
    if not isinstance(place, _OnHub):
        raise InputError(f"{name_or_folder} is a folder, which has no revisions; leave that out")
    return _OnHub(place.name, revision)


def fetch(source: Source, *filenames: str) -> Path:
    """Returns the first of `filenames` that the model has."""
    place = _locate(source)
    for filename in filenames:
        path = _from_hub(place, filename) if isinstance(place, _OnHub) else place / filename
        if path and path.is_file():
            _check_size(source, filename, path.stat().st_size)
            return path
    raise NoSuchFile(
        f"{source} has no {' or '.join(filenames)}; give a whole model, as save_pretrained "
        "writes it"
    )


def fetch_optional(source: Source, filename: str, *, rare: bool = False) -> Path | None:
    """Like `fetch`, but returns None if the model lacks the file.

    If downloads are off and the cache cannot tell, that is an error. For a `rare` file it is a
    notice, since a cache that holds all that a model needs often has no record of such a file.
    """
    try:
        return fetch(source, filename)
    except NoSuchFile:
        return None
    except _NotCached:
        if not rare:
            raise
        notice(f"Assuming that {source} has no {filename}. Load it once online to check.")
        return None


def copy(source: Source, filename: str, folder: Path) -> Path | None:
    """Copies a file into `folder` and returns the copy, if the model has that file."""
    if not (path := fetch_optional(source, filename, rare=True)):
        return None
    (folder / filename).parent.mkdir(exist_ok=True)
    return shutil.copyfile(path, folder / filename)


def name_and_revision(source: Source) -> tuple[str, str | None]:
    """Returns what finds the model again from any working directory."""
    if isinstance(place := _locate(source), _OnHub):
        return place.name, None if place.revision == "main" else place.revision
    return str(place.absolute()), None


def _check_size(source: Source, filename: str, size: int) -> None:
    most = _MOST_MEGABYTES.get(filename, _MOST_MEGABYTES_OF_SETTINGS)
    if size > most * 10**6 and not filename.endswith(".safetensors"):
        raise InputError(
            f"the {filename} of {source} has {size:,} bytes, and the limit is {most} MB; check "
            "that it is the model's own"
        )


def _locate(source: Source) -> Path | _OnHub:
    """Returns the local folder or the model on the hub. `hf:` before a name means the hub."""
    if isinstance(source, _OnHub):
        return source
    given = os.fspath(source)
    path = Path(os.path.expanduser(given))  # noqa: PTH111 (pathlib raises for an unknown user)
    if given and os.path.isdir(path):  # noqa: PTH112 (pathlib raises for an overlong name)
        return path
    if os.path.isfile(path):  # noqa: PTH113
        raise InputError(f"{given} is a file; give the model's folder")
    if isinstance(source, str):
        from huggingface_hub.utils import validate_repo_id

        with contextlib.suppress(ValueError):
            validate_repo_id(name := given.removeprefix(ON_THE_HUB))
            return _OnHub(name)
    raise InputError(
        f"there is no folder {given!r}; give a model's folder, or a Hugging Face name such as "
        "google-bert/bert-base-uncased"
    )


def _from_hub(model: _OnHub, filename: str) -> Path | None:
    """Returns the file from the cache or else from the hub, or None if the model lacks it."""
    from huggingface_hub import constants, try_to_load_from_cache

    # This is a path, a marker that the hub lacks the file, or None if the hub was not asked.
    cached = try_to_load_from_cache(model.name, filename, revision=model.revision)
    if isinstance(cached, str):
        return Path(cached)
    files = _cached_listing(model.name, model.revision)
    if (cached is not None) if files is None else (filename not in files):
        return None
    # A cached file lies in a folder that is named after its commit.
    commit = None if filename == _CONFIG else fetch(model, _CONFIG).parent.name
    if is_offline() or constants.HF_HUB_OFFLINE:
        raise (_NotCached if commit and files is None else InputError)(
            f"{model} is not a folder, its {filename} is not in the Hugging Face cache, and "
            f"{'JAXNETS_OFFLINE' if is_offline() else 'HF_HUB_OFFLINE'} forbids asking the hub "
            "for it; load the model once without that, or give a folder that holds it"
        )
    with _explaining_failures(model, filename, commit):
        return _download(model, filename, commit)


def _cached_listing(name: str, revision: str) -> set[str] | None:
    """Returns the names of a revision's files, or None if the cache does not list them."""
    from huggingface_hub import errors, get_cached_repo_tree

    try:
        return {file.path for file in get_cached_repo_tree(name, revision=revision)}
    except errors.CachedRepoTreeNotFoundError:
        return None


def _listing(name: str, commit: str) -> set[str] | None:
    """Has the library cache a commit's list of files. Returns None if a mirror serves no lists."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import tqdm

    class NoBar(tqdm):
        def __init__(self, *arguments: Any, **keywords: Any) -> None:
            super().__init__(*arguments, **keywords | {"disable": True})

    options: Any = {"revision": commit, "allow_patterns": _CONFIG, "tqdm_class": NoBar}
    with contextlib.suppress(Exception):  # asking for the file itself will say what is wrong
        _in_time(functools.partial(snapshot_download, name, **options))
    return _cached_listing(name, commit)


def _download(model: _OnHub, filename: str, commit: str | None) -> Path | None:
    """Downloads a file of `commit`, which is None for the `config.json` that settles it."""
    from huggingface_hub import errors, hf_hub_download

    revision, files = commit or model.revision, None
    if size := _size_on_hub(model, filename, commit):
        _check_size(model, filename, size)
    elif size is None and commit:
        # A mirror's 404 may mean that it has lost the commit, or that it failed this once.
        files = _listing(model.name, commit)
        if files is not None and filename not in files:
            return None
        if _size_on_hub(model, _CONFIG, commit) is None:
            raise _missing_revision(model, commit)
    try:
        return Path(hf_hub_download(model.name, filename, revision=revision))
    except errors.EntryNotFoundError as error:
        is_said = isinstance(error, errors.RemoteEntryNotFoundError)
        if not files and (is_said or (commit and size is None and _status(error) == 404)):
            return None
        raise


def _size_on_hub(model: _OnHub, filename: str, commit: str | None) -> int | None:
    """Returns the size of a file, or None if the hub answers that it has none."""
    from huggingface_hub import constants, errors, get_hf_file_metadata, hf_hub_url

    url = hf_hub_url(model.name, filename, revision=commit or model.revision)
    longer = 2 * constants.HF_HUB_ETAG_TIMEOUT  # so that `_in_time` is the one to give up
    try:
        found = _in_time(lambda: get_hf_file_metadata(url, timeout=longer))
    except errors.HfHubHTTPError as error:
        is_more = isinstance(error, errors.RepositoryNotFoundError | errors.RevisionNotFoundError)
        if is_more or _status(error) != 404:
            raise
        return None
    if commit and found.commit_hash != commit:
        raise _missing_revision(model, commit)
    return found.size or 0


def _in_time(request: Callable[[], T]) -> T:
    """Makes a request in a thread, and gives up after the library's timeout for metadata.

    Its own timeout covers neither DNS lookup nor its retries, which go on for minutes.
    """
    from huggingface_hub import constants

    outcome: queue.Queue[Any] = queue.Queue()

    def ask() -> None:
        try:
            outcome.put(request())
        except Exception as error:
            outcome.put(error)

    threading.Thread(target=ask, daemon=True).start()
    try:
        answer = outcome.get(timeout=(seconds := constants.HF_HUB_ETAG_TIMEOUT))
    except queue.Empty:
        raise TimeoutError(f"no answer in {seconds:g} s; HF_HUB_ETAG_TIMEOUT sets that") from None
    if isinstance(answer, Exception):
        raise answer
    return answer


@contextlib.contextmanager
def _explaining_failures(model: _OnHub, filename: str, commit: str | None) -> Iterator[None]:
    from huggingface_hub import constants, errors

    try:
        yield
    except InputError:
        raise
    except errors.RevisionNotFoundError:
        raise _missing_revision(model, commit) from None
    except errors.GatedRepoError:
        raise InputError(
            f"{model} is gated; ask for access at {constants.ENDPOINT}/{model}, then run "
            "`hf auth login`"
        ) from None
    except errors.RepositoryNotFoundError:
        raise InputError(
            f"{model} is neither a folder nor a public model at {constants.ENDPOINT}; check the "
            "name, or for a private model run `hf auth login`"
        ) from None
    except Exception as error:  # releases of huggingface_hub use different HTTP libraries
        if isinstance(error, OSError) and error.errno:
            raise InputError(
                f"cannot store {model} in {constants.HF_HUB_CACHE} ({error.strerror}); set "
                "HF_HOME to a writable folder with room"
            ) from error
        status = _status(error)
        raise InputError(
            f"{model} is not a folder, and downloading its {filename} from {constants.ENDPOINT} "
            f"failed ({f'HTTP {status}' if status else one_line(error)}); check the name and the "
            "network, or give a folder that holds the model"
        ) from error


def _status(error: Exception) -> int | None:
    """Returns the HTTP status behind an error, or behind the error that caused it."""
    response = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
    return getattr(response, "status_code", None)


def _missing_revision(model: _OnHub, commit: str | None) -> InputError:
    if commit in (None, model.revision):
        return InputError(f"{model} has no revision {model.revision}; check it, or leave it out")
    return InputError(
        f"the hub no longer serves the commit of {model} that is cached ({commit}); "
        f"run `hf download {model}` to move to its present one"
    )


def one_line(error: object) -> str:
    return " ".join(str(error).split()) or type(error).__name__
