"""Builds an encoder with its head, and fills it with a checkpoint's tensors."""

import dataclasses
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxnets import _hub
from jaxnets._errors import InputError, notice
from jaxnets._files import PathLike
from jaxnets.checkpoint import Checkpoint
from jaxnets.interop._pretrained.bert import BERT
from jaxnets.interop._pretrained.config import Config, Part, read_config
from jaxnets.interop._pretrained.distilbert import DISTILBERT
from jaxnets.interop._pretrained.roberta import ROBERTA
from jaxnets.interop._pretrained.tensors import WORDS, Tensors, listed
from jaxnets.layers._composite import numbered
from jaxnets.layers._containers import Sequential
from jaxnets.layers._dropout import Dropout
from jaxnets.layers._embedding import Embedding
from jaxnets.layers._normalization import LayerNorm
from jaxnets.layers._positions import LearnedPositions, TokenTypes
from jaxnets.layers._transformer import TransformerBlock, TransformerEncoder

if TYPE_CHECKING:
    from tokenizers import Tokenizer

ARCHITECTURES = {"bert": BERT, "distilbert": DISTILBERT, "roberta": ROBERTA, "xlm-roberta": ROBERTA}
# By how the name of the `transformers` class ends.
_HEADS = {
    "ForSequenceClassification": "sequence",
    "ForTokenClassification": "token",
    "ForMaskedLM": "masked",
    "ForPreTraining": "masked",
    "Model": "none",
}
_SPARE = "pooler.", "cls.seq_relationship."  # checkpoints carry these whether or not they use them


def load_pretrained(
    name_or_folder: PathLike,
    *,
    revision: str | None = None,
    dtype: str | None = None,
    head: str | None = None,
) -> Checkpoint:
    """A pretrained BERT, DistilBERT, RoBERTa or XLM-RoBERTa, with the head that it was saved with.

    `model.apply(params, ids, mask=mask, types=types)` takes token ids, a mask and, for pairs, token
    types, each `(..., time)`. What it gives depends on the head:

    | `head` | Output |
    |---|---|
    | `"sequence"` | Logits, `(..., labels)` |
    | `"token"` | Logits, `(..., time, labels)` |
    | `"masked"` | Logits of words, `(..., time, vocabulary)` |
    | `"pooler"` | The pooler's vector, `(..., features)` |
    | `"none"` | The last hidden states, `(..., time, features)`, with zeros where masked |

    Args:
        name_or_folder: A name on the Hugging Face hub, or a folder with `config.json` and
            safetensors weights.
        revision: A branch, tag or commit on the hub.
        dtype: To compute in, such as `"bfloat16"`. Parameters are always float32.
        head: One from the table, in place of the one that `config.json` names.

    Returns:
        A checkpoint whose metadata has `architecture`, `features`, `max_length`, `vocabulary`,
        `head`, `labels` (empty unless it classifies) and the names of the `unused` tensors.
    """
    source = _hub.at_revision(name_or_folder, revision)
    return load_with_head(source, config_of(source, "load_pretrained"), dtype, head)


def load_bert(name_or_folder: PathLike, *, dtype: str | None = None) -> Checkpoint:
    """A pretrained BERT or DistilBERT encoder, without its pooler or task head.

    `model.apply(params, ids, mask=mask)` maps token ids and a mask, both `(..., time)`, to the last
    hidden states, `(..., time, features)`, with zeros where masked. Every token has type 0: for
    sentence pairs, use `load_pretrained`.

    Args:
        name_or_folder: A name on the Hugging Face hub, or a folder with `config.json` and
            safetensors weights.
        dtype: To compute in, such as `"bfloat16"`. Parameters are always float32.

    Returns:
        A checkpoint whose metadata has `architecture`, `features`, `max_length` and `vocabulary`.
    """
    path, known = (
        _hub.fetch(name_or_folder, "config.json"),
        {"bert": BERT, "distilbert": DISTILBERT},
    )
    return load_encoder(name_or_folder, read_config(path, known, "load_bert"), dtype)


def load_tokenizer(
    name_or_folder: PathLike, *, revision: str | None = None, max_length: int | None = None
) -> "Tokenizer":
    """The `tokenizers.Tokenizer` for `load_pretrained`'s model, from the same commit.

    It cuts a text or a pair at `max_length` tokens, by default the model's limit. Its
    `encode_batch` pads to the longest, so that `ids`, `attention_mask` and `type_ids` each make an
    array `(texts, time)`.
    """
    source = _hub.at_revision(name_or_folder, revision)
    config = config_of(source, "load_tokenizer")
    tokenizer = truncating_tokenizer(source, config, max_length)
    padding = config.given.get("pad_token_id") or 0
    tokenizer.enable_padding(pad_id=padding, pad_token=tokenizer.id_to_token(padding))
    return tokenizer


def config_of(source: _hub.Source, reader: str) -> Config:
    return read_config(_hub.fetch(source, "config.json"), ARCHITECTURES, reader)


def truncating_tokenizer(source: _hub.Source, config: Config, max_length: Any) -> "Tokenizer":
    """It cuts texts at `max_length`, or else where `transformers` would."""
    tokenizer, settings = _hub.load_tokenizer(source), _hub.tokenizer_settings(source)
    if max_length is None:
        own = settings.get("model_max_length")
        max_length = min(config.max_length, own) if isinstance(own, int) else config.max_length
    least = tokenizer.num_special_tokens_to_add(False) + 1
    if not (isinstance(max_length, int | np.integer) and least <= max_length <= config.max_length):
        raise InputError(
            f"max_length: expected {least} to {config.max_length} tokens, got {max_length!r}"
        )
    side = "left" if settings.get("truncation_side") == "left" else "right"
    tokenizer.enable_truncation(int(max_length), direction=side)
    return tokenizer


def head_of(config: Config) -> str | None:
    """None for a head that is not modelled."""
    return next((head for end, head in _HEADS.items() if config.class_name.endswith(end)), None)


def load_with_head(
    source: _hub.Source, config: Config, dtype: str | None = None, head: str | None = None
) -> Checkpoint:
    own, heads = head_of(config), {"none": lambda _: [], **config.architecture.heads}
    if head is None and own is None:
        raise InputError(
            f"{source} is a {config.class_name}, whose head is not modelled; "
            'for its encoder alone, pass head="none"'
        )
    if (head := head or own) not in list(heads):
        raise InputError(f"head: expected one of {', '.join(heads)}, got {head!r}")
    parts, tensors = heads[str(head)](config), Tensors(source, config.architecture.prefix)
    for part in parts:
        if part.may_be_tied:
            tensors.tie(str(part.stored), config.given.get("tie_word_embeddings", True))
    layers = _read_layers(config, tensors, dtype, parts)
    _report_unused(tensors, whole=head == own)
    labels = config.labels if head in ("sequence", "token") else []
    return _checkpoint(config, layers, head=head, labels=labels, unused=tensors.unused())


def load_encoder(source: _hub.Source, config: Config, dtype: str | None = None) -> Checkpoint:
    """With no head, and with the vector of token type 0 added to the positions' table."""
    tensors = Tensors(source, config.architecture.prefix)
    layers = _read_layers(config, tensors, dtype, [])
    _report_unused(tensors, whole=False)
    (_, types), (positions, places) = layers.pop(1), layers[1]
    if types:
        table = np.asarray(places["table"]) + np.asarray(types["table"])[0]
        layers[1] = positions, {"table": jax.device_put(table)}
    return _checkpoint(config, layers)


def _read_layers(
    config: Config, tensors: Tensors, dtype: str | None, head: list[Part]
) -> list[tuple[Any, Any]]:
    """Each layer of the model, with its params."""
    width, names = config.features, config.architecture
    types = TokenTypes(config.types if config.has("types") else 0, width)
    positions = LearnedPositions(config.positions, width, count_kept=config.has("padding"))
    front = [
        Part(Embedding(config.vocabulary, width, dtype=dtype), WORDS),
        Part(types, "embeddings.token_type_embeddings"),
        Part(positions, "embeddings.position_embeddings"),
        Part(LayerNorm(width, eps=config.eps), "embeddings.LayerNorm"),
        Part(Dropout(config.dropout)),
    ]
    settings: Any = {"activation": config.activation, "dropout": config.dropout, "eps": config.eps}
    block = TransformerBlock(width, config.heads, config.hidden, norm="post", **settings)
    blocks = [
        Part(block, {ours: f"{names.blocks}.{i}.{theirs}" for ours, theirs in names.block.items()})
        for i in range(min(config.layers, len(tensors.stored)))  # any more are surely missing
    ]
    parts = [*front, *blocks, *head]
    layers = list(zip((part.layer for part in parts), tensors.fill(parts), strict=True))

    if config.max_length < config.positions:
        table = jax.device_put(np.asarray(layers[2][1]["table"])[-config.max_length :])
        layers[2] = dataclasses.replace(positions, max_length=config.max_length), {"table": table}
    inner = slice(len(front), len(front) + len(blocks))
    stack = dict(zip(numbered([block] * len(blocks)), (p for _, p in layers[inner]), strict=True))
    layers[inner] = [(TransformerEncoder(block, config.layers), stack)]
    if config.attention_dropout != config.dropout:
        notice(
            f"{tensors.source} drops attention weights at a rate of {config.attention_dropout}; "
            f"in training here they share its other rate, {config.dropout}"
        )
    return layers


def _report_unused(tensors: Tensors, whole: bool) -> None:
    """Unless the `whole` model was asked for, a head's tensors are left out on purpose."""
    encoder = "embeddings.", "encoder.", "transformer."
    names = [name for name in tensors.unused() if whole or name.startswith(encoder)]
    if names := [name for name in names if not name.startswith(_SPARE)]:
        notice(
            f"{tensors.source} has tensors that the model in its config.json does not use: "
            f"{listed(names)}. Check that the config belongs to these weights."
        )


def _checkpoint(config: Config, layers: list[tuple[Any, Any]], **more: Any) -> Checkpoint:
    model = Sequential(*(layer for layer, _ in layers))
    params = dict(zip(model._listed, (params for _, params in layers), strict=True))
    facts = {fact: getattr(config, fact) for fact in ("features", "max_length", "vocabulary")}
    return Checkpoint(
        model, params, {}, {"architecture": config.given["model_type"], **facts, **more}
    )
