"""Reads `config.json`, and refuses a model that our layers would compute wrongly."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from jaxnets import _hub
from jaxnets._errors import InputError
from jaxnets.layers._base import Layer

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


class Part(NamedTuple):
    """A layer, and the name under which a checkpoint stores its tensors.

    Attributes:
        layer: Ours.
        stored: The name; or for a composite, that of each child, by its path.
        may_be_tied: Whether it shares the word embeddings if it has no weight of its own.
    """

    layer: Layer
    stored: str | Mapping[str, str] = ""
    may_be_tied: bool = False


@dataclasses.dataclass(frozen=True)
class Architecture:
    """How one kind of encoder is written down.

    Attributes:
        prefix: Of the encoder's tensors, in a checkpoint that has a head.
        settings: Its name in `config.json` for each field of `Config` that it has.
        blocks: The name of the list of blocks.
        block: The name of each part of a block, by its path in our `TransformerBlock`.
        heads: The layers of each head that it can have.
    """

    prefix: str
    settings: Mapping[str, str]
    blocks: str
    block: Mapping[str, str]
    heads: Mapping[str, Callable[["Config"], list[Part]]]


@dataclasses.dataclass(frozen=True)
class Config:
    """`given` is the whole of the file at `path`. Positions start after the id `padding`."""

    path: Path
    given: dict[str, Any]
    architecture: Architecture
    vocabulary: int
    positions: int
    features: int
    hidden: int
    heads: int
    layers: int
    types: int = 2
    padding: int = 1
    activation: str = "gelu"
    dropout: float = 0.1
    attention_dropout: float = 0.1
    head_dropout: float | None = None
    eps: float = 1e-12

    def has(self, setting: str) -> bool:
        return setting in self.architecture.settings

    @property
    def max_length(self) -> int:
        return self.positions - (self.padding + 1 if self.has("padding") else 0)

    @property
    def class_name(self) -> str:
        """Of the `transformers` model that was saved, such as `BertForMaskedLM`."""
        names = self.given.get("architectures")
        return str(names[0]) if isinstance(names, list) and names else "Model"

    @property
    def labels(self) -> list[str]:
        names, count = self.given.get("id2label"), self.given.get("num_labels", 2)
        try:
            if names is None:
                return [f"LABEL_{i}" for i in range(count)]
            return [str(names[str(i)]) for i in range(len(names))]
        except (LookupError, TypeError):
            raise _hub.damaged(self.path, "expected id2label to name each class from 0") from None


def read_config(path: Path, architectures: Mapping[str, Architecture], reader: str) -> Config:
    """`reader` is the function that the user called."""
    given = _hub.read_json(path)

    def unsupported(name: str, supported: Any) -> InputError:
        return InputError(
            f"{path} has {name} {given[name]!r}, and {reader} reads only "
            f"{' or '.join(map(repr, supported))}; choose another model"
        )

    if "model_type" not in given:
        raise InputError(f'{path} has no model_type; if it is a BERT, add "model_type": "bert"')
    if given["model_type"] not in list(architectures):
        raise unsupported("model_type", architectures)
    for setting, assumed in _ASSUMED.items():
        if given.get(setting) and given[setting] != assumed:
            raise unsupported(setting, [assumed])

    architecture, settings = architectures[given["model_type"]], dict[str, Any]()
    for ours, name in architecture.settings.items():
        value: Any = given.get(name, getattr(Config, ours, None))
        if ours == "activation":
            if value not in list(ACTIVATIONS):
                raise unsupported(name, ACTIVATIONS)
            value = ACTIVATIONS[value]
        elif expected := _expected_instead(ours, value):
            raise _hub.damaged(path, f"expected {name} to be {expected}, got {value!r}")
        settings[ours] = value
    config = Config(path, given, architecture, **settings)
    if config.features % config.heads:
        raise _hub.damaged(path, f"{config.heads} heads do not divide {config.features} features")
    if config.max_length < 1:
        raise _hub.damaged(path, f"none of its {config.positions} positions follows pad_token_id")
    return config


def _expected_instead(setting: str, value: Any) -> str | None:
    is_number, is_integer = type(value) in (int, float), type(value) is int
    if setting == "eps":
        return None if is_number and 1e-24 <= value < math.inf else "at least 1e-24"
    if setting.endswith("dropout"):
        is_unset = value is None and setting == "head_dropout"
        return None if is_unset or (is_number and 0 <= value <= 1) else "from 0 to 1"
    if setting == "padding":
        return None if is_integer and value >= 0 else "an id"
    return None if is_integer and 0 < value < 2**31 else "a positive integer"
