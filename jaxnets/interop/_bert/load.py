"""Builds the encoder, and fills it with the checkpoint's tensors."""

import jax

from jaxnets import _hub
from jaxnets._errors import notice
from jaxnets._files import PathLike
from jaxnets.checkpoint import Checkpoint
from jaxnets.interop._bert.config import ACTIVATIONS, ARCHITECTURES, read_config
from jaxnets.interop._bert.tensors import Tensors
from jaxnets.layers._composite import numbered
from jaxnets.layers._containers import Sequential
from jaxnets.layers._dropout import Dropout
from jaxnets.layers._embedding import Embedding
from jaxnets.layers._normalization import LayerNorm
from jaxnets.layers._positions import LearnedPositions
from jaxnets.layers._transformer import TransformerBlock, TransformerEncoder

# Each architecture's name for the blocks, and for our parts of one.
_BLOCK = ("encoder.layer", "transformer.layer")
_PARTS = {
    "1_attention/0_query": ("attention.self.query", "attention.q_lin"),
    "1_attention/1_key": ("attention.self.key", "attention.k_lin"),
    "1_attention/2_value": ("attention.self.value", "attention.v_lin"),
    "1_attention/4_output": ("attention.output.dense", "attention.out_lin"),
    "3_norm": ("attention.output.LayerNorm", "sa_layer_norm"),
    "4_mlp/0": ("intermediate.dense", "ffn.lin1"),
    "4_mlp/3": ("output.dense", "ffn.lin2"),
    "6_norm": ("output.LayerNorm", "output_layer_norm"),
}


def load_bert(name_or_folder: PathLike, *, dtype: str | None = None) -> Checkpoint:
    """A pretrained BERT or DistilBERT encoder, without its pooler or task head.

    `model.apply(params, ids, mask=mask)` maps token ids and a mask, both `(..., time)`, to the last
    hidden states, `(..., time, features)`, with zeros where masked. Every token has type 0: the
    second type, of sentence pairs, is not modelled.

    Args:
        name_or_folder: A name on the Hugging Face hub, or a folder with `config.json` and
            safetensors weights.
        dtype: To compute in, such as `"bfloat16"`. Parameters are always float32.

    Returns:
        A checkpoint whose metadata has `architecture`, `features`, `max_length` and `vocabulary`.
    """
    config = read_config(_hub.fetch(name_or_folder, "config.json"))
    width = config.features
    embedding = Embedding(config.vocabulary, width, dtype=dtype)
    norm = LayerNorm(width, eps=config.eps)
    block = TransformerBlock(
        width,
        config.heads,
        config.hidden,
        norm="post",
        activation=ACTIVATIONS[config.activation],
        dropout=config.dropout,
        eps=config.eps,
    )

    tensors = Tensors(name_or_folder, config.architecture)
    words = tensors.read("embeddings.word_embeddings.weight", (config.vocabulary, width))
    places = tensors.read("embeddings.position_embeddings.weight", (config.max_length, width))
    if config.architecture == "bert":
        types = tensors.read("embeddings.token_type_embeddings.weight", (config.types, width))
        places = places + types[0]
    column = ARCHITECTURES.index(config.architecture)
    parts = {ours: theirs[column] for ours, theirs in _PARTS.items()}
    blocks = [tensors.fill(block, f"{_BLOCK[column]}.{i}", parts) for i in range(config.layers)]

    if config.attention_dropout != config.dropout:
        notice(
            f"{name_or_folder} drops attention weights at a rate of {config.attention_dropout}; "
            f"in training here they share its other rate, {config.dropout}"
        )
    model = Sequential(
        embedding,
        LearnedPositions(config.max_length, width),
        norm,
        Dropout(config.dropout),
        TransformerEncoder(block, config.layers),
    )
    params = {
        "0": {"table": jax.device_put(words)},
        "1": {"table": jax.device_put(places)},
        "2": tensors.fill(norm, "embeddings", {"": "LayerNorm"}),
        "3": {},
        "4": dict(zip(numbered([block] * config.layers), blocks, strict=True)),
    }
    facts = ("architecture", "features", "max_length", "vocabulary")
    return Checkpoint(model, params, {}, {fact: getattr(config, fact) for fact in facts})
