"""Reads `config.json`, and refuses a model that our layers would compute wrongly."""

import dataclasses
import math
from pathlib import Path
from typing import Any

from jaxnets import _hub
from jaxnets._errors import InputError

ARCHITECTURES = ("bert", "distilbert")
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
ACTIVATIONS = {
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
class Config:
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


def read_config(path: Path) -> Config:
    given = _hub.read_json(path)

    def unsupported(name: str, supported: Any) -> InputError:
        return InputError(
            f"{path} has {name} {given[name]!r}, and load_bert reads only "
            f"{' or '.join(map(repr, supported))}; choose another model"
        )

    if "model_type" not in given:
        raise InputError(f'{path} has no model_type; if it is a BERT, add "model_type": "bert"')
    if given["model_type"] not in ARCHITECTURES:
        raise unsupported("model_type", ARCHITECTURES)
    for setting, assumed in _ASSUMED.items():
        if given.get(setting) and given[setting] != assumed:
            raise unsupported(setting, [assumed])

    settings: dict[str, Any] = {}
    for ours, names in _SETTINGS.items():
        if (name := names[ARCHITECTURES.index(given["model_type"])]) is None:
            continue
        value: Any = given.get(name, getattr(Config, ours, None))
        settings[ours] = value
        is_number = type(value) in (int, float)
        if ours == "activation":
            if value not in list(ACTIVATIONS):
                raise unsupported(name, ACTIVATIONS)
            continue
        if ours == "eps":
            valid, expected = is_number and 1e-24 <= value < math.inf, "at least 1e-24"
        elif ours.endswith("dropout"):
            valid, expected = is_number and 0 <= value <= 1, "from 0 to 1"
        else:
            valid, expected = type(value) is int and 0 < value < 2**31, "a positive integer"
        if not valid:
            raise _hub.damaged(path, f"expected {name} to be {expected}, got {value!r}")
    config = Config(given["model_type"], **settings)
    if config.features % config.heads:
        raise _hub.damaged(path, f"{config.heads} heads do not divide {config.features} features")
    return config
