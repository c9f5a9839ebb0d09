"""Finds a model's files, and downloads those that are not on disk."""

import os
import queue
import threading
from pathlib import Path

from jaxnets._errors import InputError
from jaxnets._files import PathLike
from jaxnets._hub.content import one_line

ANSWER_SECONDS = 5.0


class NoSuchFile(InputError):
    """The model exists, and has none of the files."""


class _NotInSnapshot(InputError):
    """Other files of the model are cached, and the hub may not be asked about these."""


def fetch(name_or_folder: PathLike, *filenames: str) -> Path:
    """The first of these alternatives that is on disk, or else the first that the hub has."""
    if folder := _folder(name_or_folder):
        path = next((folder / name for name in filenames if (folder / name).is_file()), None)
    else:
        path = _from_hub(str(name_or_folder), filenames)
    if path is None:
        raise NoSuchFile(
            f"{name_or_folder} has no {' or '.join(filenames)}; give a whole model, as "
            "save_pretrained writes it"
        )
    return path


def fetch_optional(name_or_folder: PathLike, filename: str) -> Path | None:
    """None where the model has no such file, or is cached without it while downloads are off."""
    try:
        return fetch(name_or_folder, filename)
    except (NoSuchFile, _NotInSnapshot):
        return None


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


def _from_hub(name: str, filenames: tuple[str, ...]) -> Path | None:
    from huggingface_hub import constants, try_to_load_from_cache

    # A path, a mark that the hub has no such file, or None where it was never asked.
    cached = {filename: try_to_load_from_cache(name, filename) for filename in filenames}
    if paths := [path for path in cached.values() if isinstance(path, str)]:
        return Path(paths[0])
    for filename in (filename for filename, mark in cached.items() if mark is None):
        ours = os.environ.get("JAXNETS_OFFLINE", "0") not in ("", "0")
        if ours or constants.HF_HUB_OFFLINE:
            snapshots = Path(constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}/snapshots")
            raise (_NotInSnapshot if snapshots.is_dir() else InputError)(
                f"{name} is not a folder, its {filename} is not in the Hugging Face cache, and "
                f"{'JAXNETS' if ours else 'HF_HUB'}_OFFLINE forbids downloading it; unset that, "
                "or give a folder that holds the model"
            )
        if path := _download(name, filename):
            return path
    return None


def _download(name: str, filename: str) -> Path | None:
    from huggingface_hub import constants, errors, hf_hub_download

    try:
        _require_answer(name, filename)
        return Path(hf_hub_download(name, filename))
    except errors.RemoteEntryNotFoundError:
        return None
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
        status = getattr(getattr(error, "response", None), "status_code", None)
        raise InputError(
            f"{name} is not a folder, and downloading its {filename} from {constants.ENDPOINT} "
            f"failed ({f'HTTP {status}' if status else one_line(error)}); check the name and the "
            "network, or give a folder that holds the model"
        ) from error


def _require_answer(name: str, filename: str) -> None:
    """The client retries for minutes, and its timeout does not cover name lookup."""
    from huggingface_hub import constants, errors, get_hf_file_metadata, hf_hub_url

    chosen = constants.HF_HUB_ETAG_TIMEOUT != constants.DEFAULT_ETAG_TIMEOUT
    seconds = constants.HF_HUB_ETAG_TIMEOUT if chosen else ANSWER_SECONDS
    outcome: queue.Queue[Exception | None] = queue.Queue()

    def ask() -> None:
        try:
            get_hf_file_metadata(hf_hub_url(name, filename), timeout=2 * seconds)
            outcome.put(None)
        except Exception as error:
            outcome.put(error)

    threading.Thread(target=ask, daemon=True).start()
    try:
        error = outcome.get(timeout=seconds)
    except queue.Empty:
        raise TimeoutError(f"no answer in {seconds:g} s; HF_HUB_ETAG_TIMEOUT sets that") from None
    # The download finds a file absent too, and notes that in the cache.
    if error and not isinstance(error, errors.RemoteEntryNotFoundError):
        raise error
