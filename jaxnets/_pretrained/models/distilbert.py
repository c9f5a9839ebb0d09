"""DistilBERT: BERT's blocks, with no token types and no pooler."""

from jaxnets._pretrained.config import Architecture, Body, Config, Head
from jaxnets._pretrained.models import common
from jaxnets._pretrained.names import Part
from jaxnets._pretrained.settings import MOST_FEATURES, MOST_LAYERS
from jaxnets.layers._dropout import Dropout
from jaxnets.layers._normalization import LayerNorm
from jaxnets.layers._positions import TokenTypes
from jaxnets.layers._transformer import TransformerBlock

_BLOCK = {
    "1_attention/0_query": "attention.q_lin",
    "1_attention/1_key": "attention.k_lin",
    "1_attention/2_value": "attention.v_lin",
    "1_attention/4_output": "attention.out_lin",
    "3_norm": "sa_layer_norm",
    "4_mlp/0": "ffn.lin1",
    "4_mlp/3": "ffn.lin2",
    "6_norm": "output_layer_norm",
}
_EPS = 1e-12


def _body(config: Config) -> Body:
    features = config.read_int("dim", MOST_FEATURES)
    block = TransformerBlock(
        features,
        config.read_heads("n_heads", features),
        config.read_int("hidden_dim", MOST_FEATURES),
        norm="post",
        activation=config.read_activation("activation"),
        dropout=config.read_rate("dropout"),
        eps=_EPS,
    )
    positions, max_length = common.positions(config, features)
    layers = config.read_int("n_layers", MOST_LAYERS)
    parts = [
        common.token_embedding(config, features, "embeddings.word_embeddings"),
        Part(TokenTypes(0, features)),
        positions,
        Part(LayerNorm(features, eps=_EPS), "embeddings.LayerNorm"),
        Part(Dropout(block.dropout)),
        common.stack([block] * layers, "transformer.layer", _BLOCK),
    ]
    return Body(parts, features, max_length)


def _scores(config: Config) -> list[Part]:
    rate = config.read_rate("seq_classif_dropout", config.read_rate("dropout"))
    return common.classifier(config, rate)


def _sequence(config: Config) -> Part:
    return config.body.then(*common.pooler(config, "pre_classifier", "relu"), *_scores(config))


def _masked(config: Config) -> Part:
    names = "vocab_transform", "vocab_layer_norm", "vocab_projector"
    return common.mlm_head(config, config.read_activation("activation"), _EPS, *names)


DISTILBERT = Architecture(
    prefix="distilbert",
    body=_body,
    heads={
        "none": Head("DistilBertModel"),
        "sequence": Head("DistilBertForSequenceClassification", _sequence),
        "token": Head("DistilBertForTokenClassification", lambda c: c.body.then(*_scores(c))),
        "masked": Head("DistilBertForMaskedLM", _masked),
    },
    settings="dim hidden_dim n_heads n_layers seq_classif_dropout",
    defaults={"activation": "gelu", "dropout": 0.1, "attention_dropout": 0.1},
    aliases={
        "hidden_size": "dim",
        "num_attention_heads": "n_heads",
        "num_hidden_layers": "n_layers",
    },
    dropouts=("dropout", "attention_dropout"),
)
