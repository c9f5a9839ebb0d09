"""DINOv2: a ViT with layer scale, whose largest size has a gated MLP."""

from jaxnets._pretrained import hub
from jaxnets._pretrained.config import Architecture, Body, Config, Head
from jaxnets._pretrained.models import common
from jaxnets._pretrained.names import Module, Names, Part, Rows
from jaxnets._pretrained.settings import MOST_FEATURES, MOST_LAYERS
from jaxnets.layers._containers import Parallel
from jaxnets.layers._dense import Dense
from jaxnets.layers._dropout import Dropout
from jaxnets.layers._pooling import FirstStep, GlobalAvgPool1D
from jaxnets.layers._transformer import TransformerBlock


def _names(features: int) -> Names:
    return {
        "0_norm": "norm1",
        "1_attention/0_query": "attention.attention.query",
        "1_attention/1_key": "attention.attention.key",
        "1_attention/2_value": "attention.attention.value",
        "1_attention/4_output": "attention.output.dense",
        "1_attention_scale/scale": Rows("layer_scale1.lambda1", (features,)),
        "3_norm": "norm2",
        "4_mlp/0": "mlp.fc1",
        "4_mlp/3": "mlp.fc2",
        "4_mlp/0_gate": Module("mlp.weights_in", 0, 2),
        "4_mlp/2_up": Module("mlp.weights_in", 1, 2),
        "4_mlp/4_down": "mlp.weights_out",
        "4_mlp_scale/scale": Rows("layer_scale2.lambda1", (features,)),
    }


def _body(config: Config) -> Body:
    features = config.read_int("hidden_size", MOST_FEATURES)
    is_gated = config.read_flag("use_swiglu_ffn")
    hidden = int(features * config.read_number("mlp_ratio", minimum=2 / features))
    if hidden > MOST_FEATURES:
        raise hub.damaged(config.path, f"its mlp_ratio gives over {MOST_FEATURES:,} features")
    block = TransformerBlock(
        features,
        config.read_heads("num_attention_heads", features),
        (int(hidden * 2 / 3) + 7) // 8 * 8 if is_gated else hidden,
        activation="silu" if is_gated else config.read_activation("hidden_act"),
        dropout=config.read_rate("hidden_dropout_prob"),
        eps=config.read_number("layer_norm_eps"),
        gated=is_gated,
        bias=config.read_flag("qkv_bias") or ("output", "mlp", "norm"),
        layer_scale=config.read_number("layerscale_value", minimum=0),
    )
    blocks = [block] * config.read_int("num_hidden_layers", MOST_LAYERS)
    encoder = common.stack(blocks, "encoder.layer", _names(features), "layernorm")
    return Body(
        [*common.patches(config, features), Part(Dropout(block.dropout)), encoder], features
    )


def _image(config: Config) -> Part:
    """The classifier reads the class token and the mean of the patches."""
    scores = Dense(2 * config.body.features, config.label_count)
    pooling = Parallel(FirstStep(), GlobalAvgPool1D(skip=1))
    return config.body.then(Part(pooling), Part(scores, "classifier"))


DINOV2 = Architecture(
    prefix="dinov2",
    body=_body,
    heads={
        "none": Head("Dinov2Model"),
        "pooler": Head("Dinov2Model", lambda config: config.body.then(Part(FirstStep()))),
        "image": Head("Dinov2ForImageClassification", _image),
    },
    settings="use_swiglu_ffn use_mask_token",
    defaults={
        "image_size": 224,
        "patch_size": 14,
        "num_channels": 3,
        "qkv_bias": True,
        "mlp_ratio": 4,
        "layerscale_value": 1.0,
        "hidden_act": "gelu",
        "hidden_dropout_prob": 0.0,
        "attention_probs_dropout_prob": 0.0,
        "layer_norm_eps": 1e-6,
    },
    dropouts=("hidden_dropout_prob", "attention_probs_dropout_prob"),
    spare=("embeddings.mask_token",),
    renamed={
        "attention.query": "q_proj",
        "attention.key": "k_proj",
        "attention.value": "v_proj",
        "output.dense": "o_proj",
        "weights_in": ("gate_proj", "up_proj"),
        "weights_out": "down_proj",
    },
)
