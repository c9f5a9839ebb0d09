"""BERT, and RoBERTa, which has other heads and counts its positions from the padding id."""

import dataclasses

from jaxnets._pretrained.config import Architecture, Body, Config, Head
from jaxnets._pretrained.models import common
from jaxnets._pretrained.names import Part
from jaxnets._pretrained.settings import MOST_FEATURES, MOST_HEADS, MOST_LAYERS, MOST_TOKENS
from jaxnets.layers._dropout import Dropout
from jaxnets.layers._normalization import LayerNorm
from jaxnets.layers._positions import TokenTypes
from jaxnets.layers._transformer import TransformerBlock

_BLOCK = {
    "1_attention/0_query": "attention.self.query",
    "1_attention/1_key": "attention.self.key",
    "1_attention/2_value": "attention.self.value",
    "1_attention/4_output": "attention.output.dense",
    "3_norm": "attention.output.LayerNorm",
    "4_mlp/0": "intermediate.dense",
    "4_mlp/3": "output.dense",
    "6_norm": "output.LayerNorm",
}


def _body(config: Config, padding: int | None = None) -> Body:
    features = config.read_int("hidden_size", MOST_FEATURES)
    block = TransformerBlock(
        features,
        config.read_heads("num_attention_heads", features),
        config.read_int("intermediate_size", MOST_FEATURES),
        norm="post",
        activation=config.read_activation("hidden_act"),
        dropout=config.read_rate("hidden_dropout_prob"),
        eps=config.read_number("layer_norm_eps"),
    )
    types = TokenTypes(config.read_int("type_vocab_size", MOST_HEADS), features)
    positions, max_length = common.positions(config, features, padding)
    layers = config.read_int("num_hidden_layers", MOST_LAYERS)
    parts = [
        common.token_embedding(config, features, "embeddings.word_embeddings"),
        Part(types, "embeddings.token_type_embeddings"),
        positions,
        Part(LayerNorm(features, eps=block.eps), "embeddings.LayerNorm"),
        Part(Dropout(block.dropout)),
        common.stack([block] * layers, "encoder.layer", _BLOCK),
    ]
    return Body(parts, features, max_length)


def _head_dropout(config: Config) -> float:
    return config.read_rate("classifier_dropout", config.read_rate("hidden_dropout_prob"))


def _pooler(config: Config) -> Part:
    return config.body.then(*common.pooler(config))


def _sequence(config: Config) -> Part:
    scores = common.classifier(config, _head_dropout(config))
    return config.body.then(*common.pooler(config), *scores)


def _token(config: Config) -> Part:
    return config.body.then(*common.classifier(config, _head_dropout(config)))


def _masked(config: Config) -> Part:
    names = (f"cls.predictions.{n}" for n in ("transform.dense", "transform.LayerNorm", "decoder"))
    activation, eps = config.read_activation("hidden_act"), config.read_number("layer_norm_eps")
    return common.mlm_head(config, activation, eps, *names)


BERT = Architecture(
    prefix="bert",
    body=_body,
    heads={
        "none": Head("BertModel"),
        "pooler": Head("BertModel", _pooler),
        "sequence": Head("BertForSequenceClassification", _sequence),
        "token": Head("BertForTokenClassification", _token),
        "masked": Head("BertForMaskedLM", _masked),
    },
    settings="classifier_dropout position_embedding_type",
    defaults={
        "type_vocab_size": 2,
        "hidden_act": "gelu",
        "hidden_dropout_prob": 0.1,
        "attention_probs_dropout_prob": 0.1,
        "layer_norm_eps": 1e-12,
    },
    assumed={"position_embedding_type": "absolute", "is_decoder": False},
    dropouts=("hidden_dropout_prob", "attention_probs_dropout_prob"),
    spare=("pooler.", "cls.seq_relationship."),
)


def _roberta(name: str) -> Architecture:
    def sequence(config: Config) -> Part:
        return common.roberta_classifier(config, _head_dropout(config))

    def masked(config: Config) -> Part:
        names = "lm_head.dense", "lm_head.layer_norm", "lm_head.decoder"
        return common.mlm_head(config, "gelu", config.read_number("layer_norm_eps"), *names)

    return dataclasses.replace(
        BERT,
        prefix="roberta",
        body=lambda config: _body(config, config.read_int("pad_token_id", MOST_TOKENS, minimum=0)),
        heads={
            "none": Head(f"{name}Model"),
            "pooler": Head(f"{name}Model", _pooler),
            "sequence": Head(f"{name}ForSequenceClassification", sequence),
            "token": Head(f"{name}ForTokenClassification", _token),
            "masked": Head(f"{name}ForMaskedLM", masked),
        },
        defaults={**BERT.defaults, "pad_token_id": 1},
    )


ROBERTA, XLM_ROBERTA = _roberta("Roberta"), _roberta("XLMRoberta")
