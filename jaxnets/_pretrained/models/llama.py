"""Llama, Mistral, Qwen2 and Qwen3."""

import dataclasses
from typing import Any

from jaxnets._pretrained import hub
from jaxnets._pretrained.config import Architecture, Body, Config, Head
from jaxnets._pretrained.models import common
from jaxnets._pretrained.models.common import FULL, SLIDING
from jaxnets._pretrained.settings import MOST_FEATURES, MOST_HEADS, MOST_LAYERS, MOST_TOKENS
from jaxnets.layers._transformer import TransformerBlock

_BLOCK = {
    "0_norm": "input_layernorm",
    "1_attention/0_query": "self_attn.q_proj",
    "1_attention/1_key": "self_attn.k_proj",
    "1_attention/2_value": "self_attn.v_proj",
    "1_attention/4_output": "self_attn.o_proj",
    "1_attention/5_query_norm": "self_attn.q_norm",
    "1_attention/6_key_norm": "self_attn.k_norm",
    "3_norm": "post_attention_layernorm",
    "4_mlp/0_gate": "mlp.gate_proj",
    "4_mlp/2_up": "mlp.up_proj",
    "4_mlp/4_down": "mlp.down_proj",
}


def _windows(config: Config) -> list[int | None]:
    """Returns each block's sliding window, or None for a block with full attention."""
    is_mistral = config.given["model_type"] == "mistral"
    layers = config.read_int("num_hidden_layers", MOST_LAYERS)
    is_used = is_mistral or config.read_flag("use_sliding_window")
    if not is_used or config.given.get("sliding_window") is None:
        if SLIDING in common.layer_types(config, [FULL] * layers):
            raise config.unsupported("no sliding window, but layer_types", SLIDING, [FULL])
        return [None] * layers
    window = config.read_int("sliding_window", MOST_TOKENS)
    first = 0 if is_mistral else config.read_int("max_window_layers", MOST_LAYERS, minimum=0)
    types = common.layer_types(config, [FULL if i < first else SLIDING for i in range(layers)])
    return [window if own == SLIDING else None for own in types]


def _body(config: Config) -> Body:
    given, kind = config.given, config.given["model_type"]
    features = config.read_int("hidden_size", MOST_FEATURES)
    # With a size of their own, the heads need not divide the features.
    heads = config.read_heads("num_attention_heads", 0 if given.get("head_dim") else features)
    size = config.read_int("head_dim", MOST_HEADS, features // heads)
    kv_heads = config.read_int("num_key_value_heads", MOST_HEADS, heads)
    if heads % kv_heads or size % 2:
        raise hub.damaged(config.path, "num_key_value_heads or head_dim does not fit its heads")
    biased = ("qkv", "output") * (config.read_flag("attention_bias") and kind != "mistral")
    biased += ("mlp",) * (config.read_flag("mlp_bias") and kind == "llama")
    rope = "rope_scaling" if given.get("rope_scaling") else "rope_parameters"
    block = TransformerBlock(
        features,
        heads,
        config.read_int("intermediate_size", MOST_FEATURES),
        activation=config.read_activation("hidden_act"),
        causal=True,
        eps=config.read_number("rms_norm_eps"),
        rms_norm=True,
        gated=True,
        bias=("qkv",) if kind == "qwen2" else biased or False,
        kv_heads=kv_heads,
        head_features=None if size * heads == features else size,
        rotary=common.rotary(config, size, given["rope_theta"], {rope: given.get(rope)}),
        qk_norm=kind == "qwen3",
    )
    windows = _windows(config)
    blocks = {window: dataclasses.replace(block, window=window) for window in set(windows)}
    parts = [
        common.token_embedding(config, features, "embed_tokens"),
        common.stack([blocks[window] for window in windows], "layers", _BLOCK, "norm"),
    ]
    return Body(parts, features, config.read_int("max_position_embeddings", MOST_TOKENS))


def _variant(name: str, **defaults: Any) -> Architecture:
    return Architecture(
        prefix="model",
        body=_body,
        heads={
            "none": Head(f"{name}Model"),
            "causal": Head(f"{name}ForCausalLM", common.language_model),
        },
        settings="head_dim num_key_value_heads attention_bias mlp_bias rope_scaling "
        "rope_parameters layer_types sliding_window use_sliding_window max_window_layers",
        defaults={
            "hidden_act": "silu",
            "hidden_dropout": 0.0,
            "attention_dropout": 0.0,
            "rms_norm_eps": 1e-6,
            "rope_theta": 10_000.0,
            "tie_word_embeddings": False,
            **defaults,
        },
        assumed={} if "sliding_window" in defaults else {"sliding_window": None},
        dropouts=("hidden_dropout", "attention_dropout"),
    )


_QWEN = {"sliding_window": 4096, "num_key_value_heads": 32, "max_window_layers": 28}
LLAMA = _variant("Llama")
MISTRAL = _variant("Mistral", sliding_window=4096, num_key_value_heads=8)
QWEN2 = _variant("Qwen2", **_QWEN)
QWEN3 = _variant("Qwen3", **_QWEN, head_dim=128)
