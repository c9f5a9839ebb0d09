"""The files of a pretrained model, from the Hugging Face hub, its cache, or a folder."""

import json
import os
import queue
import threading
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jaxnets._errors import InputError
from jaxnets._files import PathLike

if TYPE_CHECKING:
    from tokenizers import Tokenizer

ANSWER_SECONDS = 5.0
_WORDPIECE = ("BertTokenizer", "DistilBertTokenizer", "ElectraTokenizer")
_SPECIAL = ("pad", "unk", "cls", "sep", "mask")
# From the names in tokenizer_config.json to the normaliser's.
_NORMALISING = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}


def fetch(name_or_folder: PathLike, filename: str, *, required: bool = True) -> Path | None:
    """A file of a folder or of a model on the hub. What is cached is used without the network.

    Unless `required`, it is None where the model has no such file, and also where downloads are
    forbidden and the cache has the model without it.
    """
    try:
        return fetch_first(name_or_folder, filename)
    except (NoSuchFile, _NotInSnapshot):
        if required:
            raise
        return None


class NoSuchFile(InputError):
    """The model exists, and has none of the files."""


class _NotInSnapshot(InputError):
    """Other files of the model are cached, and the hub may not be asked about these."""


def fetch_first(name_or_folder: PathLike, *filenames: str) -> Path:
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


def one_line(error: Exception) -> str:
    return " ".join(str(error).split()) or type(error).__name__


def damaged(path: Path, why: object) -> InputError:
    return InputError(f"{path} is damaged ({why}); delete it, and download or copy it again")


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (RecursionError, ValueError) as error:
        raise damaged(path, one_line(error)) from None
    if not isinstance(content, dict):
        raise damaged(path, f"expected a JSON object, got {type(content).__name__}")
    return content


def load_tokenizer(name_or_folder: PathLike) -> "Tokenizer":
    """A model's tokenizer, from `tokenizer.json` or `vocab.txt`. It neither pads nor truncates."""
    from tokenizers import Tokenizer

    def optional(filename: str) -> dict[str, Any]:
        path = fetch(name_or_folder, filename, required=False)
        return read_json(path) if path else {}

    path = fetch_first(name_or_folder, "tokenizer.json", "vocab.txt")
    config = optional("tokenizer_config.json")
    try:
        if path.suffix == ".json":
            spec = read_json(path)
        else:
            if "added_tokens_decoder" not in config:  # older models have two more files for it
                added = optional("added_tokens.json")
                config |= optional("special_tokens_map.json")
                config["added_tokens_decoder"] = {i: {"content": text} for text, i in added.items()}
            spec = _wordpiece(path, config)
        # Where the two files disagree, transformers follows the config.
        if (spec.get("normalizer") or {}).get("type") == "BertNormalizer":
            spec["normalizer"] |= {new: config[k] for k, new in _NORMALISING.items() if k in config}
        return Tokenizer.from_str(json.dumps(spec | {"padding": None, "truncation": None}))
    except (InputError, OSError):
        raise
    except Exception as error:  # tokenizers raises nothing narrower
        raise InputError(
            f"{path} or the tokenizer_config.json beside it is damaged ({one_line(error)}); "
            "delete them, and download or copy them again"
        ) from error


def _wordpiece(path: Path, config: dict[str, Any]) -> dict[str, Any]:
    """BERT's tokenizer over a `vocab.txt`, in the format of `tokenizer.json`."""
    kind = (config.get("tokenizer_class") or "BertTokenizer").removesuffix("Fast")
    if kind not in _WORDPIECE or not config.get("do_basic_tokenize", True):
        raise InputError(
            f"{path} is for a {kind} that does not split words as BERT's does; put a "
            "tokenizer.json beside it, or choose another model"
        )
    with path.open(encoding="utf-8") as lines:  # splitlines would also split at U+2028, a token
        vocabulary = {line.rstrip("\n"): i for i, line in enumerate(lines)}
    if "A" in vocabulary and "do_lower_case" not in config:
        raise InputError(
            f"{path} has capitals, and nothing says whether to keep them; set do_lower_case in a "
            "tokenizer_config.json beside it"
        )

    def text(token: Any) -> str:
        return token["content"] if isinstance(token, dict) else token

    special = {role: text(config.get(f"{role}_token") or f"[{role.upper()}]") for role in _SPECIAL}
    extra = config.get("additional_special_tokens") or config.get("extra_special_tokens") or ()
    whole = {*special.values(), *map(text, extra)}
    added = {vocabulary[token]: {"content": token} for token in whole if token in vocabulary}
    added |= {int(i): token for i, token in config["added_tokens_decoder"].items()}
    ids = vocabulary | {token["content"]: i for i, token in added.items()}
    if missing := [special[role] for role in ("unk", "cls", "sep") if special[role] not in ids]:
        raise damaged(path, f"it has no {missing[0]}")

    def entry(i: int) -> dict[str, Any]:
        is_special = added[i]["content"] in whole
        flags = dict.fromkeys(("single_word", "lstrip", "rstrip"), False)
        return flags | {"id": i, "special": is_special, "normalized": not is_special} | added[i]

    return {
        "version": "1.0",
        "added_tokens": [entry(i) for i in sorted(added)],
        "normalizer": {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": True,
            "strip_accents": None,
            "lowercase": True,
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "model": {
            "type": "WordPiece",
            "vocab": vocabulary,
            "unk_token": special["unk"],
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
        },
        "post_processor": {
            "type": "BertProcessing",
            **{role: [special[role], ids[special[role]]] for role in ("cls", "sep")},
        },
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
    }
