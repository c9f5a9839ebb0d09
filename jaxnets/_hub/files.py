"""Finds and reads a model's files. Missing ones are downloaded, all from the same commit."""

import contextlib
import dataclasses
import json
import os
import queue
import re
import threading
from pathlib import Path
from typing import Any

from jaxnets._errors import InputError
from jaxnets._io import PathLike

ANSWER_SECONDS = 5.0  # the default timeout of a request for a file's metadata
_COMMIT = re.compile("[0-9a-f]{40}")


class NoSuchFile(InputError):
    """The model exists, but has none of the requested files."""


class NotInSnapshot(InputError):
    """The model is partly cached, the requested file is not, and downloads are turned off."""


@dataclasses.dataclass(frozen=True)
class _AtRevision:
    name: str
    revision: str

    def __str__(self) -> str:
        return self.name


Source = PathLike | _AtRevision


def at_revision(name_or_folder: PathLike, revision: str | None) -> Source:
    """Validates `revision`, and returns a source that `fetch` reads at that revision."""
    if revision is None:
        return name_or_folder
    if not (isinstance(revision, str) and revision) or ".." in revision or revision[0] == "/":
        raise InputError(f"revision: expected a branch, a tag or a commit, got {revision!r}")
    if _folder(name_or_folder):
        raise InputError(f"{name_or_folder} is a folder, which has no revisions; leave that out")
    return _AtRevision(str(name_or_folder), revision)


def fetch(name_or_folder: Source, *filenames: str) -> Path:
    """Returns the first of `filenames` that is on disk, or else downloads the first on the hub."""
    if isinstance(name_or_folder, _AtRevision):
        path = _from_hub(name_or_folder.name, name_or_folder.revision, filenames)
    elif folder := _folder(name_or_folder):
        path = next((folder / name for name in filenames if (folder / name).is_file()), None)
    else:
        path = _from_hub(str(name_or_folder), "main", filenames)
    if path is None:
        raise NoSuchFile(
            f"{name_or_folder} has no {' or '.join(filenames)}; give a whole model, as "
            "save_pretrained writes it"
        )
    return path


def fetch_optional(name_or_folder: Source, filename: str) -> Path | None:
    """Like `fetch`, but returns None in place of raising `NoSuchFile` or `NotInSnapshot`."""
    try:
        return fetch(name_or_folder, filename)
    except (NoSuchFile, NotInSnapshot):
        return None


def one_line(error: Exception) -> str:
    return " ".join(str(error).split()) or type(error).__name__


def damaged(path: Path, why: object) -> InputError:
    return InputError(f"{path} is damaged ({why}); delete it, and download or copy it again")


def read_json(path: Path, kind: type = dict) -> Any:
    try:
        content = json.loads(path.read_bytes())
    except (RecursionError, ValueError) as error:
        raise damaged(path, one_line(error)) from None
    if not isinstance(content, kind):
        expected = "object" if kind is dict else "array"
        raise damaged(path, f"expected a JSON {expected}, got {type(content).__name__}")
    return content


def _folder(name_or_folder: PathLike) -> Path | None:
    """Returns the local folder, or None for a valid hub name. Raises for anything else."""
    given = os.fspath(name_or_folder)
    path = Path(os.path.expanduser(given))  # noqa: PTH111 (pathlib raises for an unknown user)
    if given and os.path.isdir(path):  # noqa: PTH112 (pathlib raises for an overlong name)
        return path
    if os.path.isfile(path):  # noqa: PTH113
        raise InputError(f"{given} is a file; give the model's folder")
    if isinstance(name_or_folder, str):
        from huggingface_hub.utils import validate_repo_id

        try:
            validate_repo_id(given)
            return None
        except ValueError:
            pass
    raise InputError(
        f"there is no folder {given!r}; give a model's folder, or a Hugging Face name such as "
        "google-bert/bert-base-uncased"
    )


def _cache_of(name: str) -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}")


def _known_commit(name: str, revision: str) -> str | None:
    """Returns the commit that the cache records for `revision`, or `revision` if it is a hash."""
    reference = _cache_of(name) / "refs" / revision
    commit = reference.read_text().strip() if reference.is_file() else revision
    return commit if _COMMIT.fullmatch(commit) else None


def _from_hub(name: str, revision: str, filenames: tuple[str, ...]) -> Path | None:
    from huggingface_hub import constants, try_to_load_from_cache

    # Each value is a path, a marker that the hub lacks the file, or None if the hub was not asked.
    cached = {file: try_to_load_from_cache(name, file, revision=revision) for file in filenames}
    if paths := [path for path in cached.values() if isinstance(path, str)]:
        return Path(paths[0])
    for filename in (filename for filename, mark in cached.items() if mark is None):
        jaxnets_offline = os.environ.get("JAXNETS_OFFLINE", "0") not in ("", "0")
        if jaxnets_offline or constants.HF_HUB_OFFLINE:
            snapshots = _cache_of(name) / "snapshots"
            variable = "JAXNETS_OFFLINE" if jaxnets_offline else "HF_HUB_OFFLINE"
            raise (NotInSnapshot if snapshots.is_dir() else InputError)(
                f"{name} is not a folder, its {filename} is not in the Hugging Face cache, and "
                f"{variable} forbids downloading it; unset that, or give a folder that holds the "
                "model"
            )
        if path := _download(name, revision, filename):
            return path
    return None


def _download(name: str, revision: str, filename: str) -> Path | None:
    from huggingface_hub import constants, errors, hf_hub_download

    try:
        if not _hub_has(name, revision, filename):
            return None
        return Path(
            hf_hub_download(name, filename, revision=_known_commit(name, revision) or revision)
        )
    except errors.RevisionNotFoundError:
        raise _missing_revision(name, revision) from None
    except InputError:
        raise
    except errors.GatedRepoError:
        raise InputError(
            f"{name} is gated; ask for access at {constants.ENDPOINT}/{name}, then run "
            "`hf auth login`"
        ) from None
    except errors.RepositoryNotFoundError:
        raise InputError(
            f"{name} is neither a folder nor a public model at {constants.ENDPOINT}; check the "
            "name, or for a private model run `hf auth login`"
        ) from None
    except Exception as error:  # releases of huggingface_hub use different HTTP libraries
        if isinstance(error, OSError) and error.errno:
            raise InputError(
                f"cannot store {name} in {constants.HF_HUB_CACHE} ({error.strerror}); set HF_HOME "
                "to a writable folder with room"
            ) from error
        status = _status(error)
        raise InputError(
            f"{name} is not a folder, and downloading its {filename} from {constants.ENDPOINT} "
            f"failed ({f'HTTP {status}' if status else one_line(error)}); check the name and the "
            "network, or give a folder that holds the model"
        ) from error


def _status(error: Exception) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def _missing_revision(name: str, revision: str) -> InputError:
    if (commit := _known_commit(name, revision)) in (None, revision):
        return InputError(f"{name} has no revision {revision}; check it, or leave it out")
    return InputError(
        f"the hub no longer serves the commit of {name} that is cached ({commit}); "
        f"run `hf download {name}` to move to its present one"
    )


def _hub_has(name: str, revision: str, filename: str) -> bool:
    """Returns whether the commit has this file. The cache records a miss, for offline use."""
    from huggingface_hub import errors

    commit = _known_commit(name, revision)
    try:
        found, served = True, _commit_of(name, commit or revision, filename)
    except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError):
        raise
    except errors.HfHubHTTPError as error:
        # A mirror's 404 does not say whether the file or the model is missing. Every model has a
        # config.json, so asking for that tells the two apart.
        is_generic = not isinstance(error, errors.RemoteEntryNotFoundError)
        if _status(error) != 404 or (is_generic and filename == "config.json" and not commit):
            raise
        found = False
        served = None if is_generic else error.response.headers.get("X-Repo-Commit")
        try:
            served = served or _commit_of(name, commit or revision, "config.json")
        except errors.HfHubHTTPError as config_error:
            if commit and _status(config_error) == 404:
                raise _missing_revision(name, revision) from None
            raise
    if commit and served != commit:
        raise _missing_revision(name, revision)
    if not found and served and _COMMIT.fullmatch(served):
        mark = _cache_of(name) / ".no_exist" / served / filename
        with contextlib.suppress(OSError):  # a cache may be read-only
            mark.parent.mkdir(parents=True, exist_ok=True)
            mark.touch()
    return found


def _commit_of(name: str, revision: str, filename: str) -> str | None:
    """Asks the hub which commit it serves this file from, with a hard timeout.

    The request runs in a thread because huggingface_hub would retry for minutes, and its own
    timeout does not cover DNS lookup.
    """
    from huggingface_hub import constants, get_hf_file_metadata, hf_hub_url

    is_overridden = constants.HF_HUB_ETAG_TIMEOUT != constants.DEFAULT_ETAG_TIMEOUT
    seconds = constants.HF_HUB_ETAG_TIMEOUT if is_overridden else ANSWER_SECONDS
    outcome: queue.Queue[Any] = queue.Queue()

    def ask() -> None:
        try:
            url = hf_hub_url(name, filename, revision=revision)
            outcome.put(get_hf_file_metadata(url, timeout=2 * seconds).commit_hash)
        except Exception as error:
            outcome.put(error)

    threading.Thread(target=ask, daemon=True).start()
    try:
        answer = outcome.get(timeout=seconds)
    except queue.Empty:
        raise TimeoutError(f"no answer in {seconds:g} s; HF_HUB_ETAG_TIMEOUT sets that") from None
    if isinstance(answer, Exception):
        raise answer
    return answer
