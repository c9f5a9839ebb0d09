"""Maps BERT's config keys, checkpoint tensor names and task heads to jaxnets layers."""

from typing import Any

from jaxnets._pretrained.config import SIZES, Architecture, Config, Part
from jaxnets.layers._activation import Activation
from jaxnets.layers._dense import Dense
from jaxnets.layers._dropout import Dropout
from jaxnets.layers._normalization import LayerNorm
from jaxnets.layers._pooling import FirstStep
from jaxnets.layers._positions import LearnedPositions, TokenTypes
from jaxnets.layers._transformer import TransformerBlock, TransformerEncoder


def body(config: Config) -> list[Part]:
    width, types = config.features, config.types if config.has("types") else 0
    positions = LearnedPositions(config.positions, width, count_kept=config.has("padding"))
    settings: Any = {"activation": config.activation, "dropout": config.dropout, "eps": config.eps}
    block = TransformerBlock(width, config.heads, config.hidden, norm="post", **settings)
    return [
        Part(TokenTypes(types, width), "embeddings.token_type_embeddings"),
        Part(positions, "embeddings.position_embeddings"),
        Part(LayerNorm(width, eps=config.eps), "embeddings.LayerNorm"),
        Part(Dropout(config.dropout)),
        config.stack(TransformerEncoder(block, config.layers)),
    ]


def pooler(config: Config, name: str = "pooler.dense") -> list[Part]:
    dense = Dense(config.features, config.features)
    return [Part(FirstStep()), Part(dense, name), Part(Activation("tanh"))]


def classifier(config: Config, name: str = "classifier") -> list[Part]:
    rate = config.dropout if config.head_dropout is None else config.head_dropout
    return [Part(Dropout(rate)), Part(Dense(config.features, config.label_count), name)]


def mlm_head(config: Config, activation: str, dense: str, norm: str, words: str) -> list[Part]:
    return [
        Part(Dense(config.features, config.features), dense),
        Part(Activation(activation)),
        Part(LayerNorm(config.features, eps=config.eps), norm),
        Part(Dense(config.features, config.vocabulary), words, may_be_tied=True),
    ]


BERT = Architecture(
    prefix="bert",
    settings={
        **SIZES,
        "types": "type_vocab_size",
        "activation": "hidden_act",
        "dropout": "hidden_dropout_prob",
        "attention_dropout": "attention_probs_dropout_prob",
        "head_dropout": "classifier_dropout",
        "eps": "layer_norm_eps",
    },
    words="embeddings.word_embeddings",
    body=body,
    blocks="encoder.layer",
    block={
        "1_attention/0_query": "attention.self.query",
        "1_attention/1_key": "attention.self.key",
        "1_attention/2_value": "attention.self.value",
        "1_attention/4_output": "attention.output.dense",
        "3_norm": "attention.output.LayerNorm",
        "4_mlp/0": "intermediate.dense",
        "4_mlp/3": "output.dense",
        "6_norm": "output.LayerNorm",
    },
    heads={
        "pooler": pooler,
        "sequence": lambda config: pooler(config) + classifier(config),
        "token": classifier,
        "masked": lambda config: mlm_head(
            config,
            config.activation,
            "cls.predictions.transform.dense",
            "cls.predictions.transform.LayerNorm",
            "cls.predictions.decoder",
        ),
    },
    assumed={"position_embedding_type": "absolute", "is_decoder": False},
)
