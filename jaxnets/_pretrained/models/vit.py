"""ViT: patches, a class token, and pre-norm blocks."""

from jaxnets._pretrained.config import Architecture, Body, Config, Head
from jaxnets._pretrained.models import common
from jaxnets._pretrained.names import Part
from jaxnets._pretrained.settings import ACTIVATIONS, MOST_FEATURES, MOST_LAYERS
from jaxnets.layers._activation import Activation
from jaxnets.layers._dense import Dense
from jaxnets.layers._dropout import Dropout
from jaxnets.layers._pooling import FirstStep
from jaxnets.layers._transformer import TransformerBlock

_BLOCK = {
    "0_norm": "layernorm_before",
    "1_attention/0_query": "attention.attention.query",
    "1_attention/1_key": "attention.attention.key",
    "1_attention/2_value": "attention.attention.value",
    "1_attention/4_output": "attention.output.dense",
    "3_norm": "layernorm_after",
    "4_mlp/0": "intermediate.dense",
    "4_mlp/3": "output.dense",
}


def _body(config: Config) -> Body:
    features = config.read_int("hidden_size", MOST_FEATURES)
    block = TransformerBlock(
        features,
        config.read_heads("num_attention_heads", features),
        config.read_int("intermediate_size", MOST_FEATURES),
        activation=config.read_activation("hidden_act"),
        dropout=config.read_rate("hidden_dropout_prob"),
        eps=config.read_number("layer_norm_eps"),
        bias=config.read_flag("qkv_bias") or ("output", "mlp", "norm"),
    )
    blocks = [block] * config.read_int("num_hidden_layers", MOST_LAYERS)
    encoder = common.stack(blocks, "encoder.layer", _BLOCK, "layernorm")
    return Body(
        [*common.patches(config, features), Part(Dropout(block.dropout)), encoder], features
    )


def _pooler(config: Config) -> Part:
    features = config.body.features
    dense = Dense(features, config.read_int("pooler_output_size", MOST_FEATURES, features))
    activation = config.read_choice("pooler_act", {"tanh": "tanh", **ACTIVATIONS}, "tanh")
    return config.body.then(
        Part(FirstStep()), Part(dense, "pooler.dense"), Part(Activation(activation))
    )


def _image(config: Config) -> Part:
    scores = Dense(config.body.features, config.label_count)
    return config.body.then(Part(FirstStep()), Part(scores, "classifier"))


VIT = Architecture(
    prefix="vit",
    body=_body,
    heads={
        "none": Head("ViTModel"),
        "pooler": Head("ViTModel", _pooler),
        "image": Head("ViTForImageClassification", _image),
    },
    settings="encoder_stride pooler_output_size pooler_act",
    defaults={
        "image_size": 224,
        "patch_size": 16,
        "num_channels": 3,
        "qkv_bias": True,
        "hidden_act": "gelu",
        "hidden_dropout_prob": 0.0,
        "attention_probs_dropout_prob": 0.0,
        "layer_norm_eps": 1e-12,
    },
    dropouts=("hidden_dropout_prob", "attention_probs_dropout_prob"),
    spare=("pooler.", "embeddings.mask_token"),
    renamed={
        "encoder.layer": "layers",
        "attention.query": "q_proj",
        "attention.key": "k_proj",
        "attention.value": "v_proj",
        "attention.output.dense": "attention.o_proj",
        "intermediate.dense": "mlp.fc1",
        "output.dense": "mlp.fc2",
    },
)
