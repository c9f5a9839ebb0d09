"""Loads a pretrained transformer, or its tokenizer. See docs/pretrained.md."""

from typing import TYPE_CHECKING

import jax

from jaxnets._io import PathLike
from jaxnets._pretrained import hub
from jaxnets._pretrained.load import config_of, load_with_head, token_id
from jaxnets._pretrained.scanned import scanned
from jaxnets._pretrained.tokenizer.truncation import truncating_tokenizer
from jaxnets._pretrained.weights import in_jax
from jaxnets._transforms.layout import Layout, Sharding
from jaxnets.checkpoint import Checkpoint

if TYPE_CHECKING:
    from tokenizers import Tokenizer


def load_pretrained(
    name_or_folder: PathLike,
    *,
    revision: str | None = None,
    dtype: str | None = None,
    head: str | None = None,
    scan: bool = False,
    mesh: jax.sharding.Mesh | None = None,
    sharding: Sharding | None = None,
) -> Checkpoint:
    """Loads a pretrained transformer as a `Checkpoint`, with the head that it was saved with.

    It reads the encoders BERT, DistilBERT, RoBERTa, XLM-RoBERTa and ModernBERT, and the decoders
    GPT-2, Llama, Mistral, Qwen2 and Qwen3.

    `name_or_folder` is a name on the Hugging Face hub, or a folder with `config.json` and
    safetensors weights. `revision` is a branch, tag or commit on the hub. `dtype` is the dtype to
    compute in, such as `"bfloat16"`; parameters are always float32. `head` overrides the head that
    `config.json` names.

    With `scan`, the equal blocks are in a `jn.Scan` named `"blocks"`. `mesh` and `sharding` are as
    for `jn.fit`; each device then reads only its own part of the files.

    `model.apply(params, ids, mask=mask, types=types)` takes token ids, a mask and, for an encoder's
    sentence pairs, token types, each `(..., time)`. The output depends on the head:

    - `"sequence"`: logits, `(..., labels)`.
    - `"token"`: logits, `(..., time, labels)`.
    - `"masked"`: token logits, `(..., time, vocabulary)`.
    - `"causal"`: next-token logits, `(..., time, vocabulary)`, from a `jn.LanguageModel`.
    - `"pooler"`: the pooler's vector, `(..., features)`.
    - `"none"`: the last hidden states, `(..., time, features)`, with zeros where masked.

    The checkpoint's metadata has `architecture`, `features`, `max_length`, `vocabulary`, `head`,
    `labels` (empty unless the head classifies) and `unused`, the names of the tensors that were not
    read. A language model's also has `end`, the ids that end a text.
    """
    source = hub.at_revision(name_or_folder, revision)
    loaded = load_with_head(source, config_of(source, "load_pretrained"), dtype, head)
    loaded = scanned(loaded) if scan else loaded
    return in_jax(loaded, Layout.of(loaded.model, mesh, sharding))


def load_tokenizer(
    name_or_folder: PathLike, *, revision: str | None = None, max_length: int | None = None
) -> "Tokenizer":
    """Loads the `tokenizers.Tokenizer` of a model that `load_pretrained` reads.

    `name_or_folder` and `revision` are as for `load_pretrained`, and the files come from the same
    commit as the model.

    The tokenizer truncates a text or a pair to `max_length` tokens, by default the model's limit,
    which for a sentence-transformers model is that of `jn.text.Encoder`.
    Its `encode_batch` pads to the longest text, so that `ids`, `attention_mask` and `type_ids` each
    stack into an array `(texts, time)`.
    """
    source = hub.at_revision(name_or_folder, revision)
    config = config_of(source, "load_tokenizer")
    tokenizer = truncating_tokenizer(source, config, max_length)
    padding = token_id(config, "pad_token_id") or 0
    tokenizer.enable_padding(pad_id=padding, pad_token=tokenizer.id_to_token(padding) or "")
    return tokenizer
