"""Llama, Mistral, Qwen2 and Qwen3."""

import dataclasses
from typing import Any

from jaxnets._pretrained import hub
from jaxnets._pretrained.config import SIZES, Architecture, Config, Part
from jaxnets._pretrained.models.common import FULL, SLIDING, layer_types, lm_head, repeating, rotary
from jaxnets.layers._transformer import TransformerBlock


def _windows(config: Config) -> list[int | None]:
    """Returns each block's sliding window, or None for a block with full attention."""
    given, kind = config.given, config.given["model_type"]
    is_used = kind == "mistral" or given.get("use_sliding_window")
    if not is_used or given.get("sliding_window") is None:
        if SLIDING in layer_types(config, [FULL] * config.layers):
            raise config.unsupported("no sliding window, but layer_types", SLIDING, [FULL])
        return [None] * config.layers
    window = config.read("sliding_window", "positions")
    first = 0 if kind == "mistral" else config.read("max_window_layers", "depth")
    types = layer_types(config, [FULL if i < first else SLIDING for i in range(config.layers)])
    return [window if own == SLIDING else None for own in types]


def _body(config: Config) -> list[Part]:
    given, kind = config.given, config.given["model_type"]
    size = config.read("head_dim", "head_features", config.features // config.heads)
    kv_heads = config.read("num_key_value_heads", "heads", config.heads)
    if config.heads % kv_heads or size % 2:
        raise hub.damaged(config.path, "num_key_value_heads or head_dim does not fit its heads")
    biased = ("qkv", "output") * bool(given.get("attention_bias") and kind != "mistral")
    biased += ("mlp",) * bool(given.get("mlp_bias") and kind == "llama")
    rope = "rope_scaling" if given.get("rope_scaling") else "rope_parameters"
    block = TransformerBlock(
        config.features,
        config.heads,
        config.hidden,
        activation=config.activation,
        causal=True,
        eps=config.eps,
        rms_norm=True,
        gated=True,
        bias=("qkv",) if kind == "qwen2" else biased or False,
        kv_heads=kv_heads,
        head_features=None if size * config.heads == config.features else size,
        rotary=rotary(config, size, given["rope_theta"], {rope: given.get(rope)}),
        qk_norm=kind == "qwen3",
    )
    windows = _windows(config)
    blocks = {window: dataclasses.replace(block, window=window) for window in set(windows)}
    return [config.stack(repeating([blocks[window] for window in windows]), "norm")]


LLAMA = Architecture(
    prefix="model",
    settings={
        **SIZES,
        "activation": "hidden_act",
        "dropout": "hidden_dropout",
        "attention_dropout": "attention_dropout",
        "eps": "rms_norm_eps",
    },
    words="embed_tokens",
    body=_body,
    blocks="layers",
    block={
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
    },
    heads={"causal": lm_head},
    defaults={
        "hidden_act": "silu",
        "hidden_dropout": 0.0,
        "attention_dropout": 0.0,
        "rms_norm_eps": 1e-6,
        "rope_theta": 10_000.0,
        "tie_word_embeddings": False,
    },
    assumed={"sliding_window": None},
)


def _llama_variant(**defaults: Any) -> Architecture:
    defaults = {**LLAMA.defaults, "sliding_window": 4096, **defaults}
    return dataclasses.replace(LLAMA, defaults=defaults, assumed={})


MISTRAL = _llama_variant(num_key_value_heads=8)
QWEN2 = _llama_variant(num_key_value_heads=32, max_window_layers=28)
QWEN3 = _llama_variant(num_key_value_heads=32, max_window_layers=28, head_dim=128)
