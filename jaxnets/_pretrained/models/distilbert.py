"""DistilBERT is BERT with different config and tensor names, no token types and no pooler."""

from jaxnets._pretrained.config import Architecture, Config, Part
from jaxnets._pretrained.models.bert import BERT, classifier, mlm_head
from jaxnets.layers._activation import Activation
from jaxnets.layers._dense import Dense
from jaxnets.layers._pooling import FirstStep


def _sequence(config: Config) -> list[Part]:
    dense = Part(Dense(config.features, config.features), "pre_classifier")
    return [Part(FirstStep()), dense, Part(Activation("relu")), *classifier(config)]


DISTILBERT = Architecture(
    prefix="distilbert",
    settings={
        "vocabulary": "vocab_size",
        "positions": "max_position_embeddings",
        "features": "dim",
        "hidden": "hidden_dim",
        "heads": "n_heads",
        "layers": "n_layers",
        "activation": "activation",
        "dropout": "dropout",
        "attention_dropout": "attention_dropout",
        "head_dropout": "seq_classif_dropout",
    },
    words=BERT.words,
    body=BERT.body,
    blocks="transformer.layer",
    block={
        "1_attention/0_query": "attention.q_lin",
        "1_attention/1_key": "attention.k_lin",
        "1_attention/2_value": "attention.v_lin",
        "1_attention/4_output": "attention.out_lin",
        "3_norm": "sa_layer_norm",
        "4_mlp/0": "ffn.lin1",
        "4_mlp/3": "ffn.lin2",
        "6_norm": "output_layer_norm",
    },
    heads={
        "sequence": _sequence,
        "token": classifier,
        "masked": lambda config: mlm_head(
            config, config.activation, "vocab_transform", "vocab_layer_norm", "vocab_projector"
        ),
    },
    has_aliases=True,
)
