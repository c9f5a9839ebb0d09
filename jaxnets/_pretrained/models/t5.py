"""T5 and Flan-T5: an encoder and a decoder, each with one relative bias for all its blocks."""

from typing import Any

from jaxnets._pretrained.config import WAS_TIED, Architecture, Body, Config, Head
from jaxnets._pretrained.models import common
from jaxnets._pretrained.names import Names, Part, chain
from jaxnets._pretrained.settings import ACTIVATIONS, MOST_FEATURES, MOST_HEADS, MOST_LAYERS
from jaxnets.layers._dropout import Dropout
from jaxnets.layers._relative import RelativePositionBias
from jaxnets.layers._transformer import TransformerBlock

_PROJECTIONS = {"0_query": "q", "1_key": "k", "2_value": "v", "4_output": "o"}
_MLP = {"0": "wi", "3": "wo", "0_gate": "wi_0", "2_up": "wi_1", "4_down": "wo"}


def _names(is_decoder: bool) -> Names:
    mlp = f"layer.{1 + is_decoder}"
    return {
        "0_norm": "layer.0.layer_norm",
        **{f"1_attention/{a}": f"layer.0.SelfAttention.{b}" for a, b in _PROJECTIONS.items()},
        "7_norm": "layer.1.layer_norm",
        **{
            f"8_cross_attention/{a}": f"layer.1.EncDecAttention.{b}"
            for a, b in _PROJECTIONS.items()
        },
        "3_norm": f"{mlp}.layer_norm",
        **{f"4_mlp/{a}": f"{mlp}.DenseReluDense.{b}" for a, b in _MLP.items()},
    }


def _mlp_settings(config: Config) -> dict[str, Any]:
    """The settings that `transformers` derives from `feed_forward_proj` override it, if given."""
    kinds = {name: (name, False) for name in ACTIVATIONS}
    kinds |= {f"gated-{name}": (name, True) for name in ACTIVATIONS}
    activation, gated = config.read_choice(
        "feed_forward_proj", kinds | {"gated-gelu": ("gelu_new", True)}
    )
    return {
        "activation": config.read_activation("dense_act_fn", activation),
        "gated": bool(config.given.get("is_gated_act", gated)),
    }


def _stack(config: Config, name: str, layers: int) -> list[Part]:
    is_decoder, rate = name == "decoder", config.read_rate("dropout_rate")
    block = TransformerBlock(
        config.read_int("d_model", MOST_FEATURES),
        config.read_int("num_heads", MOST_HEADS),
        config.read_int("d_ff", MOST_FEATURES),
        head_features=config.read_int("d_kv", MOST_HEADS),
        dropout=rate,
        hidden_dropout=rate,
        eps=config.read_number("layer_norm_epsilon"),
        rms_norm=True,
        bias=False,
        scale=1.0,
        causal=is_decoder,
        cross_attention=is_decoder,
        **_mlp_settings(config),
    )
    blocks = common.stack(
        [block] * layers, f"{name}.block", _names(is_decoder), f"{name}.final_layer_norm"
    )
    buckets = config.read_int("relative_attention_num_buckets", MOST_HEADS, minimum=4)
    farthest = config.read_int(
        "relative_attention_max_distance", MOST_FEATURES, minimum=buckets // 2 + 1
    )
    biased = RelativePositionBias(
        blocks.layer, block.heads, buckets=buckets, max_distance=farthest, causal=is_decoder
    )
    table = f"{name}.block.0.layer.0.SelfAttention.relative_attention_bias"
    return [
        Part(Dropout(rate)),
        Part(biased, blocks.under("body") | {"": table}),
        Part(Dropout(rate)),
    ]


def _body(config: Config) -> Body:
    """The body is the encoder, which also serves alone, for embeddings."""
    features = config.read_int("d_model", MOST_FEATURES)
    embedding = common.token_embedding(
        config, features, "shared", "encoder.embed_tokens", "decoder.embed_tokens"
    )
    encoder = _stack(config, "encoder", config.read_int("num_layers", MOST_LAYERS))
    return Body([embedding, *encoder], features)


def _seq2seq(config: Config) -> Part:
    layers = config.read_int("num_decoder_layers", MOST_LAYERS, config.given["num_layers"])
    # The first T5 scales its output, and says so only by having a tied head.
    is_tied = config.given.get(WAS_TIED, config.given["tie_word_embeddings"])
    is_scaled = config.given.get("scale_decoder_outputs", is_tied)
    return common.language_model(
        config,
        chain(*_stack(config, "decoder", layers)),
        chain(*config.body.parts[1:]),
        logit_scale=config.body.features**-0.5 if is_scaled else 1.0,
        start=config.read_int("decoder_start_token_id", (config.vocabulary or 0) - 1, 0, minimum=0),
    )


T5 = Architecture(
    prefix="",
    body=_body,
    heads={"none": Head("T5EncoderModel"), "seq2seq": Head("T5ForConditionalGeneration", _seq2seq)},
    settings="d_model d_kv d_ff num_heads num_layers num_decoder_layers dense_act_fn is_gated_act "
    "scale_decoder_outputs n_positions",
    defaults={
        "relative_attention_num_buckets": 32,
        "relative_attention_max_distance": 128,
        "dropout_rate": 0.1,
        "layer_norm_epsilon": 1e-6,
        "feed_forward_proj": "relu",
        "tie_word_embeddings": True,
    },
    assumed={"is_decoder": False},
    aliases={
        "hidden_size": "d_model",
        "head_dim": "d_kv",
        "num_attention_heads": "num_heads",
        "num_hidden_layers": "num_layers",
    },
    spare=("decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.",),
)
