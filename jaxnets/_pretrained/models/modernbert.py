"""ModernBERT: rotary positions, gated MLPs, and attention that is local in most blocks."""

import dataclasses
import functools
from typing import Any

from jaxnets._pretrained import hub
from jaxnets._pretrained.config import Architecture, Body, Config, Head
from jaxnets._pretrained.models import common
from jaxnets._pretrained.models.common import FULL, SLIDING
from jaxnets._pretrained.names import Module, Names, Part
from jaxnets._pretrained.settings import MOST_FEATURES, MOST_HEADS, MOST_LAYERS, MOST_TOKENS
from jaxnets.layers._activation import Activation
from jaxnets.layers._dense import Dense
from jaxnets.layers._dropout import Dropout
from jaxnets.layers._normalization import LayerNorm
from jaxnets.layers._pooling import FirstStep, GlobalAvgPool1D
from jaxnets.layers._positions import RotaryPositions, TokenTypes
from jaxnets.layers._transformer import TransformerBlock

_BLOCK: Names = {
    "0_norm": "attn_norm",
    "1_attention/0_query": Module("attn.Wqkv", 0, 3),
    "1_attention/1_key": Module("attn.Wqkv", 1, 3),
    "1_attention/2_value": Module("attn.Wqkv", 2, 3),
    "1_attention/4_output": "attn.Wo",
    "3_norm": "mlp_norm",
    "4_mlp/0_gate": Module("mlp.Wi", 0, 2),
    "4_mlp/2_up": Module("mlp.Wi", 1, 2),
    "4_mlp/4_down": "mlp.Wo",
}
_BIASES = {"attention_bias": ("qkv", "output"), "mlp_bias": ("mlp",), "norm_bias": ("norm",)}
_ROPE = "rope_parameters"
_POOLS = {"cls": FirstStep(), "mean": GlobalAvgPool1D()}


def _norm(config: Config, features: int) -> LayerNorm:
    return LayerNorm(
        features, eps=config.read_number("norm_eps"), bias=config.read_flag("norm_bias")
    )


def _rotary(config: Config, size: int, layer_type: str, base: Any) -> RotaryPositions:
    """Each type of layer has its own `rope_parameters`, which `rope_scaling` overrides."""
    given = config.given
    if config.read_int("head_dim", MOST_HEADS, size) != size:
        raise config.unsupported("head_dim", given["head_dim"], [size])
    types = hub.Known(FULL, SLIDING).check(config.path, given.get(_ROPE) or {}, _ROPE)
    fields = {_ROPE: types.get(layer_type), "rope_scaling": given.get("rope_scaling")}
    return common.rotary(config, size, base, fields)


def _body(config: Config) -> Body:
    given, features = config.given, config.read_int("hidden_size", MOST_FEATURES)
    heads = config.read_heads("num_attention_heads", features)
    rotary = functools.partial(_rotary, config, features // heads)
    full = TransformerBlock(
        features,
        heads,
        config.read_int("intermediate_size", MOST_FEATURES),
        activation=config.read_activation("hidden_activation"),
        dropout=config.read_rate("attention_dropout"),
        hidden_dropout=config.read_rate("mlp_dropout", 0.0),
        eps=config.read_number("norm_eps"),
        gated=True,
        bias=tuple(part for flag, own in _BIASES.items() if given.get(flag) for part in own),
        rotary=rotary(FULL, given["global_rope_theta"]),
    )
    each_side = config.read_int("local_attention", MOST_TOKENS, 128) // 2
    sliding = dataclasses.replace(
        full,
        rotary=rotary(SLIDING, given["local_rope_theta"] or given["global_rope_theta"]),
        window=config.read_int("sliding_window", MOST_TOKENS, each_side) + 1,
    )
    every = config.read_int("global_attn_every_n_layers", MOST_LAYERS, 3)
    layers = range(config.read_int("num_hidden_layers", MOST_LAYERS))
    types = common.layer_types(config, [SLIDING if i % every else FULL for i in layers])
    blocks = [sliding if own == SLIDING else full for own in types]
    stack: Any = common.stack(blocks, "layers", _BLOCK, "final_norm")
    # The first block has no attention norm, because the embeddings have just been normalised.
    first = blocks[0]._with_child("0_norm", Activation("linear"))
    parts = [
        common.token_embedding(config, features, "embeddings.tok_embeddings"),
        Part(TokenTypes(0, features)),
        Part(_norm(config, features), "embeddings.norm"),
        Part(Dropout(config.read_rate("embedding_dropout", 0.0))),
        Part(stack.layer._with_child(next(iter(stack.layer._children)), first), stack.names),
    ]
    return Body(parts, features, config.read_int("max_position_embeddings", MOST_TOKENS))


def _transform(config: Config) -> list[Part]:
    features = config.body.features
    return [
        Part(Dense(features, features, bias=config.read_flag("classifier_bias")), "head.dense"),
        Part(Activation(config.read_activation("classifier_activation", "gelu"))),
        Part(_norm(config, features), "head.norm"),
    ]


def _token(config: Config, *pooling: Part) -> Part:
    scores = common.classifier(config, config.read_rate("classifier_dropout", 0.0))
    return config.body.then(*pooling, *_transform(config), *scores)


def _sequence(config: Config) -> Part:
    return _token(config, Part(config.read_choice("classifier_pooling", _POOLS, "cls")))


def _masked(config: Config) -> Part:
    scores = common.mlm_decoder(config, "decoder", config.read_flag("decoder_bias"))
    return config.body.then(*_transform(config), scores)


MODERNBERT = Architecture(
    prefix="model",
    body=_body,
    heads={
        "none": Head("ModernBertModel"),
        "sequence": Head("ModernBertForSequenceClassification", _sequence),
        "token": Head("ModernBertForTokenClassification", _token),
        "masked": Head("ModernBertForMaskedLM", _masked),
    },
    settings="attention_bias mlp_bias norm_bias rope_scaling rope_parameters head_dim layer_types "
    "sliding_window local_attention global_attn_every_n_layers mlp_dropout embedding_dropout "
    "classifier_bias classifier_activation classifier_pooling classifier_dropout",
    defaults={
        "hidden_activation": "gelu",
        "attention_dropout": 0.0,
        "norm_eps": 1e-5,
        "global_rope_theta": 160_000.0,
        "local_rope_theta": 10_000.0,
        "decoder_bias": True,
    },
)
