"""BERT and DistilBERT checkpoints, as our own layers. See docs/interop.md."""

import dataclasses
import math
import re
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors

from jaxnets import _hub
from jaxnets._errors import InputError, notice
from jaxnets._files import PathLike
from jaxnets.checkpoint import Checkpoint
from jaxnets.layers._base import Layer, Params
from jaxnets.layers._composite import numbered
from jaxnets.layers._containers import Sequential
from jaxnets.layers._dropout import Dropout
from jaxnets.layers._embedding import Embedding
from jaxnets.layers._normalization import LayerNorm
from jaxnets.layers._positions import LearnedPositions
from jaxnets.layers._transformer import TransformerBlock, TransformerEncoder

_ARCHITECTURES = ("bert", "distilbert")
# Ours, then each architecture's name for it.
_SETTINGS = {
    "vocabulary": ("vocab_size", "vocab_size"),
    "max_length": ("max_position_embeddings", "max_position_embeddings"),
    "types": ("type_vocab_size", None),
    "features": ("hidden_size", "dim"),
    "hidden": ("intermediate_size", "hidden_dim"),
    "heads": ("num_attention_heads", "n_heads"),
    "layers": ("num_hidden_layers", "n_layers"),
    "activation": ("hidden_act", "activation"),
    "dropout": ("hidden_dropout_prob", "dropout"),
    "attention_dropout": ("attention_probs_dropout_prob", "attention_dropout"),
    "eps": ("layer_norm_eps", None),
}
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
_ACTIVATIONS = {
    **dict.fromkeys(("gelu", "gelu_python"), "gelu"),
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), "gelu_tanh"),
    **dict.fromkeys(("silu", "swish"), "silu"),
    "relu": "relu",
}
# Settings that change what the same tensors compute, and the only value that we model.
_ASSUMED = {
    "position_embedding_type": "absolute",
    "is_decoder": False,
    "is_causal": False,
    "add_cross_attention": False,
    "pruned_heads": {},
    "quantization_config": None,
    "auto_map": None,  # the model brings its own code
}


@dataclasses.dataclass(frozen=True)
class _Config:
    architecture: str
    vocabulary: int
    max_length: int
    features: int
    hidden: int
    heads: int
    layers: int
    types: int = 2
    activation: str = "gelu"
    dropout: float = 0.1
    attention_dropout: float = 0.1
    eps: float = 1e-12


def load_bert(name_or_folder: PathLike, *, dtype: Any = None) -> Checkpoint:
    """A pretrained BERT or DistilBERT encoder, without its pooler or task head.

    `model.apply(params, ids, mask=mask)` maps token ids `(..., time)` to the last hidden states,
    `(..., time, features)`, with zeros where masked. Every token has type 0: the second type, of
    sentence pairs, is not modelled.

    Args:
        name_or_folder: A name on the Hugging Face hub, or a folder with `config.json` and
            safetensors weights.
        dtype: To compute in, such as `"bfloat16"`. Parameters are always float32.

    Returns:
        A checkpoint whose metadata has `architecture`, `features`, `max_length` and `vocabulary`.
    """
    config = _read_config(_hub.fetch_first(name_or_folder, "config.json"))
    width = config.features
    embedding = Embedding(config.vocabulary, width, dtype=dtype)
    norm = LayerNorm(width, eps=config.eps)
    block = TransformerBlock(
        width,
        config.heads,
        config.hidden,
        norm="post",
        activation=_ACTIVATIONS[config.activation],
        dropout=config.dropout,
        eps=config.eps,
    )

    tensors = _Tensors(name_or_folder, config.architecture)
    words = tensors.read("embeddings.word_embeddings.weight", (config.vocabulary, width))
    places = tensors.read("embeddings.position_embeddings.weight", (config.max_length, width))
    if config.architecture == "bert":
        types = tensors.read("embeddings.token_type_embeddings.weight", (config.types, width))
        places = places + types[0]
    column = _ARCHITECTURES.index(config.architecture)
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


def _read_config(path: Path) -> _Config:
    given = _hub.read_json(path)

    def unsupported(name: str, supported: Any) -> InputError:
        return InputError(
            f"{path} has {name} {given[name]!r}, and load_bert reads only "
            f"{' or '.join(map(repr, supported))}; choose another model"
        )

    if "model_type" not in given:
        raise InputError(f'{path} has no model_type; if it is a BERT, add "model_type": "bert"')
    if given["model_type"] not in _ARCHITECTURES:
        raise unsupported("model_type", _ARCHITECTURES)
    for setting, assumed in _ASSUMED.items():
        if given.get(setting) and given[setting] != assumed:
            raise unsupported(setting, [assumed])

    settings: dict[str, Any] = {}
    for ours, names in _SETTINGS.items():
        if (name := names[_ARCHITECTURES.index(given["model_type"])]) is None:
            continue
        value: Any = given.get(name, getattr(_Config, ours, None))
        settings[ours] = value
        is_number = type(value) in (int, float)
        if ours == "activation":
            if value not in list(_ACTIVATIONS):
                raise unsupported(name, _ACTIVATIONS)
            continue
        if ours == "eps":
            valid, expected = is_number and 1e-24 <= value < math.inf, "at least 1e-24"
        elif ours.endswith("dropout"):
            valid, expected = is_number and 0 <= value <= 1, "from 0 to 1"
        else:
            valid, expected = type(value) is int and 0 < value < 2**31, "a positive integer"
        if not valid:
            raise _hub.damaged(path, f"expected {name} to be {expected}, got {value!r}")
    config = _Config(given["model_type"], **settings)
    if config.features % config.heads:
        raise _hub.damaged(path, f"{config.heads} heads do not divide {config.features} features")
    return config


class _Tensors:
    """A checkpoint's tensors, by their names in a bare encoder. A shard is fetched when needed."""

    def __init__(self, source: PathLike, architecture: str) -> None:
        self.source = source
        try:
            path = _hub.fetch_first(source, "model.safetensors", "model.safetensors.index.json")
        except _hub.NoSuchFile:
            raise InputError(
                f"{source} has no model.safetensors. A pytorch_model.bin is a pickle, which "
                "jaxnets never opens; convert one with transformers.AutoModel.from_pretrained("
                f"{str(source)!r}).save_pretrained(FOLDER), and copy the tokenizer's files there"
            ) from None
        if path.suffix == ".json":
            files = _hub.read_json(path).get("weight_map")
            if not isinstance(files, dict) or not all(map(_is_shard, files.values())):
                raise _hub.damaged(path, "expected a weight_map to safetensors files beside it")
        else:
            with _open(path) as file:
                files = dict.fromkeys(file.keys(), path.name)

        def bare(name: str) -> str:
            name = name.removeprefix(f"{architecture}.")
            return name.replace(".gamma", ".weight").replace(".beta", ".bias")

        self.stored = {bare(name): (name, file) for name, file in files.items()}

    def read(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        """In float32."""
        if name not in self.stored:
            raise InputError(
                f"{self.source} has no tensor {name}; give the config.json and the weights of one "
                "whole model"
            )
        name, filename = self.stored[name]
        with _open(path := _hub.fetch_first(self.source, filename)) as file:
            if name not in file.keys():  # noqa: SIM118 (it is no mapping)
                raise _hub.damaged(path, f"its index lists {name}, which it lacks")
            entry = file.get_slice(name)
            if (kind := entry.get_dtype()) not in ("F16", "BF16", "F32", "F64"):
                raise InputError(f"{path} holds {name} as {kind}; choose an unquantised model")
            if (got := tuple(entry.get_shape())) != shape:
                raise InputError(
                    f"{path}: expected {name} of shape {shape}, got {got}; give the config.json "
                    "that belongs to these weights"
                )
            return np.asarray(file.get_tensor(name), np.float32)

    def fill(self, layer: Layer, prefix: str, parts: dict[str, str]) -> Params:
        """The layer's params. `parts` gives the stored name of each of its children."""

        def read(path: Any, like: jax.ShapeDtypeStruct) -> jax.Array:
            *child, leaf = (entry.key for entry in path)
            name = f"{prefix}.{parts['/'.join(child)]}.{'bias' if leaf == 'bias' else 'weight'}"
            # PyTorch's weights are (out, in).
            return jax.device_put(np.ascontiguousarray(self.read(name, like.shape[::-1]).T))

        return jax.tree.map_with_path(read, jax.eval_shape(layer.init, jax.random.key(0)))


def _is_shard(filename: Any) -> bool:
    return isinstance(filename, str) and bool(re.fullmatch(r"[\w.-]+\.safetensors", filename))


def _open(path: Path) -> Any:
    path.open("rb").close()  # for the usual error where it is unreadable
    try:
        return safetensors.safe_open(path, "numpy")
    except safetensors.SafetensorError as error:
        with path.open("rb") as file:
            if file.read(64).startswith(b"version https://git-lfs"):
                raise InputError(f"{path} is a Git LFS pointer; run `git lfs pull`") from None
        raise _hub.damaged(path, _hub.one_line(error)) from None
