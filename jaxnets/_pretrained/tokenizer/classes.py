"""What each of transformers' tokenizer classes makes of a vocabulary.

Such a class takes the vocabulary from `tokenizer.json`, and builds the other steps from its own
settings, whatever that file says. Here the steps are written in the format of `tokenizer.json`.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

Spec = dict[str, Any]  # the content of a tokenizer.json
_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"  # SentencePiece's mark for a space
_QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)


class TokenizerClass(NamedTuple):
    """`steps(spec, settings)` returns the entries of `spec` that the class replaces."""

    model: str  # the type of model that its vocabulary is for
    steps: Callable[[Spec, Mapping[str, Any]], Spec]
    tokens: Mapping[str, str]  # its special tokens, where the settings name no others
    # The special tokens that it puts around one text and a pair, if not as the file says. A number
    # after a colon is a token type.
    templates: tuple[str, str] | None = None


def steps_of(step: Spec | None) -> list[Spec]:
    """Returns a normalizer or a pre-tokenizer as a list of steps."""
    if not step:
        return []
    return step.get("normalizers") or step.get("pretokenizers") or [step]


def text_of(token: Any) -> str:
    return token["content"] if isinstance(token, dict) else token


def _setting(settings: Mapping[str, Any], name: str, default: bool) -> Any:
    return default if settings.get(name) is None else settings[name]


def _bpe(spec: Spec, **options: Any) -> Spec:
    return {"type": "BPE", **{key: spec["model"][key] for key in ("vocab", "merges")}, **options}


def _bert(spec: Spec, settings: Mapping[str, Any]) -> Spec:
    return {
        "normalizer": {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": _setting(settings, "tokenize_chinese_chars", True),
            "strip_accents": settings.get("strip_accents"),
            "lowercase": _setting(settings, "do_lower_case", True),
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "model": {
            "type": "WordPiece",
            "vocab": spec["model"]["vocab"],
            "unk_token": text_of(settings["unk_token"]),
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
        },
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
    }


def _gpt2(spec: Spec, settings: Mapping[str, Any]) -> Spec:
    has_space = _setting(settings, "add_prefix_space", False)
    to_bytes = {"type": "ByteLevel", "add_prefix_space": has_space, "trim_offsets": True}
    return {"normalizer": None, "pre_tokenizer": to_bytes, "model": _bpe(spec), "decoder": to_bytes}


def _neox(spec: Spec, settings: Mapping[str, Any]) -> Spec:
    return _gpt2(spec, settings) | {"normalizer": {"type": "NFC"}}


def _qwen2(spec: Spec, settings: Mapping[str, Any]) -> Spec:
    steps, pattern = _neox(spec, settings), {"Regex": _QWEN_WORDS}
    words = {"type": "Split", "pattern": pattern, "behavior": "Isolated", "invert": False}
    to_bytes = steps["pre_tokenizer"] | {"use_regex": False}
    return steps | {"pre_tokenizer": {"type": "Sequence", "pretokenizers": [words, to_bytes]}}


def _llama(spec: Spec, settings: Mapping[str, Any]) -> Spec:
    # A space goes before the text and, with `legacy`, after each special token too.
    has_space = _setting(settings, "add_prefix_space", True)
    scheme = "never" if not has_space else "always" if settings.get("legacy") else "first"
    marks = {"type": "Metaspace", "replacement": _SPACE, "prepend_scheme": scheme, "split": False}
    decoders = [
        {"type": "Replace", "pattern": {"String": _SPACE}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": int(has_space), "stop": 0},
    ]
    return {
        "normalizer": None,
        "pre_tokenizer": marks,
        "model": _bpe(spec, fuse_unk=True, byte_fallback=True),
        "decoder": {"type": "Sequence", "decoders": decoders},
    }


def _code_llama(spec: Spec, settings: Mapping[str, Any]) -> Spec:
    return _llama(spec, {**settings, "legacy": False}) | {"decoder": _llama(spec, {})["decoder"]}


def _xlm_roberta(spec: Spec, settings: Mapping[str, Any], unknown: int = 3) -> Spec:
    scheme = "always" if _setting(settings, "add_prefix_space", True) else "never"
    marks = {"type": "Metaspace", "replacement": _SPACE, "prepend_scheme": scheme}
    tables = (step for step in steps_of(spec.get("normalizer")) if step["type"] == "Precompiled")
    steps = [{"type": "WhitespaceSplit"}, marks]
    return {
        "normalizer": next(tables, None),
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
        "model": {"type": "Unigram", "vocab": spec["model"]["vocab"], "unk_id": unknown},
        "decoder": marks,
    }


def _t5(spec: Spec, settings: Mapping[str, Any]) -> Spec:
    return _xlm_roberta(spec, {}, unknown=2)


_BERT_TOKENS = {role: f"[{role.upper()}]" for role in ("unk", "sep", "pad", "cls", "mask")}
_GPT2_TOKENS = dict.fromkeys(("bos", "eos", "unk"), "<|endoftext|>")
_LLAMA_TOKENS = {"bos": "<s>", "eos": "</s>", "unk": "<unk>"}
_INFILLING_TOKENS = {
    "prefix": f"{_SPACE}<PRE>",
    "middle": f"{_SPACE}<MID>",
    "suffix": f"{_SPACE}<SUF>",
    "eot": f"{_SPACE}<EOT>",
    "fill": "<FILL_ME>",
}
_ROBERTA_TOKENS = _LLAMA_TOKENS | {"sep": "</s>", "pad": "<pad>", "cls": "<s>", "mask": "<mask>"}
_ROBERTA_TEMPLATES = "cls $A sep", "cls $A sep sep $B sep"
_BERT = TokenizerClass("WordPiece", _bert, _BERT_TOKENS, ("cls $A sep", "cls $A sep $B:1 sep:1"))
CLASSES = {
    **dict.fromkeys(("BertTokenizer", "DistilBertTokenizer", "ElectraTokenizer"), _BERT),
    "MPNetTokenizer": TokenizerClass(
        "WordPiece", _bert, _ROBERTA_TOKENS | {"unk": "[UNK]"}, _ROBERTA_TEMPLATES
    ),
    "RobertaTokenizer": TokenizerClass("BPE", _gpt2, _ROBERTA_TOKENS, _ROBERTA_TEMPLATES),
    "XLMRobertaTokenizer": TokenizerClass(
        "Unigram", _xlm_roberta, _ROBERTA_TOKENS, ("bos $A eos", "bos $A eos eos $B eos")
    ),
    "T5Tokenizer": TokenizerClass(
        "Unigram", _t5, {"eos": "</s>", "unk": "<unk>", "pad": "<pad>"}, ("$A eos", "$A eos $B eos")
    ),
    "GPT2Tokenizer": TokenizerClass("BPE", _gpt2, _GPT2_TOKENS),
    "GPTNeoXTokenizer": TokenizerClass(
        "BPE", _neox, _GPT2_TOKENS | {"pad": "<|padding|>"}, ("$A", "$A $B:1")
    ),
    "Qwen2Tokenizer": TokenizerClass(
        "BPE", _qwen2, dict.fromkeys(("eos", "unk", "pad"), "<|endoftext|>")
    ),
    "LlamaTokenizer": TokenizerClass("BPE", _llama, _LLAMA_TOKENS),
    "CodeLlamaTokenizer": TokenizerClass(
        "BPE", _code_llama, _LLAMA_TOKENS | _INFILLING_TOKENS, ("bos $A", "bos $A bos:1 $B:1")
    ),
}
