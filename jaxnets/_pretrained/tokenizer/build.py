"""Loads a pretrained model's tokenizer, as transformers' `AutoTokenizer` would build it."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jaxnets._errors import InputError, notice
from jaxnets._pretrained.hub.files import Source, fetch, fetch_optional, one_line
from jaxnets._pretrained.hub.settings import Known, damaged, read_json, read_optional, unsupported
from jaxnets._pretrained.settings import MOST_TOKENS
from jaxnets._pretrained.tokenizer.classes import CLASSES, Spec, TokenizerClass, steps_of, text_of

if TYPE_CHECKING:
    from tokenizers import Tokenizer

_AS_WRITTEN = "TokenizersBackend", "PreTrainedTokenizer", "PythonBackend"
# The class of a model whose files name none. Other models use tokenizer.json as it is written.
_USUAL_CLASSES = {
    **dict.fromkeys(("bert", "distilbert", "electra"), "BertTokenizer"),
    **dict.fromkeys(("qwen2", "qwen3"), "Qwen2Tokenizer"),
    "roberta": "RobertaTokenizer",
    "xlm-roberta": "XLMRobertaTokenizer",
    "gpt2": "GPT2Tokenizer",
    "mpnet": "MPNetTokenizer",
    "t5": "T5Tokenizer",
}
_ALWAYS_USUAL = "mistral", "modernbert", "qwen2"  # transformers ignores the class that these name
_ROLES = "bos", "eos", "unk", "sep", "pad", "cls", "mask"  # in the order that new ones get ids
_SPECIAL_TOKENS = "*_token *_special_tokens"
_SETTINGS = Known(
    _SPECIAL_TOKENS,
    "tokenizer_class added_tokens_decoder model_max_length max_len truncation_side do_lower_case",
    "strip_accents tokenize_chinese_chars add_prefix_space legacy model_input_names",
    "extra_ids",
    # Where the files came from.
    "_* *_file name_or_path is_local local_files_only backend processor_class vocab_size use_fast",
    "from_slow trust_remote_code revision cache_dir subfolder files_loaded unsloth_* device_map",
    "repo_type force_download",
    # Meant for the model, and saved because they were passed to the tokenizer too.
    "torch_dtype dtype model_type problem_type num_labels id2label label2id from_tf from_pt",
    "ignore_mismatched_sizes output_attentions output_hidden_states",
    # Left over from a call, which sets them anew.
    "max_length stride truncation truncation_strategy padding padding_side pad_to_multiple_of",
    "pad_token_type_id pad_to_max_length is_split_into_words add_special_tokens verbose",
    "return_* *_token_id",
    # For chats, offsets and decoding.
    "chat_template use_default_system_prompt response_template response_schema chat_control_tokens",
    "sanitize_control_tokens trim_offsets errors clean_up_tokenization_spaces suffix_first",
    "spaces_between_special_tokens",
    # Read only by other classes of tokenizer, or by none.
    "do_basic_tokenize never_split sp_model_kwargs keep_accents lowercase do_lower normalization",
    "fix_mistral_regex strip_accent",
    assumed={"split_special_tokens": False, "auto_map": None, "init_inputs": []},
)
_SPEC = Known(
    "version truncation padding added_tokens normalizer pre_tokenizer model post_processor decoder"
)


def read_tokenizer(source: Source) -> "Tokenizer":
    """Builds a tokenizer from `tokenizer.json` or `vocab.txt`, with no padding or truncation."""
    return tokenizer_and_settings(source, {})[0]


def tokenizer_and_settings(
    source: Source, overrides: Mapping[str, Any]
) -> tuple["Tokenizer", dict[str, Any]]:
    """Returns the tokenizer, and the settings of its files after `overrides`."""
    path = fetch(source, "tokenizer.json", "vocab.txt")
    settings = read_optional(source, "tokenizer_config.json", _SETTINGS)
    try:
        spec = _SPEC.check(path, read_json(path)) if path.suffix == ".json" else _wordpieces(path)
        if "added_tokens_decoder" not in settings:
            settings |= _older_settings(source, path, spec, settings)
        settings |= overrides
        if spec.get("truncation"):
            settings.setdefault("truncation_side", spec["truncation"].get("direction", "").lower())
        kind = _class_of(path, spec, settings, read_optional(source, "config.json"))
        if kind:
            settings = {f"{role}_token": text for role, text in kind.tokens.items()} | settings
        return _build(path, spec, settings, kind), settings
    except (InputError, OSError):
        raise
    except Exception as error:  # tokenizers raises nothing narrower
        raise InputError(
            f"{path} or the tokenizer_config.json beside it is damaged ({one_line(error):.200}); "
            "delete them, and download or copy them again"
        ) from error


def chat_settings(source: Source, settings: Mapping[str, Any]) -> tuple[str | None, dict[str, str]]:
    """Returns a tokenizer's chat template or None, and the special tokens that it may name."""
    try:
        path = fetch_optional(source, "chat_template.jinja", rare=True)
        template = path.read_text("utf-8-sig") if path else settings.get("chat_template")
    except InputError as error:  # without it, the model can still continue texts
        notice(f"There will be no chats: {error}.")
        return None, {}
    except UnicodeError:
        raise InputError(f"{path} is not in UTF-8; save it in that encoding") from None
    if isinstance(template, list):
        named = (own for own in template if isinstance(own, dict) and own.get("name") == "default")
        template = next(named, {}).get("template")
    tokens = {name: own for name, own in settings.items() if name.endswith("_token")}
    texts = {name: text_of(own) for name, own in tokens.items() if isinstance(own, str | dict)}
    return template if isinstance(template, str) else None, texts


def _wordpieces(path: Path) -> Spec:
    with path.open(encoding="utf-8") as lines:  # splitlines would break the token U+2028
        vocabulary = {line.rstrip("\n"): i for i, line in enumerate(lines)}
    return {"version": "1.0", "model": {"type": "WordPiece", "vocab": vocabulary}}


def _older_settings(source: Source, path: Path, spec: Spec, settings: Any) -> dict[str, Any]:
    """Gathers the special and added tokens of a model whose config does not list them."""
    rare = path.suffix == ".json"  # a tokenizer.json lists them too
    found = read_optional(source, "special_tokens_map.json", Known(_SPECIAL_TOKENS), rare=rare)
    special = set(map(text_of, _special_tokens(settings | found)))
    added = {
        i: {"content": text, "special": text in special}
        for text, i in read_optional(source, "added_tokens.json", rare=rare).items()
    }
    added |= {token["id"]: token for token in spec.get("added_tokens") or ()}
    return found | {"added_tokens_decoder": added}


def _class_of(path: Path, spec: Spec, settings: Any, config: Any) -> TokenizerClass | None:
    """Returns the class that transformers would use, or None for tokenizer.json as written."""
    model_type = config.get("model_type", "bert")
    named = settings.get("tokenizer_class") or config.get("tokenizer_class")
    if model_type == "mistral" and settings.get("fix_mistral_regex"):
        raise unsupported(
            path.with_name("tokenizer_config.json"), "fix_mistral_regex", True, [False]
        )
    is_usual = not named or model_type in _ALWAYS_USUAL
    name = _USUAL_CLASSES.get(model_type, _AS_WRITTEN[0]) if is_usual else named
    kind = CLASSES.get(name := name.removesuffix("Fast"))
    if path.suffix != ".json":
        if not (kind and kind.model == "WordPiece" and settings.get("do_basic_tokenize", True)):
            raise InputError(
                f"{path} is for a {name} that does not split words as BERT's does; put a "
                "tokenizer.json beside it, or choose another model"
            )
        return kind
    is_bytes = any(step["type"] == "ByteLevel" for step in steps_of(spec.get("pre_tokenizer")))
    if name in _AS_WRITTEN or (name == "LlamaTokenizer" and is_bytes):
        return None
    if kind and spec["model"].get("type", kind.model) == kind.model:
        return kind
    if kind and is_usual and (spec.get("post_processor") or not kind.templates):
        return None  # a tokenizer of another sort, which someone trained for this model
    if kind and is_usual:
        raise InputError(
            f"{path} has no post_processor to add the special tokens of a {name}; save it again "
            "with transformers' AutoTokenizer"
        )
    raise InputError(
        f"{path} is for the tokenizer_class {name!r:.60}, which jaxnets does not build from such a "
        f"file; to use the file as it is written, set that to {_AS_WRITTEN[0]!r} in a copy of the "
        "folder"
    )


def _build(path: Path, spec: Spec, settings: Any, kind: TokenizerClass | None) -> "Tokenizer":
    from tokenizers import Tokenizer

    vocabulary = spec["model"]["vocab"]
    listed = {int(i): token for i, token in settings["added_tokens_decoder"].items()}
    ids = [*listed, *(vocabulary.values() if isinstance(vocabulary, dict) else ())]
    if (largest := max(ids, default=0)) >= MOST_TOKENS:
        raise damaged(path, f"a token has the id {largest}, and the limit is {MOST_TOKENS:,}")
    if kind:
        if kind.model == "WordPiece":
            _check_wordpieces(path, spec, settings, listed)
        spec = spec | kind.steps(spec, settings) | {"added_tokens": []}
    elif spec["model"].get("dropout"):
        raise unsupported(path, "model.dropout", spec["model"]["dropout"], [None])
    tokenizer = Tokenizer.from_str(json.dumps(spec | {"padding": None, "truncation": None}))
    _add_tokens(tokenizer, [listed[i] for i in sorted(listed)], _special_tokens(settings))
    if kind and kind.templates:
        tokenizer.post_processor = _post_processor(tokenizer, settings, kind.templates)
    elif not spec.get("post_processor"):
        for name in "add_bos_token", "add_eos_token":
            if settings.get(name):
                raise InputError(
                    f"{path} has no post_processor, though its config has {name}; save it again "
                    "with transformers' AutoTokenizer"
                )
    return tokenizer


def _check_wordpieces(path: Path, spec: Spec, settings: Any, listed: Mapping[int, Any]) -> None:
    vocabulary, added = spec["model"]["vocab"], set(map(text_of, listed.values()))
    for role in "unk", "cls", "sep":
        if (text := text_of(settings[f"{role}_token"])) not in vocabulary and text not in added:
            raise damaged(path, f"it has no {text}")
    lowers = (step.get("lowercase", True) for step in steps_of(spec.get("normalizer")))
    is_cased = "A" in vocabulary if path.suffix != ".json" else not all(lowers)
    if is_cased and "do_lower_case" not in settings:
        raise InputError(
            f"{path} has capitals, and nothing tells transformers whether to keep them; set "
            "do_lower_case in a tokenizer_config.json beside it"
        )


def _special_tokens(settings: Mapping[str, Any]) -> list[Any]:
    """Returns the tokens that have a role, and then the other special ones."""
    names = [f"{role}_token" for role in _ROLES]
    names += [name for name in settings if name.endswith("_token") and name not in names]
    tokens = [settings.get(name) for name in names]
    # "additional" is the older name of "extra", and counts only where that has none.
    for kind in "model_specific", "extra" if settings.get("extra_special_tokens") else "additional":
        more = settings.get(f"{kind}_special_tokens") or ()
        tokens += more.values() if isinstance(more, dict) else more
    return [token for token in tokens if token and isinstance(token, str | dict)]


def _add_tokens(tokenizer: "Tokenizer", listed: list[Any], special: list[Any]) -> None:
    """Adds the tokens that the settings list, and then any special ones that are still missing."""
    from tokenizers import AddedToken

    special_texts = set(map(text_of, special))

    def added(token: Any) -> AddedToken:
        given = token if isinstance(token, dict) else {}
        flags = {
            k: given[k] for k in ("single_word", "lstrip", "rstrip", "normalized") if k in given
        }
        is_special = given.get("special") or text_of(token) in special_texts
        return AddedToken(text_of(token), special=bool(is_special), **flags)

    tokens = {text_of(token): token for token in listed}
    present = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    for token in special:
        if text_of(token) not in present:
            tokens.setdefault(text_of(token), token)
    tokenizer.add_tokens(list(map(added, tokens.values())))


def _post_processor(tokenizer: "Tokenizer", settings: Any, templates: tuple[str, str]) -> Any:
    from tokenizers import processors

    # transformers gives a model no token types unless the tokenizer counts them among its inputs.
    has_types = "token_type_ids" in settings.get("model_input_names", ["token_type_ids"])
    ids = {}

    def piece(word: str) -> str:
        name, _, token_type = word.partition(":")
        if name in _ROLES:
            name = text_of(settings[f"{name}_token"])
            ids[name] = tokenizer.token_to_id(name)
        return f"{name}:{token_type if token_type and has_types else 0}"

    single, pair = (list(map(piece, template.split())) for template in templates)
    return processors.TemplateProcessing(single, pair, list(ids.items()))
