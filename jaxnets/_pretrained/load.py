"""Builds a model with its head. Its arrays are `Tensor`s, which `weights.py` then reads."""

import dataclasses
import json
from typing import Any

import numpy as np

from jaxnets._errors import InputError, notice
from jaxnets._pretrained import hub, known
from jaxnets._pretrained.config import CLASSIFYING, GENERATING, WAS_TIED, Config, checked_config
from jaxnets._pretrained.models import ARCHITECTURES
from jaxnets._pretrained.names import entries_of
from jaxnets._pretrained.settings import Settings
from jaxnets._pretrained.tensors import Tensors, listed
from jaxnets.checkpoint import Checkpoint
from jaxnets.layers._containers import Sequential
from jaxnets.layers._positions import TokenTypes


def config_of(source: hub.Source, reader: str) -> Config:
    """Reads the settings of a whole model. `reader` names the function that the user called."""
    if hub.fetch_optional(source, "adapter_config.json", rare=True):
        raise InputError(
            f"{source} has an adapter_config.json, and {reader} reads a whole model; load the base "
            "model from a folder without that file, and give this one to jn.load_lora, or "
            "for a language model, to Generator.load as adapters="
        )
    path = hub.fetch(source, "config.json")
    return checked_config(path, hub.read_json(path), ARCHITECTURES, reader)


def text_config_of(source: hub.Source, reader: str) -> Config:
    config = config_of(source, reader)
    if config.vocabulary is None:
        raise InputError(
            f"{source} is a {config.given['model_type']}, which reads images and not text; use "
            "jn.interop.load_pretrained and jn.interop.load_image_processor"
        )
    return config


def untied_if_different(config: Config, tensors: Tensors) -> Config:
    """Unties a head that differs from the embeddings, as `transformers` does."""
    if not (config.read_flag("tie_word_embeddings") and "lm_head.weight" in tensors):
        return config
    if tensors.are_equal("lm_head.weight", f"{config.body.parts[0].names[''].name}.weight"):
        return config
    return config.changed(**{"tie_word_embeddings": False, WAS_TIED: True})


def saved_head(source: hub.Source, config: Config, tensors: Tensors) -> str | None:
    """A sentence-transformers model has no head, though its config may name its ancestor's."""
    is_bare = config.has_head and all(map(config.is_in_base, tensors.stored))
    is_sentence_model = is_bare and config.head not in GENERATING
    if is_sentence_model and hub.fetch_optional(source, "modules.json", rare=True):
        return "none"
    return config.head


def load_with_head(
    source: hub.Source, config: Config, dtype: str | None = None, head: str | None = None
) -> Checkpoint:
    heads = config.architecture.heads
    if head is not None and head not in list(heads):
        raise InputError(f"head: expected one of {', '.join(heads)}, got {head!r}")
    if head is None and config.head is None:
        raise InputError(
            f"{source} is a {config.class_name}, whose head is not modelled; "
            'for its encoder alone, pass head="none"'
        )
    config = dataclasses.replace(config, dtype=dtype) if dtype else config
    _ = config.body  # which checks the dtype
    tensors = Tensors(source, config)
    own_head = saved_head(source, config, tensors) if head in (None, config.head) else config.head
    head = str(head or own_head)
    config = untied_if_different(config, tensors) if head in GENERATING else config
    labels = config.labels if head in CLASSIFYING else []
    loaded = _load(config, tensors, head, reports_head=head == own_head)
    loaded.metadata.update(head=head, labels=labels, unused=tensors.unused())
    if head in GENERATING:
        loaded.metadata["end"] = _end_tokens(source, config)
    return loaded


def load_encoder(
    source: hub.Source, config: Config, dtype: str | None = None, pairs: bool = False
) -> Checkpoint:
    """Loads the body alone. Unless it is for `pairs`, token type 0 is folded into the positions."""
    config = dataclasses.replace(config, dtype=dtype) if dtype else config
    loaded: Any = _load(config, Tensors(source, config), "none", reports_head=False)
    layers, params = list(loaded.model.layers), list(loaded.params.values())
    if isinstance(layers[1], TokenTypes) and not pairs:
        del layers[1]
        if types := params.pop(1):
            table, rows = (np.asarray(own["table"], np.float32) for own in (params[1], types))
            params[1] = {"table": table + rows[0]}
    return sequential(layers, params, config, loaded.metadata)


def sequential(layers: Any, params: Any, config: Config, metadata: Any = None) -> Checkpoint:
    model = _with_config(Sequential(*layers), config)
    return Checkpoint(model, dict(zip(model._listed, params, strict=True)), {}, metadata or {})


def _load(config: Config, tensors: Tensors, head: str, reports_head: bool) -> Checkpoint:
    """Prints a notice about unread tensors, of which those of a head count if `reports_head`."""
    architecture, body = config.architecture, config.body
    part = architecture.heads[head].build(config)
    params, state = tensors.fill(entries_of(part))
    unused = (name for name in tensors.unused() if reports_head or config.is_in_base(name))
    if names := [name for name in unused if not name.startswith(architecture.spare)]:
        notice(
            f"{tensors.source} has tensors that the model in its config.json does not use: "
            f"{listed(names)}. Check that the config belongs to these weights."
        )
    if len(set(rates := list(map(config.read_rate, architecture.dropouts or ())))) > 1:
        notice(
            f"{tensors.source} drops attention weights at a rate of {rates[1]}; "
            f"in training here they share its other rate, {rates[0]}"
        )
    metadata = {"architecture": config.given["model_type"], "features": body.features}
    metadata |= {"max_length": body.max_length, "vocabulary": config.vocabulary}
    return Checkpoint(_with_config(part.layer, config), params, state, metadata)


def _with_config(model: Any, config: Config) -> Any:
    """Lets `load_lora` find the names of the model's tensors, wherever its files have gone."""
    return model._with(_config=json.dumps(config.given))


def generation_settings(source: hub.Source, config: Config) -> Settings:
    """Returns the settings for generation, once it is known that `Generator` follows them."""
    if not (path := hub.fetch_optional(source, "generation_config.json")):
        known.GENERATION_IN_CONFIG.check(config.path, config.given)
        return config
    start = {"bos_token_id": config.given.get("bos_token_id")}
    given = known.GENERATION.check(path, hub.read_json(path))
    return Settings(path, start | given, config.reader)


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
