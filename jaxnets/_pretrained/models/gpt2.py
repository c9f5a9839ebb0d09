"""GPT-2: learned positions, and blocks whose query, key and value are stored as one layer."""

import functools

from jaxnets._pretrained.config import Architecture, Body, Config, Head
from jaxnets._pretrained.models import common
from jaxnets._pretrained.names import Module, Names, Part
from jaxnets._pretrained.settings import MOST_FEATURES, MOST_LAYERS, MOST_TOKENS
from jaxnets.layers._dropout import Dropout
from jaxnets.layers._positions import LearnedPositions
from jaxnets.layers._transformer import TransformerBlock

_conv1d = functools.partial(Module, is_in_out=True)  # GPT-2's name for its dense layers
_BLOCK: Names = {
    "0_norm": "ln_1",
    "1_attention/0_query": _conv1d("attn.c_attn", 0, 3),
    "1_attention/1_key": _conv1d("attn.c_attn", 1, 3),
    "1_attention/2_value": _conv1d("attn.c_attn", 2, 3),
    "1_attention/4_output": _conv1d("attn.c_proj"),
    "3_norm": "ln_2",
    "4_mlp/0": _conv1d("mlp.c_fc"),
    "4_mlp/3": _conv1d("mlp.c_proj"),
}


def _body(config: Config) -> Body:
    features = config.read_int("n_embd", MOST_FEATURES)
    block = TransformerBlock(
        features,
        config.read_heads("n_head", features),
        config.read_int("n_inner", MOST_FEATURES, 4 * features),
        activation=config.read_activation("activation_function"),
        dropout=config.read_rate("resid_pdrop"),
        causal=True,
        eps=config.read_number("layer_norm_epsilon"),
    )
    max_length = config.read_int("n_positions", MOST_TOKENS)
    parts = [
        common.token_embedding(config, features, "wte"),
        Part(LearnedPositions(max_length, features, count_kept=True), "wpe"),
        Part(Dropout(config.read_rate("embd_pdrop", 0.1))),
        common.stack([block] * config.read_int("n_layer", MOST_LAYERS), "h", _BLOCK, "ln_f"),
    ]
    return Body(parts, features, max_length)


GPT2 = Architecture(
    prefix="transformer",
    body=_body,
    heads={"none": Head("GPT2Model"), "causal": Head("GPT2LMHeadModel", common.language_model)},
    settings="n_embd n_head n_inner n_layer n_positions embd_pdrop",
    defaults={
        "activation_function": "gelu_new",
        "resid_pdrop": 0.1,
        "attn_pdrop": 0.1,
        "layer_norm_epsilon": 1e-5,
        "tie_word_embeddings": True,
    },
    assumed={"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False},
    aliases={
        "max_position_embeddings": "n_positions",
        "hidden_size": "n_embd",
        "num_attention_heads": "n_head",
        "num_hidden_layers": "n_layer",
    },
    dropouts=("resid_pdrop", "attn_pdrop"),
)
