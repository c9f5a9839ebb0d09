"""A pretrained model's tokenizer, set up as `transformers` would."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jaxnets._errors import InputError
from jaxnets._files import PathLike
from jaxnets._hub.content import damaged, one_line, read_json
from jaxnets._hub.files import fetch, fetch_optional

if TYPE_CHECKING:
    from tokenizers import Tokenizer

_WORDPIECE = ("BertTokenizer", "DistilBertTokenizer", "ElectraTokenizer")
_SPECIAL = ("pad", "unk", "cls", "sep", "mask")
# From the names in tokenizer_config.json to the normaliser's.
_NORMALISING = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}


def load_tokenizer(name_or_folder: PathLike) -> "Tokenizer":
    """A model's tokenizer, from `tokenizer.json` or `vocab.txt`. It neither pads nor truncates."""
    from tokenizers import Tokenizer

    def optional(filename: str) -> dict[str, Any]:
        path = fetch_optional(name_or_folder, filename)
        return read_json(path) if path else {}

    path = fetch(name_or_folder, "tokenizer.json", "vocab.txt")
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
