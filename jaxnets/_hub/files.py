"""Finds a model's files, and downloads those that are not on disk, all from one commit."""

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

ANSWER_SECONDS = 5.0
_COMMIT = re.compile("[0-9a-f]{40}")


class NoSuchFile(InputError):
    """The model exists, and has none of the files."""


class NotInSnapshot(InputError):
    """Other files of the model are cached, and the hub may not be asked about these."""


@dataclasses.dataclass(frozen=True)
class _AtRevision:
    name: str
    revision: str

    def __str__(self) -> str:
        return self.name


Source = PathLike | _AtRevision


def at_revision(name_or_folder: PathLike, revision: str | None) -> Source:
    if revision is None:
        return name_or_folder
    if not (isinstance(revision, str) and revision) or ".." in revision or revision[0] == "/":
        raise InputError(f"revision: expected a branch, a tag or a commit, got {revision!r}")
    if _folder(name_or_folder):
        raise InputError(f"{name_or_folder} is a folder, which has no revisions; leave that out")
    return _AtRevision(str(name_or_folder), revision)


def fetch(name_or_folder: Source, *filenames: str) -> Path:
    """The first of these alternatives that is on disk, or else the first that the hub has."""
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
    """None where the model has no such file, or is cached without it while downloads are off."""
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
    """None for what can only be a name on the hub."""
    given = os.fspath(name_or_folder)
    path = Path(os.path.expanduser(given))  # noqa: PTH111 (Path's raises for an unknown user)
    if given and os.path.isdir(path):  # noqa: PTH112 (Path's raises for an overlong name)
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
    """The one that `revision` stood for when the cache's files were fetched."""
    reference = _cache_of(name) / "refs" / revision
    commit = reference.read_text().strip() if reference.is_file() else revision
    return commit if _COMMIT.fullmatch(commit) else None


def _from_hub(name: str, revision: str, filenames: tuple[str, ...]) -> Path | None:
    from huggingface_hub import constants, try_to_load_from_cache

    # A path, a mark that the hub has no such file, or None where it was never asked.
    cached = {file: try_to_load_from_cache(name, file, revision=revision) for file in filenames}
    if paths := [path for path in cached.values() if isinstance(path, str)]:
        return Path(paths[0])
    for filename in (filename for filename, mark in cached.items() if mark is None):
        ours = os.environ.get("JAXNETS_OFFLINE", "0") not in ("", "0")
        if ours or constants.HF_HUB_OFFLINE:
            snapshots = _cache_of(name) / "snapshots"
            raise (NotInSnapshot if snapshots.is_dir() else InputError)(
                f"{name} is not a folder, its {filename} is not in the Hugging Face cache, and "
                f"{'JAXNETS' if ours else 'HF_HUB'}_OFFLINE forbids downloading it; unset that, "
                "or give a folder that holds the model"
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
        raise _gone(name, revision) from None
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
    except Exception as error:  # each release of the client has another HTTP library's errors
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


def _gone(name: str, revision: str) -> InputError:
    if (commit := _known_commit(name, revision)) in (None, revision):
        return InputError(f"{name} has no revision {revision}; check it, or leave it out")
    return InputError(
        f"the hub no longer serves the commit of {name} that is cached ({commit}); "
        f"run `hf download {name}` to move to its present one"
    )


def _hub_has(name: str, revision: str, filename: str) -> bool:
    """Whether the commit has this file. If not, the cache notes that, for use offline."""
    from huggingface_hub import errors

    commit = _known_commit(name, revision)
    try:
        found, answer = True, _commit_of(name, commit or revision, filename)
    except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError):
        raise
    except errors.HfHubHTTPError as error:
        # A mirror's 404 does not say what is missing, but every model has a config.
        is_plain = not isinstance(error, errors.RemoteEntryNotFoundError)
        if _status(error) != 404 or (is_plain and filename == "config.json" and not commit):
            raise
        found, answer = False, error.response.headers.get("X-Repo-Commit") if not is_plain else None
        try:
            answer = answer or _commit_of(name, commit or revision, "config.json")
        except errors.HfHubHTTPError as again:
            if commit and _status(again) == 404:
                raise _gone(name, revision) from None
            raise
    if commit and answer != commit:
        raise _gone(name, revision)
    if not found and answer and _COMMIT.fullmatch(answer):
        mark = _cache_of(name) / ".no_exist" / answer / filename
        with contextlib.suppress(OSError):  # a cache may be read-only
            mark.parent.mkdir(parents=True, exist_ok=True)
            mark.touch()
    return found


def _commit_of(name: str, revision: str, filename: str) -> str | None:
    """The client would retry for minutes, and its timeout does not cover name lookup."""
    from huggingface_hub import constants, get_hf_file_metadata, hf_hub_url

    chosen = constants.HF_HUB_ETAG_TIMEOUT != constants.DEFAULT_ETAG_TIMEOUT
    seconds = constants.HF_HUB_ETAG_TIMEOUT if chosen else ANSWER_SECONDS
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
