"""Sets a model's tokenizer to cut texts where transformers or sentence-transformers would."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxnets._errors import InputError
from jaxnets._pretrained import hub
from jaxnets._pretrained.config import Config
from jaxnets._pretrained.settings import MOST_TOKENS
from jaxnets._pretrained.tokenizer.build import tokenizer_and_settings

if TYPE_CHECKING:
    from tokenizers import Tokenizer

# sentence-transformers reads the first sentence_NAME_config.json that has any settings.
_NAMES = "bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet"
_LOADING = "trust_remote_code dtype torch_dtype attn_implementation use_cache add_pooling_layer"
_FOR_TOKENIZER = hub.Known(
    "model_max_length truncation_side do_lower_case strip_accents tokenize_chinese_chars",
    "add_prefix_space legacy padding_side use_fast trust_remote_code",
)
# The Transformer module's arguments for transformers. Of two names, the older takes precedence.
_ARGUMENTS = {
    **dict.fromkeys(("tokenizer_args", "processor_kwargs"), _FOR_TOKENIZER),
    **dict.fromkeys(("model_args", "model_kwargs"), hub.Known(_LOADING)),
    **dict.fromkeys(("config_args", "config_kwargs"), hub.Known(_LOADING)),
}
_TRANSFORMER = hub.Known(
    "max_seq_length do_lower_case transformer_task modality_config module_output_name",
    "unpad_inputs backend",
    *_ARGUMENTS,
    assumed={"processing_kwargs": {}},
)


def transformer_settings(source: hub.Source) -> tuple[Path, dict[str, Any]]:
    """Returns the file and the settings of a sentence-transformers model's first module."""
    for name in _NAMES:
        path = hub.fetch_optional(source, f"sentence_{name}_config.json")
        if path and (settings := _TRANSFORMER.check(path, hub.read_json(path))):
            for field, known in _ARGUMENTS.items():
                known.check(path, settings.get(field) or {}, field)
            return path, settings
    return Path(), {}


def truncating_tokenizer(source: hub.Source, config: Config, max_length: Any) -> "Tokenizer":
    """Loads a tokenizer that truncates at `max_length`, or by default at the model's limit."""
    # sentence-transformers usually saves a model without a head.
    has_modules = hub.fetch_optional(source, "modules.json", rare=config.has_head)
    own = transformer_settings(source)[1] if has_modules else {}
    overrides = {"model_max_length": own["max_seq_length"]} if own.get("max_seq_length") else {}
    overrides |= own.get("tokenizer_args", own.get("processor_kwargs")) or {}
    tokenizer, settings = tokenizer_and_settings(source, overrides)
    if own.get("do_lower_case"):
        from tokenizers import normalizers

        steps = filter(None, [normalizers.Lowercase(), tokenizer.normalizer])
        tokenizer.normalizer = normalizers.Sequence(list(steps))

    least = tokenizer.num_special_tokens_to_add(False) + 1
    most = config.body.max_length or MOST_TOKENS
    if max_length is None:
        limit = settings.get("model_max_length", settings.get("max_len"))
        if limit is not None and not (isinstance(limit, int | float) and limit >= least):
            raise InputError(
                f"{source} has the model_max_length or max_seq_length {limit!r:.60}; give a "
                f"max_length from {least} to {most}"
            )
        max_length = most if limit is None else int(min(limit, most))
    if not (isinstance(max_length, int | np.integer) and least <= max_length <= most):
        raise InputError(f"max_length: expected {least} to {most} tokens, got {max_length!r}")
    side = "left" if settings.get("truncation_side") == "left" else "right"
    tokenizer.enable_truncation(int(max_length), direction=side)
    return tokenizer
