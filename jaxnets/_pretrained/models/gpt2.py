"""GPT-2: learned positions, and blocks whose query, key and value are stored as one layer."""

from typing import Any

from jaxnets._pretrained.config import Architecture, Config, Part, Slice
from jaxnets._pretrained.models.common import lm_head
from jaxnets.layers._dropout import Dropout
from jaxnets.layers._positions import LearnedPositions
from jaxnets.layers._transformer import TransformerBlock, TransformerEncoder


def _body(config: Config) -> list[Part]:
    width, hidden = config.features, config.read("n_inner", "hidden", 4 * config.features)
    settings: Any = {"activation": config.activation, "dropout": config.dropout, "eps": config.eps}
    block = TransformerBlock(width, config.heads, hidden, causal=True, **settings)
    return [
        Part(LearnedPositions(config.positions, width, count_kept=True), "wpe"),
        Part(Dropout(config.read("embd_pdrop", "dropout", 0.1))),
        config.stack(TransformerEncoder(block, config.layers), "ln_f"),
    ]


GPT2 = Architecture(
    prefix="transformer",
    settings={
        "vocabulary": "vocab_size",
        "positions": "n_positions",
        "features": "n_embd",
        "heads": "n_head",
        "layers": "n_layer",
        "activation": "activation_function",
        "dropout": "resid_pdrop",
        "attention_dropout": "attn_pdrop",
        "eps": "layer_norm_epsilon",
    },
    words="wte",
    body=_body,
    blocks="h",
    block={
        "0_norm": "ln_1",
        "1_attention/0_query": Slice("attn.c_attn", 0, 3),
        "1_attention/1_key": Slice("attn.c_attn", 1, 3),
        "1_attention/2_value": Slice("attn.c_attn", 2, 3),
        "1_attention/4_output": "attn.c_proj",
        "3_norm": "ln_2",
        "4_mlp/0": "mlp.c_fc",
        "4_mlp/3": "mlp.c_proj",
    },
    heads={"causal": lm_head},
    defaults={
        "activation_function": "gelu_new",
        "layer_norm_epsilon": 1e-5,
        "tie_word_embeddings": True,
    },
    assumed={"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False},
    has_aliases=True,
    is_transposed=True,
)
