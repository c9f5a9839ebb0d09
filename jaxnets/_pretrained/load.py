"""Builds a model with its head. Its parameters are `Tensor`s, which `weights.py` then reads."""

import dataclasses
from typing import Any

import numpy as np

from jaxnets._errors import InputError, notice
from jaxnets._pretrained import hub, known
from jaxnets._pretrained.config import Config, Part, read_config
from jaxnets._pretrained.models import ARCHITECTURES
from jaxnets._pretrained.tensors import Tensors, listed
from jaxnets.checkpoint import Checkpoint
from jaxnets.layers._containers import Sequential
from jaxnets.layers._embedding import Embedding
from jaxnets.layers._language import LanguageModel
from jaxnets.layers._positions import TokenTypes

# The head for each suffix of a `transformers` class name.
_HEADS = {
    "ForSequenceClassification": "sequence",
    "ForTokenClassification": "token",
    "ForMaskedLM": "masked",
    "ForPreTraining": "masked",
    "ForCausalLM": "causal",
    "LMHeadModel": "causal",
    "Model": "none",
}
_SPARE = "pooler.", "cls.seq_relationship."  # checkpoints carry these whether or not they use them


def config_of(source: hub.Source, reader: str) -> Config:
    """Reads the settings of a whole model. `reader` names the function that the user called."""
    if hub.fetch_optional(source, "adapter_config.json", rare=True):
        raise InputError(
            f"{source} has an adapter_config.json, and {reader} applies no adapters; merge them "
            "into the weights with peft's merge_and_unload(), and save that model without the "
            "adapter's files"
        )
    return read_config(hub.fetch(source, "config.json"), ARCHITECTURES, reader)


def token_id(config: Config, name: str) -> int | None:
    """Returns the id in a setting, or None if there is none. Some configs make it negative."""
    value = config.given.get(name)
    return None if value is None or (type(value) is int and value < 0) else config.read(name, "id")


def head_of(config: Config) -> str | None:
    """Returns the head that the model was saved with, or None if that head is not supported."""
    head = next((head for end, head in _HEADS.items() if config.class_name.endswith(end)), None)
    return head if head in ("none", *config.architecture.heads) else None


def load_with_head(
    source: hub.Source, config: Config, dtype: str | None = None, head: str | None = None
) -> Checkpoint:
    saved_head, heads = head_of(config), {"none": lambda _: [], **config.architecture.heads}
    if head is None and saved_head is None:
        raise InputError(
            f"{source} is a {config.class_name}, whose head is not modelled; "
            'for its encoder alone, pass head="none"'
        )
    if (head := head or saved_head) not in list(heads):
        raise InputError(f"head: expected one of {', '.join(heads)}, got {head!r}")
    labels = config.labels if head in ("sequence", "token") else []
    parts, tensors = heads[str(head)](config), Tensors(source, config)
    words = config.architecture.words if config.given.get("tie_word_embeddings", True) else None
    for part in parts:
        if part.may_be_tied:
            tensors.tie(str(part.stored), words)
    layers = _read_body(config, tensors, dtype)
    if head == "causal":
        shape = config.vocabulary, config.features
        is_tied = words and tensors.repeats(f"{parts[0].stored}.weight", f"{words}.weight", shape)
        parts = [] if is_tied else parts
    head_layers = list(zip((part.layer for part in parts), tensors.fill(parts), strict=True))
    _report_unused(config, tensors, include_head=head == saved_head)
    metadata = {"head": head, "labels": labels, "unused": tensors.unused()}
    if head != "causal":
        return _checkpoint(config, layers + head_layers, **metadata)
    (embedding, table), *body_layers = layers
    body = _checkpoint(config, body_layers, **metadata, end=_end_tokens(source, config))
    head_layer, head_params = head_layers[0] if head_layers else (None, None)
    model = LanguageModel(embedding, body.model, head_layer, max_length=config.max_length)
    params = {"embedding": table, "body": body.params} | (
        {"head": head_params} if head_layers else {}
    )
    return Checkpoint(model, params, {}, body.metadata)


def generation_settings(source: hub.Source, config: Config) -> Config:
    """Returns the settings for generation, once it is known that `Generator` follows them."""
    if not (path := hub.fetch_optional(source, "generation_config.json")):
        known.GENERATION_IN_CONFIG.check(config.path, config.given)
        return config
    start = {"bos_token_id": config.given.get("bos_token_id")}
    given = known.GENERATION.check(path, hub.read_json(path))
    return dataclasses.replace(config, path=path, given=start | given)


def _end_tokens(source: hub.Source, config: Config) -> list[int]:
    path = hub.fetch_optional(source, "generation_config.json")
    given = (hub.read_json(path) if path else {}).get("eos_token_id")
    given = config.given.get("eos_token_id") if given is None else given
    ends = given if isinstance(given, list) else [] if given is None else [given]
    if not all(type(end) is int and abs(end) < 2**31 for end in ends):
        raise hub.damaged(
            path or config.path, f"expected eos_token_id to be ids, got {given!r:.60}"
        )
    return ends


def load_encoder(source: hub.Source, config: Config, dtype: str | None = None) -> Checkpoint:
    """Loads the body alone, with the embedding of token type 0 folded into the position table."""
    tensors = Tensors(source, config)
    layers = _read_body(config, tensors, dtype)
    _report_unused(config, tensors, include_head=False)
    if isinstance(layers[1][0], TokenTypes) and (types := layers.pop(1)[1]):
        positions, position_params = layers[1]
        table, rows = (np.asarray(own["table"], np.float32) for own in (position_params, types))
        layers[1] = positions, {"table": table + rows[0]}
    return _checkpoint(config, layers)


def _read_body(config: Config, tensors: Tensors, dtype: str | None) -> list[tuple[Any, Any]]:
    """Returns each layer up to the last hidden states, paired with its parameters."""
    architecture = config.architecture
    words = Part(Embedding(config.vocabulary, config.features, dtype=dtype), architecture.words)
    parts = [words, *architecture.body(config)]
    arrays = tensors.fill(parts, architecture.is_transposed)
    layers: list[tuple[Any, Any]] = list(zip((part.layer for part in parts), arrays, strict=True))
    if config.max_length < config.positions:  # RoBERTa: drop the rows up to the padding id
        positions, position_params = layers[2]
        table = np.asarray(position_params["table"])[-config.max_length :].copy()
        layers[2] = dataclasses.replace(positions, max_length=config.max_length), {"table": table}
    if config.attention_dropout != config.dropout:
        notice(
            f"{tensors.source} drops attention weights at a rate of {config.attention_dropout}; "
            f"in training here they share its other rate, {config.dropout}"
        )
    return layers


def _report_unused(config: Config, tensors: Tensors, include_head: bool) -> None:
    """Prints a notice about unread tensors. A head's tensors count only if `include_head`."""
    body = "embeddings.", f"{config.architecture.blocks.partition('.')[0]}."
    names = [name for name in tensors.unused() if include_head or name.startswith(body)]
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
