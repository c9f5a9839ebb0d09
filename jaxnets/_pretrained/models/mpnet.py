"""MPNet: RoBERTa's embeddings without token types, and one relative bias for all its blocks."""

from typing import Any

from jaxnets._pretrained.config import Architecture, Body, Config, Head
from jaxnets._pretrained.models import common
from jaxnets._pretrained.names import Part
from jaxnets._pretrained.settings import MOST_FEATURES, MOST_LAYERS
from jaxnets.layers._dropout import Dropout
from jaxnets.layers._normalization import LayerNorm
from jaxnets.layers._positions import TokenTypes
from jaxnets.layers._relative import RelativePositionBias
from jaxnets.layers._transformer import TransformerBlock

_BLOCK = {
    "1_attention/0_query": "attention.attn.q",
    "1_attention/1_key": "attention.attn.k",
    "1_attention/2_value": "attention.attn.v",
    "1_attention/4_output": "attention.attn.o",
    "3_norm": "attention.LayerNorm",
    "4_mlp/0": "intermediate.dense",
    "4_mlp/3": "output.dense",
    "6_norm": "output.LayerNorm",
}
_PADDING = 1  # `transformers` counts positions from this id, whatever the config says


def _body(config: Config) -> Body:
    features = config.read_int("hidden_size", MOST_FEATURES)
    heads, eps = config.read_heads("num_attention_heads", features), _eps(config)
    settings: Any = {"activation": config.read_activation("hidden_act"), "dropout": _rate(config)}
    hidden = config.read_int("intermediate_size", MOST_FEATURES)
    block = TransformerBlock(features, heads, hidden, norm="post", eps=eps, **settings)
    layers = config.read_int("num_hidden_layers", MOST_LAYERS)
    blocks = common.stack([block] * layers, "encoder.layer", _BLOCK)
    names = blocks.under("body") | {"": "encoder.relative_attention_bias"}
    positions, max_length = common.positions(config, features, _PADDING)
    parts = [
        common.token_embedding(config, features, "embeddings.word_embeddings"),
        Part(TokenTypes(0, features)),
        positions,
        Part(LayerNorm(features, eps=eps), "embeddings.LayerNorm"),
        Part(Dropout(block.dropout)),
        Part(RelativePositionBias(blocks.layer, heads), names),
    ]
    return Body(parts, features, max_length)


def _eps(config: Config) -> float:
    return config.read_number("layer_norm_eps")


def _rate(config: Config) -> float:
    return config.read_rate("hidden_dropout_prob")


def _token(config: Config) -> Part:
    return config.body.then(*common.classifier(config, _rate(config)))


def _masked(config: Config) -> Part:
    names = "lm_head.dense", "lm_head.layer_norm", "lm_head.decoder"
    return common.mlm_head(config, "gelu", _eps(config), *names)


MPNET = Architecture(
    prefix="mpnet",
    body=_body,
    heads={
        "none": Head("MPNetModel"),
        "pooler": Head("MPNetModel", lambda c: c.body.then(*common.pooler(c))),
        "sequence": Head(
            "MPNetForSequenceClassification", lambda c: common.roberta_classifier(c, _rate(c))
        ),
        "token": Head("MPNetForTokenClassification", _token),
        "masked": Head("MPNetForMaskedLM", _masked),
    },
    settings="",
    defaults={
        "hidden_act": "gelu",
        "hidden_dropout_prob": 0.1,
        "attention_probs_dropout_prob": 0.1,
        "layer_norm_eps": 1e-12,
    },
    assumed={"relative_attention_num_buckets": 32},  # `transformers` reads no other number
    dropouts=("hidden_dropout_prob", "attention_probs_dropout_prob"),
    spare=("pooler.",),
)
