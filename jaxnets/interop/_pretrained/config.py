"""Reads `config.json`, and refuses a model that our layers would compute wrongly."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from jaxnets import _hub
from jaxnets._errors import InputError
from jaxnets.layers._base import Layer
from jaxnets.layers._composite import Composite

ACTIVATIONS = {
    **dict.fromkeys(("gelu", "gelu_python"), "gelu"),
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), "gelu_tanh"),
    **dict.fromkeys(("silu", "swish"), "silu"),
    "relu": "relu",
}
# What most configs call these fields of `Config`.
SIZES = {
    "vocabulary": "vocab_size",
    "positions": "max_position_embeddings",
    "features": "hidden_size",
    "hidden": "intermediate_size",
    "heads": "num_attention_heads",
    "layers": "num_hidden_layers",
}
# Settings that change what the same tensors compute, and the only value that we model.
_ASSUMED = {
    "position_embedding_type": "absolute",
    "add_cross_attention": False,
    "pruned_heads": {},
    "quantization_config": None,
    "auto_map": None,  # the model brings its own code
}


class Slice(NamedTuple):
    """One of some equal parts of the outputs of a stored layer, which is several side by side."""

    name: str
    number: int = 0
    parts: int = 1


class Part(NamedTuple):
    """A layer, and the name under which a checkpoint stores its tensors.

    Attributes:
        layer: Ours.
        stored: The name; or for a composite, that of each child, by its path.
        may_be_tied: Whether it shares the word embeddings if it has no weight of its own.
    """

    layer: Layer
    stored: str | Mapping[str, str | Slice] = ""
    may_be_tied: bool = False


@dataclasses.dataclass(frozen=True)
class Architecture:
    """How one kind of model is written down.

    Attributes:
        prefix: Of the body's tensors, in a checkpoint that has a head.
        settings: Its name in `config.json` for each field of `Config` that it has.
        words: The name of the embeddings of its tokens.
        body: Its layers from those embeddings to the last hidden states.
        blocks: The name of the list of blocks.
        block: The name of each part of a block, by its path in our `TransformerBlock`.
        heads: The layers of each head that it can have. It is a decoder if one is `"causal"`.
        defaults: What `transformers` takes for settings that a `config.json` leaves out.
        assumed: Settings that change what it computes, with the only value that we model.
        is_transposed: Whether the blocks' weights are stored `(in, out)`, unlike PyTorch's.
    """

    prefix: str
    settings: Mapping[str, str]
    words: str
    body: Callable[["Config"], list[Part]]
    blocks: str
    block: Mapping[str, str | Slice]
    heads: Mapping[str, Callable[["Config"], list[Part]]]
    defaults: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    assumed: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    is_transposed: bool = False


@dataclasses.dataclass(frozen=True)
class Config:
    """`given` is the whole of the file at `path`. Positions start after the id `padding`.

    `reader` is the function that the user called.
    """

    path: Path
    given: dict[str, Any]
    architecture: Architecture
    reader: str
    vocabulary: int = 0
    positions: int = 0
    features: int = 0
    hidden: int = 0
    heads: int = 0
    layers: int = 0
    types: int = 2
    padding: int = 1
    activation: str = "gelu"
    dropout: float = 0.1
    attention_dropout: float = 0.1
    head_dropout: float | None = None
    eps: float = 1e-12

    def unsupported(self, name: str, value: Any, supported: Any) -> InputError:
        return _unsupported(self.path, name, value, supported, self.reader)

    def read(self, name: str, kind: str = "size", otherwise: Any = None, within: Any = None) -> Any:
        """A setting of the file or of a dict `within` it, checked as the field named `kind` is."""
        value = (self.given if within is None else within).get(name)
        value = otherwise if value is None else value
        if kind == "activation":
            if value not in list(ACTIVATIONS):
                raise self.unsupported(name, value, ACTIVATIONS)
            return ACTIVATIONS[value]
        if expected := _expected_instead(kind, value):
            raise _hub.damaged(self.path, f"expected {name} to be {expected}, got {value!r}")
        return value

    def stack(self, encoder: Composite, last_norm: str = "") -> Part:
        """A `TransformerEncoder`, whose blocks are stored as the architecture says."""
        names, stored = self.architecture, dict[str, str | Slice]()
        for i, child in enumerate(encoder._children):
            stored |= {child: last_norm} if i == self.layers else {}
            for ours, theirs in names.block.items():
                own = theirs if isinstance(theirs, Slice) else Slice(theirs)
                stored[f"{child}/{ours}"] = own._replace(name=f"{names.blocks}.{i}.{own.name}")
        return Part(encoder, stored)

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


def _unsupported(path: Path, name: str, value: Any, supported: Any, reader: str) -> InputError:
    return InputError(
        f"{path} has {name} {value!r}, and {reader} reads only "
        f"{' or '.join(map(repr, supported))}; choose another model"
    )


def read_config(path: Path, architectures: Mapping[str, Architecture], reader: str) -> Config:
    """`reader` is the function that the user called."""
    given = _hub.read_json(path)
    if "model_type" not in given:
        raise InputError(f'{path} has no model_type; if it is a BERT, add "model_type": "bert"')
    if given["model_type"] not in list(architectures):
        raise _unsupported(path, "model_type", given["model_type"], architectures, reader)
    architecture = architectures[given["model_type"]]
    config = Config(path, {**architecture.defaults, **given}, architecture, reader)
    is_decoder = "causal" in architecture.heads
    assumed = {**_ASSUMED, "is_causal": is_decoder, **architecture.assumed}
    for setting, value in (assumed if is_decoder else assumed | {"is_decoder": False}).items():
        if (own := given.get(setting)) is not None and own != value and (own or value):
            raise config.unsupported(setting, own, [value])

    settings = {
        ours: config.read(name, ours, None if name in given else getattr(Config, ours) or None)
        for ours, name in architecture.settings.items()
    }
    config = dataclasses.replace(config, **settings)
    if config.features % config.heads and not config.given.get("head_dim"):
        raise _hub.damaged(path, f"{config.heads} heads do not divide {config.features} features")
    if config.max_length < 1:
        raise _hub.damaged(path, f"none of its {config.positions} positions follows pad_token_id")
    return config


def _expected_instead(setting: str, value: Any) -> str | None:
    is_number, is_integer = type(value) in (int, float), type(value) is int
    if setting == "eps":
        return None if is_number and 1e-24 <= value < math.inf else "at least 1e-24"
    if setting == "factor":
        return None if is_number and 0 < value < math.inf else "a positive number"
    if setting == "base":
        return None if is_number and 1 <= value < math.inf else "at least 1"
    if setting.endswith("dropout"):
        is_unset = value is None and setting == "head_dropout"
        return None if is_unset or (is_number and 0 <= value <= 1) else "from 0 to 1"
    if setting == "padding":
        return None if is_integer and value >= 0 else "an id"
    return None if is_integer and 0 < value < 2**31 else "a positive integer"
