"""Loads a pretrained model's tokenizer, configured as `transformers` would configure it."""

import functools
import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jaxnets._errors import InputError
from jaxnets._hub.files import Source, damaged, fetch, fetch_optional, one_line, read_json

if TYPE_CHECKING:
    from tokenizers import Tokenizer

_WORDPIECE = ("BertTokenizer", "DistilBertTokenizer", "ElectraTokenizer")
_AS_WRITTEN = ("PreTrainedTokenizer", "TokenizersBackend")  # these use tokenizer.json unchanged
# These add no special tokens unless the config asks for them.
_ADD_NOTHING = ("GPT2Tokenizer", "Qwen2Tokenizer", "gpt2 tokenizer", "qwen2 tokenizer")
_SPECIAL = ("pad", "unk", "cls", "sep", "mask")
# Maps settings in tokenizer_config.json to the fields of a BertNormalizer.
_NORMALIZER_FIELDS = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}


def tokenizer_settings(name_or_folder: Source) -> dict[str, Any]:
    path = fetch_optional(name_or_folder, "tokenizer_config.json")
    return read_json(path) if path else {}


def load_tokenizer(name_or_folder: Source) -> "Tokenizer":
    """Builds a tokenizer from `tokenizer.json` or `vocab.txt`, with no padding or truncation."""
    from tokenizers import Tokenizer

    def optional(filename: str) -> dict[str, Any]:
        path = fetch_optional(name_or_folder, filename)
        return read_json(path) if path else {}

    @functools.cache
    def kind() -> str:
        """Returns the tokenizer class that transformers would use, without its `Fast` suffix."""
        model = config if config.get("tokenizer_class") else optional("config.json")
        is_bert = model.get("model_type", "bert") in ("bert", "distilbert", "electra")
        otherwise = "BertTokenizer" if is_bert else f"{model['model_type']} tokenizer"
        return (model.get("tokenizer_class") or otherwise).removesuffix("Fast")

    path = fetch(name_or_folder, "tokenizer.json", "vocab.txt")
    config = tokenizer_settings(name_or_folder)
    try:
        if path.suffix == ".json":
            spec = read_json(path)
        else:
            if "added_tokens_decoder" not in config:  # older models list them in two other files
                added = optional("added_tokens.json")
                config |= optional("special_tokens_map.json")
                config["added_tokens_decoder"] = {i: {"content": text} for text, i in added.items()}
            spec = _wordpiece(path, config, kind())
        if not spec.get("post_processor") and _adds_tokens(kind(), config):
            spec["post_processor"] = _missing_post_processor(path, spec, config, kind())
        _apply_config(config, spec)
        return Tokenizer.from_str(json.dumps(spec | {"padding": None, "truncation": None}))
    except (InputError, OSError):
        raise
    except Exception as error:  # tokenizers raises nothing narrower
        raise InputError(
            f"{path} or the tokenizer_config.json beside it is damaged ({one_line(error)}); "
            "delete them, and download or copy them again"
        ) from error


def _adds_tokens(kind: str, config: dict[str, Any]) -> bool:
    """Whether this class of tokenizer puts special tokens around a text."""
    if kind in _ADD_NOTHING:
        return bool(config.get("add_bos_token") or config.get("add_eos_token"))
    return kind not in _AS_WRITTEN


def _apply_config(config: dict[str, Any], spec: dict[str, Any]) -> None:
    """Overrides the `tokenizer.json` in `spec` with `config`, as transformers does."""
    kind = (config.get("tokenizer_class") or "").removesuffix("Fast")
    if (spec.get("normalizer") or {}).get("type") == "BertNormalizer":
        spec["normalizer"] |= {
            new: config[k] for k, new in _NORMALIZER_FIELDS.items() if k in config
        }
    is_bytes = (spec.get("pre_tokenizer") or {}).get("type") == "ByteLevel"
    if is_bytes and kind not in _AS_WRITTEN and config.get("add_prefix_space") is not None:
        spec["pre_tokenizer"]["add_prefix_space"] = config["add_prefix_space"]
    if kind == "XLMRobertaTokenizer":  # this class strips leading and trailing spaces
        scheme = "always" if config.get("add_prefix_space", True) else "never"
        marks = {"type": "Metaspace", "replacement": "\u2581", "prepend_scheme": scheme}
        steps = [{"type": "WhitespaceSplit"}, marks]
        spec["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": steps}


def _text(token: Any) -> str:
    return token["content"] if isinstance(token, dict) else token


def _special_tokens(config: dict[str, Any]) -> dict[str, str]:
    return {role: _text(config.get(f"{role}_token") or f"[{role.upper()}]") for role in _SPECIAL}


def _missing_post_processor(path: Path, spec: Any, config: Any, kind: str) -> dict[str, Any]:
    """Builds the post-processor that puts `[CLS]` and `[SEP]` around a text."""
    if kind not in _WORDPIECE:
        raise InputError(
            f"{path} has no post_processor to add the special tokens of a {kind}; save it again "
            "with transformers' AutoTokenizer"
        )
    ids = spec["model"]["vocab"] | {t["content"]: t["id"] for t in spec.get("added_tokens") or ()}
    special = _special_tokens(config)
    if missing := [special[role] for role in ("unk", "cls", "sep") if special[role] not in ids]:
        raise damaged(path, f"it has no {missing[0]}")
    ends = {role: [special[role], ids[special[role]]] for role in ("cls", "sep")}
    return {"type": "BertProcessing", **ends}


def _wordpiece(path: Path, config: dict[str, Any], kind: str) -> dict[str, Any]:
    """Describes BERT's tokenizer for a `vocab.txt`, in the format of `tokenizer.json`."""
    if kind not in _WORDPIECE or not config.get("do_basic_tokenize", True):
        raise InputError(
            f"{path} is for a {kind} that does not split words as BERT's does; put a "
            "tokenizer.json beside it, or choose another model"
        )
    with path.open(encoding="utf-8") as lines:  # splitlines would break the token U+2028
        vocabulary = {line.rstrip("\n"): i for i, line in enumerate(lines)}
    if "A" in vocabulary and "do_lower_case" not in config:
        raise InputError(
            f"{path} has capitals, and nothing says whether to keep them; set do_lower_case in a "
            "tokenizer_config.json beside it"
        )

    special = _special_tokens(config)
    extra = config.get("additional_special_tokens") or config.get("extra_special_tokens") or ()
    all_special = {*special.values(), *map(_text, extra)}
    added = {vocabulary[token]: {"content": token} for token in all_special if token in vocabulary}
    added |= {int(i): token for i, token in config["added_tokens_decoder"].items()}

    def entry(i: int) -> dict[str, Any]:
        is_special = added[i]["content"] in all_special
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
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
    }
