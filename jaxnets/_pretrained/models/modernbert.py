"""ModernBERT: rotary positions, gated MLPs, and attention that is local in most blocks."""

import dataclasses
from typing import Any

from jaxnets._pretrained import hub
from jaxnets._pretrained.config import SIZES, Architecture, Config, Part, Slice
from jaxnets._pretrained.models.common import FULL, SLIDING, layer_types, repeating, rotary
from jaxnets.layers._activation import Activation
from jaxnets.layers._dense import Dense
from jaxnets.layers._dropout import Dropout
from jaxnets.layers._normalization import LayerNorm
from jaxnets.layers._pooling import FirstStep, GlobalAvgPool1D
from jaxnets.layers._positions import RotaryPositions, TokenTypes
from jaxnets.layers._transformer import TransformerBlock

_BIASES = {"attention_bias": ("qkv", "output"), "mlp_bias": ("mlp",), "norm_bias": ("norm",)}
_ROPE = "rope_parameters"
_POOLS = {"cls": FirstStep(), "mean": GlobalAvgPool1D()}


def _norm(config: Config) -> LayerNorm:
    return LayerNorm(config.features, eps=config.eps, bias=bool(config.given.get("norm_bias")))


def _rotary(config: Config, layer_type: str, base: Any) -> RotaryPositions:
    """Each type of layer has its own `rope_parameters`, which `rope_scaling` overrides."""
    size, given = config.features // config.heads, config.given
    if config.read("head_dim", "head_features", size) != size:
        raise config.unsupported("head_dim", given["head_dim"], [size])
    types = hub.Known(FULL, SLIDING).check(config.path, given.get(_ROPE) or {}, _ROPE)
    fields = {_ROPE: types.get(layer_type), "rope_scaling": given.get("rope_scaling")}
    return rotary(config, size, base, fields)


def _body(config: Config) -> list[Part]:
    given = config.given
    full = TransformerBlock(
        config.features,
        config.heads,
        config.hidden,
        activation=config.activation,
        dropout=config.dropout,
        hidden_dropout=config.read("mlp_dropout", "dropout", 0.0),
        eps=config.eps,
        gated=True,
        bias=tuple(part for flag, own in _BIASES.items() if given.get(flag) for part in own),
        rotary=_rotary(config, FULL, given["global_rope_theta"]),
    )
    each_side = config.read("local_attention", "positions", 128) // 2
    sliding = dataclasses.replace(
        full,
        rotary=_rotary(config, SLIDING, given["local_rope_theta"] or given["global_rope_theta"]),
        window=config.read("sliding_window", "positions", each_side) + 1,
    )
    every = config.read("global_attn_every_n_layers", "layers", 3)
    types = layer_types(config, [SLIDING if i % every else FULL for i in range(config.layers)])
    encoder = repeating([sliding if own == SLIDING else full for own in types])
    name, first = next(iter(encoder._children.items()))
    assert isinstance(first, TransformerBlock)
    # The first block has no attention norm, because the embeddings have just been normalised.
    bare = first._with_child("0_norm", Activation("linear"))
    return [
        Part(TokenTypes(0, config.features)),
        Part(_norm(config), "embeddings.norm"),
        Part(Dropout(config.read("embedding_dropout", "dropout", 0.0))),
        config.stack(encoder._with_child(name, bare), "final_norm"),
    ]


def _transform(config: Config) -> list[Part]:
    dense = Dense(config.features, config.features, bias=bool(config.given.get("classifier_bias")))
    activation = Activation(config.read("classifier_activation", "activation", "gelu"))
    return [Part(dense, "head.dense"), Part(activation), Part(_norm(config), "head.norm")]


def _token(config: Config) -> list[Part]:
    scores = Part(Dense(config.features, config.label_count), "classifier")
    return [*_transform(config), Part(Dropout(config.head_dropout or 0.0)), scores]


def _sequence(config: Config) -> list[Part]:
    if (pooling := config.given.get("classifier_pooling", "cls")) not in list(_POOLS):
        raise config.unsupported("classifier_pooling", pooling, _POOLS)
    return [Part(_POOLS[pooling]), *_token(config)]


def _masked(config: Config) -> list[Part]:
    words = Dense(config.features, config.vocabulary, bias=bool(config.given["decoder_bias"]))
    return [*_transform(config), Part(words, "decoder", may_be_tied=True)]


MODERNBERT = Architecture(
    prefix="model",
    settings={
        **SIZES,
        "activation": "hidden_activation",
        "dropout": "attention_dropout",
        "attention_dropout": "attention_dropout",
        "head_dropout": "classifier_dropout",
        "eps": "norm_eps",
    },
    words="embeddings.tok_embeddings",
    body=_body,
    blocks="layers",
    block={
        "0_norm": "attn_norm",
        "1_attention/0_query": Slice("attn.Wqkv", 0, 3),
        "1_attention/1_key": Slice("attn.Wqkv", 1, 3),
        "1_attention/2_value": Slice("attn.Wqkv", 2, 3),
        "1_attention/4_output": "attn.Wo",
        "3_norm": "mlp_norm",
        "4_mlp/0_gate": Slice("mlp.Wi", 0, 2),
        "4_mlp/2_up": Slice("mlp.Wi", 1, 2),
        "4_mlp/4_down": "mlp.Wo",
    },
    heads={"sequence": _sequence, "token": _token, "masked": _masked},
    defaults={
        "attention_dropout": 0.0,
        "norm_eps": 1e-5,
        "global_rope_theta": 160_000.0,
        "local_rope_theta": 10_000.0,
        "decoder_bias": True,
    },
)
